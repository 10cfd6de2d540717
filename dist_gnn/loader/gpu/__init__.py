"""Keeping a shard's rows and edges in GPU memory."""
