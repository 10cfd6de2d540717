"""Look-ups that are derived from a stored graph, and kept in the scratch folder."""
