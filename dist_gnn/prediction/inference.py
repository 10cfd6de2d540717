"""A network on a hosted graph: from examples to their outputs, or to the rows that users get.

This is the one place that chooses between mini-batches and a pass over the whole graph.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import fanouts_for
from dist_gnn.loader.clock import moment
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.overlay import Additions
from dist_gnn.loader.worker import Worker
from dist_gnn.models.base import NodeOutputs
from dist_gnn.models.stack import Model
from dist_gnn.prediction.batches import Batched, EachAtItsTime, FromBatches, Outputs, try_batches
from dist_gnn.prediction.layerwise import layerwise
from dist_gnn.prediction.requests import Request
from dist_gnn.prediction.since import changed_nodes
from dist_gnn.prediction.whole_batches import SizedBatches
from dist_gnn.run.spec import Network
from dist_gnn.tables.cells.times import time_column
from dist_gnn.tables.schema.definition import NO_TIME

if TYPE_CHECKING:
    from dist_gnn.prediction.recommending import Recommending, VectorIndex

_CHUNK_NODES = 16_384  # the number of nodes that go through the task's head at once
_KEPT_PASSES = 4


def prediction_fanouts(network: Network) -> list[int]:
    """The run's fanouts for predictions and final scores, one for each hop."""
    given = network.task.config.sampling.prediction_fanouts
    return fanouts_for(network.model.hops, given, "sampling.fanouts")


def share_of(keyed: KeyedExamples, worker: Worker) -> KeyedExamples:
    """This worker's even share of the examples."""
    rows = worker.share(len(keyed.examples))
    return keyed[rows.start : rows.stop]


