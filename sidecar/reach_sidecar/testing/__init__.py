"""Builders, a scripted model and a real sidecar process, for testing plugins and policies."""
