"""Reading, encoding and writing users' rows."""
