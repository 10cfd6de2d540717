"""A network on a hosted graph: from examples to their outputs and scores, or to the rows that users get."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.whole import Graph
from dist_gnn.inference.batched import Batched
from dist_gnn.inference.choice import Outputs, cheapest_outputs
from dist_gnn.inference.recommend import Recommender, scored_sources
from dist_gnn.run.network import Network
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.workers.hosting import HostedShard

_PIECE_NODES = 16_384


@dataclass(frozen=True)
class Inference:
    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    embeddings: bool = False

    @property
    def batched(self) -> Batched:
        return Batched(self.network.model, self.graph, self.fanouts, self.hosted.worker.device, self.embeddings)

    def computed(self, nodes: Tensor | None) -> AbstractContextManager[Outputs]:
        """Every worker calls this, with the nodes that it will ask for, or None for any."""
        return cheapest_outputs(self.batched, self.hosted, nodes)

    def for_scoring(self, examples: Examples) -> AbstractContextManager[Outputs]:
        return self.computed(None if cutoff_of(self.network.task.metric) else examples.nodes)

    @torch.no_grad()
    def example_outputs(self, outputs: Outputs, examples: Examples) -> Tensor:
        """What the task's head gives."""
        results = []
        for piece in (examples[rows] for rows in examples.slices(_PIECE_NODES)):
            z = outputs.outputs_of(piece.nodes).outputs
            results.append(self.network.task.calibrated(z, piece.to(z.device)).cpu())
        return torch.cat(results)

    def recommender(self, of_sources: Outputs, of_destinations: Outputs) -> Recommender:
        return Recommender(
            self.hosted.shard_spec.stored,
            lambda nodes: of_sources.outputs_of(nodes).outputs,
            lambda nodes: of_destinations.outputs_of(nodes).outputs,
        )

    def full_ranking(
        self, recommender: Recommender, splits: Collection[int], limit: int | None = None
    ) -> dict[str, Any]:
        """The scores of a run whose metric ranks all destinations. Every worker calls this."""
        metric = self.network.task.metric
        worker = self.hosted.worker
        sources = scored_sources(self.hosted.shard_spec.stored, splits, worker, limit)
        found = recommender.scores(sources, splits, cutoff_of(metric) or 1, worker)
        return found | {"score": found[metric]}

    def scores(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], brief: bool = False
    ) -> dict[str, Any]:
        """Of the examples of these splits. Every worker calls this, inside `for_scoring`."""
        task = self.network.task
        scores = task.scores(
            self.example_outputs(outputs, examples), examples, self.hosted.worker.group, brief
        )
        if cutoff_of(task.metric):
            scores |= self.full_ranking(self.recommender(outputs, outputs), splits)
        return scores

    def predictions(self, outputs: Outputs, asked: KeyedExamples) -> Iterator[pa.Table]:
        """At least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_PIECE_NODES)):
            found = outputs.outputs_of(piece.examples.nodes)
            yield self.network.task.prediction_table(piece, found, self.embeddings)
