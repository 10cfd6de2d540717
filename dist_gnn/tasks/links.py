"""Link prediction: a score for any pair of nodes."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges, meetings
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.shard.local import shared
from dist_gnn.models.stack import NodeOutputs
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.timeline import Timeline
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.edges import EdgeUnit
from dist_gnn.tasks.nodes import NodeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.recommend.candidates import Candidates, CandidateSampler
from dist_gnn.tasks.recommend.history import WIDTH, pair_inputs, repeated_share
from dist_gnn.tasks.task import Unit

log = logging.getLogger("dist_gnn")

_SEEN_SHARE = 0.15  # of the edges that an epoch does not mute
_PRODUCT_SCALE = 0.1  # beside a pair head, whose start large products would drown
_REPEATED_SHARE = 1 / 20
_TIME_UNITS = 32  # in the span of the training examples


def _marks_false_links(stored: TargetedGraph) -> bool:
    """Whether the edges' labels are 0 and 1, or false and true."""
    labels: set[str] = set()
    has_labels = "label" in stored.target_relation.roles.names
    for rows in stored.scan("edges", ["label"], type_index=stored.target_edge_type) if has_labels else ():
        labels |= {str(label).lower() for label in rows["label"].drop_null().unique()[:3].to_pylist()}
    return labels in ({"0", "1"}, {"false", "true"})


