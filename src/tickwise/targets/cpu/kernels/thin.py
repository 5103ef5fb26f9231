"""Layers with too few channels to fill a vector. Each vector holds several rows instead."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tickwise.ir import FLOAT
from tickwise.ir.storage import FLOAT32, Values
from tickwise.ops.primitives.products import Dense
from tickwise.plan.arena import ALIGNMENT
from tickwise.plan.fuse import runs_on_lanes
from tickwise.plan.places import Buffer, Place, Space, runs
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu import tails
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.syntax import Expr, Number
from tickwise.targets.cpu.writer import Index, Writer

_MOST_CHANNELS = 8
_MOST_UNROLLED_TERMS = 32
_TOGETHER = 2  # vectors that share each load of weights
_CHAINS = _FMA_CYCLES = 4


def _row_axes(call: Call) -> range:
    return range(len(call.result.shape) - 1)


def _row_stride(call: Call, x: Place) -> int | None:
    """None unless one loop walks its rows."""
    found = runs([x], _row_axes(call))
    if len(found) != 1 or x.buffer.pooled or x.buffer.dtype != FLOAT:
        return None
    is_ring = x.buffer.space is Space.RING
    if is_ring and not (x.wraps(found[0][-1]) and x.buffer.nbytes >= 2 * ALIGNMENT):
        return None
    stride = x.strides[found[0][-1]]
    return None if is_ring and stride != x.buffer.frame else stride


def _is_packed(call: Call, x: Place) -> bool:
    """Whether each row follows the one before without a gap."""
    return _row_stride(call, x) == x.shape[-1] and x.has_contiguous_rows


def _tail_fits(call: Call) -> bool:
    """A load may also repeat a row, or have one value for each."""

    def is_loadable(x: Place) -> bool:
        stride, is_one = _row_stride(call, x), x.strides[-1] == 0
        is_repeated = stride == 0 and x.is_lanes(len(x.shape) - 1)
        return (
            x.literal is not None or is_repeated or (stride == 1 and is_one) or _is_packed(call, x)
        )

    is_thin = len(call.result.shape) > 2 and call.result.shape[-1] <= _MOST_CHANNELS
    stores = (_is_packed(call, y) for _, y in call.tail.stores)
    return is_thin and all(stores) and all(map(is_loadable, call.tail.loads.values()))


def _shuffled(first: str, second: str, lanes: Iterable[int]) -> str:
    return f"TW_SHUFFLE({first}, {second}, {', '.join(map(str, lanes))})"


@dataclass(frozen=True)
class _Rows:
    """Some rows that share a vector."""

    c: Writer
    call: Call
    first: Number
    count: Number
    most: int

    def row_of_lanes(self) -> list[int]:
        return [
            min(lane // self.call.result.shape[-1], self.most - 1) for lane in range(self.c.lanes)
        ]

    def vector(self, x: Place, count: Number, index: Index = (), skip: int = 0) -> str:
        index = [(self.first, _row_axes(self.call)), *index]
        if x.buffer.space is not Space.RING or not _row_stride(self.call, x):
            return f"tw_load({self.c.address(x, index) + skip}, TW_LANES)"
        ring, at, capacity = self.c.ring_parts(x, index)
        return f"tw_ring_load({ring}, {at + skip}, {capacity}, {count})"

    def load(self, x: Place) -> str:
        width, stride = x.shape[-1], _row_stride(self.call, x)
        if x.literal is not None or (stride == 0 and (width == 1 or x.strides[-1] == 0)):
            return f"tw_splat({self.c.element(x, ())})"
        if _is_packed(self.call, x):
            return self.vector(x, self.count * width)
        lanes = self.row_of_lanes() if stride else [n % width for n in range(self.c.lanes)]
        return _shuffled(self.vector(x, self.count), "tw_splat(0.0f)", lanes)

    def finish(self, head: tails.Head = None) -> None:
        c, tail = self.c, self.call.tail
        values = tails.evaluate(c, tail, head, True, self.load)
        for y, place in tail.stores:
            index, count = [(self.first, _row_axes(self.call))], self.count * place.shape[-1]
            if place.buffer.space is Space.RING:
                ring, at, capacity = c.ring_parts(place, index)
                c.line(f"tw_ring_store({ring}, {at}, {capacity}, {values[y]}, {count});")
            else:
                c.line(f"tw_store({c.address(place, index)}, {values[y]}, {count});")


@dataclass(frozen=True)
class _Thin(CpuKernel):
    rows: int  # in a vector
    header = "thin.h"

    @classmethod
    def suits(cls, call: Call, target: Target) -> bool:
        """Where a usual step fills a vector."""
        usual = call.result.usual_size(_row_axes(call), target.batch.usual)
        return 1 < cls.choose(call, target).rows <= usual

    def vectors(self, call: Call) -> float:
        return call.result.size(_row_axes(call)) / self.rows

    def each_vector(self, c: Writer, call: Call) -> Iterator[_Rows]:
        total, unit = c.count(call.result, _row_axes(call)), call.result.size(_row_axes(call)[1:])
        if isinstance(total, int) or unit % self.rows == 0:
            for row, count in c.tiles("row", total, self.rows, unit):
                yield _Rows(c, call, row, count, self.rows)
            return
        c.line("size_t row = 0;")
        with c.block(f"for (; row + {self.rows} <= {total}; row += {self.rows})"):
            yield _Rows(c, call, Expr("row"), self.rows, self.rows)
        with c.block(f"if (row < {total})"):
            yield _Rows(c, call, Expr("row"), Expr(f"({total} - row)"), self.rows)


class ThinPointwise(_Thin):
    name = "pointwise along rows"

    @classmethod
    def applies(cls, call: Call) -> bool:
        on_lanes = call.head is None and all(map(runs_on_lanes, call.tail.computing))
        if not (on_lanes and _tail_fits(call)):
            return False
        places = call.tail.places  # else the rows and the channels are one plain run
        is_ring = any(x.buffer.space is Space.RING for x in places)
        return is_ring or len(runs(places, range(len(call.result.shape)))) > 1

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        return cls(target.lanes // call.result.shape[-1])

    def cost(self, call: Call, target: Target) -> float:
        return self.vectors(call) * (1 + tails.cycles(call.tail))

    def describe(self, call: Call) -> str:
        return "copy along rows" if call.is_copy else self.name

    def function_name(self, call: Call) -> str:
        return self.describe(call).replace(" ", "_")

    def render(self, c: Writer, call: Call) -> None:
        for rows in self.each_vector(c, call):
            rows.finish()


@dataclass(frozen=True)
class RepeatedColumns:
    """The bias, then the weights of each input in turn, each repeated to fill a vector."""

    values: Values = field(repr=False)
    bias: Values = field(repr=False)
    lanes: int

    def pack(self, into: np.ndarray) -> None:
        outputs = self.values.shape[0]
        columns = np.column_stack([self.bias.read(), self.values.read().reshape(outputs, -1)])
        into.reshape(-1, self.lanes)[...] = columns[np.arange(self.lanes) % outputs].T


class ThinDense(_Thin):
    """A shuffle spreads one input channel of each row over that row's lanes."""

    name, operand_names = "dense along rows", ("input", "weights")
    primitive = Dense

    @classmethod
    def applies(cls, call: Call) -> bool:
        if call.head is None or call.head.op != Dense(groups=1):
            return False
        x, is_plain = call.operands[0], call.head.inputs[1].storage is FLOAT32
        return (
            is_plain and x.shape[-1] <= _MOST_CHANNELS and _is_packed(call, x) and _tail_fits(call)
        )

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        lanes, outputs, inputs = target.lanes, call.result.shape[-1], call.operands[0].shape[-1]
        return cls(min(lanes // outputs, 2 * lanes // inputs))

    @staticmethod
    def _tap_axes(call: Call) -> range:
        return range(len(call.result.shape) - 1, len(call.operands[0].shape) - 1)

    def cost(self, call: Call, target: Target) -> float:
        x = call.operands[0]
        shuffle = 1 if self.rows * x.shape[-1] <= target.lanes else target.shuffle_cycles / 2
        per_tap = 1 + x.shape[-1] * shuffle * 0.75
        taps = x.size(self._tap_axes(call))
        waiting = _FMA_CYCLES * (taps - _MOST_UNROLLED_TERMS)  # in a chain too long to overlap
        return self.vectors(call) * (1 + max(taps * per_tap, waiting))

    def packed(self, call: Call, target: Target) -> tuple[Place, ...]:
        assert call.head is not None
        _, weight, bias = call.head.inputs
        size = (1 + weight.frame_size // weight.frame[0]) * target.lanes
        recipe = RepeatedColumns(weight.held, bias.held, target.lanes)
        return call.operands[0], Place.whole(Buffer(Space.WEIGHTS, FLOAT, size, weight, recipe))

    def function_name(self, call: Call) -> str:
        return f"dense_{call.operands[0].shape[-1]}_to_{call.result.shape[-1]}_along_rows"

    def render(self, c: Writer, call: Call) -> None:
        assert call.head is not None
        (x, weights), tap_axes = call.operands, self._tap_axes(call)
        inputs, taps = x.shape[-1], x.size(tap_axes)
        chains, pragma = min(_CHAINS, inputs), "TW_UNROLL" * (taps * inputs <= _MOST_UNROLLED_TERMS)
        c.line(f"const tw_vec *columns = (const tw_vec *)({c.address(weights)});")
        for rows in self.each_vector(c, call):
            c.line(f"tw_vec sums[{chains}] = {{columns[0]}};")
            with c.loop("tap", taps, pragma) as tap:
                second = self._load(c, rows, x, [(tap, tap_axes)])
                for channel in range(inputs):
                    lanes = [row * inputs + channel for row in rows.row_of_lanes()]
                    weight = f"columns[{tap * inputs + (channel + 1)}]"
                    spread = _shuffled("first", second, lanes)
                    c.line(f"sums[{channel % chains}] += {spread} * {weight};")
            rows.finish((call.head.output, " + ".join(f"sums[{at}]" for at in range(chains))))

    @staticmethod
    def _load(c: Writer, rows: _Rows, x: Place, tap: Index) -> str:
        """Declares `first`, and gives the name of the vector that follows it."""
        floats = rows.count * x.shape[-1]
        if rows.most * x.shape[-1] <= c.lanes or (isinstance(floats, int) and floats <= c.lanes):
            c.line(f"const tw_vec first = {rows.vector(x, floats, tap)};")
            return "first"
        c.line(f"const tw_vec first = {rows.vector(x, c.lanes, tap)};")
        second = rows.vector(x, floats + -c.lanes, tap, c.lanes)
        guarded = second if isinstance(floats, int) else f"{floats} > {c.lanes} ? {second} : first"
        c.line(f"const tw_vec second = {guarded};")
        return "second"


@dataclass(frozen=True)
class RepeatedDiagonals:
    """The bias, then for each tap and turn the weight from each channel to that many further on."""

    values: Values = field(repr=False)
    bias: Values = field(repr=False)
    lanes: int

    def pack(self, into: np.ndarray) -> None:
        width = self.values.shape[0]
        weights, channel = (
            self.values.read().reshape(width, -1, width),
            np.arange(self.lanes) % width,
        )
        diagonals = weights[(channel + np.arange(width)[:, None]) % width, :, channel]
        vectors = into.reshape(-1, self.lanes)
        vectors[0] = self.bias.read()[channel]
        vectors[1:] = diagonals.transpose(2, 0, 1).reshape(-1, self.lanes)


class ThinSquare(ThinDense):
    """For as many outputs as inputs. Rows are multiplied as they lie; only sums are shuffled."""

    name = "square along rows"

    @classmethod
    def applies(cls, call: Call) -> bool:
        return super().applies(call) and call.operands[0].shape[-1] == call.result.shape[-1]

    def cost(self, call: Call, target: Target) -> float:
        width, taps = call.result.shape[-1], call.operands[0].size(self._tap_axes(call))
        if 4 % width == 0:  # shuffles within four lanes are so cheap that there is nothing to save
            return super().cost(call, target) + 1
        waiting = _FMA_CYCLES / _TOGETHER
        per_tap = max(0.5 + width * 0.5, waiting * (taps > _MOST_UNROLLED_TERMS))
        return self.vectors(call) * (1 + taps * per_tap + (width - 1) * 0.75)

    def packed(self, call: Call, target: Target) -> tuple[Place, ...]:
        x, columns = super().packed(call, target)
        assert call.head is not None
        _, weight, bias = call.head.inputs
        recipe = RepeatedDiagonals(weight.held, bias.held, target.lanes)
        return x, Place.whole(Buffer(Space.WEIGHTS, FLOAT, columns.buffer.elements, weight, recipe))

    def function_name(self, call: Call) -> str:
        return f"square_{call.result.shape[-1]}_along_rows"

    def render(self, c: Writer, call: Call) -> None:
        c.line(f"const tw_vec *diagonals = (const tw_vec *)({c.address(call.operands[1])});")
        total, row = c.count(call.result, _row_axes(call)), Expr("row")
        if call.operands[0].buffer.space is Space.RING:
            c.line(f"float spare[{_TOGETHER + 2} * TW_LANES] = {{0}};")
        c.line("size_t row = 0;")
        tile = _TOGETHER * self.rows
        with c.block(f"for (; row + {tile} <= {total}; row += {tile})"):
            starts = (row + at for at in range(0, tile, self.rows))
            self._tile(c, [_Rows(c, call, at, self.rows, self.rows) for at in starts])
        with c.block(f"for (; row < {total}; row += {self.rows})"):
            c.line(f"const size_t rows = (size_t)tw_least({self.rows}, (int64_t)({total} - row));")
            self._tile(c, [_Rows(c, call, row, Expr("rows"), self.rows)])

    def _tile(self, c: Writer, tile: Sequence[_Rows]) -> None:
        call, first = tile[0].call, tile[0]
        assert call.head is not None
        x, width, tap_axes = call.operands[0], call.result.shape[-1], self._tap_axes(call)
        count, floats = len(tile), first.count * width
        c.line(f"tw_vec sums[{count}][{width}] = {{{', '.join(['{diagonals[0]}'] * count)}}};")
        with c.loop("tap", x.size(tap_axes)) as tap:
            index: Index = [(first.first, _row_axes(call)), (tap, tap_axes)]
            if x.buffer.space is Space.RING:
                span = ", ".join(map(str, (*c.ring_parts(x, index), floats * count)))
                c.line(f"const float *x = tw_ring_span({span}, spare);")
            else:
                c.line(f"const float *x = {c.address(x, index)};")
            with c.unrolled("v", count) as v:
                c.line(f"const tw_vec given = tw_load(x + {v * (self.rows * width)}, TW_LANES);")
                with c.unrolled("turn", width) as turn:
                    c.line(f"sums[{v}][{turn}] += given * diagonals[{tap * width + turn + 1}];")
        used = self.rows * width
        for at, rows in enumerate(tile):
            terms = [f"sums[{at}][0]"]
            for turn in range(1, width):
                lanes = (
                    n - n % width + (n - turn) % width if n < used else n for n in range(c.lanes)
                )
                terms.append(_shuffled(f"sums[{at}][{turn}]", f"sums[{at}][{turn}]", lanes))
            with c.block(""):
                rows.finish((call.head.output, " + ".join(terms)))
