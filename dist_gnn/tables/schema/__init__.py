"""What a graph's tables and columns mean: declared in a file or by flags, or inferred."""
