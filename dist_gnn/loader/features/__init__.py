"""Encoding stored feature columns as a model's input, and fitting the encoders."""
