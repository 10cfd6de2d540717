"""Whether the nodes that are predicted still look like those of training."""
