"""What a run predicts in a graph: which type or relation, and with which labels."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_gnn.columns import NO_SPLIT


@dataclass(frozen=True)
class GivenLabels:
    """They replace the stored labels and splits. A node that is not listed has neither."""

    nodes: np.ndarray  # ascending, and not empty; with times, they may repeat
    labels: pa.Array
    splits: np.ndarray
    has_splits: bool  # whether the user gave them
    times: np.ndarray | None = None
    has_unread_times: bool = False  # the table has them, but the graph has none

    def of(self, nodes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """These nodes' first labels and splits."""
        rows = np.searchsorted(self.nodes, nodes).clip(max=len(self.nodes) - 1)
        is_listed = self.nodes[rows] == nodes
        splits = np.where(is_listed, self.splits[rows], np.int8(NO_SPLIT))
        return self.labels.take(pa.array(rows, mask=~is_listed)), splits

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.nodes.tobytes() + self.splits.tobytes())
        digest.update(b"" if self.times is None else self.times.tobytes())
        for start in range(0, len(self.labels), 1 << 20):
            digest.update(repr(self.labels[start : start + (1 << 20)].to_pylist()).encode())
        return digest.hexdigest()[:20]


@dataclass(frozen=True)
class Target:
    node_type: int = 0  # for a task on edges, that of the relation's sources
    relation: int = 0
    labels: GivenLabels | None = None
    split_times: tuple[float, float] | None = None  # where `val` and `test` begin; they replace other splits
    held_out_up_to: int | None = None  # a held-out node whose id has a larger hash counts as unlabelled

    @property
    def key(self) -> tuple[object, ...]:
        """What a view hides follows from this."""
        labels = self.labels and self.labels.fingerprint
        return self.node_type, self.relation, labels, self.split_times, self.held_out_up_to
