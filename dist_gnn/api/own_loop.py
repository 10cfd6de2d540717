"""Opening a graph for a training loop of one's own. This is no command."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dist_gnn.api import PathLike

if TYPE_CHECKING:
    from dist_gnn.own_loop.graph import OpenGraph


def open_graph(path: PathLike, settings: Mapping[str, Any] | None = None) -> "OpenGraph":
    """Open a stored graph, to make loaders of PyG's or DGL's batches for your own training loop.

    Returns a graph with `loader`, `ids`, `save` and `close`, which also works in a `with` statement.
    If `torch.distributed` is initialised, every rank must call this, and each machine holds its own shard.

    Args:
        path: A stored graph. Or a run, whose graph is then opened with the run's encoding.
        settings: Settings with a config's keys, such as `target`, `labels`, `query` and `train.inductive`.
    """
    from dist_gnn.files import Location
    from dist_gnn.own_loop.graph import OpenGraph

    return OpenGraph(Location(path), settings)
