"""Training on σ(z_iᵀ z_j): edges against random pairs (Kipf and Welling, "Variational Graph Auto-Encoders").

Each epoch picks a fresh share of the training edges as its targets, and mutes them. A hash of the pair picks
them, so every worker knows the targets without asking, in both directions.

Edges with times need none of that: each is a target in every epoch, and sees only earlier ones.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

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
from dist_gnn.tasks.edges import single_edges
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.tasks.objectives.ranking import Ranking
from dist_gnn.tasks.recommend.candidates import Candidates
from dist_gnn.tasks.recommend.history import PairHead
from dist_gnn.tasks.task import Task

TARGET_SHARE = 0.3
SCORED_NEGATIVES = 50  # random destinations that a held-out edge is ranked against
_NEGATIVE_POOL = 4096  # the nodes that those destinations come from, which bounds the cost of scoring


@dataclass(frozen=True)
class _Negatives:
    hashes: np.ndarray
    pool: np.ndarray
    times: np.ndarray | None = None  # of the pool, ascending: only nodes that exist already are drawn

    @classmethod
    def for_graph(cls, stored: TargetedGraph, most: int | None = None) -> "_Negatives":
        node_type = stored.manifest.edge_types[stored.target_edge_type].dst
        if stored.manifest.timed_types[node_type]:
            return cls(node_hashes(stored), *in_time_order(stored, node_type))
        return cls(
            node_hashes(stored),
            nodes_by_key(stored, node_type) if most is None else sample_of_nodes(stored, node_type, most),
        )

    def added(self, edges: Examples, count: int, salt: int) -> Examples:
        """Each example becomes its source, its destination and `count` random destinations."""
        pairs = edges.nodes.view(-1, 2)
        of_pair = shared(self.hashes)[pairs].sum(1, keepdim=True)
        random = scramble(of_pair + scramble(torch.arange(count) + (salt << 20))).numpy()
        sizes = np.array([len(self.pool)])
        if self.times is not None and edges.times is not None:
            sizes = np.searchsorted(self.times, edges.times.numpy(), side="right")
        completed = Examples.from_columns(pairs, self.pool[random % sizes[:, None]])
        return replace(completed, targets=edges.targets, times=edges.times)


def pair_logits(z: Tensor, examples: int, as_source: Callable[[Tensor], Tensor] = lambda z: z) -> Tensor:
    """The product of each example's first row with each of its others."""
    z = z.unflatten(0, (examples, len(z) // examples if examples else 2))
    return (as_source(z[:, :1]) * z[:, 1:]).sum(2)


class PairTraining(Task):
    """What link prediction and the `embedding` task share."""

    objective_type: ClassVar[type[Objective]] = Ranking
    trains_on = "links"
    mutes_edges = True

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self.pair_head = PairHead(self.width) if labels.scores_pairs else None
        self._hashes: Callable[[torch.device], Tensor] | None = None  # of the one graph that it trains on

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

    def as_source(self, z: Tensor) -> Tensor:
        """A source's vector. Its dot product with the destination's outputs is the pair's logit."""
        return z

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return pair_logits(z, len(examples), self.as_source)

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
                "Give some the split 'train', or leave that column out."
            )
        return Labels(examples=count)

    def examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [Examples.from_columns(np.empty((0, 2)))]
        has_labels = self.objective.labels.false_links and "label" in stored.target_relation.roles.names
        edges = single_edges(stored, nodes, ["label"] if has_labels else [], both_ways=True)
        for rows, found in edges:
            rows = rows.filter(pa.array(np.isin(found, list(splits)) & are_links(rows)))
            pieces.append(Examples.from_columns(rows["src"].to_numpy(), rows["dst"].to_numpy()))
            if self.objective.labels.has_times:  # an edge that has always existed cannot be predicted
                since = rows["since"].to_numpy()
                pieces[-1] = pieces[-1].at(since)[torch.from_numpy(since > NO_TIME)]
        return self.in_time(stored, Examples.join(pieces))

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        if self.objective.labels.has_times:
            return super().epoch(stored, examples, epoch)
        salt = self.salt(epoch)
        hashes_on = self._hashes = self._hashes or cache(shared(node_hashes(stored)).to)

        def is_target(sources: Tensor, destinations: Tensor) -> Tensor:
            hashes = hashes_on(sources.device)
            return scramble(hashes[sources] + hashes[destinations] - salt) < int(TARGET_SHARE * 2**31)

        targets = examples[is_target(*examples.nodes.view(-1, 2).T)]
        return targets, replace(self.training_view, muted_edges=is_target, salt=salt)

    def with_negatives(self, stored: TargetedGraph, epoch: int, count: int) -> Callable[[Examples], Examples]:
        """A function that gives each edge random destinations of its own."""
        return partial(_Negatives.for_graph(stored).added, count=count, salt=self.salt(epoch))

    def completer(
        self, stored: TargetedGraph, epoch: int
    ) -> Callable[[Examples, int], Examples | Candidates]:
        with_negatives = self.with_negatives(stored, epoch, self.config.train.negatives)
        return lambda examples, step: with_negatives(examples)

    def scored_examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        negatives = _Negatives.for_graph(stored, _NEGATIVE_POOL)
        return negatives.added(self.examples(stored, nodes, splits), SCORED_NEGATIVES, 1 << 31)
