"""One reader for each kind of file or object that can hold a table. `registry` lists the files' formats."""
