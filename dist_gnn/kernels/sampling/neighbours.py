"""Drawing neighbours, uniformly and without replacement, from CSC arrays."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.backend import bipartite, import_dgl, uses_dgl
from dist_gnn.kernels.hardware import limit_threads
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.paging import page_in
from dist_gnn.kernels.segments import offsets, owners, spans


class Draw(NamedTuple):
    """How one hop draws each node's neighbours."""

    fanout: int  # -1 takes all neighbours, and 0 only counts them
    seed: int = 0
    labor: bool = False  # LABOR sampling, in which nodes tend to draw the same neighbours
    repeatable: bool = False  # a node's draw depends only on the node and the seed, not on the batch
    latest: bool = False  # takes the last edges of each span, which are its latest
    # A uniform draw on the host is a compiled loop on the caller's thread. It leaves DGL's generator alone.
    is_compiled: bool = False

    def counts(self, totals: Tensor) -> Tensor:
        return totals if self.fanout < 0 else totals.clamp(max=self.fanout)

    def reseeded(self, caller: int) -> "Draw":
        """The draw for one of several calls that make up a hop. A uniform draw gets a seed per caller."""
        return self if self.labor or self.repeatable else self._replace(seed=self.seed + caller)


ALL = Draw(-1)
COUNT = Draw(0)
_SMALL_FANOUT = 32


_DGL_THREADS = 61
_starting = threading.Lock()


@cache
def _dgl_threads() -> list[ThreadPoolExecutor]:
    """The threads on which DGL samples.

    DGL numbers threads in the order in which they first seed it, and mixes that number into each seed. So
    these threads are started in order, and a given seed always goes to the same thread. A draw then does not
    depend on how many draws run at once. Each thread has its own generator, so the caller's generator is not
    affected. But the threads' numbering is shared with the user's code. If a user's threads seed DGL first,
    our draws change. If they seed it later, their draws differ from those in a process without dist-gnn.
    """
    threads = [ThreadPoolExecutor(1, "dgl-sampler", limit_threads) for _ in range(_DGL_THREADS)]
    for thread in threads:
        thread.submit(import_dgl().seed, 0).result()
    return threads


@lru_cache(8)
def _zero_pages(size: int) -> Tensor:
    """`size` bytes of zeros. They are never written, so they take no room and stay in the CPU's cache."""
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


def _zeros(count: int, like: Tensor) -> Tensor:
    if like.is_cuda:
        return like.new_zeros(count)
    return _zero_pages(8 << count.bit_length()).view(like.dtype)[:count]


def _draw_dgl(starts: Tensor, totals: Tensor, fanout: int, seed: int) -> Tensor:
    """The places of up to `fanout` edges of each span, drawn by DGL.

    DGL gets a stand-in graph whose rows have the spans' lengths, so it reads nothing of the shard.
    """
    dgl = import_dgl()
    stream = torch.cuda.current_stream(starts.device) if starts.is_cuda else None
    indptr = offsets(totals)
    size = int(indptr[-1])
    indptr = indptr.int() if size < 2**31 else indptr
    rows = torch.arange(len(starts), dtype=indptr.dtype, device=starts.device)

    def draw() -> Tensor:
        if stream is not None:
            # These are never restored, because that would make every worker open a context on GPU 0.
            torch.cuda.set_device(starts.device)
            torch.cuda.set_stream(stream)
        dgl.seed(seed % 2**31)
        graph = bipartite(indptr, _zeros(size, indptr), 1, numbered=False)
        sample = dgl.sampling.sample_neighbors(graph, {"destination": rows}, fanout, copy_ndata=False)
        return sample.edata[dgl.EID]

    with _starting:
        thread = _dgl_threads()[seed % _DGL_THREADS]
    places = thread.submit(draw).result()
    shifts = (starts - indptr[:-1]).repeat_interleave(totals.clamp(max=fanout), output_size=len(places))
    return places + shifts


