"""Convolutions along time with very many taps, by partitioned FFT. filter.h has the method."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tickwise.ir import FLOAT, Tensor, constant
from tickwise.ir.storage import Values
from tickwise.ops.primitives.products import Dense, Reduce
from tickwise.plan.places import Buffer, Place, Space
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu import tails
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.syntax import initialiser
from tickwise.targets.cpu.writer import Index, Writer

_FEWEST_TAPS = 32
_MOST_DIRECT_TAPS = 256
_LONGEST_BLOCK = 2048
_WIDEST_VECTOR = 16
_HEADER_FLOATS = 16  # of `tw_filter_cache`
_MOST_CHANNEL_PAIRS = 64  # the spectra of more would outgrow the cache that they save
_LARGEST_WEIGHT = 1e4  # so that no spectrum overflows


@dataclass(frozen=True)
class _Convolution:
    """A call as a number of independent filters.

    `x` has the axes [item, row, *filters, tap, input], and `taps` [*filters, output, tap, input].
    """

    x: Place
    taps: Place
    weight: Tensor

    @classmethod
    def of(cls, call: Call) -> Self | None:
        node = call.head
        if node is not None and node.op == Dense(groups=1):
            x, weights = call.operands[:2]
            *rows, first = range(len(call.result.shape))
            summed = [axis for axis in range(first, len(x.shape)) if x.shape[axis] > 1]
            if not 1 <= len(summed) <= 2 or weights.literal is not None:
                return None
            channel = summed[1] if len(summed) > 1 else None
            x = x.picked([*rows, summed[0], channel])
            taps = Place.dense(weights.buffer, (1, weights.shape[2], *x.shape[-2:]))
            taps = taps.picked([*[None] * len(rows[2:]), 1, 2, 3])
            return cls(x, taps, node.inputs[1])
        if node is None or not isinstance(node.op, Reduce) or node.op.how != "sum":
            return None
        shape = np.broadcast_shapes(*(x.shape for x in call.operands))
        summed = [axis + 1 for axis in node.op.axes if shape[axis + 1] > 1]
        kept = [axis for axis in range(len(shape)) if axis - 1 not in node.op.axes]
        x, *others = sorted(call.operands, key=lambda x: x.buffer.space is Space.WEIGHTS)
        if len(summed) != 1 or not others or others[0].buffer.space is not Space.WEIGHTS:
            return None
        taps, weight = others[0].broadcast(shape), others[0].buffer.tensor
        if weight is None or weight.dtype != FLOAT or taps.shifts or taps.literal is not None:
            return None
        x = x.broadcast(shape).picked([*kept, *summed, None])
        return cls(x, taps.picked([*kept[2:], None, *summed, None]), weight)

    @property
    def fits(self) -> bool:
        """Whether each row's window is that of the row before, one frame on."""
        x, ring = self.x, self.x.buffer
        if ring.space is not Space.RING or ring.is_mended_late or x.shifts:
            return False
        outputs, taps, inputs = self.taps.shape[-3:]
        slides = x.strides[0] == x.shape[1] * ring.frame and x.strides[-2] == ring.frame
        slides = slides and (x.shape[1] == 1 or x.strides[1] == ring.frame)
        is_long = taps >= _FEWEST_TAPS and outputs * inputs <= _MOST_CHANNEL_PAIRS
        others = (*self.filter_axes, len(x.shape) - 1)
        if not (slides and is_long) or any(map(x.wraps, others)):
            return False
        return bool(np.abs(self.weight.held.read()).max() <= _LARGEST_WEIGHT)

    @property
    def filter_axes(self) -> range:
        return range(2, len(self.x.shape) - 2)

    @property
    def distinct(self) -> tuple[int, ...]:
        """The shape of the filters, less the axes along which they are all the same."""
        own = zip(self.taps.shape[:-3], self.taps.strides, strict=False)
        return tuple(size if stride else 1 for size, stride in own)


