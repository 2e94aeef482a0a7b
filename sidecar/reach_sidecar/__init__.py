"""Agent-Reach's engine. Plugins import `reach_sidecar.api` and nothing else from here."""
