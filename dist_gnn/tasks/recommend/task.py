"""The base class of the tasks that recommend destinations to sources: link prediction and rankings."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.shard.local import shared
from dist_gnn.models.base import NodeOutputs
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.nodes import NodeUnit
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.pairs import PairTask
from dist_gnn.tasks.recommend.candidates import Candidates
from dist_gnn.tasks.recommend.history import WIDTH, History, PairHead
from dist_gnn.tasks.recommend.sampler import CandidateSampler

log = logging.getLogger("dist_gnn")

_PRODUCT_SCALE = 0.1  # used with a pair head, whose initial logits large products would drown
_REPEATED_SHARE = 1 / 20  # `model.repeats: auto` is true if over this share of the interactions are repeats
_TIME_UNITS = 32  # the number of time units from the first training example to the last


class RecommendingTask(PairTask):
    """Trains on `Candidates`, and scores a pair that has a history with a `PairHead`.

    With --top or --embeddings, the predicted examples are the source nodes.
    """

    recommends = True

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        if labels.scores_pairs:
            self.pair_head = PairHead(self.width)
        # A dot product is symmetric, so a directed pair's source first goes through a linear map.
        self.source_map: nn.Module = nn.Identity()
        if labels.directed:
            self.source_map = nn.Linear(self.width, self.width)
            nn.init.eye_(self.source_map.weight)
            nn.init.zeros_(self.source_map.bias)
        self._sampler: CandidateSampler | None = None  # built once, because a task trains on only one graph

    def as_source(self, z: Tensor) -> Tensor:
        return self.source_map(z * _PRODUCT_SCALE if self.pair_head else z)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        products = super().forward(z, examples)
        if self.pair_head is None or not len(examples):
            return products
        z = z.unflatten(0, (len(examples), -1))
        inputs = examples.features.unflatten(1, (-1, WIDTH))
        sources = self.as_source(z[:, :1]).expand_as(z[:, 1:])
        return torch.where(inputs.any(2), self.pair_head(sources, z[:, 1:], inputs), products)

    def with_history(
        self, stored: TargetedGraph, examples: Examples, new: NewEdges | None = None
    ) -> Examples:
        has_destinations = len(examples.nodes) > len(examples)
        if self.pair_head is None or examples.times is None or not has_destinations:
            return examples
        nodes = examples.nodes.view(len(examples), -1).numpy()
        inputs = History(stored, self.objective.labels).pair_inputs(nodes, examples.times.numpy(), new)
        return replace(examples, features=shared(inputs).flatten(1))

    def candidate_logits(
        self, outputs: Sequence[Tensor], candidates: Candidates
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of the listed pairs, and each period's matrix of sources by random destinations.

        `outputs` are the model's, as `Candidates.split` divides them.
        """
        source_outputs, destinations, *random_destinations = outputs
        vectors = self.as_source(source_outputs)
        sources = vectors.index_select(0, candidates.rows)
        listed = (sources * destinations).float().sum(1)
        if self.pair_head:
            places = candidates.with_history
            from_history = self.pair_head(
                sources.index_select(0, places), destinations.index_select(0, places), candidates.inputs
            )
            listed = listed.index_copy(0, places, from_history.float())
        periods = zip(vectors.split(candidates.period_sizes), random_destinations, strict=True)
        return listed, [(period_sources @ random.T).float() for period_sources, random in periods]

    def training_loss(self, z: Tensor, examples: Any) -> Tensor:
        return examples.softmax_loss(*self.candidate_logits(examples.split(z), examples))

    def _examples_by_part(self, stored: TargetedGraph, splits: Sequence[int]) -> Iterator[Examples]:
        """The whole graph's examples of these splits, one part at a time."""
        for part in [*stored.manifest.parts, stored.manifest.new_nodes]:
            yield self.examples(stored, part, splits)

    def _candidate_sampler(self, stored: TargetedGraph) -> CandidateSampler:
        if self._sampler is None:
            splits = self.training_splits
            training = self._examples_by_part(stored, splits)
            self._sampler = CandidateSampler(
                stored, self.objective.labels, self.training_view, splits, training
            )
        return self._sampler

    def periods(self, stored: TargetedGraph) -> np.ndarray:
        return self._candidate_sampler(stored).periods

    def completer(self, stored: TargetedGraph, epoch: int) -> Callable[[Examples, int], Any]:
        sampler = self._candidate_sampler(stored)
        first_seed = self.epoch_seed(epoch) << 31
        return lambda examples, step: sampler.sample(examples, self.config.train.negatives, first_seed + step)

    def fitted_labels(self, stored: TargetedGraph) -> Labels:
        """Adds whether repeats are recommended, and the unit of the ages in a pair's history."""
        labels, repeats = self.objective.labels, self.config.model.repeats
        if not labels.has_times:  # without times, no pair comes twice
            return labels.model_copy(update={"repeats": repeats is True})
        training = self._examples_by_part(stored, [TRAIN])
        times = (examples.times.numpy() for examples in training if examples.times is not None)
        first, last = TimeSpread.from_times(stored.manifest.time, times).usual
        if repeats == "auto":
            share = History(stored, labels).repeated_share(until=last)
            repeats = share > _REPEATED_SHARE
            log.info(
                "%.1f%% of the training events repeat a pair, so a source's earlier destinations are %s.",
                100 * share,
                "recommended too" if repeats else "left out",
            )
        unit = (last - first) / _TIME_UNITS if last > first else 1.0
        return labels.model_copy(update={"repeats": repeats, "time_unit": unit})

    def has_own_times(self, stored: TargetedGraph) -> bool:
        return False

    def everything(self, stored: TargetedGraph, nodes: range, per_node: bool) -> Iterator[KeyedExamples]:
        if per_node:
            return NodeUnit().stored_examples(stored, nodes, keyed=True)
        return super().everything(stored, nodes, per_node)

    def prediction_table(self, keyed: KeyedExamples, outputs: NodeOutputs, embeddings: bool) -> pa.Table:
        """With `embeddings`, the columns are the vectors whose product is a pair's logit."""
        if not embeddings:
            return super().prediction_table(keyed, outputs, embeddings)
        vectors = {"embedding": self.as_source(outputs.outputs)}
        if self.objective.labels.directed:
            vectors["dst_embedding"] = outputs.outputs
        return pa.table(keyed.keys | {name: list_array(z.cpu().numpy()) for name, z in vectors.items()})
