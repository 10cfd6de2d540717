"""The loader as a guest in a user's own training loop: `open_graph`, its loaders, and `save`."""
