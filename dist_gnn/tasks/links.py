"""Link prediction: σ(z_iᵀ z_j), against random pairs (Kipf and Welling, "Variational Graph Auto-Encoders").

Held-out edges are not in the shards at all. Each epoch makes a fresh share of the training edges its
targets, and those carry no messages during it. A hash of the pair says which, so every worker knows
them without asking, in both directions.
"""

import logging
from collections.abc import Collection, Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.columns import TRAIN
from dist_gnn.errors import UserError
from dist_gnn.graph.interface import Graph
from dist_gnn.graph.thinned import ThinnedGraph
from dist_gnn.kernels.hashing import scramble
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import Hidden, KeyOrder, without_false_links
from dist_gnn.tasks.edges import single_edges
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.objectives.ranking import Ranking
from dist_gnn.tasks.task import Task, Unit

log = logging.getLogger("dist_gnn")

TARGET_SHARE = 0.3
SCORED_NEGATIVES = 50  # random destinations that a held-out edge is ranked against
_NEGATIVE_POOL = 4096  # they come from so many nodes, which bounds the cost of scoring


def _with_negatives(edges: Examples, keys: KeyOrder, pool: np.ndarray, count: int, salt: int) -> Examples:
    """Each example becomes its source, its destination and `count` random destinations."""
    pairs = edges.nodes.view(-1, 2)
    hashes = torch.from_numpy(keys.hashes)[pairs].sum(1, keepdim=True) + scramble(
        torch.arange(count) + (salt << 20)
    )
    return Examples.of(pairs, pool[(scramble(hashes) % len(pool)).numpy()])


def _marks_false_links(stored: StoredGraph) -> bool:
    """Whether the edges' labels are 0 and 1, or false and true."""
    labels: set[str] = set()
    for rows in stored.scan("edges", ["label"]) if "label" in stored.manifest.edge_roles.names else ():
        labels |= {str(label).lower() for label in rows["label"].drop_null().unique()[:3].to_pylist()}
    return labels in ({"0", "1"}, {"false", "true"})


class LinkPrediction(Task):
    unit: ClassVar[Unit] = "edges"
    objective_type = Ranking

    def hidden(self, predicting: bool = False) -> Hidden:
        return "edges and false links" if self.objective.labels.false_links else "edges"

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        z = z.unflatten(0, (len(examples), len(z) // len(examples) if len(examples) else 2))
        return (z[:, :1] * z[:, 1:]).sum(2)

    @classmethod
    def subjects(cls, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        raise UserError(
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst."
        )

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        false_links = cls.unit == "edges" and _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: they are no links. If the label means something else, "
                "rename that column."
            )
        if not any(
            (splits == TRAIN).any()
            for _, splits in single_edges(stored, range(stored.manifest.nodes), [], True)
        ):
            raise UserError(
                f"{stored.location} has no training edges. "
                "Give some the split 'train', or leave that column out."
            )
        return Labels(false_links=false_links)

    def examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [Examples.of(np.empty((0, 2)))]
        has_labels = self.objective.labels.false_links and "label" in stored.manifest.edge_roles.names
        edges = single_edges(stored, nodes, ["label"] if has_labels else [], both_ways=True)
        for rows, found in without_false_links(edges):
            rows = rows.filter(pa.array(np.isin(found, list(splits))))
            pieces.append(Examples.of(rows["src"].to_numpy(), rows["dst"].to_numpy()))
        return Examples.join(pieces)

    def epoch(
        self, stored: StoredGraph, examples: Examples, graph: Graph, epoch: int
    ) -> tuple[Examples, Graph]:
        keys, salt = KeyOrder.of(stored), int(scramble(torch.tensor(self.config.seed % 2**31 << 31 | epoch)))
        on_host = torch.from_numpy(keys.hashes)
        on_device = on_host.to(graph.device)

        def is_target(sources: Tensor, destinations: Tensor) -> Tensor:
            hashes = on_device if sources.is_cuda else on_host
            return scramble(hashes[sources] + hashes[destinations] - salt) < int(TARGET_SHARE * 2**31)

        targets = examples[is_target(*examples.nodes.view(-1, 2).T)]
        return _with_negatives(targets, keys, keys.nodes, self.config.train.negatives, salt), ThinnedGraph(
            graph, is_target
        )

    def for_scoring(self, stored: StoredGraph, examples: Examples) -> Examples:
        keys = KeyOrder.of(stored)
        return _with_negatives(examples, keys, keys.spread(_NEGATIVE_POOL), SCORED_NEGATIVES, 1 << 31)
