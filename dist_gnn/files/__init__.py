"""Paths and URIs behind one small interface, with whole-or-nothing writes."""

from dist_gnn.files.location import Location, PathLike
from dist_gnn.files.outages import reporting

__all__ = ["Location", "PathLike", "reporting"]
