"""Whether the sidecar stays small: with many streams open at once, and over many requests."""
