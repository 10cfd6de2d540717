"""Keeping freed memory, so that a step's large temporaries cause no page faults."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

# For processes yet to start. Threads that already have an arena keep it, and those arenas map
# every large block afresh; Ray runs the training loop on such a thread.
ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


def keep_freed_memory() -> None:
    """Tell glibc to serve large blocks from its heap and to keep the heap. Lasts for the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
