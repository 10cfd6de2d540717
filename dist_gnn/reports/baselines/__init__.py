"""The simple models that a run should beat."""
