"""Parse, call one function of `api`, print."""
