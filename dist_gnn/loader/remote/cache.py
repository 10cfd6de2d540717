"""Choosing and storing the rows that training will ask for most (after SALIENT++, MLSys 2023).

The cache holds other machines' rows, and this machine's hottest rows if its shard does not fit in memory.
The operating system keeps whole pages in memory. In a shard, a hot row shares its page with cold rows.
In the cache, hot rows lie together, so more of them stay in memory.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.files.arrays import open_arrays, write_arrays
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.kernels.sampling.relabel import distinct, relabel
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.remote.client import Cache, are_remote
from dist_gnn.loader.shard.local import nodes_in, rows_in, shared
from dist_gnn.loader.sources import NodeTable

_CHUNK = 16_384
_LEAST_RATES = 1 << 20
# The share of a machine's memory for a table's rows; the rest is for edges and workers.
_SHARE_OF_MEMORY = 0.5


@dataclass(frozen=True)
class SamplingLoad:
    """What a machine's training samples: its seed nodes, how often each is used, and the fanouts."""

    seeds: Tensor
    chance: float  # the probability that a given seed is in a given worker's batch
    fanouts: Sequence[int]

    @property
    def key(self) -> str:
        return hashlib.sha256(
            self.seeds.numpy().tobytes() + repr((self.chance, self.fanouts)).encode()
        ).hexdigest()[:12]


class _Rates:
    """Running sums of visit rates, by node. To bound memory, only the `most` largest are kept."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._chunks = [(torch.empty(0, dtype=torch.int32), torch.empty(0))]
        self._added = 0

    def add(self, nodes: Tensor, amounts: Tensor) -> None:
        self._chunks.append((nodes, amounts))
        self._added += len(nodes)
        if self._added > self._most:
            self.sums()

    def sums(self) -> tuple[Tensor, Tensor]:
        """The nodes that are kept, and the sum of the amounts of each."""
        repeated, amounts = map(torch.cat, zip(*self._chunks, strict=True))
        nodes, places = distinct(repeated)
        rates = torch.zeros(len(nodes)).index_add_(0, places, amounts)
        if len(nodes) > self._most:
            rates, largest = rates.topk(self._most, sorted=False)
            nodes = nodes[largest]
        self._chunks = [(nodes, rates)]
        self._added = 0
        return nodes, rates


def visit_rates(graph: Graph, load: SamplingLoad, budget: int, most: int) -> tuple[Tensor, Tensor]:
    """The `most` nodes that a step is expected to draw most often, and how often.

    A node that is in the batch with probability p draws each of its n neighbours with probability p × fanout
    / n.
    Each hop expands about `budget` nodes: all the likely nodes, and a weighted sample of the rest.
    """
    budget = max(budget, _CHUNK)
    rates = _Rates(max(most, _LEAST_RATES))
    rates.add(load.seeds, torch.full(load.seeds.shape, load.chance))
    random = torch.Generator().manual_seed(0)
    for fanout in load.fanouts:
        nodes, so_far = rates.sums()
        nodes, order = nodes.sort()
        chances = -torch.expm1(-so_far[order])
        if len(nodes) > budget:
            floor = chances.sum() / budget
            kept = torch.rand(len(nodes), generator=random) * floor < chances
            nodes = nodes[kept]
            chances = chances[kept].clamp(min=floor)
        for chunk, chance in zip(nodes.split(_CHUNK), chances.split(_CHUNK), strict=True):
            neighbours = graph.neighbours(chunk, Draw(max(-1, 64 * fanout)))
            spans = neighbours.spans or neighbours
            drawn = Draw(fanout).counts(spans.totals) * (
                chance[neighbours.spans.owners] if neighbours.spans else chance
            )
            rates.add(neighbours.sources, (drawn / spans.counts).repeat_interleave(spans.counts))
    return rates.sums()


def local_visit_rates(hosted: HostedShard, load: SamplingLoad) -> Tensor:
    """The visit rates of this machine's nodes. They are computed once, and kept in the scratch folder."""
    local_nodes = hosted.shard.nodes

    def build(folder: Path) -> None:
        nodes, rates = visit_rates(
            hosted.graph(hosted.shard_spec.view), load, len(local_nodes), 2 * len(local_nodes)
        )
        is_local = ~are_remote(hosted.shard, nodes)
        by_row = torch.zeros(len(local_nodes)).index_add_(
            0, rows_in(local_nodes, nodes[is_local]), rates[is_local]
        )
        write_arrays(folder, [{"rates": by_row.numpy()}])

    with hosted.worker.scratch.kept(
        hosted.shard.key("rates", load.key), build, 4 * len(local_nodes)
    ) as folder:
        return shared(open_arrays(folder)["rates"])


