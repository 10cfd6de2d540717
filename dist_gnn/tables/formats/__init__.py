"""One reader for each kind of file, database or object that can hold a table."""
