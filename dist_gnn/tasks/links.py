"""Link prediction: a score for any pair of nodes."""

import logging
from collections.abc import Iterator

from dist_gnn.errors import UserError
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tasks.edges import Edges
from dist_gnn.tasks.examples import KeyedExamples
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pair_training import PairTraining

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
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst."
        )


class LinkPrediction(PairTraining):
    unit = GivenPairs()

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        false_links = _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: they are no links. If the label means something else, "
                "rename that column."
            )
        return super().survey(stored).model_copy(update={"false_links": false_links})
