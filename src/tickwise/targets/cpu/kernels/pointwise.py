"""Calls that are a tail alone: pointwise expressions, and copies."""

import math
from dataclasses import dataclass
from typing import Self

from tickwise.ir import FLOAT
from tickwise.plan.fuse import runs_on_lanes
from tickwise.plan.kernel import Split
from tickwise.plan.places import Runs, runs
from tickwise.plan.schedule import Call, Tail
from tickwise.plan.target import Target
from tickwise.targets.cpu import tails
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.syntax import Expr
from tickwise.targets.cpu.writer import Writer

_NAMED_OPS = 3  # in a function's name
_SHORT_ROW_VECTORS = 4


def with_spare_axis(tail: Tail) -> Tail:
    """A last axis of size 1 stands in for the lanes where no real one can."""
    return tail.mapped(lambda place: place.picked([*range(len(place.shape)), None]))


@dataclass(frozen=True)
class _Pointwise(CpuKernel):
    loops: Runs

    def cost(self, call: Call, target: Target) -> float:
        return math.prod(call.result.shape) * (1 + tails.cycles(call.tail))

    def split(self, call: Call, target: Target) -> Split | None:
        real = [run for run in self.loops if run[-1] < len(call.result.shape)]
        return Split(max(real[:-1] or real, key=call.result.size)) if real else None

    def describe(self, call: Call) -> str:
        return self.name.replace("pointwise", "copy") if call.is_copy else self.name

    def function_name(self, call: Call) -> str:
        ops = dict.fromkeys(node.op.name for node in call.tail.computing)
        return "_".join(["copy" if call.is_copy else "pointwise", *[*ops][:_NAMED_OPS]])


@dataclass(frozen=True)
class OnLanes(_Pointwise):
    """The last of its loops goes a vector at a time."""

    vectors: int  # or all at once, in a row so short that its time is the wait for each result
    name = "pointwise"

    @staticmethod
    def _loops(call: Call) -> Runs:
        places, spare = call.tail.places, len(call.result.shape)
        found = runs(places, range(spare))
        if found and not any(
            x.wraps(found[-1][-1]) or (found[-1] == (0,) and x.buffer.pooled) for x in places
        ):
            return found
        return (*found, (spare,))

    @classmethod
    def applies(cls, call: Call) -> bool:
        if call.head is not None or not call.is_copy:
            return call.head is None and all(map(runs_on_lanes, call.tail.computing))
        axis, places = cls._loops(call)[-1][-1], call.tail.places
        is_real = axis < len(call.result.shape) and call.result.buffer.dtype == FLOAT
        return is_real and all(place.is_lanes(axis) for place in places)

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        loops = cls._loops(call)
        is_fixed = 0 < loops[-1][0] < len(call.result.shape)
        vectors = -(-call.result.size(loops[-1]) // target.lanes) if is_fixed else 1
        is_waiting = vectors <= _SHORT_ROW_VECTORS and tails.is_costly(call.tail)
        return cls(loops, vectors if is_waiting else 1)

    def cost(self, call: Call, target: Target) -> float:
        inner = call.result.size(a for a in self.loops[-1] if a < len(call.result.shape))
        return super().cost(call, target) * -(-inner // target.lanes) / inner

    def split(self, call: Call, target: Target) -> Split | None:
        found = super().split(call, target)
        is_inner = found is not None and found.axes == self.loops[-1]
        return Split(self.loops[-1], self.vectors * target.lanes) if is_inner else found

    def render(self, c: Writer, call: Call) -> None:
        tail, (*outer, inner) = with_spare_axis(call.tail), self.loops
        like = tail.places[0]
        with c.loops(like, outer) as index:
            total = c.count(like, inner)
            if isinstance(total, int) or like.size(inner[1:]) % c.lanes == 0:
                size = self.vectors * c.lanes
                for at, width in c.tiles("at", total, size, unit=c.lanes, over=inner):
                    if width > c.lanes:
                        each = at + Expr("v") * c.lanes, inner
                        tails.on_vectors(c, tail, [*index, each], inner[-1], width)
                    else:
                        tails.on_lanes(c, tail, [*index, (at, inner)], inner[-1], width)
                return
            index, (first, stop) = [*index, (Expr("at"), inner)], c.ends(total, c.lanes, inner)
            c.line(f"size_t at = {first};")
            if like.size(inner) >= c.lanes:
                with c.block(f"for (; at + {c.lanes} <= {stop}; at += {c.lanes})"):
                    tails.on_lanes(c, tail, index, inner[-1], c.lanes)
            with c.block(f"if (at < {stop})"):
                tails.on_lanes(c, tail, index, inner[-1], Expr(f"{stop} - at"))


class OnScalars(_Pointwise):
    name = "pointwise on scalars"

    @classmethod
    def applies(cls, call: Call) -> bool:
        return call.head is None

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        return cls(runs(call.tail.places, range(len(call.result.shape))))

    def render(self, c: Writer, call: Call) -> None:
        with c.loops(call.result, self.loops, unrolls=call.is_copy) as index:
            tails.on_scalars(c, call.tail, index)