def _draw_torch(starts: Tensor, totals: Tensor, fanout: int, seed: int) -> Tensor:
    """Floyd's algorithm on all rows at once: `fanout` steps, whatever the degrees."""
    device = starts.device
    generator = torch.Generator(device).manual_seed(seed)
    slots = torch.arange(fanout, device=device)[:, None]
    tops = (totals - fanout).clamp_(min=0) + slots
    picks = torch.randint(2**62, tops.shape, generator=generator, device=device) % (tops + 1)
    for slot, (pick, top) in enumerate(zip(picks[1:], tops[1:], strict=True), 1):
        torch.where((picks[:slot] == pick).any(0), top, pick, out=pick)
    return (picks + starts).T[(slots < totals).T]


def draw_lowest_torch(starts: Tensor, totals: Tensor, indices: Tensor, fanout: int, seed: int) -> Tensor:
    """LABOR (Balın and Çatalyürek, 2023): each span takes the neighbours with the lowest hashes."""
    edges = spans(starts, totals)
    indptr = offsets(totals)
    rows = owners(indptr, len(edges))
    order = (rows << 31 | scramble(indices[edges].long() + seed)).argsort(stable=True)
    return edges[order[torch.arange(len(edges), device=edges.device) - indptr[rows] < fanout]]


def spread_over(starts: Tensor, totals: Tensor, counts: Tensor, random: Tensor) -> Tensor:
    """Systematic sampling: `counts` evenly spaced places of each span, from a `random` offset.

    Each place is as likely as any other, and the cost does not grow with the span.
    """
    indptr = offsets(counts)
    rows = owners(indptr, int(indptr[-1]))
    steps = torch.arange(len(rows), device=rows.device) - indptr[rows]
    lengths = totals[rows].long()
    return starts[rows] + (steps * lengths + random[rows] % lengths) // counts[rows]


def draw_repeatably_torch(starts: Tensor, totals: Tensor, nodes: Tensor, fanout: int, seed: int) -> Tensor:
    return spread_over(starts, totals, totals.clamp(max=fanout), scramble(nodes.long() + (seed << 31)))


def draw_repeatably(starts: Tensor, totals: Tensor, nodes: Tensor, fanout: int, seed: int) -> Tensor:
    """The places of up to `fanout` edges of each span. They depend only on its node and the seed."""
    if starts.is_cuda:
        return draw_repeatably_torch(starts, totals, nodes, fanout, seed)
    from dist_gnn.kernels import compiled

    return torch.from_numpy(
        compiled.draw_repeatably(starts.numpy(), totals.numpy(), nodes.numpy(), fanout, seed)
    )


def draw_edges(
    indptr: Tensor, indices: Tensor, rows: Tensor, draw: Draw, nodes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Positions in `indices` of up to `fanout` entries of each row, in row order, and the rows' lengths.

    A repeatable draw needs the rows' `nodes`.
    """
    fanout, seed, labor, repeatable, latest, is_compiled = draw
    starts = indptr.index_select(0, rows)
    totals = indptr.index_select(0, rows + 1) - starts
    if fanout == 0 or len(rows) == 0:
        return rows[:0], totals
    may_sync = not rows.is_cuda or fanout > _SMALL_FANOUT  # reading the maximum stalls a GPU
    if fanout < 0 or (may_sync and fanout >= int(totals.max())):
        return spans(starts, totals), totals
    if latest:
        return spans(starts + totals - draw.counts(totals), draw.counts(totals)), totals
    if repeatable:
        assert nodes is not None
        return draw_repeatably(starts, totals, nodes, fanout, seed), totals
    if labor and rows.is_cuda:
        return draw_lowest_torch(starts, totals, indices, fanout, seed), totals
    if labor:
        from dist_gnn.kernels.compiled import draw_lowest

        page_in(indices, starts, totals)
        edges = draw_lowest(starts.numpy(), totals.numpy(), indices.numpy(), fanout, seed)
        return torch.from_numpy(edges), totals
    if is_compiled and rows.is_cpu:
        from dist_gnn.kernels.compiled import draw_uniformly

        return torch.from_numpy(draw_uniformly(starts.numpy(), totals.numpy(), fanout, seed)), totals
    if not uses_dgl(rows.device):
        return _draw_torch(starts, totals, fanout, seed), totals
    return _draw_dgl(starts, totals, fanout, seed), totals
