"""The Parquet format and its memory-mapped shards."""
