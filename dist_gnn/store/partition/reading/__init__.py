"""The first stages of partitioning: reading tables, and joining edges to nodes."""
