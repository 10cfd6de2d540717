"""Graphs of DGL, PyTorch Geometric and the Open Graph Benchmark as tables."""