class GivenPairs(EdgeUnit):
    def stored(self, stored: TargetedGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        raise UserError(
            "Link prediction scores the pairs that you give. Add --pairs, a table of src and dst, "
            "or --top K for each source's best destinations."
        )


class LinkPrediction(PairTraining):
    """Scores pairs of nodes. With --top or --embeddings, the examples are the relation's source nodes."""

    unit: ClassVar[Unit] = GivenPairs()

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        """A dot product is symmetric, so a directed pair's source first goes through a linear map."""
        super().__init__(config, labels)
        self.source_map: nn.Module = nn.Identity()
        if labels.directed:
            self.source_map = nn.Linear(self.width, self.width)
            nn.init.eye_(self.source_map.weight)
            nn.init.zeros_(self.source_map.bias)
        self._maker: CandidateSampler | None = None  # a task trains on one graph

    def _chosen_metric(self, given: str | None) -> str:
        is_ranked = given == "auto" and self.config.train.link_loss == "ranking"
        return "recall@20" if is_ranked else super()._chosen_metric(given)

    @property
    def is_binary(self) -> bool:
        return self.config.train.link_loss == "binary"

    def as_source(self, z: Tensor) -> Tensor:
        return self.source_map(z * _PRODUCT_SCALE if self.pair_head else z)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        logits = super().forward(z, examples)
        if self.pair_head is None or not len(examples):
            return logits
        z = z.unflatten(0, (len(examples), -1))
        inputs = examples.features.unflatten(1, (-1, WIDTH))
        sources = self.as_source(z[:, :1]).expand_as(z[:, 1:])
        return torch.where(inputs.any(2), self.pair_head(sources, z[:, 1:], inputs), logits)

    def with_history(
        self, stored: TargetedGraph, examples: Examples, new: NewEdges | None = None
    ) -> Examples:
        labels = self.objective.labels
        if self.pair_head is None or examples.times is None or len(examples.nodes) <= len(examples):
            return examples
        nodes, times = examples.nodes.view(len(examples), -1).numpy(), examples.times.numpy()
        inputs = pair_inputs(meetings(stored), nodes, times, labels.time_unit, labels.false_links, new)
        return replace(examples, features=shared(inputs))

    def _reversal(self, sources: Tensor, destinations: Tensor) -> Tensor | float:
        """A loss that ranks each directed edge above its reverse, which random pairs hardly teach.

        Only the difference of the two logits counts. If edges run both ways, the two terms cancel.
        """
        if not self.objective.labels.directed:
            return 0.0
        gaps = self.as_source(destinations) * sources - self.as_source(sources) * destinations
        return functional.softplus(gaps.float().sum(1)).sum()

    def training_loss(self, z: Tensor, examples: Examples | Candidates) -> Tensor:
        if isinstance(examples, Examples):
            ends = z.unflatten(0, (len(examples), -1))[:, :2].unbind(1)
            return super().training_loss(z, examples) + self._reversal(*ends)
        outputs, destinations, *of_shared = examples.split(z)
        vectors = self.as_source(outputs)
        sources = vectors.index_select(0, examples.rows)
        own = (sources * destinations).float().sum(1)
        if self.pair_head:
            met = examples.met
            of_pasts = self.pair_head(
                sources.index_select(0, met), destinations.index_select(0, met), examples.inputs
            )
            own = own.index_copy(0, met, of_pasts.float())
        by_period = zip(vectors.split(list(map(len, examples.shared_weights))), of_shared, strict=True)
        loss = examples.loss(own, [(some @ random.T).float() for some, random in by_period], self.is_binary)
        count = len(examples.true_weights)
        return loss + self._reversal(outputs.index_select(0, examples.rows[:count]), destinations[:count])

    def _slate_maker(self, stored: TargetedGraph) -> CandidateSampler | None:
        """None if each edge is to have its own random destinations, which needs no edges by source."""
        labels, splits = self.objective.labels, self.training_splits
        if self.is_binary and not labels.scores_pairs:
            return None
        parts = [*stored.manifest.parts, stored.manifest.new_nodes]
        training = (self.examples(stored, part, splits) for part in parts)
        self._maker = self._maker or CandidateSampler(stored, labels, self.training_view, splits, training)
        return self._maker

    def periods(self, stored: TargetedGraph) -> np.ndarray:
        maker = self._slate_maker(stored)
        return maker.periods if maker else super().periods(stored)

    def completer(
        self, stored: TargetedGraph, epoch: int
    ) -> Callable[[Examples, int], Examples | Candidates]:
        if (maker := self._slate_maker(stored)) is None:
            return super().completer(stored, epoch)
        salt = self.salt(epoch) << 31
        return lambda examples, step: maker.make(examples, self.config.train.negatives, salt + step)

    def fitted_labels(self, stored: TargetedGraph) -> Labels:
        labels, given = self.objective.labels, self.config.model.repeats
        if not labels.has_times:  # without times, no pair comes twice
            return labels.model_copy(update={"repeats": given is True})
        parts = [*stored.manifest.parts, stored.manifest.new_nodes]
        found = (self.examples(stored, part, [TRAIN]).times for part in parts)
        first, last = Timeline.of(
            stored.manifest.time, (each.numpy() for each in found if each is not None)
        ).usual
        if given == "auto":
            share = repeated_share(meetings(stored), last, labels.false_links)
            given = share > _REPEATED_SHARE
            log.info(
                "%.1f%% of the training events repeat a pair, so a source's earlier destinations are %s.",
                *(100 * share, "recommended too" if given else "left out"),
            )
        unit = (last - first) / _TIME_UNITS if last > first else 1.0
        return labels.model_copy(update={"repeats": given, "time_unit": unit})

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """For directed pairs, adds some unmuted edges. They have target 1, and only outrank their reverses.

        Predictions see every stored edge, so the model must also learn the direction of an edge that it sees.
        """
        muted, view = super().epoch(stored, examples, epoch)
        if not self.objective.labels.directed or view.muted_edges is None:
            return muted, view
        sources, destinations = examples.nodes.view(-1, 2).T
        is_muted = view.muted_edges(sources, destinations)
        hashes = shared(node_hashes(stored))
        is_seen = ~is_muted & (
            scramble(hashes[sources] - hashes[destinations] + self.salt(epoch)) < _SEEN_SHARE * 2**31
        )
        return replace(examples, targets=is_seen[:, None].float())[is_muted | is_seen], view

    def has_own_times(self, stored: TargetedGraph) -> bool:
        return False

    def prediction_table(self, asked: KeyedExamples, found: NodeOutputs, embeddings: bool) -> pa.Table:
        if embeddings:  # the vectors whose product is a pair's logit
            vectors = {"embedding": self.as_source(found.outputs)}
            vectors |= {"dst_embedding": found.outputs} if self.objective.labels.directed else {}
            return pa.table(asked.keys | {name: list_array(z.cpu().numpy()) for name, z in vectors.items()})
        return super().prediction_table(asked, found, embeddings)

    def everything(self, stored: TargetedGraph, nodes: range, of_nodes: bool) -> Iterator[KeyedExamples]:
        if not of_nodes:
            return super().everything(stored, nodes, of_nodes)
        return NodeUnit().stored(stored, nodes, keyed=True)

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        false_links = _marks_false_links(stored)
        if false_links:
            log.warning(
                "Edges with the label 0 are left out: they are no links. If the label means something else, "
                "rename that column."
            )
        relation = stored.target_relation
        directed = relation.direction != "undirected" and relation.src == relation.dst
        return (
            super()
            .summarise_labels(stored)
            .model_copy(update={"false_links": false_links, "directed": directed})
        )
