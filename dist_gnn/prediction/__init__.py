"""A saved model, and what it predicts."""
