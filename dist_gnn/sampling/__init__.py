"""Seeds to mini-batches."""
