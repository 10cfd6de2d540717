"""The outputs of a user's whole model. It cannot run one layer at a time, so it takes mini-batches."""

import logging
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from dist_gnn.loader.sampler import MiniBatch, TooManyEdges
from dist_gnn.models.base import NodeOutputs
from dist_gnn.prediction.batches import Batched

log = logging.getLogger("dist_gnn")

_FIRST_NODES = 256
_MOST_NODES = 1 << 16


class SizedBatches:
    """Batches that grow and shrink, so that each has about as many edges as memory allows."""

    def __init__(self, batched: Batched) -> None:
        self._batched = batched
        self._size = _FIRST_NODES
        self._usual_edges = batched.max_edges // 4
        self._has_warned = False

    def outputs_of(self, nodes: Tensor, times: Tensor | None = None) -> NodeOutputs:
        # Nodes of one time, and nodes with close numbers, share many neighbours.
        order = (nodes if times is None or not len(times) else times).argsort(stable=True)
        chunks = list[NodeOutputs]()
        done = 0
        while done < len(nodes) or not chunks:
            rows = order[done : done + self._size]
            batch, count = self._first_batch(nodes[rows], None if times is None else times[rows])
            chunks.append(self._batched.run(batch))
            done += count
        places = order.argsort().to(self._batched.device)
        return NodeOutputs(*(torch.cat(values)[places] for values in zip(*chunks, strict=True)))

    def _first_batch(self, nodes: Tensor, times: Tensor | None) -> tuple[MiniBatch, int]:
        """A batch for the first of these nodes, and the number of nodes that it covers."""
        count = len(nodes)
        while count > 1:
            with suppress(TooManyEdges):
                batch = self._batched.sample(
                    nodes[:count], None if times is None else times[:count], self._usual_edges
                )
                if count == self._size or count < len(nodes):
                    has_room = 2 * batch.edges <= self._usual_edges
                    self._size = min(_MOST_NODES, 2 * count if has_room else count + 1 + count // 16)
                return batch, count
            count //= 2
        if len(nodes) > 1:
            self._size = 2
        return self._alone(nodes[:1], None if times is None else times[:1])

    def _alone(self, node: Tensor, time: Tensor | None) -> tuple[MiniBatch, int]:
        """The batch of a node whose neighbourhood may hold a hub."""
        batched = self._batched
        fanout = batched.max_edges
        while True:
            try:
                batch = batched.sample(node, time, batched.max_edges)
                break
            except TooManyEdges:
                fanout //= 2
                batched = replace(
                    batched,
                    fanouts=[fanout if given < 0 else min(given, fanout) for given in batched.fanouts],
                )
        if batched is not self._batched and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Some nodes' neighbourhoods have over %s edges, which is too many for this model's memory. "
                "Their predictions use a fixed sample of each hub's neighbours. All others are exact.",
                f"{batched.max_edges:,}",
            )
        # A hub's other neighbours need mostly the same edges. So let them share a batch of that size.
        self._usual_edges = min(batched.max_edges, max(self._usual_edges, 2 * batch.edges))
        return batch, len(node)
