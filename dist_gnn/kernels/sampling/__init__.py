"""Drawing neighbours, and numbering the nodes that were drawn."""
