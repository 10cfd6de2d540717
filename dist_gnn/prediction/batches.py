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
from dist_gnn.models.stack import Model, NodeOutputs

MAX_EDGES = 2_000_000
_MAX_FEATURE_VALUES = 1 << 28


@dataclass(frozen=True)
class Batched:
    """Runs the model on one mini-batch, in one worker. Over `max_edges` edges raise `TooManyEdges`."""

    model: Model
    graph: Graph
    fanouts: Sequence[int]
    device: torch.device
    embeddings: bool = False

    @property
    def max_edges(self) -> int:
        rows = _MAX_FEATURE_VALUES // self.model.input_width
        return MAX_EDGES if self.graph.size <= rows else min(MAX_EDGES, rows)

    def sample(self, nodes: Tensor, times: Tensor | None = None, is_bounded: bool = True) -> MiniBatch:
        reads_table = self.model.reads_table and self.device.type == "cpu"  # no table is uploaded whole
        sampler = Sampler(
            self.graph, self.fanouts, reads_table, repeatable=True, reads_degrees=self.model.reads_degrees
        )
        return sampler.sample(nodes, 0, self.max_edges if is_bounded else None, times)

    @torch.no_grad()
    def outputs_of(self, nodes: Tensor, times: Tensor | None = None, is_bounded: bool = True) -> NodeOutputs:
        batch = self.sample(nodes, times, is_bounded)
        return self.model(
            batch if self.graph.device == self.device else batch.to(self.device), self.embeddings
        )


_ONE_BATCH = 1024  # so many nodes are first tried in a single batch
_PROBE = 16  # nodes whose neighbourhoods stand for the others'


class Outputs(Protocol):
    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        """These nodes' outputs, on the worker's device. Embeddings are empty unless they were asked for."""


@dataclass(frozen=True)
class FromBatches:
    nodes: Tensor  # sorted
    found: NodeOutputs  # on the host
    device: torch.device

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        rows = torch.searchsorted(self.nodes, nodes)
        return NodeOutputs(*(values[rows].to(self.device) for values in self.found))


class EachAtItsTime:
    """Outputs at many times, from mini-batches. A pass over the graph would serve only one time."""

    def __init__(self, batched: Batched) -> None:
        self._batched = batched
        self._size = _ONE_BATCH

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        times = torch.empty(0).double() if times is None else times
        order = times.argsort(stable=True)  # nodes of one time share their work
        pieces = list[NodeOutputs]()
        done = 0
        while done < len(nodes) or not pieces:
            rows = order[done : done + self._size]
            try:
                pieces.append(self._batched.outputs_of(nodes[rows], times[rows], is_bounded=len(rows) > 1))
                done += len(rows)
                self._size = min(_ONE_BATCH, self._size + 1 + self._size // 16)
            except TooManyEdges:
                self._size = len(rows) // 2
        places = order.argsort().to(self._batched.device)
        return NodeOutputs(*(torch.cat(values)[places] for values in zip(*pieces, strict=True)))


def _run(batched: Batched, nodes: Tensor, batch_size: int) -> FromBatches:
    outputs = []
    last_inputs = []
    for found in map(batched.outputs_of, nodes.split(batch_size)):
        outputs.append(found.outputs.cpu())
        last_inputs.append(found.embeddings.cpu())
    return FromBatches(nodes, NodeOutputs(torch.cat(outputs), torch.cat(last_inputs)), batched.device)


def try_batches(batched: Batched, hosted: HostedShard, nodes: Tensor) -> FromBatches | None:
    """Outputs from mini-batches. None if a batch is too large, or if a whole pass would cost less."""
    if len(nodes) <= _ONE_BATCH:
        with suppress(TooManyEdges):
            return _run(batched, nodes, _ONE_BATCH)
    with suppress(TooManyEdges):
        probe = nodes[:: max(1, len(nodes) // _PROBE)]
        edges_per_node = 1 + batched.sample(probe).edges / len(probe)
        whole_pass = batched.model.hops * hosted.shard_spec.stored.manifest.edges / hosted.worker.group.size
        if edges_per_node * len(nodes) <= whole_pass:
            return _run(batched, nodes, int(batched.max_edges / edges_per_node / 4) + 1)
    return None


@dataclass(frozen=True)
class Patched:
    """The outputs of a pass over the stored graph, except for the nodes that a request's rows reach."""

    stored: Outputs
    reached: FromBatches

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        is_reached = torch.isin(nodes, self.reached.nodes)
        outputs = self.stored.outputs_of(torch.where(is_reached, 0, nodes)).outputs
        outputs[is_reached.to(outputs.device)] = self.reached.outputs_of(nodes[is_reached]).outputs
        return NodeOutputs(outputs, outputs[:, :0])
