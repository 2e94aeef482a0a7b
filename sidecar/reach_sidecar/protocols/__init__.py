"""Bytes to neutral types and back. Nothing here does I/O."""
