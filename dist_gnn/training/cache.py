"""Choosing and storing the remote nodes that training will ask for most (after SALIENT++, MLSys 2023)."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.device import FeatureTable
from dist_gnn.graph.interface import FEATURES, Graph
from dist_gnn.graph.local import shared
from dist_gnn.graph.remote import Cache
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.arrays import open_arrays, write_arrays
from dist_gnn.workers.hosting import HostedShard

_CHUNK = 16_384


@dataclass(frozen=True)
class SamplingLoad:
    """How a machine's training reaches into the graph."""

    seeds: Tensor
    chance: float  # that a given seed is in a given worker's batch
    fanouts: Sequence[int]

    @property
    def key(self) -> str:
        return hashlib.sha256(
            self.seeds.numpy().tobytes() + repr((self.chance, self.fanouts)).encode()
        ).hexdigest()[:12]


def visit_rates(graph: Graph, load: SamplingLoad, budget: int) -> Tensor:
    """How often a step is expected to draw each node.

    A node that is in the batch with probability p draws each of its n neighbours with p × fanout / n.
    Each hop follows about `budget` nodes, the likely ones surely and the others in proportion.
    """
    rates = torch.zeros(graph.size).index_add_(0, load.seeds, torch.full(load.seeds.shape, load.chance))
    budget = max(budget, _CHUNK)
    random = torch.Generator().manual_seed(0)
    for fanout in load.fanouts:
        nodes = rates.nonzero()[:, 0].int()
        chances = -torch.expm1(-rates[nodes])
        if len(nodes) > budget:
            floor = chances.sum() / budget
            kept = torch.rand(len(nodes), generator=random) * floor < chances
            nodes = nodes[kept]
            chances = chances[kept].clamp(min=floor)
        for chunk, chance in zip(nodes.split(_CHUNK), chances.split(_CHUNK), strict=True):
            found = graph.neighbours(chunk, Draw(max(-1, 64 * fanout)))
            drawn = Draw(fanout).counts(found.totals)
            rates.index_add_(
                0, found.sources, (chance * drawn / found.counts).repeat_interleave(found.counts)
            )
    return rates


def own_visit_rates(hosted: HostedShard, load: SamplingLoad) -> Tensor:
    """The rates of this machine's nodes. One worker computes them, and others and restarts reuse them."""
    own = hosted.shard.nodes

    def build(folder: Path) -> None:
        rates = visit_rates(hosted.graph(hosted.shard_spec.view), load, len(own))
        write_arrays(folder, [{"rates": rates[own.start : own.stop].numpy()}])

    key = f"{hosted.shard_spec.key(own)}-rates-{load.key}"
    with hosted.worker.scratch.kept(key, build, 4 * len(own)) as folder:
        return shared(open_arrays(folder)["rates"])


@contextmanager
def open_cache(hosted: HostedShard, fraction: float, load: SamplingLoad) -> Iterator[dict[str, Tensor]]:
    """Built by one of a machine's workers, shared by all, and reused by later runs."""
    graph = hosted.graph(hosted.shard_spec.view)
    own = hosted.shard.nodes
    spec = hosted.shard_spec
    count = min(int(fraction * len(own)), graph.size - len(own))

    def pieces() -> Iterator[dict[str, np.ndarray]]:
        rates = visit_rates(graph, load, len(own))
        rates[own.start : own.stop] = -1
        nodes = rates.topk(count, sorted=False).indices.sort().values.int()
        for chunk in nodes.split(_CHUNK):
            yield {"nodes": chunk.numpy(), "features": graph.read(FEATURES, chunk).values().numpy()}

    def build(folder: Path) -> None:
        write_arrays(folder, pieces())

    key = f"{spec.key(own)}-{count}-{load.key}"
    size = 4 * count * (spec.encoder.width + 1)
    with hosted.worker.scratch.kept(key, build, size) as folder:
        yield {name: shared(array) for name, array in open_arrays(folder).items()}


def as_cache(arrays: dict[str, Tensor], graph_nodes: int, device: torch.device, resident: bool) -> Cache:
    """`resident` copies the features to the device; otherwise they are brought as needed."""
    rows = torch.full((graph_nodes,), -1, dtype=torch.int32)
    rows[arrays["nodes"]] = torch.arange(len(arrays["nodes"]), dtype=torch.int32)
    table = FeatureTable(arrays["features"], device, None if resident else torch.arange(0))
    return Cache(rows.to(device), table.read)
