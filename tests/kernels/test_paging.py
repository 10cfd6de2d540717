"""Cold files: what a batch brings into memory."""

import ctypes
import mmap
import os
import sys

import numpy as np
import pytest
import torch

from dist_gnn.files.arrays import mapped
from dist_gnn.kernels.paging import page_in, page_in_range, read_at_random
from dist_gnn.loader.shard.local import shared


def in_memory(table):
    flags = np.zeros(-(-table.nbytes // mmap.PAGESIZE), np.uint8)
    arguments = (
        ctypes.c_void_p(table.data_ptr()),
        ctypes.c_size_t(table.nbytes),
        ctypes.c_void_p(flags.ctypes.data),
    )
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return set(np.flatnonzero(flags & 1).tolist())


@pytest.fixture
def cold(tmp_path):
    """A mapped table of rows of 400 bytes, none of which is in memory."""
    if sys.platform != "linux":
        pytest.skip("only Linux drops a file's pages on request")
    with open(tmp_path / "rows", "wb") as file:
        file.write(bytes(400 * 50_000))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    table = shared(read_at_random(mapped(tmp_path / "rows", np.float32, (100,))))
    if in_memory(table):
        pytest.skip("this file system keeps its files in memory")
    return table


def pages_of(rows):
    return {(400 * row + end) // mmap.PAGESIZE for row in rows for end in (0, 399)}


def test_a_batch_reads_its_own_pages_and_no_others(cold):
    rows = torch.randint(50_000, (300,), generator=torch.Generator().manual_seed(0)).int()
    page_in(cold, rows)
    assert cold[rows].sum() + cold[7].sum() == 0
    assert in_memory(cold) == pages_of([7, *rows.tolist()])


def test_a_run_is_read_whole(cold):
    assert page_in_range(cold, slice(1001, 30_000))[-1].sum() == 0
    assert in_memory(cold) == pages_of(range(1001, 30_000))