@dataclass(frozen=True)
class Partitions:
    """For each filter, what `tw_taps` reads, and then its taps as they are."""

    values: Values = field(repr=False)
    shape: tuple[int, ...]  # of a view of the values, as [*filters, output, tap, input]
    strides: tuple[int, ...]
    offset: int
    block: int

    @property
    def spectra(self) -> int:
        return -(-self.shape[-2] // self.block) - 1

    @property
    def filter_size(self) -> int:
        outputs, taps, inputs = self.shape[-3:]
        size = outputs * inputs * ((1 + 2 * self.spectra) * self.block + taps)
        return -(-size // _WIDEST_VECTOR) * _WIDEST_VECTOR

    def pack(self, into: np.ndarray) -> None:
        flat, block = self.values.read().ravel()[self.offset :], self.block
        view = np.lib.stride_tricks.as_strided(flat, self.shape, [4 * n for n in self.strides])
        plain = view.reshape(-1, *self.shape[-3:])
        by_age = np.zeros((*plain.shape[:2], plain.shape[3], (1 + self.spectra) * block))
        by_age[..., : plain.shape[2]] = plain.swapaxes(2, 3)[..., ::-1]
        parts = [by_age[..., :block][..., ::-1]]
        if self.spectra:
            older = by_age[..., block:].reshape(*by_age.shape[:3], -1, block)
            spectra = np.fft.fft(older * _twist(block))[..., _bit_reversed(block)] / block
            parts.append(np.stack([spectra.real, spectra.imag], -2).reshape(*by_age.shape[:3], -1))
        packed = [np.concatenate(parts, -1), plain]
        both = np.concatenate([part.reshape(len(plain), -1) for part in packed], -1)
        into.reshape(len(plain), -1)[:, : both.shape[1]] = both


def _twist(block: int) -> np.ndarray:
    return np.asarray(np.exp(0.5j * np.pi * np.arange(block) / block))


def _bit_reversed(block: int) -> np.ndarray:
    return np.arange(block).reshape([2] * (block.bit_length() - 1)).T.ravel()


def _tables(block: int) -> np.ndarray:
    """The roots of each stage, from its size on, and the twist. Real parts precede imaginary."""
    stages = [np.exp(-1j * np.pi * np.arange(1 << n) / (1 << n)) for n in range(block.bit_length())]
    roots, twist = np.concatenate([[1], *stages])[:block], _twist(block)
    return np.concatenate([roots.real, roots.imag, twist.real, twist.imag]).astype(FLOAT)


@dataclass(frozen=True)
class LongFilter(CpuKernel):
    own: _Convolution = field(repr=False)
    partitions: Partitions
    name, header = "long filter", "filter.h"
    keeps_cache = True
    operand_names = ("input", "weights", "tables", "bias")

    @classmethod
    def applies(cls, call: Call) -> bool:
        return (own := _Convolution.of(call)) is not None and own.fits

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        own = _Convolution.of(call)
        assert own is not None
        taps, view = own.taps.shape[-2], own.taps
        block = -(-taps // _WIDEST_VECTOR) * _WIDEST_VECTOR
        if taps > _MOST_DIRECT_TAPS:  # this balances the direct taps against the spectra
            block = min(_LONGEST_BLOCK, 1 << round(math.log2(3 * math.sqrt(taps))))
        shape = (*own.distinct, *view.shape[-3:])
        return cls(own, Partitions(own.weight.held, shape, view.strides, view.offset, block))

    def cost(self, call: Call, target: Target) -> float:
        (outputs, _, inputs), parts = self.partitions.shape[-3:], self.partitions
        products = outputs * inputs * (parts.block + 6 * parts.spectra) / target.lanes
        each = products + (outputs + inputs) * (8 + 25 * bool(parts.spectra))
        return self.own.x.size(range(len(self.own.x.shape) - 2)) * each

    def packed(self, call: Call, target: Target) -> tuple[Place, ...]:
        parts, own = self.partitions, self.own
        shape = (1, 1, *own.distinct, parts.filter_size)
        filters = Place.dense(
            Buffer(Space.WEIGHTS, FLOAT, math.prod(shape), own.weight, parts), shape
        )
        tables = Place.whole(Buffer.of_constant(constant(_tables(parts.block))))
        filters = filters.broadcast((*own.x.shape[:-2], parts.filter_size))
        return own.x, filters, tables, *call.operands[2:]

    def workspace(self, call: Call, target: Target) -> tuple[Place, ...]:
        (outputs, _, inputs), parts, x = self.partitions.shape[-3:], self.partitions, self.own.x
        size = _HEADER_FLOATS + (2 * inputs * (1 + parts.spectra) + 3 * outputs) * parts.block
        shape = (1, 1, *x.shape[2:-2], size)
        cache = Buffer(Space.STATE, FLOAT, math.prod(shape), pooled=x.buffer.pooled)
        sums = Place.scratch(FLOAT, (*x.shape[:-2], outputs))
        return Place.dense(cache, shape).broadcast((*x.shape[:-2], size)), sums

    def describe(self, call: Call) -> str:
        return f"filter of {self.partitions.shape[-2]} taps in blocks of {self.partitions.block}"

    def render(self, c: Writer, call: Call) -> None:
        assert call.head is not None
        (x, weights, tables, *bias), (cache, sums) = call.operands, call.workspace
        (outputs, taps, inputs), parts = self.partitions.shape[-3:], self.partitions
        sizes = {"taps": taps, "inputs": inputs, "outputs": outputs, "block": parts.block}
        c.line(f"const tw_filter filter = {initialiser(**sizes, spectra=parts.spectra)};")
        # The items of a pool belong to different streams.
        apart, together = ([0], [1]) if x.buffer.pooled else ([], [0, 1])
        with (
            c.loop("item", c.count(x, apart)) as item,
            c.loop("channel", x.size(self.own.filter_axes)) as channel,
        ):
            index: Index = [(item, apart), (channel, self.own.filter_axes)]
            base, start, capacity = c.ring_parts(x, index)
            steps = {"step": x.buffer.frame, "capacity": capacity, "channel_step": x.strides[-1]}
            c.line(f"const tw_frames frames = {initialiser(base=base, start=start, **steps)};")
            c.line(
                f"tw_run_filter(filter, (tw_filter_cache *)({c.address(cache, index)}), "
                f"{c.address(weights, index)}, {c.address(tables)}, frames, "
                f"{c.count(x, together)}, {c.address(sums, index)}, {sums.strides[1]});"
            )
        result = Place.dense(sums.buffer, call.result.shape)
        axes = range(len(result.shape))
        with c.loop("at", c.count(result, axes)) as at:
            value = c.element(result, [(at, axes)])
            value += "".join(f" + {c.element(each, [(at % outputs, [2])])}" for each in bias)
            tails.on_scalars(c, call.tail, [(at, axes)], (call.head.output, value))
