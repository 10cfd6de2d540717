"""Drawing neighbours, uniformly and without replacement, from CSC arrays."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from dist_gnn.kernels.backend import bipartite, import_dgl, uses_dgl
from dist_gnn.kernels.segments import spans
from dist_gnn.kernels.threads import single_threaded


@cache
def _dgl_thread() -> ThreadPoolExecutor:
    """DGL mixes a thread's number into its seed, so only one lone thread repeats a draw."""
    return ThreadPoolExecutor(1, "dgl-sampler", single_threaded)


def _draw_dgl(indptr: Tensor, indices: Tensor, sources: int, rows: Tensor, fanout: int, seed: int) -> Tensor:
    dgl = import_dgl()
    dgl.seed(seed % 2**31)
    seeds = {"destination": rows.to(indices.dtype)}
    drawn = dgl.sampling.sample_neighbors(
        bipartite(indptr, indices, sources), seeds, fanout, copy_ndata=False
    )
    return drawn.edata[dgl.EID]


def _draw_torch(starts: Tensor, totals: Tensor, fanout: int, seed: int) -> Tensor:
    """Floyd's algorithm on all rows at once: `fanout` steps, whatever the degrees."""
    device = starts.device
    generator = torch.Generator(device).manual_seed(seed)
    slots = torch.arange(fanout, device=device)[:, None]
    tops = (totals - fanout).clamp_(min=0) + slots
    picks = torch.randint(2**62, tops.shape, generator=generator, device=device) % (tops + 1)
    for slot in range(1, fanout):
        taken = (picks[:slot] == picks[slot]).any(0)
        picks[slot] = torch.where(taken, tops[slot], picks[slot])
    return (picks + starts).T[(slots < totals).T]


def draw_edges(
    indptr: Tensor, indices: Tensor, sources: int, rows: Tensor, fanout: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Positions in `indices` of up to `fanout` entries of each row, in row order, and the rows' lengths."""
    starts = indptr.index_select(0, rows)
    totals = indptr.index_select(0, rows + 1) - starts
    if fanout == 0 or len(rows) == 0:
        return rows[:0], totals
    if fanout < 0 or fanout >= int(totals.max()):
        return spans(starts, totals), totals
    if uses_dgl(rows.device):
        return _dgl_thread().submit(_draw_dgl, indptr, indices, sources, rows, fanout, seed).result(), totals
    return _draw_torch(starts, totals, fanout, seed), totals
