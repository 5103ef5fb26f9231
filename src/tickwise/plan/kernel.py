"""What the planner asks of a kernel. A target adds how it is printed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from tickwise.ir.graph import Op
from tickwise.plan.places import Place
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target


@dataclass(frozen=True)
class Split:
    """Threads may share a call by cutting this axis of its shape at multiples of `grain`."""

    axis: int
    grain: int = 1

    @classmethod
    def longest(cls, call: Call, axes: Iterable[int]) -> Split | None:
        axis = max(axes, key=call.result.shape.__getitem__)
        return cls(axis) if call.result.shape[axis] > 1 else None


@dataclass(frozen=True)
class Kernel:
    """A subclass is a record of the registry. An instance holds all that was decided for a call."""

    name: ClassVar[str]
    primitive: ClassVar[type[Op]]  # the head that it computes

    @classmethod
    def applies(cls, call: Call) -> bool:
        return call.head is not None and isinstance(call.head.op, cls.primitive)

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
        """Items and frames never depend on one another."""
        return Split.longest(call, (0, 1))

    def describe(self, call: Call) -> str:
        """For `explain`."""
        return self.name
