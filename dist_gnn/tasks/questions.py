"""What a user asks a model about: new nodes or graphs, stored nodes, or pairs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from dist_gnn.errors import UserError
from dist_gnn.graph.extended import Additions, ExtendedGraph
from dist_gnn.graph.interface import Graph
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.source import Source
from dist_gnn.tasks.examples import KeyedExamples
from dist_gnn.tasks.new_rows import RowReader


@dataclass(frozen=True)
class Inputs:
    """The tables and flags that `predict` was given."""

    nodes: Source | None = None
    edges: Source | None = None
    ids: Source | None = None
    pairs: Source | None = None
    embeddings: bool = False

    def refuse_lone_edges(self) -> None:
        if self.edges is not None and self.nodes is None:
            raise UserError("--edges holds the edges of new nodes, so it needs --nodes too.")


@dataclass(frozen=True)
class Question:
    asked: KeyedExamples
    additions: Additions | None = None  # new nodes and their edges

    def extend(self, graph: Graph) -> Graph:
        return graph if self.additions is None else ExtendedGraph(graph, self.additions)


class Unit:
    """What a row of predictions stands for: a node, an edge or a graph."""

    name: ClassVar[str]  # in the plural
    node_roles: ClassVar[tuple[str, ...]] = ("id",)  # the columns that new nodes need besides features

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        """All that belong to these nodes, in stored order. Their keys may be left out unless `keyed`."""
        raise NotImplementedError

    def read(self, inputs: Inputs, rows: RowReader, task: str) -> Question | None:
        """None if no table is given, which asks about everything stored. `task` is for messages."""
        raise NotImplementedError

    def refuse_ids(self, inputs: Inputs, task: str) -> None:
        if inputs.ids is not None or inputs.embeddings:
            raise UserError(
                f"--ids and --embeddings are for tasks on nodes, but {task} predicts {self.name}."
            )

    def refuse_pairs(self, inputs: Inputs, task: str) -> None:
        if inputs.pairs is not None:
            raise UserError(f"--pairs is for tasks on edges, but {task} predicts {self.name}.")
