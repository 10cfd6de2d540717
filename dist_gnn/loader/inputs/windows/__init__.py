"""`model.windows`: counts, sums and means of a node's neighbours over recent periods."""
