"""Puts the sidecar into Kubernetes workloads."""
