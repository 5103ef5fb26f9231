"""Aligned blocks of memory for weights, scratch and state."""

import contextlib

import numpy as np

from tickwise import system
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
    if nbytes + beside <= system.most_memory():
        with contextlib.suppress(MemoryError, OSError):
            return _zeroed(nbytes, huge=nbytes >= huge_from)
    raise OutOfMemory(
        f"no memory for {purpose}, which needs {nbytes:,} bytes more; use fewer streams or "
        "threads, or a smaller `max_length`"
    )


def _zeroed(nbytes: int, huge: bool) -> np.ndarray:
    """Huge pages save TLB misses, and fill a physically indexed cache evenly."""
    if huge and (boundary := system.HUGE_PAGE):
        block = np.frombuffer(system.huge_pages(nbytes + 2 * boundary), np.uint8)
    else:
        boundary = ALIGNMENT
        block = np.zeros(nbytes + boundary, np.uint8)
    start = -address(block) % boundary
    return block[start : start + nbytes]
