"""A YAML file to a checked, compiled policy."""
