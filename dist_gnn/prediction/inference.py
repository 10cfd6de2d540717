"""A network on a hosted graph: from examples to their outputs and scores, or to the rows that users get.

This is the one place that chooses between mini-batches and a pass over the whole graph.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.kernels.sampling.neighbours import ALL
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges, destination_type, steps_to_destination
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.inputs.clock import moment
from dist_gnn.loader.overlay import Additions
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.batches import MAX_EDGES, Batched, EachAtItsTime, Outputs, Patched, try_batches
from dist_gnn.prediction.layerwise import layerwise
from dist_gnn.prediction.requests import Question
from dist_gnn.prediction.since import moved_since
from dist_gnn.run.spec import Network
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tasks.links import LinkPrediction
from dist_gnn.tasks.objectives.ranking import cutoff_of
from dist_gnn.tasks.pair_training import PairTraining
from dist_gnn.tasks.recommend.scores import Tally, contests, rounds, simple_scorers
from dist_gnn.tasks.recommend.top_k import Recommender, Scorer
from dist_gnn.tasks.recommend.vector_index import VectorIndex

_PIECE_NODES = 16_384
_KEPT_PASSES = 4
_MOST_HELD_VALUES = 1 << 26


def one_time_of(times: Tensor | None) -> float | None:
    return None if times is None or not len(times) else float(times[0])


@dataclass
class Pass:
    """The outputs of all sources and destinations at one time, and an index if one was asked for."""

    outputs: Outputs
    index: VectorIndex | None = None


class Passes:
    """The last few passes over the stored graph, by their time. A pass's files go with its last reader."""

    def __init__(self, inference: "Inference") -> None:
        self._lock = threading.Lock()
        self._inference = inference

        @lru_cache(_KEPT_PASSES)
        def at(time: float | None) -> Pass:
            stack = ExitStack()
            outputs = copy(stack.enter_context(inference.of_both_ends(time)))  # the stack holds the original
            weakref.finalize(outputs, stack.close)
            return Pass(outputs)

        self._at = at

    def at(self, time: float | None) -> Outputs:
        with self._lock:
            return self._at(time).outputs

    def index(self, time: float | None) -> VectorIndex:
        with self._lock:
            own = self._at(time)
            inference = self._inference
            own.index = own.index or inference.recommender(time).index(inference.scorer(own.outputs))
            return own.index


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
        reads_degrees = model.reads_degrees or any(extra.reads != "node" for extra in self.graph.extras)
        nodes = additions.edges.ends()[0].int().unique()
        for _ in range(model.hops - 1 + reads_degrees):
            if self.graph.draws_over(MAX_EDGES, nodes, ALL):
                return None
            nodes = torch.cat([nodes, self.graph.neighbours(nodes, ALL).sources]).unique()
        return nodes[self.graph.types(nodes) == destination_type(stored)]

    def of_both_ends(self, time: float | None) -> AbstractContextManager[Outputs]:
        """The outputs of all sources and destinations. Every worker calls this.

        Where these are few among the nodes, as beside a type of events, mini-batches may serve.
        """
        stored = self.hosted.shard_spec.stored
        types = {stored.target.node_type, destination_type(stored)}
        count = sum(stored.manifest.nodes_by_type[of] for of in types)
        times = None if time is None else moment(time)[None]
        if 4 * count > stored.manifest.size or count * self.network.task.width > _MOST_HELD_VALUES:
            return self.computed(None, times)
        new = torch.arange(stored.manifest.size, self.graph.size, dtype=torch.int32)
        nodes = torch.cat([*(shared(nodes_by_key(stored, of)).int() for of in types), new])
        return replace(self, is_bounded=False).computed(nodes, times)

    def for_ranking(self, sources: Tensor | None, time: float | None) -> AbstractContextManager[Outputs]:
        """The outputs of these sources and of all destinations, at one time."""
        if self.passes and sources is not None and len(sources):
            if not self.additions:
                return nullcontext(self.passes.at(time))
            if (reached := self._reached_destinations(self.additions)) is not None and (
                outputs := try_batches(self._as_of(time), self.hosted, torch.cat([sources, reached]).unique())
            ):
                return nullcontext(Patched(self.passes.at(time), outputs))
        return self.of_both_ends(time)

    def for_scoring(self, examples: Examples) -> AbstractContextManager[Outputs]:
        task = self.network.task
        if not cutoff_of(task.metric):
            return self.computed(examples.nodes, examples.times)
        if task.objective.labels.has_times:  # a ranking computes its own vectors, at its own times
            return nullcontext(EachAtItsTime(self.batched))
        return self.computed(None, examples.times)

    def _with_pasts(self, examples: Examples) -> Examples:
        return self.network.task.with_history(self.hosted.shard_spec.stored, examples, self._new_edges)

    @cached_property
    def _new_edges(self) -> NewEdges | None:
        if self.additions is None or not isinstance(self.network.task, LinkPrediction):
            return None
        added, stored = self.additions.edges, self.hosted.shard_spec.stored
        destinations, edge_types = added.ends()
        columns = {"src": added.sources, "dst": destinations, "times": added.times}
        return {
            leg.relation: {
                name: values[edge_types == stored.manifest.metagraph.edge_types_of(leg.relation)[0]].numpy()
                for name, values in columns.items()
                if values is not None
            }
            for leg in steps_to_destination(stored)
        }

    @torch.no_grad()
    def example_outputs(self, outputs: Outputs, examples: Examples) -> Tensor:
        """What the task's head gives."""
        results = []
        for piece in (examples[rows] for rows in examples.slices(_PIECE_NODES)):
            z = outputs.outputs_of(piece.nodes, piece.node_times).outputs
            results.append(self.network.task.calibrated(z, self._with_pasts(piece).to(z.device)).cpu())
        return torch.cat(results)

    def recommender(self, at: float | None) -> Recommender:
        return Recommender(self.hosted.shard_spec.stored, self.network.task, at)

    def scorer(self, outputs: Outputs) -> Scorer:
        task = self.network.task
        assert isinstance(task, PairTraining)

        def vectors(nodes: Tensor) -> Tensor:
            return outputs.outputs_of(nodes).outputs

        return Scorer(lambda nodes: task.as_source(vectors(nodes)), vectors, task.pair_head)

    def ranking(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], limit: int | None = None
    ) -> dict[str, Any]:
        """The metrics that rank all destinations. Every worker calls this, inside `for_scoring`.

        Without a `limit` on the sources, the simple baselines stand beside them.
        """
        task, stored, worker = self.network.task, self.hosted.shard_spec.stored, self.hosted.worker
        labels = task.objective.labels
        own, others = Tally(task, labels.repeats), defaultdict[str, Tally](lambda: Tally(task, False))
        for ranked in rounds(stored, task, examples, splits, worker, limit):
            recommender = self.recommender(ranked.at)
            simple = simple_scorers(stored, task, recommender) if limit is None else {}
            with self.of_both_ends(ranked.at) if labels.has_times else nullcontext(outputs) as vectors:
                for context, true in contests(task, recommender, ranked, splits):
                    own.add(recommender, self.scorer(vectors), context, true)
                    for name, scorer in simple.items():
                        others[name].add(recommender, scorer, context, true)
        baselines = {name: tally.scores(worker)["score"] for name, tally in others.items()}
        return own.scores(worker) | {"baselines": baselines}

    def scores(
        self, outputs: Outputs, examples: Examples, splits: Collection[int], brief: bool = False
    ) -> dict[str, Any]:
        """Score the examples of these splits. Every worker calls this, inside `for_scoring`."""
        task, group = self.network.task, self.hosted.worker.group
        if cutoff_of(task.metric) and (brief or task.takes_lists):
            scores = {"metric": task.metric, "score": None, "count": group.total(len(examples))}
        else:
            scores = task.scores(self.example_outputs(outputs, examples), examples, group, brief)
        return scores | (self.ranking(outputs, examples, splits) if cutoff_of(task.metric) else {})

    def predictions(self, outputs: Outputs, asked: KeyedExamples) -> Iterator[pa.Table]:
        """The rows that users get, in at least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_PIECE_NODES)):
            found = outputs.outputs_of(piece.examples.nodes, piece.examples.node_times)
            piece = replace(piece, examples=self._with_pasts(piece.examples))
            yield self.network.task.prediction_table(piece, found, self.embeddings)

    def _everything(self, question: Question) -> tuple[Iterator[KeyedExamples], Tensor | None]:
        """This worker's share of what is stored, and the range of its times."""
        task, worker = self.network.task, self.hosted.worker
        stored = self.hosted.shard_spec.stored
        of_nodes = question.embeddings or question.top is not None
        batches = task.everything(stored, worker.span(stored.manifest.size), of_nodes)
        has_own_times = bool(stored.manifest.time) and task.has_own_times(stored)
        if moved := moved_since(self.hosted, task, question, len(self.fanouts)):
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
        if not question.top:
            with self.computed(nodes, times) as outputs:
                yield chain.from_iterable(self.predictions(outputs, each) for each in batches)
            return
        time = one_time_of(times)
        with self.for_ranking(nodes, time) as outputs:
            recommender, scorer, index = self.recommender(time), self.scorer(outputs), None
            if question.is_approximate:
                index = self.passes.index(time) if self.passes else recommender.index(scorer)
            yield chain.from_iterable(
                recommender.tables(each, scorer, question.top, self._new_edges, index) for each in batches
            )


def share_of(asked: KeyedExamples, worker: Worker) -> KeyedExamples:
    rows = worker.span(len(asked.examples))
    return asked[rows.start : rows.stop]