@dataclass(frozen=True)
class Inference:
    """Runs a network on a graph. Every worker has one, and must call its methods in the same order."""

    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    embeddings: bool = False
    additions: Additions | None = None  # a request's new rows; `graph` has them already
    passes: "Passes | None" = None  # kept between requests
    is_bounded: bool = False  # raise `TooManyEdges` where a request for some nodes would take a whole pass
    watch: Callable[[Examples, pa.Table | None], None] | None = None  # sees what `answers` covers

    def for_request(self, request: Request, is_bounded: bool = False) -> "Inference":
        """A copy whose graph has the request's new rows."""
        additions = request.additions
        graph = additions.over(self.graph) if additions else self.graph
        return replace(
            self, graph=graph, embeddings=request.embeddings, additions=additions, is_bounded=is_bounded
        )

    @property
    def recommending(self) -> "Recommending":
        """The one way from here into the code for recommendations."""
        from dist_gnn.prediction.recommending import Recommending

        return Recommending(self)

    @property
    def batched(self) -> Batched:
        return Batched(
            self.network.model, self.graph, self.fanouts, self.hosted.worker.device, self.embeddings
        )

    def batched_at(self, time: float | None) -> Batched:
        """Like `batched`, on the graph as it was at that time."""
        return replace(self.batched, graph=self.graph.as_of(None if time is None else moment(time)))

    def _time_range(self, times: Tensor | None) -> tuple[float, float]:
        """The first and the last of all workers' times. Without any times, both are the default time."""
        extremes = [] if times is None or not len(times) else [float(times.min()), float(times.max())]
        extremes = list(chain.from_iterable(self.hosted.worker.group.gather(extremes)))
        if not extremes:
            extremes = [self.network.task.default_time(self.hosted.shard_spec.stored)]
        return min(extremes), max(extremes)

    def computed(self, nodes: Tensor | None, times: Tensor | None = None) -> AbstractContextManager[Outputs]:
        """The outputs of these nodes at these times, or of all nodes if `nodes` is None."""
        time = None
        if self.graph.clock:
            first, time = self._time_range(times)
            if first != time:  # a pass over the graph serves only one time
                return nullcontext(self.batched if self.is_bounded else self.in_batches(self.batched))
        batched = self.batched_at(time)
        if self.is_bounded and nodes is not None:
            return nullcontext(batched)

        model = self.network.model
        if not isinstance(model, Model):
            return nullcontext(self._without_pass(batched, nodes))
        outputs = None if nodes is None else try_batches(batched, self.hosted, nodes.unique())
        # A whole pass needs all workers. So if one worker gives up on mini-batches, all take the pass.
        if self.hosted.worker.group.any(outputs is None):
            return layerwise(model, batched.graph, self.hosted, self.fanouts, self.embeddings)
        assert outputs is not None
        return nullcontext(outputs)

    def in_batches(self, batched: Batched) -> Outputs:
        """Outputs that are computed when they are asked for, in as many mini-batches as it takes."""
        return EachAtItsTime(batched) if isinstance(batched.model, Model) else SizedBatches(batched)

    def _without_pass(self, batched: Batched, nodes: Tensor | None) -> Outputs:
        """`computed` for a user's whole model."""
        outputs = self.in_batches(batched)
        if not self.network.task.recommends:
            return outputs
        # A ranking reads each destination's outputs many times, so they are kept.
        nodes = torch.arange(self.graph.size, dtype=torch.int32) if nodes is None else nodes.unique()
        return FromBatches(
            nodes, NodeOutputs(*(values.cpu() for values in outputs.outputs_of(nodes))), batched.device
        )

    def _with_history(self, examples: Examples) -> Examples:
        return self.recommending.with_history(examples) if self.network.task.recommends else examples

    @torch.no_grad()
    def example_outputs(self, outputs: Outputs, examples: Examples) -> Tensor:
        """A row of the task's calibrated outputs for each example, on the host."""
        results = []
        for rows in examples.slices(_CHUNK_NODES):
            chunk = examples[rows]
            z = outputs.outputs_of(chunk.nodes, chunk.node_times).outputs
            results.append(self.network.task.calibrated(z, self._with_history(chunk).to(z.device)).cpu())
        return torch.cat(results)

    def _tables(self, outputs: Outputs, keyed: KeyedExamples, with_times: bool) -> Iterator[pa.Table]:
        """The rows that users get, in at least one table."""
        for rows in keyed.examples.slices(_CHUNK_NODES):
            chunk = keyed[rows]
            node_outputs = outputs.outputs_of(chunk.examples.nodes, chunk.examples.node_times)
            chunk = replace(chunk, examples=self._with_history(chunk.examples))
            table = self.network.task.prediction_table(chunk, node_outputs, self.embeddings)
            if self.watch:
                self.watch(chunk.examples, table)
            yield self._with_times(table, chunk.examples.times) if with_times else table

    def _watched(self, chunk: KeyedExamples) -> KeyedExamples:
        if self.watch:
            self.watch(chunk.examples, None)
        return chunk

    def _with_times(self, table: pa.Table, times: Tensor | None) -> pa.Table:
        """The table with a column `time`, from one time for all rows or from a time for each."""
        assert self.graph.clock and times is not None
        column = time_column(np.resize(times.numpy(), len(table)), self.graph.clock.kind)
        return table.drop_columns([name for name in table.column_names if name == "time"]).append_column(
            "time", column
        )

    def _stored_examples(self, request: Request) -> tuple[Iterator[KeyedExamples], Tensor | None]:
        """This worker's share of the stored examples that the request covers, and bounds on their times."""
        task, stored = self.network.task, self.hosted.shard_spec.stored
        per_node = request.embeddings or request.top is not None
        chunks = task.everything(stored, self.hosted.worker.share(stored.manifest.size), per_node)
        has_own_times = bool(stored.manifest.time) and task.has_own_times(stored)
        if moved := changed_nodes(self.hosted, task, request, len(self.fanouts)):
            chunks = (moved.among(chunk, has_own_times) for chunk in chunks)
        if not stored.manifest.time:
            return (chunk.passing(stored) for chunk in chunks), None
        latest = task.default_time(stored)
        at = latest if request.at is None and not has_own_times else request.at
        times = torch.tensor([NO_TIME, latest] if at is None else [at], dtype=torch.float64)
        return (chunk.predicted_at(at, latest).passing(stored) for chunk in chunks), times

    @contextmanager
    def answers(self, request: Request) -> Iterator[Iterator[pa.Table]]:
        """This worker's share of the rows that answer the request."""
        chunks: Iterable[KeyedExamples]
        if request.keyed is None:
            chunks, times = self._stored_examples(request)
            nodes = None
            if request.since is not None:  # the changed nodes may be few enough for mini-batches
                chunks = list(chunks)
                nodes = torch.cat([torch.empty(0).int(), *(chunk.examples.nodes for chunk in chunks)])
        else:
            share = share_of(request.keyed, self.hosted.worker)
            chunks, nodes, times = [share], share.examples.nodes, request.keyed.examples.times
        with_times = request.with_times and times is not None
        if request.top:
            chunks = map(self._watched, chunks)
            time = None if times is None or not len(times) else float(times[0])
            with self.recommending.top(chunks, nodes, time, request.top, request.is_approximate) as tables:
                yield (self._with_times(table, times) for table in tables) if with_times else tables
        else:
            with self.computed(nodes, times) as outputs:
                yield chain.from_iterable(self._tables(outputs, chunk, with_times) for chunk in chunks)


@dataclass
class _Pass:
    outputs: Outputs
    index: "VectorIndex | None" = None


class Passes:
    """A cache of all sources' and destinations' outputs, at the last few times that top K requests named."""

    def __init__(self, inference: Inference) -> None:
        self._lock = threading.Lock()
        self._inference = inference

        @lru_cache(_KEPT_PASSES)
        def at(time: float | None) -> _Pass:
            # The stack keeps the original alive, so a finalizer on the original would never run. Readers get
            # a copy instead, and the pass's files are removed once the copy is no longer used.
            stack = ExitStack()
            outputs = copy(stack.enter_context(inference.recommending.endpoint_outputs(time)))
            weakref.finalize(outputs, stack.close)
            return _Pass(outputs)

        self._at = at

    def at(self, time: float | None) -> Outputs:
        with self._lock:
            return self._at(time).outputs

    def index(self, time: float | None) -> "VectorIndex":
        with self._lock:
            kept = self._at(time)
            if kept.index is None:
                kept.index = self._inference.recommending.index(kept.outputs, time)
            return kept.index
