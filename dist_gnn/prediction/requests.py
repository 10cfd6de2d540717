"""Reading a request: for new nodes or graphs, stored nodes, pairs, or everything that is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.queries.query import MAX_TOP
from dist_gnn.loader.examples.queries.times import lag_warnings
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.overlay import Additions
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import EdgeSource
from dist_gnn.models import layer_type
from dist_gnn.prediction.drift.ranges import Ranges
from dist_gnn.prediction.new_rows import NewRows
from dist_gnn.prediction.request_times import far_time_warnings, timed_examples
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.times import latest_time
from dist_gnn.store.updates.delta import row_reader
from dist_gnn.tables.cells.labels import later_labels
from dist_gnn.tables.cells.times import one_time
from dist_gnn.tables.cells.values import as_integers
from dist_gnn.tables.named import Named, by_name, edges_by_name
from dist_gnn.tables.rows import LabelText, joined
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tables.source import Source, Table
from dist_gnn.tasks import task_type


@dataclass(frozen=True)
class RawRequest:
    """The arguments of `predict`, as the user gave them."""

    nodes: Any = None
    edges: Any = None
    ids: Any = None
    pairs: Any = None
    embeddings: bool = False
    top: int | None = None
    at: Any = None
    since: int | None = None  # a version of the graph
    approximate: bool = False
    changed: Any = None


@dataclass(frozen=True)
class Request:
    """A request that has been read and checked."""

    keyed: KeyedExamples | None = None  # the examples with their keys; None for all stored examples
    additions: Additions | None = None
    embeddings: bool = False
    top: int | None = None
    at: float | None = None
    since: int | None = None
    is_approximate: bool = False
    warnings: Sequence[str] = ()
    with_times: bool = False  # whether the answer has each prediction's `time`, in a graph with time


def _id_table(ids: Any) -> Source:
    """`ids` as a table. It may be one already, or a list, an array or a tensor."""
    if isinstance(ids, torch.Tensor):
        ids = ids.tolist()
    if isinstance(ids, list | tuple) and ids:
        items = [item.tolist() if isinstance(item, torch.Tensor) else item for item in ids]
        return [item if isinstance(item, dict) else {"id": item} for item in items]
    if isinstance(ids, list | tuple | range) or getattr(ids, "ndim", None) == 1:
        return {"id": pa.array(ids)}
    return ids


class RequestReader:
    """Reads the requests for one model and graph. It changes nothing, so threads may share it."""

    def __init__(
        self,
        model_spec: ModelSpec,
        spec: ShardSpec,
        view: View,
        edges: EdgeSource | None = None,
        ranges: Ranges | None = None,
    ) -> None:
        """`edges` are the graph's, if this process hosts it."""
        self._edges = edges
        self._ranges = ranges or Ranges(model_spec, None)
        self._spec = spec
        self._view = view
        self._rows = row_reader(spec.stored)
        self._is_tied_to_graph = layer_type(model_spec.config.model.name).tied_to_graph
        self._model_spec = model_spec
        self._stored = spec.stored
        self._task = task_type(model_spec.config.task)
        self._task_name = model_spec.config.task
        self._recommends = self._task.recommends

    def label_text(self, table: Table, name: str) -> LabelText:
        """How to read the labels of new nodes, so that they match the model's classes."""
        labels = self._model_spec.labels
        roles = self._stored.target_type.roles
        if labels.several or not any(isinstance(label, str) for label in labels.classes):
            return later_labels(table, name, roles, None, list)
        return later_labels(table, name, roles, pa.string(), lambda: list(map(str, labels.classes)))

    def tables(self, raw_request: RawRequest) -> tuple[Named, Named]:
        """The request's tables of nodes and of edges.

        Unnamed nodes belong to the node type that the model predicts. Unnamed edges belong to the relation
        that it predicts, or else to the graph's only relation.
        """
        manifest, target = self._stored.manifest, self._stored.target
        is_about_edges = self._recommends or self._task.unit.name == "edges"
        relation = target.relation if is_about_edges else manifest.only_relation
        return (
            by_name(raw_request.nodes, "--nodes", manifest.type_names, target.node_type),
            edges_by_name(raw_request.edges, "--edges", manifest, relation),
        )

    def changed(self, raw_request: RawRequest) -> Named:
        """The request's tables of changed rows. Unnamed ones belong to the type that the model predicts."""
        stored = self._stored
        return by_name(raw_request.changed, "--changed", stored.manifest.type_names, stored.target.node_type)

    def _unit(self, raw_request: RawRequest) -> str:
        """What the answer's rows are: nodes, edges or graphs. Refuses options that do not fit that unit."""
        unit, task = self._task.unit.name, self._task_name
        if raw_request.top is not None and not self._recommends:
            raise UserError(f"--top is for link_prediction and rankings, and this run's task is {task}.")
        if raw_request.approximate and raw_request.top is None:
            raise UserError("--approximate only speeds up --top. Add --top, or leave out --approximate.")
        if self._recommends and (raw_request.embeddings or raw_request.top is not None):
            if raw_request.pairs is not None or (raw_request.top is not None and raw_request.embeddings):
                raise UserError("Give one of --pairs, --top and --embeddings at a time.")
            if raw_request.top is not None and not 1 <= raw_request.top <= MAX_TOP:
                raise UserError(f"--top is {raw_request.top}. Give a number from 1 to {MAX_TOP}.")
            return "nodes"
        if unit != "nodes" and (raw_request.ids is not None or raw_request.embeddings):
            raise UserError(f"--ids and --embeddings are for tasks on nodes, but {task} predicts {unit}.")
        if unit != "edges" and raw_request.pairs is not None:
            raise UserError(f"--pairs is for tasks on edges, but {task} predicts {unit}.")
        return unit

    def read(self, raw_request: RawRequest) -> Request:
        """Check a request, and read its tables."""
        if raw_request.top is None and raw_request.pairs is None and not raw_request.embeddings:
            raw_request = replace(raw_request, top=self._model_spec.labels.top)
        unit = self._unit(raw_request)
        nodes, edges = self.tables(raw_request)
        at = None if raw_request.at is None else one_time(raw_request.at, self._stored.manifest, "--at")
        changed = self.changed(raw_request)
        has_tables = any(
            table is not None
            for table in (
                raw_request.nodes,
                raw_request.edges,
                raw_request.ids,
                raw_request.pairs,
                changed or None,
            )
        )
        if raw_request.since is not None:
            self._stored.manifest_at(raw_request.since)  # refuses a version that the graph lacks
            if has_tables:
                raise UserError(
                    "--since selects the stored examples that updates affected, so it takes no tables. "
                    "Leave out --nodes, --edges, --changed, --ids and --pairs."
                )
        if not has_tables:
            request = self._about_everything(at)
        elif unit == "nodes":
            may_add = any(node_type.adds_unknown for node_type in self._stored.manifest.node_types)
            if not (nodes or raw_request.ids is not None or (edges and may_add)):
                raise UserError("Give new rows to predict in --nodes, or the ids of stored nodes in --ids.")
            request = self._about_nodes(self._new_rows(nodes, edges, changed), raw_request, at)
        elif unit == "graphs":
            request = self._about_graphs(self._new_rows(nodes, edges, changed, "graph"), at)
        else:
            request = self._about_pairs(nodes, edges, changed, raw_request.pairs, at)
        return replace(
            request,
            embeddings=raw_request.embeddings,
            top=raw_request.top,
            at=at,
            since=raw_request.since,
            is_approximate=raw_request.approximate,
        )

    def read_labelled(self, raw_request: RawRequest) -> Request:
        """Read a request for new nodes with their labels, as `evaluate` takes it."""
        nodes, edges = self.tables(raw_request)
        if raw_request.nodes is None and raw_request.edges is None:
            return Request()
        if not nodes and self._task.takes_labels:
            raise UserError("--edges holds the edges of new nodes, so it needs --nodes too.")
        if not self._task.takes_labels:
            raise UserError(
                f"evaluate takes --nodes and --edges only for tasks on nodes, not for {self._task_name}. "
                "Partition a graph that includes the new rows, and give it as --graph."
            )
        new_rows = self._new_rows(nodes, edges, [], "label")
        keyed_examples = KeyedExamples.without_splits(
            Examples.from_columns(new_rows.target_nodes), new_rows.target_column("label")
        )
        request = self._resolved(new_rows, keyed_examples, None, new_rows.target_times, at_own_times=True)
        if request.additions is None:
            return request
        # Predictions need the hashes only in a graph with time, but an interval always does.
        return replace(request, additions=replace(request.additions, hashes=new_rows.key_hashes()))

    def _new_rows(self, nodes: Named, edges: Named, changed: Named, *target_roles: str) -> NewRows:
        """Read the tables of new rows. `target_roles` names further columns to read of the target type."""
        stored = self._stored
        if (nodes or edges) and self._is_tied_to_graph:
            raise UserError(
                "This model is built from the stored graph's eigenvectors, which new nodes and edges change. "
                "Train with model.name=chebnet instead."
            )
        node_rows = []
        for node_type, source in nodes:
            roles = target_roles if node_type == stored.target.node_type else ()
            node_rows.append((node_type, self._rows.nodes(node_type, source, roles, self.label_text)))
        edge_rows = [(relation, self._rows.edges(relation, source)) for relation, source in edges]
        changed_rows = [(of, self._rows.nodes(of, source, (), self.label_text)) for of, source in changed]
        inputs = list(self._model_spec.inputs.values())
        in_shard = self._may_be_stored if self._edges else None
        return NewRows(self._spec, inputs, node_rows, edge_rows, changed_rows, in_shard)

    def _may_be_stored(self, edge_type: int, pairs: np.ndarray, times: np.ndarray | None) -> bool:
        from dist_gnn.loader.what_if import may_be_stored

        assert self._edges
        return may_be_stored(self._edges, edge_type, pairs, times)

    def _resolved(
        self,
        new_rows: NewRows,
        keyed_examples: KeyedExamples,
        at: float | None,
        given_times: np.ndarray | None = None,
        at_own_times: bool = False,
    ) -> Request:
        """Join the new rows to the graph, and give the examples their times as `timed_examples` says."""
        new_rows.resolve()
        warnings = [*new_rows.delta.ids.warnings, *self._ranges.warnings(new_rows.given)]
        node_times = None
        if self._stored.manifest.time:
            node_times = new_rows.node_times()
            examples, time_warnings = timed_examples(
                new_rows, node_times, self._view, keyed_examples.examples, at, given_times, at_own_times
            )
            keyed_examples = replace(keyed_examples, examples=examples)
            warnings += time_warnings
        return Request(keyed_examples, new_rows.additions(node_times), warnings=warnings)

    def _about_everything(self, at: float | None) -> Request:
        stored = self._stored
        if at is not None:
            return Request(warnings=far_time_warnings(stored, np.array([at])))
        return Request(warnings=lag_warnings(stored, latest_time(stored)) if stored.manifest.time else [])

    def _about_nodes(self, new_rows: NewRows, raw_request: RawRequest, at: float | None) -> Request:
        """The examples are the target type's new rows, and then the stored nodes in `raw_request.ids`."""
        node_type, type_schema = self._stored.target.node_type, self._stored.target_type
        ids = new_rows.delta.ids
        query = self._stored.target.query
        at_own_times = not self._recommends and not (query and query.horizon)
        keys, nodes = new_rows.target_keys, new_rows.target_nodes
        times = new_rows.target_times if at_own_times else np.full(len(nodes), NO_TIME)
        time_column = {}
        if raw_request.ids is not None:
            rows = self._rows.examples(type_schema, _id_table(raw_request.ids), "id", with_times=at is None)
            stored_nodes = ids.find(node_type, rows.columns["id"])
            rows.refuse(
                "id", stored_nodes < 0, "is not in the graph. New nodes go in --nodes, with their features."
            )
            if "time" in rows.columns:
                if raw_request.top is not None:
                    raise UserError(
                        "--top ranks for all ids at one time, but --ids has a time column. "
                        "Drop the column, and give the time with --at."
                    )
                written = rows.as_written("time", self._stored.manifest.time == "number")
                time_column["time"] = pa.concat_arrays([pa.nulls(len(nodes), written.type), written])
                times = np.append(times, rows.columns["time"])
            keys = [*keys, new_rows.typed_keys(node_type, rows.columns["id"])]
            nodes = np.append(nodes, stored_nodes)
        elif not keys and not type_schema.has_table:  # the new nodes are those that the edges name
            keys, nodes = [new_rows.typed_keys(node_type, ids.new_keys(node_type))], ids.new[node_type]
        if not keys:
            raise UserError(
                f"The model predicts {type_schema.name!r}. "
                "Give new rows of this type in --nodes, or the ids of stored nodes in --ids."
            )
        times = np.append(times, np.full(len(nodes) - len(times), NO_TIME))
        keyed_examples = KeyedExamples.without_splits(
            Examples.from_columns(nodes), id=joined(keys), **time_column
        )
        return self._resolved(new_rows, keyed_examples, at, times, at_own_times)

    def _about_pairs(
        self, nodes: Named, edges: Named, changed: Named, pairs: Source | None, at: float | None
    ) -> Request:
        manifest, relation = self._stored.manifest, self._stored.target.relation
        if not nodes and pairs is None and [number for number, _ in edges] == [relation]:
            pairs = edges.pop()[1]  # --edges alone means the pairs to score
        if pairs is None:
            raise UserError(
                f"{self._task_name} predicts edges. Give them in --pairs, a table of src and dst."
            )
        new_rows = self._new_rows(nodes, edges, changed)
        encoder = self._model_spec.pair_encoder
        rows = self._rows.examples(self._stored.target_relation, pairs, "pair", at is None, bool(encoder))
        ends, keys = [], {}
        for end, node_type in zip(("src", "dst"), manifest.ends(relation), strict=True):
            may_add = not manifest.node_types[node_type].has_table
            ends.append(new_rows.delta.ids.named(node_type, rows, end, may_add, may_drop=False))
            keys[end] = new_rows.keys_as_written(rows, end, node_type)
        examples = Examples.from_columns(*ends)
        if encoder:
            for feature in encoder.features:
                rows.table.require(feature.name)
            examples = replace(examples, features=shared(encoder.encode(pa.record_batch(rows.columns))))
            new_rows.given["edges"].append((relation, rows))
        times = None
        if "time" in rows.columns:
            keys["time"] = rows.as_written("time", manifest.time == "number")
            times = rows.columns["time"].to_numpy()
        return self._resolved(new_rows, KeyedExamples.without_splits(examples, **keys), at, times)

    def _about_graphs(self, new_rows: NewRows, at: float | None) -> Request:
        names = new_rows.target_column("graph")
        if names.null_count:
            raise UserError("Some new nodes have an empty 'graph'. Say which graph each belongs to.")
        encoded = names.dictionary_encode()
        graphs = torch.tensor(encoded.indices.to_numpy())
        examples = Examples.ragged(
            shared(new_rows.target_nodes)[graphs.argsort(stable=True)], graphs.bincount()
        )
        numbers = as_integers(encoded.dictionary)
        keys = encoded.dictionary if numbers.null_count else numbers
        return self._resolved(new_rows, KeyedExamples.without_splits(examples, id=keys), at)
