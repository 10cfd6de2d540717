"""Training on σ(z_iᵀ z_j): edges against random pairs (Kipf and Welling, "Variational Graph Auto-Encoders").

Each epoch picks a fresh share of the training edges as its targets, and mutes them: they carry no messages.
A hash of an edge's two ends decides, so all workers agree without communicating, and an edge's reverse is
muted with it.

Edges with times are never muted: each is a target in every epoch, and sees only earlier edges.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.labels import relation_target
from dist_gnn.loader.examples.splits import are_links, split_edges
from dist_gnn.loader.examples.target import Target, TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.keys import nodes_by_key, sample_of_nodes
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.times import in_time_order
from dist_gnn.tables.schema.definition import NO_TIME, TRAIN
from dist_gnn.tasks.edges import distinct_edges
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.objectives.ranking import SCORED_NEGATIVES
from dist_gnn.tasks.pairs import PairTask

TARGET_SHARE = 0.3
_NEGATIVE_POOL = 4096  # the nodes that scored negatives come from, which bounds the cost of scoring


@dataclass(frozen=True)
class _Negatives:
    """A pool of destinations to draw negatives from.

    Hashes of the keys decide, so the draw is the same for any number of parts and workers.
    """

    hashes: np.ndarray
    pool: np.ndarray
    times: np.ndarray | None = None  # each pool node's time, ascending, so that no future node is drawn

    @classmethod
    def for_graph(cls, stored: TargetedGraph, most: int | None = None) -> "_Negatives":
        node_type = stored.manifest.edge_types[stored.target_edge_type].dst
        if stored.manifest.timed_types[node_type]:
            return cls(node_hashes(stored), *in_time_order(stored, node_type))
        pool = nodes_by_key(stored, node_type) if most is None else sample_of_nodes(stored, node_type, most)
        return cls(node_hashes(stored), pool)

    def added(self, edges: Examples, count: int, seed: int) -> Examples:
        """Each example becomes its source, its destination and `count` random destinations."""
        pairs = edges.nodes.view(-1, 2)
        pair_hashes = shared(self.hashes)[pairs].sum(1, keepdim=True)
        random = scramble(pair_hashes + scramble(torch.arange(count) + (seed << 20))).numpy()
        sizes = np.array([len(self.pool)])
        if self.times is not None and edges.times is not None:
            sizes = np.searchsorted(self.times, edges.times.numpy(), side="right")
        completed = Examples.from_columns(pairs, self.pool[random % sizes[:, None]])
        return replace(completed, targets=edges.targets, times=edges.times)


class PairTraining(PairTask):
    """Trains on the target relation's edges. Link prediction and the `embedding` task both do."""

    trains_on = "links"

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self._hashes: Callable[[torch.device], Tensor] | None = None  # caches the key hashes on each device

    @property
    def training_view(self) -> View:
        labels = self.objective.labels
        return View(
            hides_held_out_edges=not (labels.has_times or self.config.train.refit),
            hides_simultaneous_edges=labels.has_times,
            hides_false_links=labels.false_links,
        )

    @property
    def prediction_view(self) -> View:
        """Predictions see the held-out edges too, since nothing is scored against those edges any more."""
        return replace(self.training_view, hides_held_out_edges=False)

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        return relation_target(name, graph, by_labels=False)

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        edges = split_edges(stored, [], range(stored.manifest.size), stored.target_edge_type)
        count = sum(int((splits == TRAIN).sum()) for _, splits in edges)
        if not count:
            raise UserError(
                f"{stored.location} has no training edges. "
                "Give some edges the split 'train', or leave the split column out."
            )
        return Labels(examples=count)

    def examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        labels = self.objective.labels
        reads_labels = labels.false_links and "label" in stored.target_relation.roles.names
        chunks = [Examples.from_columns(np.empty((0, 2)))]
        for rows, row_splits in distinct_edges(
            stored, nodes, ["label"] if reads_labels else [], both_ways=True
        ):
            rows = rows.filter(pa.array(np.isin(row_splits, list(splits)) & are_links(rows)))
            edges = Examples.from_columns(rows["src"].to_numpy(), rows["dst"].to_numpy())
            if labels.has_times:  # an edge that has always existed cannot be predicted
                since = rows["since"].to_numpy()
                edges = edges.at(since)[torch.from_numpy(since > NO_TIME)]
            chunks.append(edges)
        return self.in_time(stored, Examples.join(chunks))

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        if self.objective.labels.has_times:
            return super().epoch(stored, examples, epoch)
        seed = self.epoch_seed(epoch)
        if self._hashes is None:
            self._hashes = cache(shared(node_hashes(stored)).to)
        hashes_on = self._hashes

        def is_target(sources: Tensor, destinations: Tensor) -> Tensor:
            hashes = hashes_on(sources.device)
            return scramble(hashes[sources] + hashes[destinations] - seed) < int(TARGET_SHARE * 2**31)

        targets = examples[is_target(*examples.nodes.view(-1, 2).T)]
        return targets, replace(self.training_view, muted_edges=is_target, epoch_seed=seed)

    def with_negatives(self, stored: TargetedGraph, epoch: int, count: int) -> Callable[[Examples], Examples]:
        """A function that draws `count` random destinations for each edge."""
        return partial(_Negatives.for_graph(stored).added, count=count, seed=self.epoch_seed(epoch))

    def completer(self, stored: TargetedGraph, epoch: int) -> Callable[[Examples, int], Any]:
        with_negatives = self.with_negatives(stored, epoch, self.config.train.negatives)
        return lambda examples, step: with_negatives(examples)

    def scored_examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        negatives = _Negatives.for_graph(stored, _NEGATIVE_POOL)
        return negatives.added(self.examples(stored, nodes, splits), SCORED_NEGATIVES, 1 << 31)
