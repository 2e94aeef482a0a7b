"""What the audit says: figures over a period, and the story of one call."""
