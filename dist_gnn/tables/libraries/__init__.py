"""Graphs of DGL and PyTorch Geometric as tables."""
