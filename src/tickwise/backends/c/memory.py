"""Aligned blocks of memory for weights, scratch and state."""

import contextlib
import mmap
import os

import numpy as np

from tickwise.passes.memory import ALIGNMENT

_HUGE_PAGE = 2 << 20


def address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def allocate(nbytes: int, huge_from: int = _HUGE_PAGE) -> np.ndarray:
    """Zeroed bytes. Huge pages save TLB misses, and fill a physically indexed cache evenly."""
    if nbytes >= huge_from and os.name == "posix" and hasattr(mmap, "MADV_HUGEPAGE"):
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
