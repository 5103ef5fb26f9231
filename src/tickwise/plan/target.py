"""What one schedule is tuned for: a processor, its kernels, and how much a step takes on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tickwise.plan.kernel import Kernel


@dataclass(frozen=True)
class Batch:
    """A step computes up to `items` ticks: at most `ticks` each, of at most `streams` streams."""

    ticks: int = 1
    streams: int = 1
    items: int = 1
    chunk: int | None = None  # the ticks of a usual push, where `ticks` allows for longer ones

    @property
    def usual(self) -> int:
        """The items of most steps."""
        return self.chunk or self.items

    @property
    def pooled(self) -> bool:
        return self.streams > 1


@dataclass(frozen=True)
class Target:
    name: str
    kernels: tuple[type[Kernel], ...] = field(repr=False)  # of equal costs, the first wins
    lanes: int  # floats in a vector
    registers: int  # that hold a vector
    load_cycles: float = 0.5  # for a vector or a broadcast, within a tile
    shuffle_cycles: float = 2  # to add neighbouring lanes of two vectors
    l1_bytes: int = 24 << 10  # the share of the first-level cache that weights may count on
    l2_bytes_per_cycle: int = 32
    threads: bool = False  # whether a team may share the calls of a step
    has_far_weights: bool = False  # so many that each step finds them outside a core's own cache
    batch: Batch = field(default_factory=Batch)
