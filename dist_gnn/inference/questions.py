"""What a user asks a model about: new nodes or graphs, stored nodes, or pairs."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.extended import Additions, ExtendedGraph
from dist_gnn.graph.interface import Graph
from dist_gnn.inference.new_nodes import NewNodes, RowReader
from dist_gnn.models import layer_type
from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import ShardSpec
from dist_gnn.tables.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tables.source import Source
from dist_gnn.tables.values import as_integers
from dist_gnn.tasks import task_type
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.nodes import NodeTask
from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class Question:
    subjects: KeyedExamples
    additions: Additions | None

    def extend(self, graph: Graph) -> Graph:
        return graph if self.additions is None else ExtendedGraph(graph, self.additions)

    def share(self, worker: Worker) -> KeyedExamples:
        rows = worker.span(len(self.subjects.examples))
        return self.subjects[rows.start : rows.stop]


@dataclass(frozen=True)
class Column:
    """One that new rows have."""

    names: tuple[str, ...]  # any will do
    is_number: bool = False
    default: float | None = None  # if it may be left out


class QuestionReader:
    def __init__(self, model_spec: ModelSpec, spec: ShardSpec) -> None:
        self._model_spec, self._spec, self._index = model_spec, spec, KeyIndex(spec.stored, Scratch())
        self._task = task_type(model_spec.config.task)

    def columns(self) -> dict[str, list[Column]]:
        """Those that are read from new `nodes`, `edges` and `pairs`. The ids come first."""
        manifest = self._spec.stored.manifest
        names = manifest.node_roles.names | manifest.edge_roles.names

        def having(role: str) -> tuple[str, ...]:
            own = names.get(role, role)
            return (role,) if own in (ROW_NUMBER, SAVED_INDEX) else (own, role)

        nodes = [Column(having("id"))]
        nodes += [Column((each.name,), each.kind == "number") for each in self._model_spec.encoder.features]
        nodes += [Column(having("graph"))] if self._task.unit == "graphs" else []
        ends, features = [Column(having("src")), Column(having("dst"))], [Column(("features",))]
        edges = [*ends, Column(having("weight"), True, 1), *(features if self._spec.edge_width else [])]
        pairs = [*ends, *(features if self._model_spec.edge_width and self._task.reads_edges else [])]
        return {"nodes": nodes, "edges": edges, "pairs": pairs}

    def read(
        self,
        nodes: Source | None = None,
        edges: Source | None = None,
        ids: Source | None = None,
        pairs: Source | None = None,
        *,
        labelled: bool = False,
        embeddings: bool = False,
    ) -> Question | None:
        """None if nothing is given, which asks about everything stored."""
        if self._task.unit == "edges" and nodes is None and pairs is None:
            edges, pairs = None, edges
        self._check(
            nodes is not None, edges is not None, ids is not None, pairs is not None, labelled, embeddings
        )
        rows = RowReader(self._spec, self._index, self._model_spec.encoder)
        role = "label" if labelled else "graph" if self._task.unit == "graphs" else None
        new = None if nodes is None else rows.new_nodes(nodes, edges, role)
        if pairs is not None:
            found = rows.pairs(pairs, new, self._model_spec.edge_width * self._task.reads_edges)
            examples = replace(Examples.of(*found.ends), features=torch.from_numpy(found.features))
            return Question(KeyedExamples.asked(examples, None, **found.keys), new.additions if new else None)
        if ids is not None:
            keys, numbers = rows.stored_nodes(ids)
            return Question(KeyedExamples.asked(Examples.of(numbers), id=keys), None)
        return Question(self._new_subjects(new), new.additions) if new else None

    def _new_subjects(self, new: NewNodes) -> KeyedExamples:
        first = self._spec.stored.manifest.nodes
        if self._task.unit == "nodes":
            return KeyedExamples.asked(Examples.of(first + np.arange(len(new.keys))), new.column, id=new.keys)
        assert new.column is not None
        if new.column.null_count:
            raise UserError("Some new nodes have an empty 'graph'. Say which graph each belongs to.")
        encoded = new.column.dictionary_encode()
        graphs, keys = torch.tensor(encoded.indices.to_numpy()), encoded.dictionary
        examples = Examples.ragged(first + graphs.argsort(stable=True), torch.bincount(graphs))
        return KeyedExamples.asked(examples, id=keys if as_integers(keys).null_count else as_integers(keys))

    def _check(
        self, nodes: bool, edges: bool, ids: bool, pairs: bool, labelled: bool, embeddings: bool
    ) -> None:
        unit, task = self._task.unit, self._model_spec.config.task
        refusals = {
            "--edges holds the edges of new nodes, so it needs --nodes too.": edges and not nodes,
            "--ids predicts stored nodes and --nodes new ones. Give only one of them.": nodes and ids,
            f"Only nodes can be back-tested. For {task}, partition the later rows and give --graph.": (
                labelled and (nodes or pairs) and not issubclass(self._task, NodeTask)
            ),
            f"--ids and --embeddings are for tasks on nodes, but {task} predicts {unit}.": (ids or embeddings)
            and unit != "nodes",
            f"--pairs is for tasks on edges, but {task} predicts {unit}.": pairs and unit != "edges",
            f"{task} predicts edges. Say which with --pairs, a table of src and dst.": nodes
            and not pairs
            and unit == "edges",
            "This model is built from the stored graph's eigenvectors, which new nodes lack. Use chebnet.": (
                nodes and layer_type(self._model_spec.config.model.name).tied_to_graph
            ),
        }
        for message in (message for message, applies in refusals.items() if applies):
            raise UserError(message)
