"""The values whose distributions are compared. Training and prediction measure them with this same code."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.shard.spec import relation_columns
from dist_gnn.loader.sources import Neighbours
from dist_gnn.prediction.drift.histograms import Values
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tasks import task_type

log = logging.getLogger("dist_gnn")

DEGREE = "degree"
SCORES = "scores"

_MOST_EXAMPLES = 4000
_FEWEST_EXAMPLES = 500
_MOST_VALUES = 1 << 21
_NODES_PER_EXAMPLE = 4  # of large examples, such as whole graphs, only this many nodes are read on average
_NEIGHBOURS = Draw(2, repeatable=True)


def column_key(kind: str, table: int, name: str) -> str:
    """`kind` is `nodes` or `edges`, and `table` is the number of the node type or the relation."""
    return f"{kind}/{table}/{name}"


def sample_size(model_spec: ModelSpec) -> int:
    """How many examples are measured at most. Wide rows get fewer."""
    width = max(
        sum(encoder.width for encoder in model_spec.encoders.values()), len(model_spec.labels.classes)
    )
    return min(_MOST_EXAMPLES, max(_FEWEST_EXAMPLES, _MOST_VALUES // width))


def learns_links(model_spec: ModelSpec) -> bool:
    """Such a run has only columns to compare. Its degrees and scores depend on which pairs are asked for."""
    task = task_type(model_spec.config.task)
    return task.recommends or task.trains_on == "links"


def some_rows(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` rows, at random but always the same."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


@contextmanager
def never_failing() -> Iterator[None]:
    """Drift is only a remark on a model or a prediction, and must not cost the user either."""
    try:
        yield
    except Exception as error:
        log.warning("Drift could not be measured: %s", error)


@dataclass(frozen=True)
class Measured:
    """The values of some examples, by `column_key`, `DEGREE` or `SCORES`."""

    values: dict[str, Values] = field(default_factory=dict)
    examples: int = 0
    stored: int = 0  # the examples without a new node, which training may have fitted

    @staticmethod
    def join(pieces: Iterable["Measured"]) -> "Measured":
        by_key: dict[str, list[Values]] = {}
        examples = stored = 0
        for piece in pieces:
            examples, stored = examples + piece.examples, stored + piece.stored
            for key, values in piece.values.items():
                by_key.setdefault(key, []).append(values)
        joined = {key: Values(*map(np.concatenate, zip(*all_, strict=True))) for key, all_ in by_key.items()}
        return Measured(joined, examples, stored)


def score_numbers(columns: Mapping[str, pa.Array] | pa.Table, rows: np.ndarray) -> np.ndarray:
    """These rows of a table of predictions: each class's probability, or a regression's number."""
    names = columns.column_names if isinstance(columns, pa.Table) else columns
    column = columns["scores" if "scores" in names else "label"].take(rows)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    numbers = (column.flatten() if "scores" in names else column).to_numpy()
    return numbers.astype(np.float32).reshape(len(rows), -1)


def ends_of(examples: Examples) -> np.ndarray:
    """Each example's first and last node."""
    indptr = examples.indptr.numpy()
    return examples.nodes.numpy()[np.stack([indptr[:-1], indptr[1:] - 1], 1)].astype(np.int64)


def _columns(
    kind: str, table: int, encoder: Encoder, rows: np.ndarray, nodes: np.ndarray
) -> dict[str, Values]:
    """Encoded rows, divided into their columns. A column's flag for nulls is its last component."""
    values: dict[str, Values] = {}
    for column, places in encoder.places() if len(rows) else ():
        inputs = rows[:, places.start : places.stop]
        if column.feature.kind == "category":
            numbers = np.where(inputs.any(1), inputs.argmax(1), -1)[:, None]
        else:
            numbers = np.hstack(
                [inputs[:, : column.feature.width], inputs[:, len(places) - column.flags_gaps :]]
            )
        values[column_key(kind, table, column.feature.name)] = Values(numbers, nodes)
    return values


