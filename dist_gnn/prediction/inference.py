"""A network on a hosted graph: from examples to their outputs and scores, or to the rows that users get.

This is the one place that chooses between mini-batches and a pass over the whole graph.
"""

import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.clock import moment
from dist_gnn.graph.graph import Graph
from dist_gnn.graph.hosting import HostedShard
from dist_gnn.graph.overlay import Additions
from dist_gnn.graph.worker import Worker
from dist_gnn.kernels.sample import ALL
from dist_gnn.prediction.batches import MAX_EDGES, Batched, EachAtItsTime, Outputs, Patched, try_batches
from dist_gnn.prediction.layerwise import layerwise
from dist_gnn.prediction.model_spec import Network
from dist_gnn.prediction.questions import Question
from dist_gnn.prediction.recommend import Recommender, Vectors, scored_sources
from dist_gnn.prediction.since import moved_since
from dist_gnn.tables.schema import NO_TIME
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.pair_training import PairTraining

_PIECE_NODES = 16_384
_KEPT_PASSES = 4


def one_time_of(times: Tensor | None) -> float | None:
    return None if times is None or not len(times) else float(times[0])


class Passes:
    """The last few passes over the stored graph, by their time. A pass's files go with its last reader."""

    def __init__(self, inference: "Inference") -> None:
        self._lock = threading.Lock()

        @lru_cache(_KEPT_PASSES)
        def at(time: float | None) -> Outputs:
            stack = ExitStack()
            outputs = copy(stack.enter_context(inference.whole_pass(time)))  # the stack holds the original
            weakref.finalize(outputs, stack.close)
            return outputs

        self._at = at

    def at(self, time: float | None) -> Outputs:
        with self._lock:
            return self._at(time)


