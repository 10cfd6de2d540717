"""Kinds of label, each with its loss, its scores and the form of its predictions."""
