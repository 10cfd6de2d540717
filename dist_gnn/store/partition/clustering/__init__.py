"""Deciding which part each node belongs to."""
