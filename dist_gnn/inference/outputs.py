"""The outputs of chosen nodes, by the cheaper way: mini-batches, or a pass over the whole graph."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph
from dist_gnn.graph.worker import Mounted
from dist_gnn.inference.layerwise import layerwise
from dist_gnn.models.stack import Model
from dist_gnn.sampling.sampler import MiniBatch, Sampler, TooManyEdges

ONE_BATCH = 1024  # nodes
_BATCH_VALUES = 1 << 28  # edges × feature width: what a batch gathers at worst
_PROBE = 16


@dataclass(frozen=True)
class Inference:
    """Results are a list: the outputs and, with `hidden`, the last hidden layer. Nodes do not repeat."""

    model: Model
    graph: Graph
    mounted: Mounted
    fanouts: Sequence[int]
    hidden: bool = False

    @property
    def _max_edges(self) -> int:
        return _BATCH_VALUES // max(128, self.mounted.spec.encoder.width)

    def _sample(self, nodes: Tensor, max_edges: int) -> MiniBatch:
        on_host = self.mounted.worker.device.type == "cpu"
        return Sampler(self.graph, self.fanouts, self.model.reads_table and on_host).sample(
            nodes, 0, max_edges
        )

    def at_once(self, nodes: Tensor, max_edges: int) -> list[Tensor]:
        """One mini-batch, or `TooManyEdges`."""
        batch = self._sample(nodes, max_edges).to(self.mounted.worker.device)
        with torch.no_grad():
            results = self.model(batch.blocks, batch.features, batch.degrees)
        return [values.cpu() for values in results[: 1 + self.hidden]]

    def _in_batches(self, nodes: Tensor) -> list[Tensor] | None:
        if len(nodes) <= ONE_BATCH:
            with suppress(TooManyEdges):
                return self.at_once(nodes, self._max_edges)
        try:
            probe = nodes[:: max(1, len(nodes) // _PROBE)]
            each = 1 + self._sample(probe, self._max_edges).edges / len(probe)
            manifest, workers = self.mounted.spec.stored.manifest, self.mounted.worker.group.size
            if each * len(nodes) * workers > self.model.hops * manifest.edges:
                return None
            pieces = [
                self.at_once(c, self._max_edges) for c in nodes.split(int(self._max_edges / each / 4) + 1)
            ]
        except TooManyEdges:
            return None
        return [torch.cat(column) for column in zip(*pieces, strict=True)]

    def of(self, nodes: Tensor) -> list[Tensor]:
        """Every worker calls this, each with nodes of its own."""
        results = self._in_batches(nodes)
        if any(self.mounted.worker.group.gather(results is None)) or results is None:
            with layerwise(self.model, self.graph, self.mounted, self.fanouts, self.hidden) as read:
                return read(nodes)
        return results
