"""What a user asks a model: about new nodes or graphs, stored nodes, pairs, or everything that is stored.

New rows go through the same reader and the same `Delta` as an update's, and are then laid over the graph.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.errors import UserError
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.queries.query import MAX_TOP, Events
from dist_gnn.loader.examples.queries.times import NewTimes, lag_warnings, query_time
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.inputs.clock import ByNode
from dist_gnn.loader.inputs.windows.sums import request_prefix_sums
from dist_gnn.loader.overlay import AddedEdges, Additions, added_arrays
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.models import layer_type
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.history import times_in
from dist_gnn.store.indexes.node_arrays import key_hashes, node_hashes, node_times
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE
from dist_gnn.store.times import latest_time, past_time_range, with_since
from dist_gnn.store.updates.delta import Delta, ReadFeatures, row_reader
from dist_gnn.tables.cells.labels import later_labels
from dist_gnn.tables.cells.times import known_at_times, one_time, time_text
from dist_gnn.tables.cells.values import as_integers
from dist_gnn.tables.named import Named, by_name, edges_by_name
from dist_gnn.tables.rows import LabelText, Rows, joined
from dist_gnn.tables.schema.definition import DAY, NO_TIME
from dist_gnn.tables.source import Source, Table
from dist_gnn.tasks import task_type
from dist_gnn.tasks.links import LinkPrediction

_SLACK = 0.01  # of the data's span: a prediction may lie so far outside it without a warning


@dataclass(frozen=True)
class Request:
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


@dataclass(frozen=True)
class Question:
    """A request that has been read and checked."""

    asked: KeyedExamples | None = None  # None stands for everything that is stored
    additions: Additions | None = None
    embeddings: bool = False
    top: int | None = None
    at: float | None = None
    since: int | None = None
    is_approximate: bool = False
    warnings: Sequence[str] = ()


class _NewRows:
    """One request's delta, and the times at which it asks."""

    def __init__(
        self, reader: "QuestionReader", nodes: Named, edges: Named, role: str | None, at: float | None
    ) -> None:
        """`role`, "label" or "graph", asks for that column of the target type too."""
        self._reader = reader
        self._stored = stored = reader.spec.stored
        self._at = at
        if (nodes or edges) and reader.is_tied_to_graph:
            raise UserError(
                "This model is built from the stored graph's eigenvectors, which new nodes lack. Use chebnet."
            )
        if edges and not nodes and not any(each.adds_unknown for each in stored.manifest.node_types):
            raise UserError("--edges holds the edges of new nodes, so it needs --nodes too.")
        target = stored.target.node_type
        roles = {target: [role]} if role else {}
        tables = [
            (of, reader.rows.nodes(of, source, roles.get(of, ()), reader.labels)) for of, source in nodes
        ]
        read = [number for number, encoder in enumerate(reader.spec.edge_encoders) if encoder]
        read += [stored.manifest.edge_types[own.edge_type].relation for own in reader.windows]
        self.delta = Delta(
            stored, read=ReadFeatures(read, [each.stored_names for each in reader.spec.encoders])
        )
        added = self.delta.add(
            tables, [(number, reader.rows.edges(number, source)) for number, source in edges]
        )
        self.keys = list[pa.Array]()  # these four are of the target type's rows
        self.nodes = NONE
        self.times = np.empty(0)  # a later version's differs from its node's
        self.column = [pa.array([], pa.string())] if role else []
        for (of, rows), (keys, own) in zip(tables, added, strict=True):
            if of == target:
                self.keys.append(keys if rows.is_numbered else self.written(rows, "id", of))
                self.nodes = np.append(self.nodes, own)
                self.times = np.append(self.times, rows.columns.get("time", np.full(len(own), NO_TIME)))
                if role and role not in rows.columns:
                    rows.table.require(role)
                self.column += [rows.columns[role]] if role else []

    def written(self, rows: Rows, role: str, node_type: int) -> pa.Array:
        return rows.as_written(role, self.delta.ids.types[node_type].key_type == "integer")

    def _new_times(self, name: str, gap: float, types: Iterable[int]) -> np.ndarray:
        ids = self.delta.ids
        values = np.full(ids.size - ids.first_new, gap)
        for nodes, own in (self.delta.columns[of].get(name) for of in types):
            values[nodes - ids.first_new] = known_at_times(own)
        return values

    def _edges(self, times: ByNode | None) -> list[tuple[int, pa.RecordBatch]]:
        """The new edges of each edge type, with the stored columns."""
        found = []
        for relation, change in self.delta.changes.items():
            others = dict(zip(change.after.schema.names[1:], change.after.columns[1:], strict=True))
            ends = [change.ends >> 32, change.ends & LOW_HALF]
            for of in self._stored.manifest.metagraph.edge_types_of(relation):
                rows = pa.record_batch({"dst": ends[0], "src": ends[1]} | others)
                found.append((of, rows if times is None else with_since(rows, times)))
                ends.reverse()
        return found

    def _read_times(self, times: ByNode) -> NewTimes:
        """The new times of the tables that the query reads."""
        query, delta = self._stored.target.query, self.delta
        if query is None:
            return {}
        changed = [times[delta.ids.new[query.entity]]]
        for of, own in enumerate(delta.ids.types):
            guards = (
                known_at_times(delta.columns[of].get(each.stored_name)[1])
                for each in own.roles.known_at_columns
            )
            changed += [each[each < np.inf] for each in guards]
            changed += (
                [each for _, each in times_in(delta.versions[of], own.roles)] if of in delta.versions else []
            )
        found: dict[Events | None, list[np.ndarray]] = {None: changed}
        edges = dict(self._edges(times))
        for events in query.events:
            rows = edges.get(self._stored.manifest.metagraph.edge_types_of(events.relation)[0])
            if rows is not None and events.node_type is not None:
                found[events] = [times[rows["src"].to_numpy()]]
            elif rows is not None:
                found[events] = [rows["time" if "time" in rows.schema.names else "since"].to_numpy()]
        return found

    def _additions(self, times: ByNode | None) -> Additions:
        ids = self.delta.ids
        spec = self._reader.spec
        count = ids.size - ids.first_new
        types, index, hashes = np.zeros(count, np.int8), np.zeros(count, np.int32), np.zeros(count, np.int64)
        tables = []
        for of, (encoder, nodes) in enumerate(zip(spec.encoders, ids.new, strict=True)):
            places = np.sort(nodes) - ids.first_new
            types[places], index[places] = of, np.arange(len(places))
            encoded = encoder.blank(0)
            if len(nodes):
                columns = {name: self.delta.columns[of].get(name)[1] for name in encoder.stored_names}
                encoded = encoder.encode(pa.record_batch(columns or {"node": nodes}))
            tables.append(shared(encoded))
            if times is not None and len(nodes):  # those that the keys would have if they were stored
                typed = ids.typed(of, ids.new_keys(of))
                hashes[nodes - ids.first_new] = key_hashes(ids.new_keys(of) if typed.null_count else typed)
        all_hashes = None if times is None else ByNode(node_hashes(self._stored), hashes)
        edges = self._edges(times)
        arrays = added_arrays(spec, edges, all_hashes) | {"new_types": types}
        return Additions(
            TypedRows(tables, shared(types), shared(index)),
            [(ids.new_keys(of), nodes) for of, nodes in enumerate(ids.new)],
            AddedEdges(**{name: shared(array) for name, array in arrays.items()}),
            np.empty(0) if times is None else times.new,
            hashes,
            [
                [self._new_times(each.stored_name, np.inf, [of]) for each in own.roles.known_at_columns]
                for of, own in enumerate(ids.types)
            ],
            self.delta.versions,
            request_prefix_sums(self._reader.windows, self.delta, edges),
        )

    def question(
        self,
        examples: Examples,
        keys: dict[str, pa.Array],
        given: np.ndarray | None = None,
        has_own: bool = False,
        labels: pa.Array | None = None,
    ) -> Question:
        """Each example is asked at --at, or else at its `given` time, its node's own time, or the latest."""
        delta = self.delta
        delta.resolve()
        warnings = delta.ids.warnings
        of_nodes = None
        if self._stored.manifest.time:
            of_nodes = ByNode(
                node_times(self._stored), self._new_times("time", NO_TIME, range(len(delta.columns)))
            )
            new = list(delta.new_times())
            came = of_nodes[examples.nodes.numpy()]
            latest, read = latest_time(self._stored, new=new), self._read_times(of_nodes)
            rows = np.repeat(np.arange(len(examples)), examples.sizes.numpy())
            times = np.full(
                len(examples), self._reader.view.default_time(query_time(self._stored, latest, None, read))
            )
            np.maximum.at(times, rows, came)  # a stray is predicted once it exists
            for wish in (came if has_own else None, given, self._at):
                times = times if wish is None else np.where(wish > NO_TIME, wish, times)
            self._refuse_early(rows, times, came)
            warnings = [*warnings, *self._reader.warnings_about(times, new)]
            if self._at is None and (given is None or (given == NO_TIME).any()):
                warnings += lag_warnings(self._stored, latest, read)
            examples = examples.at(times)
        additions = self._additions(of_nodes) if delta.ids.size > delta.ids.first_new else None
        return Question(KeyedExamples.asked(examples, labels, **keys), additions, warnings=warnings)

    def _refuse_early(self, rows: np.ndarray, times: np.ndarray, came: np.ndarray) -> None:
        """`rows` has each node's example, and `came` its time."""
        if len(early := np.flatnonzero(came > times[rows])):
            row = rows[early[0]]
            asked, own = (
                time_text(time, self._stored.manifest.time) for time in (times[row], came[early[0]])
            )
            raise UserError(
                f"Prediction {row + 1} is asked for at {asked}, but its node exists only from {own}. "
                "Leave it out, or ask at a later time."
            )


