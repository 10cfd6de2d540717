"""The part of each span that lies in the past. Spans are sorted by time, so it is found by binary search."""

import torch
from torch import Tensor


def ends_until_torch(times: Tensor, starts: Tensor, stops: Tensor, until: Tensor) -> Tensor:
    ends = starts
    sizes = stops - starts
    for _ in range(len(times).bit_length()):  # asking for the longest span would stall a GPU
        half = sizes >> 1
        is_past = times.index_select(0, (ends + half).clamp_(max=len(times) - 1)) <= until
        ends = torch.where(is_past, ends + sizes - half, ends)
        sizes = half
    return ends


def ends_until(times: Tensor, starts: Tensor, stops: Tensor, until: Tensor) -> Tensor:
    """For each span, the place after its last entry whose time is at most `until`."""
    if times.is_cuda:
        return ends_until_torch(times, starts, stops, until)
    from dist_gnn.kernels import compiled

    arrays = (each.contiguous().numpy() for each in (times, starts, stops, until))
    return torch.from_numpy(compiled.ends_until(*arrays))
