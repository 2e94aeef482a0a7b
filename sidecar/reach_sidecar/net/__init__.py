"""Sockets, TLS and HTTP. Nothing here knows of policies, tools or models."""
