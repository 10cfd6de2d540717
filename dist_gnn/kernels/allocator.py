"""Keeping freed memory, so that a step's large temporaries cause no page faults."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

# For processes yet to start: glibc reads these only then.
ENVIRONMENT = {
    # A thread that already has an arena keeps it, and maps every large block afresh. Ray trains on one.
    "MALLOC_ARENA_MAX": "1",
    # The slivers cut off an aligned block stay in these caches, and keep freed blocks from merging.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def keep_freed_memory() -> None:
    """Tell glibc to serve large blocks from its heap and to keep the heap. Lasts for the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """To the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
