"""Searching for a run's best settings, by validation score."""