@dataclass(frozen=True)
class _Reached:
    """Nodes, each with a node of the example that led to it, and in a graph with time that example's time."""

    nodes: np.ndarray  # (rows, 2), as in `Values`
    times: torch.Tensor | None

    def __getitem__(self, rows: np.ndarray) -> "_Reached":
        return _Reached(self.nodes[rows], None if self.times is None else self.times[torch.from_numpy(rows)])

    def on(self, graph: Graph) -> tuple[Graph, torch.Tensor]:
        return graph.as_of(self.times), torch.from_numpy(self.nodes[:, 0].astype(np.int32)).to(graph.device)


def _node_columns(
    model_spec: ModelSpec, graph: Graph, reached: _Reached, node_types: Iterable[int]
) -> dict[str, Values]:
    types = graph.types(reached.on(graph)[1]).cpu().numpy()
    encoders = list(model_spec.encoders.values())
    values: dict[str, Values] = {}
    for node_type in node_types:
        rows = np.flatnonzero(types == node_type)
        if len(rows) and not encoders[node_type].is_constant:
            typed = reached[rows[some_rows(len(rows), 2 * sample_size(model_spec))]]
            at_times, nodes = typed.on(graph)
            features = at_times.features(node_type, nodes).cpu().numpy()
            values |= _columns("nodes", node_type, encoders[node_type], features, typed.nodes)
    return values


def _edge_columns(model_spec: ModelSpec, neighbours: Neighbours, nodes: np.ndarray) -> dict[str, Values]:
    if neighbours.features is None:
        return {}
    relations = np.zeros(len(nodes), int)
    if spans := neighbours.spans:
        by_edge_type = np.array([edge_type.relation for edge_type in model_spec.metagraph.edge_types])
        relations = by_edge_type[spans.edge_types.numpy()].repeat(spans.counts.numpy())
    encoders, features = model_spec.message_encoders, neighbours.features.numpy()
    values: dict[str, Values] = {}
    for relation, (encoder, places) in enumerate(zip(encoders, relation_columns(encoders), strict=True)):
        if encoder:
            rows = relations == relation
            values |= _columns(
                "edges", relation, encoder, features[rows, places.start : places.stop], nodes[rows]
            )
    return values


def measure(model_spec: ModelSpec, graph: Graph, examples: Examples) -> dict[str, Values]:
    """The columns and degrees of the examples' nodes.

    The columns of other node types, and of edges, are those of a few neighbours of each node. Degrees count
    all of a node's edges, even those that inductive training hides.
    """
    if not len(examples):
        return {}
    ends = ends_of(examples)
    nodes = np.stack([examples.nodes.numpy(), ends[:, 0].repeat(examples.sizes.numpy())], 1)
    most = max(_NODES_PER_EXAMPLE * len(examples), 100)
    own = _Reached(nodes, examples.node_times)[some_rows(len(nodes), most)]
    at_times, own_nodes = own.on(graph)
    own_types = set(graph.types(own_nodes).tolist())
    neighbours = at_times.neighbours(own_nodes, _NEIGHBOURS).to(torch.device("cpu"))
    owners = own[np.arange(len(own.nodes)).repeat(neighbours.counts.numpy())]
    others = _Reached(np.stack([neighbours.sources.numpy(), owners.nodes[:, 0]], 1), owners.times)

    values = _node_columns(model_spec, graph, own, sorted(own_types))
    if other_types := sorted(set(range(len(model_spec.encoders))) - own_types):
        values |= _node_columns(model_spec, graph, others, other_types)
    values |= _edge_columns(model_spec, neighbours, owners.nodes)
    if encoder := model_spec.pair_encoder:
        values |= _columns("edges", model_spec.target_relation, encoder, examples.features.numpy(), ends)
    if not learns_links(model_spec):
        values[DEGREE] = Values(neighbours.totals.float().numpy()[:, None], own.nodes)
    return values
