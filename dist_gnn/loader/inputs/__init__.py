"""Input columns that come from the graph itself, and follow a node's features."""
