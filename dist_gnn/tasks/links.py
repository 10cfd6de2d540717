"""Link prediction: a score for any pair of nodes."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from dist_gnn.errors import UserError
from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tasks.edges import EdgeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.recommend.candidates import Candidates
from dist_gnn.tasks.recommend.task import RecommendingTask

log = logging.getLogger("dist_gnn")

_SEEN_SHARE = 0.15  # the share of an epoch's unmuted edges that are trained to outrank their reverses


def _marks_false_links(stored: TargetedGraph) -> bool:
    """Whether the edges' labels are 0 and 1, or false and true."""
    if "label" not in stored.target_relation.roles.names:
        return False
    labels: set[str] = set()
    for rows in stored.scan("edges", ["label"], type_index=stored.target_edge_type):
        labels |= {str(label).lower() for label in rows["label"].drop_null().unique()[:3].to_pylist()}
    return labels in ({"0", "1"}, {"false", "true"})


class GivenPairs(EdgeUnit):
    """Pairs that a request names. No stored examples are predicted by default."""

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        raise UserError(
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst, "
            "or --top K for each source's best destinations."
        )


class LinkPrediction(RecommendingTask, PairTraining):
    """Its examples are edges, as in `PairTraining`, and its head is a recommender's."""

    unit = GivenPairs()

    def _default_metric(self, is_auto: bool) -> str:
        if is_auto and not self._is_binary:
            return "recall@20"
        return super()._default_metric(is_auto)

    @property
    def _is_binary(self) -> bool:
        return self.config.train.link_loss == "binary"

    @property
    def _trains_on_candidates(self) -> bool:
        """Whether a step trains on `Candidates`.

        If not, each edge gets a few random destinations, which needs no index of the edges by source.
        """
        return not self._is_binary or self.objective.labels.scores_pairs

    def periods(self, stored: TargetedGraph) -> np.ndarray:
        if self._trains_on_candidates:
            return RecommendingTask.periods(self, stored)
        return PairTraining.periods(self, stored)

    def completer(self, stored: TargetedGraph, epoch: int) -> Callable[[Examples, int], Any]:
        if self._trains_on_candidates:
            return RecommendingTask.completer(self, stored, epoch)
        return PairTraining.completer(self, stored, epoch)

    def _direction_loss(self, sources: Tensor, destinations: Tensor) -> Tensor | float:
        """A loss that ranks each directed edge above its reverse, which random pairs hardly teach.

        Only the difference of the two logits counts. If edges run both ways, the two terms cancel.
        """
        if not self.objective.labels.directed:
            return 0.0
        margins = self.as_source(destinations) * sources - self.as_source(sources) * destinations
        return functional.softplus(margins.float().sum(1)).sum()

    def training_loss(self, z: Tensor, examples: Examples | Candidates) -> Tensor:
        if isinstance(examples, Examples):
            ends = z.unflatten(0, (len(examples), -1))[:, :2].unbind(1)
            return PairTraining.training_loss(self, z, examples) + self._direction_loss(*ends)
        sources, destinations, *_ = outputs = examples.split(z)
        logits = self.candidate_logits(outputs, examples)
        loss = examples.binary_loss(*logits) if self._is_binary else examples.softmax_loss(*logits)
        rows = examples.true_rows
        return loss + self._direction_loss(sources.index_select(0, rows), destinations[: len(rows)])

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """For directed pairs, adds some unmuted edges to the examples, for `_direction_loss` alone.

        The added edges get the target 1, which makes the main loss skip them.
        Predictions see every stored edge, so the model must also learn the direction of an edge that it sees.
        """
        muted, view = super().epoch(stored, examples, epoch)
        if not self.objective.labels.directed or view.muted_edges is None:
            return muted, view
        sources, destinations = examples.nodes.view(-1, 2).T
        is_muted = view.muted_edges(sources, destinations)
        hashes = shared(node_hashes(stored))
        draws = scramble(hashes[sources] - hashes[destinations] + self.epoch_seed(epoch))
        is_seen = ~is_muted & (draws < _SEEN_SHARE * 2**31)
        return replace(examples, targets=is_seen[:, None].float())[is_muted | is_seen], view

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        false_links = _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: 0 says that two nodes are not linked. "
                "If the label means something else, "
                "rename that column."
            )
        relation = stored.target_relation
        directed = relation.direction != "undirected" and relation.src == relation.dst
        labels = super().summarise_labels(stored)
        return labels.model_copy(update={"false_links": false_links, "directed": directed})
