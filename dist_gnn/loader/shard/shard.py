"""A machine's share of a graph, as memory-mapped arrays. Its features and its edges are kept apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dist_gnn.files.arrays import open_arrays
from dist_gnn.files.scratch import digest
from dist_gnn.kernels.paging import read_at_random
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.tables.schema.definition import Metagraph

SPLIT_INDPTR = "split_indptr"
"""The array of offsets that splits each span into the edges that training sees, and the rest."""

_SAMPLED = (
    "features",
    "sources",
    "weights",
    "edge_features",
    "indptr",
    SPLIT_INDPTR,
    "degrees",
    "training_degrees",
)


class Mapped:
    """A folder of arrays for some nodes. It is sent to another process as its path."""

    def __init__(self, folder: Path, is_sampled: bool = False) -> None:
        """`is_sampled` turns off reading ahead in the arrays that sampling reads at random."""
        self.folder = folder
        self._is_sampled = is_sampled
        self.arrays = open_arrays(folder)
        for name, array in self.arrays.items():
            if is_sampled and name.startswith(_SAMPLED):
                read_at_random(array)
        bounds = self.arrays.pop("ranges", np.empty(0)).tolist()
        self.nodes = Ranges.union(range(start, stop) for start, stop in bounds)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.folder, self._is_sampled)

    @property
    def size(self) -> int:
        """The bytes of all the arrays."""
        return sum(array.nbytes for array in self.arrays.values())


@dataclass(frozen=True)
class Shard:
    """A machine's arrays. The *base* is the graph as it was partitioned, before any updates."""

    nodes: Ranges  # the nodes that the machine owns
    features: Mapped  # the features of the owned nodes that are in the base
    edges: Mapped  # the edges into the owned nodes, or all of the base's edges
    training_edges: Mapped  # the same as `edges`, unless the graph has time and training hides nodes
    base_size: int
    graph_size: int
    metagraph: Metagraph
    version: str  # the graph's fingerprint
    # After updates, as `changes.py` describes:
    changed_features: Mapped | None = None
    changed_edges: Mapping[bool, Mapped] = field(default_factory=dict)  # by whether the view hides nodes

    def edges_for(self, hides_nodes: bool) -> Mapped:
        return self.training_edges if hides_nodes else self.edges

    @property
    def has_all_edges(self) -> bool:
        return len(self.edges.nodes) == self.base_size

    def key(self, name: str, *details: object) -> str:
        """A key for something made from this shard. Its entry replaces those of other graph versions."""
        base = digest(self.features.folder.parent.name, self.training_edges.folder.parent.name)
        return f"{name}-{base}@{self.version}-{digest(self.nodes, *details)}"
