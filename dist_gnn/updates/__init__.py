"""A stored graph's next version."""
