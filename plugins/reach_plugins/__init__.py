"""The built-in plugins. Each imports only `reach_sidecar.api`, and has no power that an outside plugin lacks."""
