"""The Parquet graph, and all that writes it."""
