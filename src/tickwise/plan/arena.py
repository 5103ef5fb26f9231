"""Places buffers in one arena, so that those live at the same time never overlap."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

ALIGNMENT = 64

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Lifetime:
    nbytes: int
    first: int  # step, inclusive
    last: int


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def plan(lifetimes: Mapping[_Key, Lifetime]) -> tuple[dict[_Key, int], int]:
    """The offset of each buffer, and the arena's size. Largest first, each into the lowest gap."""
    offsets: dict[_Key, int] = {}
    live_at: dict[int, list[tuple[int, int]]] = {}
    size = 0
    for key, life in sorted(lifetimes.items(), key=lambda item: (-item[1].nbytes, item[1].first)):
        steps = range(life.first, life.last + 1)
        offset, nbytes = 0, aligned(life.nbytes)
        for start, stop in sorted({span for step in steps for span in live_at.get(step, ())}):
            if offset + nbytes <= start:
                break
            offset = max(offset, stop)
        for step in steps:
            live_at.setdefault(step, []).append((offset, offset + nbytes))
        offsets[key], size = offset, max(size, offset + nbytes)
    return offsets, size
