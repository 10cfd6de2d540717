"""What a run predicts in a graph: which type or relation, and with which labels."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.loader.examples.queries.query import Query
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.cells.values import decoded
from dist_gnn.tables.schema.definition import NO_SPLIT, NodeType, Relation


@dataclass(frozen=True)
class GivenLabels:
    """The config's `labels`, which replace the stored labels and splits. An unlisted node has neither."""

    nodes: np.ndarray  # ascending, and not empty; with times, they may repeat
    labels: pa.Array
    splits: np.ndarray
    has_splits: bool  # whether the table has a `split` column
    times: np.ndarray | None = None
    has_unread_times: bool = False  # the table has times, but the graph has none
    weights: np.ndarray | None = None  # float32, if the table has a `weight` column

    def lookup(self, nodes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The label and the split of each of these nodes. A node with several rows gets its earliest."""
        rows = np.searchsorted(self.nodes, nodes).clip(max=len(self.nodes) - 1)
        is_listed = self.nodes[rows] == nodes
        splits = np.where(is_listed, self.splits[rows], np.int8(NO_SPLIT))
        return decoded(self.labels.take(pa.array(rows, mask=~is_listed))), splits

    def weights_of(self, nodes: np.ndarray) -> np.ndarray | None:
        """The weight of each example of these nodes, or None without weights. An unlisted node gets 0.

        If the labels have times, `nodes` must ascend, and name each node once for each of its rows.
        """
        if self.weights is None:
            return None
        rows = np.searchsorted(self.nodes, nodes)
        if self.times is not None:
            rows += np.arange(len(nodes)) - np.searchsorted(nodes, nodes)
        rows = rows.clip(max=len(self.nodes) - 1)
        return np.where(self.nodes[rows] == nodes, self.weights[rows], np.float32(0))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.nodes.tobytes() + self.splits.tobytes())
        digest.update(b"" if self.times is None else self.times.tobytes())
        digest.update(b"" if self.weights is None else b"weights" + self.weights.tobytes())
        for start in range(0, len(self.labels), 1 << 20):
            digest.update(repr(self.labels[start : start + (1 << 20)].to_pylist()).encode())
        return digest.hexdigest()[:20]

    def renumbered(self, numbers: np.ndarray) -> "GivenLabels":
        order = numbers[self.nodes].argsort(kind="stable")
        times = None if self.times is None else self.times[order]
        return replace(
            self,
            nodes=numbers[self.nodes][order],
            labels=self.labels.take(order),
            splits=self.splits[order],
            times=times,
            weights=None if self.weights is None else self.weights[order],
        )


@dataclass(frozen=True)
class QueryLabels:
    """Which of a query's examples are wanted. `given_labels` computes them."""

    fingerprint: str  # the query's text
    every: float | None = None
    at: tuple[float, ...] | None = None  # if given, the only times of examples; all are in the test split
    split_times: tuple[float, float] | None = None


@dataclass(frozen=True)
class Target:
    """What is predicted: a node type or a relation, and where its labels and splits come from."""

    node_type: int = 0  # for a task on edges, the type of the relation's sources
    relation: int = 0
    labels: GivenLabels | QueryLabels | None = None
    # The times at which `val` and `test` begin; if given, stored splits are ignored.
    split_times: tuple[float, float] | None = None
    held_out_up_to: int | None = None  # a held-out node whose id has a larger hash counts as unlabelled
    query: Query | None = None

    def key_for(self, view: "View") -> tuple[object, ...]:
        """The fields that decide what this view hides, as a part of a shard's key."""
        node_key = self.node_type, self.labels and self.labels.fingerprint, self.held_out_up_to
        edge_key = self.relation, view.hides_held_out_edges and self.split_times
        hides_edges = view.hides_held_out_edges or view.hides_false_links
        return node_key if view.hides_held_out_nodes else False, edge_key if hides_edges else False


class TargetedGraph(StoredGraph):
    """A stored graph, together with what is predicted in it."""

    def __init__(self, stored: StoredGraph, target: Target | None = None) -> None:
        self.__dict__.update(stored.__dict__)  # shares its open files and its cached look-ups
        self.target = target or Target()

    def with_target(self, **changes: Any) -> "TargetedGraph":
        """The same graph, with some fields of its `Target` replaced."""
        return TargetedGraph(self, replace(self.target, **changes))

    @property
    def target_type(self) -> NodeType:
        return self.manifest.node_types[self.target.node_type]

    @property
    def target_relation(self) -> Relation:
        return self.manifest.relations[self.target.relation]

    @property
    def target_edge_type(self) -> int:
        """The edge type that has the target relation's edges in the direction that the table gave."""
        return self.manifest.metagraph.edge_types_of(self.target.relation)[0]


@dataclass(frozen=True)
class View:
    """`View()` is the whole stored graph. Each field takes something away.

    "Held out" means in the validation or test split, whether a column or the ids' hashes set it. What is
    hidden sends no message, adds to no degree and enters no feature statistic. A hidden node keeps its
    number, but no edge leads to it.
    """

    hides_held_out_nodes: bool = False
    """Hides the target type's held-out nodes, with their edges. Nodes without a split stay visible."""
    hides_held_out_graphs: bool = False
    """Hides all nodes of the held-out graphs."""
    hides_held_out_edges: bool = False
    """Hides the target relation's held-out edges, in both directions."""
    hides_false_links: bool = False
    """Hides the edges whose label is 0 or false."""
    until: float | None = None
    """Hides the nodes and edges that came later.

    Only the fitting of encoders and inputs uses this. In a batch, each example's own time hides its future.
    """

    hides_simultaneous_edges: bool = False
    """An example sees only the edges that came strictly before its time."""

    muted_edges: Callable[[Any, Any], Any] | None = None
    """Given the sources and destinations of target edges, returns a mask of the muted ones. They add to
    degrees, but they send no message: they count as not drawn.
    Link prediction mutes the edges that an epoch predicts."""
    epoch_seed: int | None = field(default=None, compare=False, repr=False)
    """The epoch's seed, which picks the nodes whose known labels and id embeddings are withheld."""

    @property
    def hides_nodes(self) -> bool:
        return self.hides_held_out_nodes or self.hides_held_out_graphs

    def default_time(self, latest: float) -> float:
        """A prediction's default time: the earliest time at which it sees all rows up to `latest`."""
        return math.nextafter(latest, math.inf) if self.hides_simultaneous_edges else latest

    def with_all_nodes(self) -> "View":
        return replace(self, hides_held_out_nodes=False, hides_held_out_graphs=False)