def _hottest_remote(hosted: HostedShard, graph: Graph, load: SamplingLoad, count: int) -> Tensor:
    """The `count` remote nodes that training visits most.

    If training visits fewer, other remote nodes fill the cache, since validation may read them.
    """
    local_nodes = hosted.shard.nodes
    nodes, rates = visit_rates(graph, load, len(local_nodes), 2 * (len(local_nodes) + count))
    is_remote = are_remote(hosted.shard, nodes)
    hottest = nodes[is_remote][rates[is_remote].topk(min(count, int(is_remote.sum())), sorted=False).indices]
    others = nodes_in((hosted.shard_spec.all_nodes - local_nodes)[:count])
    return relabel(hottest, others)[0][:count]


def cached_counts(hosted: HostedShard, table: NodeTable, fraction: float) -> tuple[int, int]:
    """The number of other machines' rows that the cache gets, and the number of this machine's rows."""
    local = len(hosted.shard.nodes)
    remote = min(int(fraction * local), hosted.shard.graph_size - local)
    room = int(_SHARE_OF_MEMORY * hosted.worker.memory / hosted.local.row_bytes(table))
    return remote, max(0, room - remote) if local > room else 0


def _hottest(hosted: HostedShard, graph: Graph, load: SamplingLoad, remote: int, local: int) -> Tensor:
    hottest = [_hottest_remote(hosted, graph, load, remote)] if remote else []
    if local:
        hottest.append(
            nodes_in(hosted.shard.nodes)[local_visit_rates(hosted, load).topk(local, sorted=False).indices]
        )
    return torch.cat(hottest).sort().values


@contextmanager
def open_cache(
    hosted: HostedShard, table: NodeTable, remote: int, local: int, load: SamplingLoad
) -> Iterator[dict[NodeTable, Cache]]:
    """Open a cache of `remote` rows of other machines and `local` rows of this one.

    One worker builds it, and later runs reuse it.
    """
    graph = hosted.graph(hosted.shard_spec.view)

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for typed_table, nodes in hosted.local.by_table(
            table, _hottest(hosted, graph, load, remote, local)
        ).items():
            node_set = NodeSet.from_nodes(nodes, graph.size)
            for kind, values in {
                "nodes": nodes,
                "starts": node_set.starts,
                "offsets": node_set.offsets,
            }.items():
                yield {f"{typed_table.name}.{kind}": values.numpy()}
            for chunk in nodes.split(_CHUNK):
                yield {typed_table.name: graph.read(typed_table, chunk).values().numpy()}

    tables = hosted.local.tables(table)
    key = hosted.shard.key("cache", table, remote, local, load.key)
    size = (remote + local) * (hosted.local.row_bytes(table) + 4) + graph.size * len(tables)
    with hosted.worker.scratch.kept(key, lambda folder: write_arrays(folder, chunks()), size) as folder:
        arrays = open_arrays(folder)
        caches = {}
        for typed_table in tables:
            nodes, starts, offsets = (
                shared(arrays[f"{typed_table.name}.{kind}"]) for kind in ("nodes", "starts", "offsets")
            )
            caches[typed_table] = Cache(
                folder / typed_table.name, nodes, NodeSet(starts, offsets), bool(local)
            )
        yield caches
