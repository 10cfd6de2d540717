"""Settings of the processor and its memory: the allocator, threads and precision."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from dist_gnn.kernels.buffers import STEP_BUFFERS

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Tell glibc to serve large blocks from its heap, and to keep the heap.

    This lasts for the whole process, so the loader never calls it: only the trainer and its actors do.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Give the heap's free memory back to the operating system."""
    STEP_BUFFERS.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _openmp() -> ctypes.CDLL:
    """The OpenMP library that torch has loaded."""
    return ctypes.CDLL(torch._C.__file__)


def on_all_threads(work: Callable[[], None]) -> None:
    """Call `work` once on each of the caller's OpenMP threads. The kernels that it calls take one thread.

    A pool of other threads would have to share the cores with these, which spin after every kernel.
    """
    errors = list[BaseException]()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def guarded(_: object) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    _openmp().GOMP_parallel(guarded, None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def limit_threads(count: int = 1) -> None:
    """Run the calling thread's torch and DGL kernels on `count` threads. Other threads are not affected.

    The limit lasts, so call this only on a thread that dist-gnn started.
    """
    torch.get_num_threads()  # torch sets a thread's count at first use, and would undo the next line
    _openmp().omp_set_num_threads(count)


@contextmanager
def tf32(device: torch.device) -> Iterator[None]:
    """Inside this block, a GPU's fp32 products round their inputs to 10 bits and run on its tensor cores."""
    matmul = torch.backends.cuda.matmul
    # Once the newer `fp32_precision` is set, torch refuses to read `allow_tf32`. So test the newer one first.
    if device.type != "cuda" or getattr(matmul, "fp32_precision", None) == "tf32" or matmul.allow_tf32:
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False


@cache
def _cpu_info() -> str:
    """Linux's description of the processor. Empty elsewhere."""
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


@cache
def has_slow_mkl() -> bool:
    """Whether the processor has AVX-512 that MKL leaves unused, as it does on AMD's."""
    return "AuthenticAMD" in _cpu_info() and "avx512f" in _cpu_info()


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16 products."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN also reports bf16 support on plain AVX-512, which only emulates it. So check the CPU's flags
    # too: avx512_bf16, amx_bf16, or bf16 on Arm.
    return "bf16" in _cpu_info() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
