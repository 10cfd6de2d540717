"""Link prediction: a score for any pair of nodes."""

import logging
from collections.abc import Iterator

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.models.stack import NodeOutputs
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.types import list_array
from dist_gnn.tasks.edges import Edges
from dist_gnn.tasks.examples import KeyedExamples
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.nodes import Nodes
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.objectives.ranking import MAX_TOP
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.questions import Inputs, Output, Question

log = logging.getLogger("dist_gnn")


def _marks_false_links(stored: StoredGraph) -> bool:
    """Whether the edges' labels are 0 and 1, or false and true."""
    labels: set[str] = set()
    has_labels = "label" in stored.target_relation.roles.names
    for rows in stored.scan("edges", ["label"], of=stored.target_edge_type) if has_labels else ():
        labels |= {str(label).lower() for label in rows["label"].drop_null().unique()[:3].to_pylist()}
    return labels in ({"0", "1"}, {"false", "true"})


class GivenPairs(Edges):
    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        raise UserError(
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst, "
            "or --top K for each source's best destinations."
        )


class LinkPrediction(PairTraining):
    """With --top or --embeddings, it is asked about nodes: those at the sources of its relation."""

    unit = GivenPairs()

    def read(self, inputs: Inputs, rows: RowReader) -> Question | None:
        embeddings, top, *_ = inputs.output
        if not inputs.output.is_of_nodes:
            return super().read(inputs, rows)
        if inputs.pairs is not None or (top is not None and embeddings):
            raise UserError("Give one of --pairs, --top and --embeddings at a time.")
        if top is not None and not 1 <= top <= MAX_TOP:
            raise UserError(f"--top is {top}. Give a number from 1 to {MAX_TOP}.")
        question = Nodes().read(inputs, rows, self.config.task, has_own_times=False)
        if top is not None and question and "time" in question.asked.keys:
            raise UserError("--top ranks at one time for all. Give it with --at, and drop the ids' times.")
        return question

    def has_own_times(self, stored: StoredGraph) -> bool:
        return False

    def prediction_table(self, asked: KeyedExamples, found: NodeOutputs, embeddings: bool) -> pa.Table:
        if embeddings:  # the vectors whose product is a pair's logit
            return pa.table(asked.keys | {"embedding": list_array(found.outputs.cpu().numpy())})
        return super().prediction_table(asked, found, embeddings)

    def everything(self, stored: StoredGraph, nodes: range, output: Output) -> Iterator[KeyedExamples]:
        if not output.is_of_nodes:
            return super().everything(stored, nodes, output)
        return Nodes().stored(stored, nodes, keyed=True)

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        false_links = _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: they are no links. If the label means something else, "
                "rename that column."
            )
        return super().survey(stored).model_copy(update={"false_links": false_links})
