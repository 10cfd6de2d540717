"""The `Graph` interface and its forms."""
