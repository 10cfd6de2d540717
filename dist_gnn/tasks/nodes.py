"""A class, several classes or a number for each node. The model's last layer gives it."""

from collections.abc import Iterator

import pyarrow as pa
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.view import View
from dist_gnn.tables.source import Source
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.new_rows import NewNodes, RowReader
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.questions import Inputs, Question, Unit
from dist_gnn.tasks.task import Task


def _about(new: NewNodes) -> Question:
    return Question(KeyedExamples.asked(Examples.of(new.nodes), new.column, id=new.keys), new.additions)


class Nodes(Unit):
    name = "nodes"

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        key_names = ["id"] if keyed else []
        for rows in stored.scan("nodes", ["label", "split", *key_names], nodes):
            examples = Examples.of(rows["node"].to_numpy())
            keys: dict[str, pa.Array] = {name: rows[name] for name in key_names}
            yield KeyedExamples(examples, keys, rows["label"], split_codes(rows["split"]))

    def read(self, inputs: Inputs, rows: RowReader, task: str) -> Question | None:
        inputs.refuse_lone_edges()
        if inputs.nodes is not None and inputs.ids is not None:
            raise UserError("--ids predicts stored nodes and --nodes new ones. Give only one of them.")
        self.refuse_pairs(inputs, task)
        if inputs.nodes is not None:
            return _about(rows.new_nodes(inputs.nodes, inputs.edges))
        if inputs.ids is not None:
            keys, nodes = rows.stored_nodes(inputs.ids)
            return Question(KeyedExamples.asked(Examples.of(nodes), id=keys))
        return None


class NodeTask(Task):
    unit = Nodes()

    @property
    def width(self) -> int:
        return self.objective.width

    @property
    def training_view(self) -> View:
        return View(hides_held_out_nodes=self.config.train.inductive)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return z

    def read_labelled(self, nodes: Source | None, edges: Source | None, rows: RowReader) -> Question | None:
        Inputs(nodes, edges).refuse_lone_edges()
        return None if nodes is None else _about(rows.new_nodes(nodes, edges, "label"))


class NodeClassification(NodeTask):
    objective_type = Classes


class NodeRegression(NodeTask):
    objective_type = Numbers
