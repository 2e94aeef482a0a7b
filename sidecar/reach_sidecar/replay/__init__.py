"""Runs recorded conversations through a policy again, and compares the calls that come out."""
