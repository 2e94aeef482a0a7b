"""Whose call it is, and what the model has already seen."""
