"""A class, several classes or a number for each node. The model's last layer gives it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.graph.extras import WITHHELD_TARGETS, chances
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import node_examples
from dist_gnn.store.target import View
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.new_rows import Listed, RowReader, joined_keys
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.questions import Inputs, Question, Unit
from dist_gnn.tasks.task import Task


class Nodes(Unit):
    name = "nodes"

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        key_names = ["id"] if keyed else []
        for rows, labels, splits, times in node_examples(stored, key_names, nodes):
            keys: dict[str, pa.Array] = {name: rows[name] for name in key_names}
            yield KeyedExamples(Examples.of(rows["node"].to_numpy()).at(times), keys, labels, splits)

    def read(self, inputs: Inputs, rows: RowReader, task: str, has_own_times: bool = True) -> Question | None:
        """The target type's new rows, and then `ids`."""
        self.refuse_pairs(inputs, task)
        if not inputs.nodes and not inputs.edges and inputs.ids is None:
            return None
        new = inputs.new_rows(rows)
        keys, nodes = new.of_target()
        target = rows.spec.stored.target_type
        listed = None
        if inputs.ids is not None or not (keys or target.has_table):
            listed = Listed(*new.named_targets()) if inputs.ids is None else new.ids(inputs.ids)
            keys = [*keys, listed.keys]
            nodes = np.append(nodes, listed.nodes)
        if not keys:
            raise UserError(
                f"The model predicts {target.name!r}. Give new rows of it in --nodes, or stored --ids."
            )
        given = listed.times.after(len(nodes) - len(listed.nodes)) if listed and listed.times else None
        examples = new.timed(Examples.of(nodes), given, has_own_times)
        columns = {"id": joined_keys(keys)} | ({"time": given.written} if given else {})
        return Question(KeyedExamples.asked(examples, None, **columns), new.additions(), new.warnings)


class NodeTask(Task):
    unit = Nodes()
    trains_on = "nodes"
    takes_labels = True

    @property
    def width(self) -> int:
        return self.objective.width

    @property
    def training_view(self) -> View:
        """From an example with a time, the future is hidden instead."""
        return View(
            hides_held_out_nodes=bool(self.config.train.inductive) and not self.objective.labels.has_times
        )

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return z

    def epoch(self, stored: StoredGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """With known labels as inputs, only the nodes whose own label is withheld."""
        examples, view = super().epoch(stored, examples, epoch)
        if self.config.model.label_inputs:
            examples = examples[
                chances(KeyOrder.of(stored).hashes, examples.nodes, self.salt(epoch)) < WITHHELD_TARGETS
            ]
        return examples, view

    def read_labelled(self, inputs: Inputs, rows: RowReader) -> Question | None:
        if not inputs.nodes and not inputs.edges:
            return None
        new = inputs.new_rows(rows, "label")
        examples = new.timed(Examples.of(new.of_target()[1]), has_own=True)
        return Question(KeyedExamples.asked(examples, new.column()), new.additions(), new.warnings)


class NodeClassification(NodeTask):
    objective_type = Classes


class NodeRegression(NodeTask):
    objective_type = Numbers
