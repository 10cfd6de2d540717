"""A run's spec, its saved model and its folder."""
