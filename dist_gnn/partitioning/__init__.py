"""Users' tables to a stored graph."""
