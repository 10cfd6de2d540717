"""Reading tables from SQL databases, and copying them to Parquet."""
