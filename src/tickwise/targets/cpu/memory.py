"""Aligned blocks of memory for weights, scratch and state."""

import contextlib
import functools
import mmap
import os

import numpy as np

from tickwise.errors import OutOfMemory
from tickwise.plan.arena import ALIGNMENT

_HUGE_PAGE = 2 << 20


def address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def allocate(
    nbytes: int, purpose: str = "a program", huge_from: int = _HUGE_PAGE, beside: int = 0
) -> np.ndarray:
    """Zeroed bytes, of which the caller already holds `beside` for the same purpose."""
    # The system would promise more than it has, and kill the process on first use.
    if nbytes + beside <= _machine_bytes():
        with contextlib.suppress(MemoryError, OSError):
            return _zeroed(nbytes, huge=nbytes >= huge_from)
    raise OutOfMemory(
        f"no memory for {purpose}, which needs {nbytes:,} bytes more; use fewer streams or "
        "threads, or a smaller `max_length`"
    )


@functools.cache
def _machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _zeroed(nbytes: int, huge: bool) -> np.ndarray:
    """Huge pages save TLB misses, and fill a physically indexed cache evenly."""
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        boundary = _HUGE_PAGE
        pages = mmap.mmap(-1, nbytes + 2 * boundary, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
    else:
        boundary = ALIGNMENT
        block = np.zeros(nbytes + boundary, np.uint8)
    start = -address(block) % boundary
    return block[start : start + nbytes]
