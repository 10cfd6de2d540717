"""Training on σ(z_iᵀ z_j): edges against random pairs (Kipf and Welling, "Variational Graph Auto-Encoders").

Each epoch picks a fresh share of the training edges as its targets, and mutes them. A hash of the pair picks
them, so every worker knows the targets without asking, in both directions.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.columns import TRAIN
from dist_gnn.errors import UserError
from dist_gnn.graph.local import shared
from dist_gnn.kernels.hashing import scramble
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import are_links, split_edges
from dist_gnn.store.target import Target
from dist_gnn.store.view import View
from dist_gnn.tasks.edges import single_edges
from dist_gnn.tasks.examples import Examples
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.objectives.ranking import Ranking
from dist_gnn.tasks.target import relation_target
from dist_gnn.tasks.task import Task

TARGET_SHARE = 0.3
SCORED_NEGATIVES = 50  # random destinations that a held-out edge is ranked against
_NEGATIVE_POOL = 4096  # they come from so many nodes, which bounds the cost of scoring


def _destinations(stored: StoredGraph) -> KeyOrder:
    return KeyOrder.of(stored, stored.manifest.edge_types[stored.target_edge_type].dst)


def _with_negatives(edges: Examples, keys: KeyOrder, pool: np.ndarray, count: int, salt: int) -> Examples:
    """Each example becomes its source, its destination and `count` random destinations from `pool`."""
    pairs = edges.nodes.view(-1, 2)
    of_pair = shared(keys.hashes)[pairs].sum(1, keepdim=True)
    of_draw = scramble(torch.arange(count) + (salt << 20))
    return Examples.of(pairs, pool[(scramble(of_pair + of_draw) % len(pool)).numpy()])


def pair_logits(z: Tensor, examples: int) -> Tensor:
    """The product of each example's first row with each of its others."""
    z = z.unflatten(0, (examples, len(z) // examples if examples else 2))
    return (z[:, :1] * z[:, 1:]).sum(2)


class PairTraining(Task):
    """What link prediction and the `embedding` task share."""

    objective_type = Ranking
    mutes_edges = True

    @property
    def training_view(self) -> View:
        return View(hides_held_out_edges=True, hides_false_links=self.objective.labels.false_links)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return pair_logits(z, len(examples))

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        return relation_target(name, graph, by_labels=False)

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        edges = split_edges(stored, [], range(stored.manifest.nodes), stored.target_edge_type)
        count = sum(int((splits == TRAIN).sum()) for _, splits in edges)
        if not count:
            raise UserError(
                f"{stored.location} has no training edges. "
                "Give some the split 'train', or leave that column out."
            )
        return Labels(examples=count)

    def examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [Examples.of(np.empty((0, 2)))]
        has_labels = self.objective.labels.false_links and "label" in stored.target_relation.roles.names
        edges = single_edges(stored, nodes, ["label"] if has_labels else [], both_ways=True)
        for rows, found in edges:
            rows = rows.filter(pa.array(np.isin(found, list(splits)) & are_links(rows)))
            pieces.append(Examples.of(rows["src"].to_numpy(), rows["dst"].to_numpy()))
        return Examples.join(pieces)

    def epoch(self, stored: StoredGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        salt = self.salt(epoch)
        hashes = shared(KeyOrder.of(stored).hashes)

        def is_target(sources: Tensor, destinations: Tensor) -> Tensor:
            of_pairs = hashes[sources.cpu()] + hashes[destinations.cpu()]
            return scramble(of_pairs.to(sources.device) - salt) < int(TARGET_SHARE * 2**31)

        targets = examples[is_target(*examples.nodes.view(-1, 2).T)]
        return targets, replace(self.training_view, muted_edges=is_target, salt=salt)

    def completer(self, stored: StoredGraph, epoch: int) -> Callable[[Examples], Examples]:
        keys = _destinations(stored)
        count = self.config.train.negatives
        return partial(_with_negatives, keys=keys, pool=keys.nodes, count=count, salt=self.salt(epoch))

    def scored_examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        keys = _destinations(stored)
        edges = self.examples(stored, nodes, splits)
        return _with_negatives(edges, keys, keys.spread(_NEGATIVE_POOL), SCORED_NEGATIVES, 1 << 31)
