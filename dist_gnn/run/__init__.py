"""A run: its folder, its saved model and its checkpoints."""
