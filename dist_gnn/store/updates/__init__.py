"""Adding, changing and removing rows of a stored graph."""
