"""Blocks, aggregation and sampling, implemented with DGL, with plain torch and with numba."""
