"""What the planner asks of a kernel. A target adds how it is printed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from tickwise.ir.graph import Op
from tickwise.plan.places import Place
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target

ENOUGH_PARTS = 8  # for a few threads to get nearly equal shares


@dataclass(frozen=True)
class Split:
    """Threads may share a call by cutting these axes of its shape, taken as one."""

    axes: tuple[int, ...]
    grain: int = 1  # the cuts lie at its multiples
    most_parts: int | None = None  # where each needs a workspace
    least_items: int = 1  # a smaller batch is over before another thread could help


@dataclass(frozen=True)
class Kernel:
    """A subclass is a record of the registry. An instance holds all that was decided for a call."""

    name: ClassVar[str]
    primitive: ClassVar[type[Op]]  # the head that it computes
    keeps_cache: ClassVar[bool] = False  # in the state, so it must run once for each tick

    @classmethod
    def applies(cls, call: Call) -> bool:
        return call.head is not None and isinstance(call.head.op, cls.primitive)

    @classmethod
    def suits(cls, call: Call, target: Target) -> bool:
        """Whether it can on this target, given that it applies."""
        return True

    @classmethod
    def misfits(cls, call: Call) -> list[Place]:
        """The operands, or the result, that it can only take by way of a row-major copy."""
        return []

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        return cls()

    def cost(self, call: Call, target: Target) -> float:
        """Roughly in cycles. It is compared among the kernels that apply to one call."""
        return math.prod(call.result.shape)

    def packed(self, call: Call, target: Target) -> tuple[Place, ...]:
        """The operands that it reads, with weights in the order that it wants."""
        return call.operands

    def workspace(self, call: Call, target: Target) -> tuple[Place, ...]:
        return ()

    def split(self, call: Call, target: Target) -> Split | None:
        """The axes of one of its loops, whose trips do not depend on one another."""
        return None

    def describe(self, call: Call) -> str:
        """For `explain`."""
        return self.name
