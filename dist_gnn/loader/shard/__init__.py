"""A machine's share of a graph, as memory-mapped arrays."""
