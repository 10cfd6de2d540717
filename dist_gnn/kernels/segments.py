"""Index arithmetic on ragged rows, which an `indptr` of offsets describes."""

import torch
from torch import Tensor


def offsets(counts: Tensor) -> Tensor:
    """The `indptr` of rows with these lengths."""
    indptr = counts.new_zeros(len(counts) + 1, dtype=torch.int64)
    torch.cumsum(counts, 0, out=indptr[1:])
    return indptr


def owners(indptr: Tensor, total: int) -> Tensor:
    """The row of each of the `total` entries."""
    return torch.repeat_interleave(indptr.diff().long(), output_size=total)


def spans(starts: Tensor, counts: Tensor) -> Tensor:
    """For each start and count, the indices start, …, start + count - 1, all in one tensor."""
    indptr = offsets(counts)
    total = int(indptr[-1])
    shifts = (starts - indptr[:-1]).index_select(0, owners(indptr, total))
    return shifts.add_(torch.arange(total, device=starts.device))


def ends_until(times: Tensor, starts: Tensor, stops: Tensor, until: Tensor) -> Tensor:
    """For each span, the place after its last entry whose time is at most `until`. For the CPU only."""
    from dist_gnn.kernels import compiled

    arrays = (tensor.contiguous().numpy() for tensor in (times, starts, stops, until))
    return torch.from_numpy(compiled.ends_until(*arrays))
