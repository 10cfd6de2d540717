"""The outputs of chosen nodes, by the cheaper way: mini-batches, or a pass over the whole graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.interface import Graph
from dist_gnn.inference.layerwise import layerwise
from dist_gnn.run.network import Network
from dist_gnn.sampling.sampler import Sampler, TooManyEdges
from dist_gnn.tables.types import list_array
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.workers.hosting import HostedShard

Read = Callable[[Tensor], list[Tensor]]
"""From nodes to their outputs and, if asked for, their last hidden layer."""

MAX_EDGES = 2_000_000  # of one mini-batch
_ONE_BATCH = 1024  # nodes
_GATHERED_VALUES = 1 << 28
_PIECE_NODES = 16_384
_PROBE = 16


@dataclass(frozen=True)
class Inference:
    network: Network
    graph: Graph
    hosted: HostedShard
    fanouts: Sequence[int]
    hidden: bool = False
    hurried: bool = False  # raise `TooManyEdges` rather than take more than one mini-batch

    @property
    def _max_edges(self) -> int:
        rows = _GATHERED_VALUES // self.hosted.shard_spec.encoder.width
        return MAX_EDGES if self.graph.size <= rows else min(MAX_EDGES, rows)

    def _sample(self, nodes: Tensor) -> MiniBatch:
        reads_table = self.network.model.reads_table and self.hosted.worker.device.type == "cpu"
        return Sampler(self.graph, self.fanouts, reads_table, steady=True).sample(nodes, 0, self._max_edges)

    def _at_once(self, nodes: Tensor) -> list[Tensor]:
        with torch.no_grad():
            results = self.network.model(self._sample(nodes).to(self.hosted.worker.device))
        return [values.cpu() for values in results[: 1 + self.hidden]]

    def _in_batches(self, nodes: Tensor) -> list[Tensor] | None:
        """None where a pass over the whole graph is cheaper."""
        if self.hurried:
            return self._at_once(nodes)
        if len(nodes) <= _ONE_BATCH:
            with suppress(TooManyEdges):
                return self._at_once(nodes)
        try:
            probe = nodes[:: max(1, len(nodes) // _PROBE)]
            each = 1 + self._sample(probe).edges / len(probe)
            manifest, workers = self.hosted.shard_spec.stored.manifest, self.hosted.worker.group.size
            if each * len(nodes) * workers > self.network.model.hops * manifest.edges:
                return None
            pieces = [self._at_once(chunk) for chunk in nodes.split(int(self._max_edges / each / 4) + 1)]
        except TooManyEdges:
            return None
        return [torch.cat(column) for column in zip(*pieces, strict=True)]

    @contextmanager
    def reading(self, nodes: Tensor | None) -> Iterator[Read]:
        """Every worker calls this, with the nodes that it will read, or None for any."""
        known = torch.empty(0) if nodes is None else nodes.unique()
        results = None if nodes is None else self._in_batches(known)
        if any(self.hosted.worker.group.gather(results is None)) or results is None:
            with layerwise(self.network.model, self.graph, self.hosted, self.fanouts, self.hidden) as read:
                yield read
        else:
            yield lambda wanted: [values[torch.searchsorted(known, wanted)] for values in results]

    def outputs(self, examples: Examples) -> Tensor:
        """What the task's head gives."""
        device = self.hosted.worker.device
        with self.reading(examples.nodes) as read, torch.no_grad():
            pieces = (examples[rows] for rows in examples.slices(_PIECE_NODES))
            return torch.cat(
                [self.network.task(read(p.nodes)[0].to(device), p.to(device)).cpu() for p in pieces]
            )

    def predictions(self, read: Read, subjects: KeyedExamples) -> Iterator[pa.Table]:
        """As users get them, in at least one table."""
        device = self.hosted.worker.device
        for piece in (subjects[rows] for rows in subjects.examples.slices(_PIECE_NODES)):
            z, *hidden = read(piece.examples.nodes)
            if not z.isfinite().all():
                raise UserError(
                    "The model's outputs overflow. Check the size of the features and the weights."
                )
            columns = piece.keys | self.network.task.predictions(z.to(device), piece.examples.to(device))
            if hidden:
                columns.setdefault("embedding", list_array(hidden[0].numpy()))
            yield pa.table(columns)
