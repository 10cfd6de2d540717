"""Describing graphs and runs."""

from typing import Any

from dist_gnn.api import PathLike
from dist_gnn.errors import UserError


def inspect(path: PathLike) -> dict[str, Any]:
    """Describe a stored graph or a run."""
    from dist_gnn.files import Location
    from dist_gnn.report.summary import describe_graph, describe_run
    from dist_gnn.store.manifest import MANIFEST
    from dist_gnn.training.run_folder import STATUS

    location = Location(path)
    if location.is_folder() and (location / MANIFEST).exists():
        return describe_graph(location)
    if location.is_folder() and (location / STATUS).exists():
        return describe_run(location)
    raise UserError(
        f"{location} is neither a complete graph nor a run. Give partition's --out, or train's output."
    )
