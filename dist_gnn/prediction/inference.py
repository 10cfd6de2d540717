"""A network on a hosted graph: from examples to their outputs and scores, or to the rows that users get."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.clock import moment
from dist_gnn.graph.graph import Graph
from dist_gnn.graph.hosting import HostedShard
from dist_gnn.prediction.batches import Batched, EachAtItsTime, Outputs, cheapest_outputs
from dist_gnn.prediction.model_spec import Network
from dist_gnn.prediction.recommend import Recommender, Vectors, scored_sources
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.pair_training import PairTraining

_PIECE_NODES = 16_384


def one_time_of(times: Tensor | None) -> float | None:
    return None if times is None or not len(times) else float(times[0])


@dataclass(frozen=True)
class Inference:
    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    embeddings: bool = False

    @property
    def batched(self) -> Batched:
        return Batched(
            self.network.model, self.graph, self.fanouts, self.hosted.worker.device, self.embeddings
        )

    def _over_all_workers(self, times: Tensor | None) -> list[float]:
        """The first and the last of their times."""
        own = [] if times is None or not len(times) else [float(times.min()), float(times.max())]
        found = sorted(time for each in self.hosted.worker.group.gather(own) for time in each)
        return (
            [found[0], found[-1]]
            if found
            else [self.network.task.default_time(self.hosted.shard_spec.stored)] * 2
        )

    def computed(self, nodes: Tensor | None, times: Tensor | None = None) -> AbstractContextManager[Outputs]:
        """Every worker calls this, with the nodes that it will ask for, or None for any; and their times."""
        if not self.graph.clock:
            return cheapest_outputs(self.batched, self.hosted, nodes)
        first, last = self._over_all_workers(times)
        if first < last:
            return nullcontext(EachAtItsTime(self.batched))
        return cheapest_outputs(
            replace(self.batched, graph=self.graph.as_of(moment(last))), self.hosted, nodes
        )

    def for_scoring(self, examples: Examples) -> AbstractContextManager[Outputs]:
        task = self.network.task
        ranks_all = cutoff_of(task.metric) and not task.objective.labels.has_times
        return self.computed(None if ranks_all else examples.nodes, examples.times)

    @torch.no_grad()
    def example_outputs(self, outputs: Outputs, examples: Examples) -> Tensor:
        """What the task's head gives."""
        results = []
        for piece in (examples[rows] for rows in examples.slices(_PIECE_NODES)):
            z = outputs.outputs_of(piece.nodes, piece.node_times).outputs
            results.append(self.network.task.calibrated(z, piece.to(z.device)).cpu())
        return torch.cat(results)

    def recommender(self, of_sources: Outputs, of_destinations: Outputs, at: float | None) -> Recommender:
        task = self.network.task
        assert isinstance(task, PairTraining)

        def sources(nodes: Tensor) -> Tensor:
            times = None if at is None else moment(at).expand(len(nodes))
            return task.as_source(of_sources.outputs_of(nodes, times).outputs)

        return self.recommender_of(sources, lambda nodes: of_destinations.outputs_of(nodes).outputs, at)

    def recommender_of(self, of_sources: Vectors, of_destinations: Vectors, at: float | None) -> Recommender:
        false_links = self.network.task.objective.labels.false_links
        return Recommender(self.hosted.shard_spec.stored, of_sources, of_destinations, at, false_links)

    def full_ranking(
        self, recommender: Recommender, splits: Collection[int], limit: int | None = None
    ) -> dict[str, Any]:
        """The scores of a run whose metric ranks all destinations. Every worker calls this."""
        metric = self.network.task.metric
        worker = self.hosted.worker
        sources = scored_sources(self.hosted.shard_spec.stored, splits, worker, limit)
        found = recommender.scores(sources, splits, cutoff_of(metric) or 1, worker)
        return found | {"score": found[metric]}

    def ranking_time(self, examples: Examples) -> float | None:
        """Timed links are ranked at the start of their split, so that none of them is seen."""
        return (
            self._over_all_workers(examples.times)[0]
            if self.network.task.objective.labels.has_times
            else None
        )

    def ranking(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], limit: int | None = None
    ) -> dict[str, Any]:
        """The model's `full_ranking`, inside `for_scoring`."""
        at = self.ranking_time(examples)
        with nullcontext(outputs) if at is None else self.computed(None, moment(at)[None]) as vectors:
            return self.full_ranking(self.recommender(vectors, vectors, at), splits, limit)

    def scores(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], brief: bool = False
    ) -> dict[str, Any]:
        """Of the examples of these splits. Every worker calls this, inside `for_scoring`."""
        task = self.network.task
        scores = task.scores(
            self.example_outputs(outputs, examples), examples, self.hosted.worker.group, brief
        )
        if cutoff_of(task.metric):
            scores |= self.ranking(outputs, examples, splits)
        return scores

    def predictions(self, outputs: Outputs, asked: KeyedExamples) -> Iterator[pa.Table]:
        """At least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_PIECE_NODES)):
            found = outputs.outputs_of(piece.examples.nodes, piece.examples.node_times)
            yield self.network.task.prediction_table(piece, found, self.embeddings)
