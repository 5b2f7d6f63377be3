"""Keep glibc from returning each freed gradient to the kernel, only to fault it in again a step later.

By default that depends on what a process has freed before, so it adds a cost that differs between
backends and between launches. Every process of every backend gets the same two settings.
"""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = 2**31 - 1, 2**25  # the largest that glibc takes
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# For a process that is yet to start.
VARIABLES = {"MALLOC_TRIM_THRESHOLD_": str(_TRIM_THRESHOLD), "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD)}


def keep_freed_memory() -> None:
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