@dataclass(frozen=True)
class Inference:
    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    embeddings: bool = False
    additions: Additions | None = None  # `graph` has them already
    passes: Passes | None = None  # kept between requests
    is_bounded: bool = False  # raise `TooManyEdges` where a request for some nodes would take a whole pass

    def asking(self, question: Question, is_bounded: bool = False) -> "Inference":
        additions = question.additions
        graph = additions.over(self.graph) if additions else self.graph
        return replace(
            self, graph=graph, embeddings=question.embeddings, additions=additions, is_bounded=is_bounded
        )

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

    def _as_of(self, time: float | None) -> Batched:
        return replace(self.batched, graph=self.graph.as_of(None if time is None else moment(time)))

    def whole_pass(self, time: float | None) -> AbstractContextManager[Outputs]:
        return layerwise(
            self.network.model, self._as_of(time).graph, self.hosted, self.fanouts, self.embeddings
        )

    def computed(self, nodes: Tensor | None, times: Tensor | None = None) -> AbstractContextManager[Outputs]:
        """The outputs of these nodes, or of all if None, at these times. Every worker calls this.

        A whole pass needs all workers. So each runs its batches now, and one that gives up decides for all.
        """
        first, last = self._over_all_workers(times) if self.graph.clock else (None, None)
        if first != last:
            return nullcontext(self.batched if self.is_bounded else EachAtItsTime(self.batched))
        if self.is_bounded and nodes is not None:
            return nullcontext(self._as_of(last))
        outputs = None if nodes is None else try_batches(self._as_of(last), self.hosted, nodes.unique())
        if self.hosted.worker.group.any(outputs is None) or outputs is None:
            return self.whole_pass(last)
        return nullcontext(outputs)

    def _reached_destinations(self, additions: Additions) -> Tensor | None:
        """The destinations whose outputs the new edges change. None if it takes a whole pass to find them."""
        stored = self.hosted.shard_spec.stored
        if stored.manifest.directed:  # a shard knows only where messages come from
            return None
        model = self.network.model
        reads_degrees = model.reads_degrees or bool(self.graph.extras and self.graph.extras.has_degrees)
        nodes = additions.edges.ends()[0].int().unique()
        for _ in range(model.hops - 1 + reads_degrees):
            if self.graph.draws_over(MAX_EDGES, nodes, ALL):
                return None
            nodes = torch.cat([nodes, self.graph.neighbours(nodes, ALL).sources]).unique()
        return nodes[self.graph.types(nodes) == stored.manifest.edge_types[stored.target_edge_type].dst]

    def for_ranking(self, sources: Tensor | None, times: Tensor | None) -> AbstractContextManager[Outputs]:
        """The outputs of these sources and of all destinations, at one time."""
        if self.passes and sources is not None and len(sources):
            time = one_time_of(times)
            if not self.additions:
                return nullcontext(self.passes.at(time))
            if (reached := self._reached_destinations(self.additions)) is not None and (
                outputs := try_batches(self._as_of(time), self.hosted, torch.cat([sources, reached]).unique())
            ):
                return nullcontext(Patched(self.passes.at(time), outputs))
        return self.computed(None, times)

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

    def recommender(self, outputs: Outputs, at: float | None) -> Recommender:
        task = self.network.task
        assert isinstance(task, PairTraining)

        def vectors(nodes: Tensor) -> Tensor:
            return outputs.outputs_of(nodes).outputs

        return self.recommender_of(lambda nodes: task.as_source(vectors(nodes)), vectors, at)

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
            return self.full_ranking(self.recommender(vectors, at), splits, limit)

    def scores(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], brief: bool = False
    ) -> dict[str, Any]:
        """Score the examples of these splits. Every worker calls this, inside `for_scoring`."""
        task = self.network.task
        scores = task.scores(
            self.example_outputs(outputs, examples), examples, self.hosted.worker.group, brief
        )
        if cutoff_of(task.metric):
            scores |= self.ranking(outputs, examples, splits)
        return scores

    def predictions(self, outputs: Outputs, asked: KeyedExamples) -> Iterator[pa.Table]:
        """The rows that users get, in at least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_PIECE_NODES)):
            found = outputs.outputs_of(piece.examples.nodes, piece.examples.node_times)
            yield self.network.task.prediction_table(piece, found, self.embeddings)

    def _everything(self, question: Question) -> tuple[Iterator[KeyedExamples], Tensor | None]:
        """This worker's share of what is stored, and the range of its times."""
        task, worker = self.network.task, self.hosted.worker
        stored = self.hosted.shard_spec.stored
        of_nodes = question.embeddings or question.top is not None
        batches = task.everything(stored, worker.span(stored.manifest.size), of_nodes)
        has_own_times = bool(stored.manifest.time) and task.has_own_times(stored)
        if moved := moved_since(stored, question, len(self.fanouts), worker):
            batches = (moved.among(batch, has_own_times) for batch in batches)
        if not stored.manifest.time:
            return (batch.passing(stored) for batch in batches), None
        latest = task.default_time(stored)
        at = latest if question.at is None and not has_own_times else question.at
        times = torch.tensor([NO_TIME, latest] if at is None else [at], dtype=torch.float64)
        return (batch.predicted_at(at, latest).passing(stored) for batch in batches), times

    @contextmanager
    def answers(self, question: Question) -> Iterator[Iterator[pa.Table]]:
        """This worker's share of the rows that answer the question. Every worker calls this."""
        batches: Iterable[KeyedExamples]
        if question.asked is None:
            batches, times = self._everything(question)
            nodes = None
            if question.since is not None:  # they may be few enough for mini-batches
                batches = list(batches)
                nodes = torch.cat([torch.empty(0).int(), *(batch.examples.nodes for batch in batches)])
        else:
            batches = [share := share_of(question.asked, self.hosted.worker)]
            nodes, times = share.examples.nodes, question.asked.examples.times
        with (self.for_ranking if question.top else self.computed)(nodes, times) as outputs:
            tables = partial(self.predictions, outputs)
            if question.top:
                recommender = self.recommender(outputs, one_time_of(times))
                tables = partial(recommender.tables, count=question.top, additions=self.additions)
            yield chain.from_iterable(map(tables, batches))


def share_of(asked: KeyedExamples, worker: Worker) -> KeyedExamples:
    rows = worker.span(len(asked.examples))
    return asked[rows.start : rows.stop]
