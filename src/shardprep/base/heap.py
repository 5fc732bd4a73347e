"""glibc gives each thread a heap of its own, and each stays as large as it has ever been."""

import ctypes
from functools import cache

_M_ARENA_MAX = -8


def limit_heaps(count: int) -> None:
    """For a process of our own, before it has threads. Later threads then reuse the same heaps."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().mallopt(_M_ARENA_MAX, count)


def trim_heaps() -> None:
    """Give what they hold free back to the system."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
