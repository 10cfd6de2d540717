"""Blocks, aggregation and sampling: DGL's forms, torch's forms and the fast paths."""
