"""The commands. Each parses its flags, calls one function of `api`, and prints the result."""
