"""Paths and URIs behind one small interface, with whole-or-nothing writes."""

from dist_gnn.files.failures import reporting
from dist_gnn.files.location import Location, PathLike

__all__ = ["Location", "PathLike", "reporting"]