class QuestionReader:
    """Reads the requests for one model and graph. It changes nothing, so threads may share it."""

    def __init__(self, model_spec: ModelSpec, spec: ShardSpec, view: View) -> None:
        self.spec = spec
        self.view = view
        self.windows = model_spec.windows
        self.rows = row_reader(spec.stored)
        self.is_tied_to_graph = layer_type(model_spec.config.model.name).tied_to_graph
        self._model_spec = model_spec
        self._stored = spec.stored
        self._task = task_type(model_spec.config.task)
        self._task_name = model_spec.config.task
        self._ranks = issubclass(self._task, LinkPrediction)

    def labels(self, table: Table, name: str) -> LabelText:
        labels = self._model_spec.labels
        roles = self._stored.target_type.roles
        if labels.several or not any(isinstance(each, str) for each in labels.classes):
            return later_labels(table, name, roles, None, list)
        return later_labels(table, name, roles, pa.string(), lambda: list(map(str, labels.classes)))

    def warnings_about(self, asked: np.ndarray, new: Sequence[np.ndarray] = ()) -> list[str]:
        """A model has seen nothing like a graph that has been silent for long, or that is still empty."""
        kind = self._stored.manifest.time
        first, last = past_time_range(self._stored, new=new)
        if not len(asked) or last == NO_TIME:
            return []
        slack = _SLACK * (last - first)
        slack = np.clip(slack, 2 * DAY, 31 * DAY) if kind == "date" else max(slack, 1)
        if asked.max() > last + slack:
            time, gap, side, end = asked.max(), asked.max() - last, "after the latest", last
        elif asked.min() < first - slack:
            time, gap, side, end = asked.min(), first - asked.min(), "before the first", first
        else:
            return []
        distance = f"{gap / DAY:,.0f} days" if kind == "date" else f"{gap:,g}"
        return [
            f"{time_text(time, kind)} is {distance} {side} row, at {time_text(end, kind)}. "
            "So far outside the data, a prediction is a guess."
        ]

    def tables(self, request: Request) -> tuple[Named, Named]:
        """The request's tables of nodes and of edges. A bare table is of the target."""
        manifest, target = self._stored.manifest, self._stored.target
        relation = (
            target.relation if self._ranks or self._task.unit.name == "edges" else manifest.only_relation
        )
        return (
            by_name(request.nodes, "--nodes", manifest.type_names, target.node_type),
            edges_by_name(request.edges, "--edges", manifest, relation),
        )

    def _unit(self, request: Request) -> str:
        """What the answer has a row for. Refuses options that do not go with it."""
        unit, task = self._task.unit.name, self._task_name
        if request.top is not None and not self._ranks:
            raise UserError(f"--top is for link_prediction and rankings, and this run's task is {task}.")
        if request.approximate and request.top is None:
            raise UserError("--approximate speeds up --top. Add that, or leave it out.")
        if self._ranks and (request.embeddings or request.top is not None):
            if request.pairs is not None or (request.top is not None and request.embeddings):
                raise UserError("Give one of --pairs, --top and --embeddings at a time.")
            if request.top is not None and not 1 <= request.top <= MAX_TOP:
                raise UserError(f"--top is {request.top}. Give a number from 1 to {MAX_TOP}.")
            return "nodes"
        if unit != "nodes" and (request.ids is not None or request.embeddings):
            raise UserError(f"--ids and --embeddings are for tasks on nodes, but {task} predicts {unit}.")
        if unit != "edges" and request.pairs is not None:
            raise UserError(f"--pairs is for tasks on edges, but {task} predicts {unit}.")
        return unit

    def read(self, request: Request) -> Question:
        if request.top is None and request.pairs is None and not request.embeddings:
            request = replace(request, top=self._model_spec.labels.top)
        unit = self._unit(request)
        nodes, edges = self.tables(request)
        at = None if request.at is None else one_time(request.at, self._stored.manifest, "--at")
        has_tables = any(
            each is not None for each in (request.nodes, request.edges, request.ids, request.pairs)
        )
        if request.since is not None:
            self._stored.manifest_at(request.since)
            if has_tables:
                raise UserError(
                    "--since chooses among what is stored. Leave out --nodes, --edges, --ids and --pairs."
                )
        if not has_tables and at is not None:
            question = Question(warnings=self.warnings_about(np.array([at])))
        elif not has_tables:
            stored = self._stored
            question = Question(
                warnings=lag_warnings(stored, latest_time(stored)) if stored.manifest.time else []
            )
        elif unit == "nodes":
            question = self._about_nodes(_NewRows(self, nodes, edges, None, at), request)
        elif unit == "graphs":
            question = self._about_graphs(_NewRows(self, nodes, edges, "graph", at))
        else:
            pairs = request.pairs
            if not nodes and pairs is None and [of for of, _ in edges] == [self._stored.target.relation]:
                pairs = edges.pop()[1]  # --edges alone means the pairs to score
            if pairs is None:
                raise UserError(
                    f"{self._task_name} predicts edges. Say which with --pairs, a table of src and dst."
                )
            question = self._about_pairs(_NewRows(self, nodes, edges, None, at), pairs, at is None)
        return replace(
            question,
            embeddings=request.embeddings,
            top=request.top,
            at=at,
            since=request.since,
            is_approximate=request.approximate,
        )

    def read_labelled(self, request: Request) -> Question:
        """New nodes with their labels, for `evaluate`."""
        nodes, edges = self.tables(request)
        if request.nodes is None and request.edges is None:
            return Question()
        if not self._task.takes_labels:
            raise UserError(
                f"Only nodes can be back-tested. For {self._task_name}, "
                "partition the later rows and give --graph."
            )
        new = _NewRows(self, nodes, edges, "label", None)
        return new.question(
            Examples.from_columns(new.nodes), {}, new.times, has_own=True, labels=pa.concat_arrays(new.column)
        )

    def _about_nodes(self, new: _NewRows, request: Request) -> Question:
        """The target type's new rows, and then `ids`."""
        of, own = self._stored.target.node_type, self._stored.target_type
        ids = new.delta.ids
        keys, nodes = new.keys, new.nodes
        query = self._stored.target.query
        has_own = not self._ranks and not (query and query.horizon)
        columns, times = {}, new.times if has_own else np.full(len(nodes), NO_TIME)
        if (source := request.ids) is not None:
            source = source.tolist() if isinstance(source, torch.Tensor) else source
            if isinstance(source, list | tuple) and source:
                source = [each.tolist() if isinstance(each, torch.Tensor) else each for each in source]
                source = [each if isinstance(each, dict) else {"id": each} for each in source]
            elif isinstance(source, list | tuple | range) or getattr(source, "ndim", None) == 1:
                source = {"id": pa.array(source)}
            rows = self.rows.examples(own, source, "id", with_times=request.at is None)
            found = ids.find(of, rows.columns["id"])
            rows.refuse("id", found < 0, "is not in the graph. New nodes go in --nodes, with their features.")
            if "time" in rows.columns:
                if request.top is not None:
                    raise UserError(
                        "--top ranks at one time for all. Give it with --at, and drop the ids' times."
                    )
                written = rows.as_written("time", self._stored.manifest.time == "number")
                columns["time"] = pa.concat_arrays([pa.nulls(len(nodes), written.type), written])
                times = np.append(times, rows.columns["time"])
            typed = ids.typed(of, rows.columns["id"])
            keys, nodes = [*keys, rows.columns["id"] if typed.null_count else typed], np.append(nodes, found)
        elif not keys and not own.has_table:  # the new nodes that edges name
            typed = ids.typed(of, ids.new_keys(of))
            keys, nodes = [ids.new_keys(of) if typed.null_count else typed], ids.new[of]
        if not keys:
            raise UserError(
                f"The model predicts {own.name!r}. Give new rows of it in --nodes, or stored --ids."
            )
        return new.question(
            Examples.from_columns(nodes),
            {"id": joined(keys)} | columns,
            np.append(times, np.full(len(nodes) - len(times), NO_TIME)),
            has_own,
        )

    def _about_pairs(self, new: _NewRows, source: Source, with_times: bool) -> Question:
        manifest = self._stored.manifest
        encoder = self._model_spec.pair_encoder
        rows = self.rows.examples(self._stored.target_relation, source, "pair", with_times, bool(encoder))
        types = dict(zip(("src", "dst"), manifest.ends(self._stored.target.relation), strict=True))
        examples = Examples.from_columns(
            *(
                new.delta.ids.named(of, rows, end, not manifest.node_types[of].has_table, may_drop=False)
                for end, of in types.items()
            )
        )
        if encoder:
            for feature in encoder.features:
                rows.table.require(feature.name)
            examples = replace(examples, features=shared(encoder.encode(pa.record_batch(rows.columns))))
        keys = {end: new.written(rows, end, of) for end, of in types.items()}
        if "time" not in rows.columns:
            return new.question(examples, keys)
        keys["time"] = rows.as_written("time", manifest.time == "number")
        return new.question(examples, keys, rows.columns["time"].to_numpy())

    def _about_graphs(self, new: _NewRows) -> Question:
        names = pa.concat_arrays(new.column)
        if names.null_count:
            raise UserError("Some new nodes have an empty 'graph'. Say which graph each belongs to.")
        encoded = names.dictionary_encode()
        graphs = torch.tensor(encoded.indices.to_numpy())
        examples = Examples.ragged(shared(new.nodes)[graphs.argsort(stable=True)], graphs.bincount())
        numbers = as_integers(encoded.dictionary)
        return new.question(examples, {"id": encoded.dictionary if numbers.null_count else numbers})
