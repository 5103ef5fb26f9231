"""Sums and extremes, also of a product: pooling, depthwise convolution, norms and matmuls."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tickwise.ir import FLOAT
from tickwise.ops.primitives.pointwise import COMBINING
from tickwise.ops.primitives.products import Reduce
from tickwise.plan.kernel import ENOUGH_PARTS, Split
from tickwise.plan.places import Runs, runs
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu import tails
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.kernels.pointwise import with_spare_axis
from tickwise.targets.cpu.syntax import Number, c_type
from tickwise.targets.cpu.writer import Index, Writer

_FORMS = {"sum": ("add", "0.0f"), "max": ("max", "-INFINITY"), "min": ("min", "INFINITY")}
_UNROLLED_TAPS = 3


class Tile(NamedTuple):
    outer: Number
    row: Number
    column: Number
    height: int
    width: int


class Reduction:
    """A call's places, with these axes: those of the result, a spare one, and the reduced ones."""

    def __init__(self, call: Call) -> None:
        assert call.head is not None and isinstance(call.head.op, Reduce)
        self.how, self.output = call.head.op.how, call.head.output
        shape = np.broadcast_shapes(*(x.shape for x in call.operands))
        reduced = [axis + 1 for axis in call.head.op.axes]
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        self.factors = [x.broadcast(shape).picked([*kept, None, *reduced]) for x in call.operands]
        self.like, self.tail, self.spare = self.factors[0], with_spare_axis(call.tail), len(kept)
        self.taps = runs(self.factors, range(self.spare + 1, len(shape) + 1))

    def is_lanes(self, axis: int) -> bool:
        return all(x.is_lanes(axis) for x in self.factors)

    def lanes_and_rows(self) -> tuple[int, tuple[int, ...]]:
        """The axis of the result that vectors can lie along, and its other axes."""
        shape, spare = self.like.shape, self.spare
        axis = max((axis for axis in range(2, spare) if shape[axis] > 1), default=spare)
        if any(place.wraps(axis) for place in (*self.factors, *self.tail.places)):
            axis = spare
        return axis, tuple(other for other in range(spare) if other != axis and shape[other] > 1)

    @contextlib.contextmanager
    def over(self, c: Writer, taps: Runs, pragma: str = "") -> Iterator[Index]:
        with contextlib.ExitStack() as loops:
            index = []
            for number, run in enumerate(taps, 1):
                name, count = "tap" if number == 1 else f"tap_{number}", self.like.size(run)
                usual = "TW_UNROLL" * (number == len(taps) and count <= _UNROLLED_TAPS)
                index.append((loops.enter_context(c.loop(name, count, pragma or usual)), run))
            yield index

    def term(self, c: Writer, index: Index, axis: int, lanes: Number) -> str:
        return " * ".join(c.load(x, index, axis, lanes) for x in self.factors)

    def combined(self, c: Writer, total: str, index: Index, axis: int, lanes: Number) -> str:
        if self.how == "sum" and len(self.factors) == 2:
            a, b = (c.load(x, index, axis, lanes) for x in self.factors)
            return f"tw_add_product({total}, {a}, {b})"
        return f"tw_{_FORMS[self.how][0]}({total}, {self.term(c, index, axis, lanes)})"


@dataclass(frozen=True)
class _Reducing(CpuKernel):
    operand_names = ("input", "factor")
    primitive = Reduce

    def split(self, call: Call, target: Target) -> Split | None:
        return Split(tuple(range(len(call.result.shape))))

    def describe(self, call: Call) -> str:
        assert call.head is not None and isinstance(call.head.op, Reduce)
        return self.name.replace("reduce", call.head.op.how)

    def function_name(self, call: Call) -> str:
        return self.describe(call).replace(" ", "_")


