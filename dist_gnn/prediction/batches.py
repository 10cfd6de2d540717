"""The outputs of some nodes, from mini-batches."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.sampler import MiniBatch, Sampler, TooManyEdges
from dist_gnn.models.base import NodeModel, NodeOutputs
from dist_gnn.models.whole import WholeModel

MAX_EDGES = 2_000_000
_MAX_FEATURE_VALUES = 1 << 28
_LEAST_WIDTH = 32  # an edge takes about this many values in indices and copies, whatever the model
_ONE_BATCH = 1024  # up to this many nodes are first tried in a single batch
_PROBE = 16  # the number of nodes that are sampled to estimate the edges per node


@dataclass(frozen=True)
class Batched:
    """Runs the model on one mini-batch, in one worker. A batch over `max_edges` raises `TooManyEdges`."""

    model: NodeModel
    graph: Graph
    fanouts: Sequence[int]
    device: torch.device
    embeddings: bool = False

    @property
    def max_edges(self) -> int:
        """The limit on a batch's edges. It is lower for wide features, since each edge may bring a row."""
        if isinstance(self.model, WholeModel):  # its layers may hold a row for each edge
            return _MAX_FEATURE_VALUES // max(self.model.widest, _LEAST_WIDTH)
        rows = _MAX_FEATURE_VALUES // self.model.input_width
        return MAX_EDGES if self.graph.size <= rows else min(MAX_EDGES, rows)

    def sample(self, nodes: Tensor, times: Tensor | None = None, max_edges: int | None = None) -> MiniBatch:
        model = self.model
        sampler = Sampler(
            self.graph,
            self.fanouts,
            reads_table=model.reads_table and self.device.type == "cpu",  # no table is uploaded whole
            repeatable=True,
            reads_degrees=model.reads_degrees,
            expands_once=model.expands_once,
        )
        return sampler.sample(nodes, 0, max_edges, times)

    @torch.no_grad()
    def run(self, batch: MiniBatch) -> NodeOutputs:
        return self.model(
            batch if self.graph.device == self.device else batch.to(self.device), self.embeddings
        )

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None, is_bounded: bool = True) -> NodeOutputs:
        return self.run(self.sample(nodes, times, self.max_edges if is_bounded else None))


class Outputs(Protocol):
    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        """These nodes' outputs, on the worker's device. Embeddings are empty unless they were asked for."""


@dataclass(frozen=True)
class FromBatches:
    """Outputs that were computed for some nodes, and are held in memory."""

    nodes: Tensor  # sorted
    held: NodeOutputs  # on the host
    device: torch.device

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        rows = torch.searchsorted(self.nodes, nodes)
        return NodeOutputs(*(values[rows].to(self.device) for values in self.held))


class EachAtItsTime:
    """Outputs at many times, from mini-batches. A pass over the graph would serve only one time."""

    def __init__(self, batched: Batched) -> None:
        self._batched = batched
        self._size = _ONE_BATCH  # halves when a batch is too large, and then grows slowly

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        times = torch.empty(0).double() if times is None else times
        order = times.argsort(stable=True)  # nodes of one time share their work
        chunks = list[NodeOutputs]()
        done = 0
        while done < len(nodes) or not chunks:
            rows = order[done : done + self._size]
            try:
                chunks.append(self._batched.outputs_of(nodes[rows], times[rows], is_bounded=len(rows) > 1))
                done += len(rows)
                self._size = min(_ONE_BATCH, self._size + 1 + self._size // 16)
            except TooManyEdges:
                self._size = len(rows) // 2
        places = order.argsort().to(self._batched.device)
        return NodeOutputs(*(torch.cat(values)[places] for values in zip(*chunks, strict=True)))


def _in_batches(batched: Batched, nodes: Tensor, batch_size: int) -> FromBatches:
    outputs = []
    embeddings = []
    for batch in map(batched.outputs_of, nodes.split(batch_size)):
        outputs.append(batch.outputs.cpu())
        embeddings.append(batch.embeddings.cpu())
    return FromBatches(nodes, NodeOutputs(torch.cat(outputs), torch.cat(embeddings)), batched.device)


def try_batches(batched: Batched, hosted: HostedShard, nodes: Tensor) -> FromBatches | None:
    """Outputs from mini-batches. None if a batch is too large, or if a whole pass would cost less."""
    if len(nodes) <= _ONE_BATCH:
        with suppress(TooManyEdges):
            return _in_batches(batched, nodes, _ONE_BATCH)
    with suppress(TooManyEdges):
        probe = nodes[:: max(1, len(nodes) // _PROBE)]
        edges_per_node = 1 + batched.sample(probe, max_edges=batched.max_edges).edges / len(probe)
        pass_edges = batched.model.hops * hosted.shard_spec.stored.manifest.edges / hosted.worker.group.size
        if edges_per_node * len(nodes) <= pass_edges:
            return _in_batches(batched, nodes, int(batched.max_edges / edges_per_node / 4) + 1)
    return None
