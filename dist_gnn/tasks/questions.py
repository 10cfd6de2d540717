"""What a user asks a model about: new nodes or graphs, stored nodes, or pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.graph.extended import Additions
from dist_gnn.graph.graph import Graph
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.named import Named, by_name
from dist_gnn.tables.source import Source
from dist_gnn.tables.times import one_time
from dist_gnn.tasks.examples import KeyedExamples
from dist_gnn.tasks.new_rows import NewRows, RowReader


class Output(NamedTuple):
    """What is wanted beside, or instead of, the task's predictions."""

    embeddings: bool = False
    top: int | None = None
    at: float | None = None
    since: int | None = None  # a version of the graph

    @property
    def is_of_nodes(self) -> bool:
        return self.embeddings or self.top is not None

    @classmethod
    def of(cls, stored: StoredGraph, embeddings: bool, top: int | None, at: Any) -> "Output":
        return cls(embeddings, top, None if at is None else one_time(at, stored.manifest.time, "--at"))


@dataclass(frozen=True)
class Inputs:
    """The tables and flags that `predict` was given."""

    nodes: Named
    edges: Named
    ids: Source | None = None
    pairs: Source | None = None
    output: Output = Output()  # noqa: RUF009

    @property
    def tables(self) -> list[Source]:
        return [*(table for _, table in (*self.nodes, *self.edges)), self.ids, self.pairs]

    def new_rows(self, reader: RowReader, role: str | None = None) -> NewRows:
        if (
            self.edges
            and not self.nodes
            and not any(each.adds_unknown for each in reader.manifest.node_types)
        ):
            raise UserError("--edges holds the edges of new nodes, so it needs --nodes too.")
        return NewRows(reader, self.nodes, self.edges, role, self.output.at)


@dataclass(frozen=True)
class Question:
    asked: KeyedExamples
    additions: Additions | None = None  # new nodes and their edges
    warnings: Sequence[str] = ()

    def extend(self, graph: Graph) -> Graph:
        return graph if self.additions is None else self.additions.on(graph)


class Unit:
    """What a row of predictions stands for: a node, an edge or a graph."""

    name: ClassVar[str]  # in the plural
    node_roles: ClassVar[tuple[str, ...]] = ("id",)  # the columns that new nodes need besides features

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        """All that belong to these nodes, in stored order. Their keys may be left out unless `keyed`."""
        raise NotImplementedError

    def bare_relation(self, stored: StoredGraph) -> int | None:
        """The one that a table of edges is for, if it does not say."""
        return stored.manifest.only_relation

    def inputs(
        self,
        stored: StoredGraph,
        nodes: Any,
        edges: Any,
        ids: Any = None,
        pairs: Any = None,
        output: Output = Output(),  # noqa: B008
    ) -> Inputs:
        """From the arguments of `predict`."""
        manifest = stored.manifest
        if isinstance(ids, list | tuple | range) or getattr(ids, "ndim", None) == 1:
            ids = {"id": pa.array(ids)}
        return Inputs(
            by_name(nodes, "--nodes", manifest.type_names, stored.target.node_type),
            by_name(edges, "--edges", manifest.relation_names, self.bare_relation(stored)),
            ids,
            pairs,
            output,
        )

    def read(self, inputs: Inputs, rows: RowReader, task: str) -> Question | None:
        """None if no table is given, which asks about everything stored. `task` is for messages."""
        raise NotImplementedError

    def refuse_ids(self, inputs: Inputs, task: str) -> None:
        if inputs.ids is not None or inputs.output.embeddings:
            raise UserError(
                f"--ids and --embeddings are for tasks on nodes, but {task} predicts {self.name}."
            )

    def refuse_pairs(self, inputs: Inputs, task: str) -> None:
        if inputs.pairs is not None:
            raise UserError(f"--pairs is for tasks on edges, but {task} predicts {self.name}.")
