"""Mini-batches as DGL and PyG give them to a model."""