@dataclass(frozen=True)
class AcrossLanes(_Reducing):
    """Each lane is one output. Neighbouring rows share the loads that they have in common."""

    axis: int  # along which the lanes lie
    row_axes: tuple[int, ...]  # a tile spans the last of them
    height: int
    vectors: int
    name = "reduce across lanes"

    @classmethod
    def applies(cls, call: Call) -> bool:
        return super().applies(call) and call.operands[0].buffer.dtype == FLOAT

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        own = Reduction(call)
        axis, row_axes = own.lanes_and_rows()
        rows, across = own.like.size(row_axes[-1:]), -(-own.like.shape[axis] // target.lanes)
        height = max(
            h for h in range(1, min(rows, 8) + 1) if rows % h == 0 or (h == 4 and rows > 8)
        )
        most = target.registers // 2 // height
        vectors = max(v for v in range(1, most + 1) if across % v == 0 or v <= 2)
        return cls(axis, row_axes, height, min(vectors, across))

    def cost(self, call: Call, target: Target) -> float:
        own = Reduction(call)
        used = min(own.like.shape[self.axis], target.lanes) if own.is_lanes(self.axis) else 1
        return math.prod(own.like.shape) / used

    def split(self, call: Call, target: Target) -> Split | None:
        outer, inner = self.row_axes[:-1], self.row_axes[-1:]
        usual = call.result.usual_size
        options = {
            Split(outer): usual(outer, target.batch.usual),
            Split(inner, self.height): usual(inner, target.batch.usual) // self.height,
        }
        if self.axis < len(call.result.shape):
            width = self.vectors * target.lanes
            options[Split((self.axis,), width)] = call.result.shape[self.axis] // width
        best = max(options, key=lambda split: min(options[split], ENOUGH_PARTS))
        return best if best.axes else None

    def describe(self, call: Call) -> str:
        return super().describe(call).replace("across lanes", f"{self.height}x{self.vectors}")

    def render(self, c: Writer, call: Call) -> None:
        own, outer, inner = Reduction(call), self.row_axes[:-1], self.row_axes[-1:]
        columns, width = own.like.shape[self.axis], self.vectors * c.lanes
        with c.loop("outer", c.count(own.like, outer), over=outer) as at:
            for row, height in c.tiles("row", c.count(own.like, inner), self.height, over=inner):
                for column, used in c.tiles("column", columns, width, over=[self.axis]):
                    self._render_tile(c, own, Tile(at, row, column, height, used))

    def _render_tile(self, c: Writer, own: Reduction, tile: Tile) -> None:
        c.line(f"tw_vec totals[{tile.height}][{-(-tile.width // c.lanes)}];")
        with self._each_total(c, tile) as (total, _, _):
            c.line(f"{total} = tw_splat({_FORMS[own.how][1]});")
        self._render_terms(c, own, tile)
        with self._each_total(c, tile) as (total, index, used):
            tails.on_lanes(c, own.tail, index, self.axis, used, (own.output, total))

    def _render_terms(self, c: Writer, own: Reduction, tile: Tile) -> None:
        with own.over(c, own.taps) as taps, self._each_total(c, tile) as (total, index, used):
            c.line(f"{total} = {own.combined(c, total, [*index, *taps], self.axis, used)};")

    def _index(self, outer: Number, row: Number, column: Number) -> Index:
        return [(outer, self.row_axes[:-1]), (row, self.row_axes[-1:]), (column, (self.axis,))]

    @contextlib.contextmanager
    def _each_total(self, c: Writer, tile: Tile) -> Iterator[tuple[str, Index, Number]]:
        with c.unrolled("v", -(-tile.width // c.lanes)) as v, c.unrolled("r", tile.height) as r:
            index = self._index(tile.outer, tile.row + r, tile.column + v * c.lanes)
            yield f"totals[{r}][{v}]", index, c.lanes_in(tile.width, v)


@dataclass(frozen=True)
class AlongLanes(_Reducing):
    """The lanes hold parts of one output, and are folded at the end."""

    run: tuple[int, ...]  # the reduced axes along which the lanes lie
    chains: int
    name = "reduce along lanes"

    @classmethod
    def applies(cls, call: Call) -> bool:
        return AcrossLanes.applies(call) and bool(cls._longest(Reduction(call)))

    @staticmethod
    def _longest(own: Reduction) -> tuple[int, ...]:
        return max(
            (run for run in own.taps if own.is_lanes(run[-1])), key=own.like.size, default=()
        )

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        run = cls._longest(own := Reduction(call))
        return cls(run, min(4, -(-own.like.size(run) // target.lanes)))

    def cost(self, call: Call, target: Target) -> float:
        """The folding costs about as much again."""
        like = Reduction(call).like
        return 2 * math.prod(like.shape) / min(like.size(self.run), target.lanes)

    def render(self, c: Writer, call: Call) -> None:
        own, run = Reduction(call), self.run
        (combine, identity), row_axes = _FORMS[own.how], range(own.spare + 1)
        with c.loop("row", c.count(own.like, row_axes), over=row_axes[:-1]) as row:
            c.line(f"const tw_vec none = tw_splat({identity});")
            c.line(f"tw_vec totals[] = {{{', '.join(['none'] * self.chains)}}};")
            with own.over(c, tuple(other for other in own.taps if other != run)) as taps:
                for column, width in c.tiles("column", own.like.size(run), self.chains * c.lanes):
                    with c.unrolled("v", -(-width // c.lanes)) as v:
                        index = [(row, row_axes), *taps, (column + v * c.lanes, run)]
                        term = own.term(c, index, run[-1], used := c.lanes_in(width, v))
                        if used != c.lanes:
                            term = f"tw_first_or({term}, {used}, none)"
                        c.line(f"totals[{v}] = tw_{combine}(totals[{v}], {term});")
            for chain in range(1, self.chains):
                c.line(f"totals[0] = tw_{combine}(totals[0], totals[{chain}]);")
            head = own.output, f"tw_fold_{combine}(totals[0], {c.lanes})"
            tails.on_lanes(c, own.tail, [(row, row_axes)], own.spare, 1, head)


class OnScalars(_Reducing):
    name = "reduce on scalars"

    def cost(self, call: Call, target: Target) -> float:
        return 2 * math.prod(Reduction(call).like.shape)

    def render(self, c: Writer, call: Call) -> None:
        own = Reduction(call)
        kind, row_axes = c_type(own.output.dtype), range(own.spare + 1)

        def term(index: Index) -> str:
            return " * ".join(c.element(x, index) for x in own.factors)

        with c.loop("row", c.count(own.like, row_axes), over=row_axes[:-1]) as row:
            index = [(row, row_axes)]
            c.line(f"{kind} total = {0 if own.how == 'sum' else term(index)};")
            with own.over(c, own.taps) as taps:
                c.line(f"const {kind} term = {term([*index, *taps])};")
                c.line(f"total = {COMBINING[own.how].c.format('total', 'term')};")
            tails.on_scalars(c, own.tail, index, (own.output, "total"))
