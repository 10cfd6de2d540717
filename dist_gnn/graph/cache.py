"""Choosing and storing the remote nodes that training will ask for most (after SALIENT++, MLSys 2023)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph
from dist_gnn.graph.local import shared
from dist_gnn.graph.remote import Cache
from dist_gnn.store.arrays import open_arrays, write_arrays
from dist_gnn.store.scratch import Scratch

_CHUNK = 16_384


@dataclass(frozen=True)
class Demand:
    """How a machine's training reaches into the graph."""

    seeds: Tensor
    chance: float  # that a given seed is in a given worker's batch
    fanouts: Sequence[int]


def visit_rates(graph: Graph, demand: Demand, budget: int) -> Tensor:
    """How often a step is expected to draw each node.

    A node that is in the batch with probability p draws each of its n neighbours with p × fanout / n.
    Each hop follows about `budget` nodes, the likely ones surely and the others in proportion.
    """
    rates = torch.zeros(graph.size).index_add_(0, demand.seeds, torch.full(demand.seeds.shape, demand.chance))
    random = torch.Generator().manual_seed(0)
    for fanout in demand.fanouts:
        nodes = rates.nonzero()[:, 0].int()
        chances = -torch.expm1(-rates[nodes])
        if len(nodes) > budget:
            floor = chances.sum() / budget
            kept = torch.rand(len(nodes), generator=random) * floor < chances
            nodes, chances = nodes[kept], chances[kept].clamp(min=floor)
        for chunk, chance in zip(nodes.split(_CHUNK), chances.split(_CHUNK), strict=True):
            found = graph.neighbours(chunk, -1 if fanout < 0 else 64 * fanout)
            drawn = found.totals if fanout < 0 else found.totals.clamp(max=fanout)
            rates.index_add_(
                0, found.sources, (chance * drawn / found.counts).repeat_interleave(found.counts)
            )
    return rates


@contextmanager
def open_cache(
    graph: Graph, own: range, fraction: float, demand: Demand, shard_key: str, width: int, scratch: Scratch
) -> Iterator[Cache]:
    """Built by one of a machine's workers, shared by all, and reused by later runs."""
    count = min(int(fraction * len(own)), graph.size - len(own))

    def pieces() -> Iterator[dict[str, np.ndarray]]:
        rates = visit_rates(graph, demand, max(len(own), _CHUNK))
        rates[own.start : own.stop] = -1
        nodes = rates.topk(count, sorted=False).indices.sort().values.int()
        for chunk in nodes.split(_CHUNK):
            rows = graph.read(chunk)
            yield {
                "nodes": chunk.numpy(),
                "features": rows.values(0).numpy(),
                "degrees": rows.values(1).numpy(),
            }

    def build(folder: Path) -> None:
        write_arrays(folder, pieces())

    key = "-".join(map(str, [shard_key, count, f"{demand.chance:.3g}", *demand.fanouts]))
    with scratch.kept(key, build, 4 * count * (width + 2)) as folder:
        arrays = {name: shared(array) for name, array in open_arrays(folder).items()}
        rows = torch.full((graph.size,), -1, dtype=torch.int32)
        rows[arrays["nodes"]] = torch.arange(count, dtype=torch.int32)
        yield Cache(rows, (arrays["features"], arrays["degrees"]))
