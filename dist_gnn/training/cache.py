"""Choosing and storing the remote nodes that training will ask for most (after SALIENT++, MLSys 2023)."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, NodeTable
from dist_gnn.graph.local import shared
from dist_gnn.graph.remote import Cache
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.arrays import open_arrays, write_arrays
from dist_gnn.store.shard_spec import digest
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
        write_arrays(folder, ({"rates": rates[run.start : run.stop].numpy()} for run in own))

    with hosted.worker.scratch.kept(f"{hosted.shard.key}-rates-{load.key}", build, 4 * len(own)) as folder:
        return shared(open_arrays(folder)["rates"])


@contextmanager
def open_cache(hosted: HostedShard, table: NodeTable, fraction: float, load: SamplingLoad) -> Iterator[Cache]:
    """Built by one of a machine's workers, shared by all, and reused by later runs."""
    graph = hosted.graph(hosted.shard_spec.view)
    own = hosted.shard.nodes
    count = min(int(fraction * len(own)), graph.size - len(own))

    def pieces() -> Iterator[dict[str, np.ndarray]]:
        rates = visit_rates(graph, load, len(own))
        for run in own:
            rates[run.start : run.stop] = -1
        nodes = rates.topk(count, sorted=False).indices.sort().values.int()
        rows = np.full(graph.size, -1, np.int32)
        rows[nodes.numpy()] = np.arange(count)
        yield {"nodes": nodes.numpy(), "rows": rows}
        for chunk in nodes.split(_CHUNK):
            yield {"values": graph.read(table, chunk).values().numpy()}

    key = digest(hosted.shard.key, table, count, load.key)
    size = 4 * (count * (hosted.local.values(table).shape[1] + 1) + graph.size)
    with hosted.worker.scratch.kept(key, lambda folder: write_arrays(folder, pieces()), size) as folder:
        arrays = open_arrays(folder)
        yield Cache(folder / "values", shared(arrays["nodes"]), shared(arrays["rows"]))
