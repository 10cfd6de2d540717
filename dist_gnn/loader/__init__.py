"""From a stored graph to mini-batches. Training, scoring and prediction are its clients."""
