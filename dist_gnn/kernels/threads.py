"""Keeping helper threads off the cores that the step computes on."""

import ctypes

import torch


def limit_threads(count: int = 1) -> None:
    """Run the calling thread's torch and DGL kernels on `count` threads; other threads are not affected."""
    torch.get_num_threads()  # torch sets a thread's count at first use, and would undo the next line
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(count)
