"""Attention over time, as a function of each query and a window of keys."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.ir import FLOAT, INDEX, Length, Tensor, Window
from tickwise.ops import primitives
from tickwise.ops.array import Array, lift, static, wrap
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.attention.patterns import Pattern, read_pattern
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import positions, take
from tickwise.ops.composites.indexing.shapes import cat, expand, narrow
from tickwise.ops.composites.products.linear import matmul
from tickwise.ops.composites.products.reductions import softmax, total
from tickwise.ops.composites.sliding.windows import filled, shifted, windows
from tickwise.ops.primitives.base import producer
from tickwise.ops.primitives.views import Expand


@dataclass(frozen=True)
class _Blocks:
    """Queries that wait for the same frame, as those of one chunk do, form a block.

    All of them are then computed as soon as that frame is there, so layers add no delay.
    """

    pattern: Pattern
    frames: Length

    @property
    def size(self) -> int:
        return self.pattern.period if np.ptp(self.pattern.ahead) else 1

    @property
    def count(self) -> Length:
        count = (self.frames + self.size - 1) // self.size
        assert isinstance(count, Length)
        return count

    @property
    def offsets(self) -> np.ndarray:
        """Where in its block the query of each phase is."""
        return np.arange(self.pattern.period) % self.size

    @property
    def left(self) -> int:
        """The keys before a block's first frame,"""
        return int((self.pattern.back - self.offsets).max())

    @property
    def right(self) -> int:
        """and those from that frame on."""
        return int((self.pattern.ahead + self.offsets).max()) + 1

    def windows(self, x: Array, axis: int, fill: float | None = None) -> Array:
        window = Window(self.left + self.right, self.size, start=-self.left, fill=fill)
        return windows(x, axis, window, self.count)

    def distances_as_taps(self, table: np.ndarray, outside: float) -> np.ndarray:
        """For `table[heads, sharing, phase, ..., distance]`."""
        taps = np.arange(self.left + self.right)
        distance = taps - self.left - self.offsets[:, None] + self.pattern.back.max()
        distance = distance.reshape(1, 1, len(distance), *[1] * (table.ndim - 4), -1)
        inside = distance.clip(0, table.shape[-1] - 1)
        picked = np.take_along_axis(table, inside, -1)
        return np.where(distance == inside, picked, outside).astype(FLOAT)

    def current(self, table: np.ndarray, axis: int = 0) -> Array:
        """A table with an axis for the phases, as one for the queries of each block in time."""
        if self.size == self.pattern.period:
            return lift(table).unsqueeze(axis)
        phase = p.remainder(positions(self.count), self.pattern.period)
        return take(lift(table), axis, phase).unsqueeze(axis + 1)


def _unrepeated(x: Array) -> Array:
    """Where a model repeats each head for the queries that share it, a stream keeps it once."""
    if (found := producer(x.tensor, Expand)) is None or x.axes[-3][-1:] != (1,):
        return x
    (single,) = found[1].inputs
    return wrap(single, x.axes) if single.frame == (1, *x.tensor.frame[1:]) else x


def attend_over_time(
    query: Array,
    key: Array,
    value: Array,
    masks: Sequence[PairMask],
    cap: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """Operands are [..., heads, time, features]; the query is already scaled.

    With a `cap`, each score is that times the `tanh` of its product. `sinks` are further
    scores of each query, which take their share of the softmax.
    """
    rank = max(query.rank, key.rank, value.rank, 3)
    query, key, value = (
        p.cast(x, FLOAT).isolated(x.rank - 2).with_rank(rank) for x in (query, key, value)
    )
    blocks = _Blocks(read_pattern(masks, query.frames), query.frames)
    batch = np.broadcast_shapes(*(static(x.shape[:-3]) for x in (query, key, value)))
    heads = max(static([key.shape[-3], value.shape[-3]]))
    query_heads = max(static([query.shape[-3], heads]))
    if (once := _unrepeated(key)).shape[-3] == _unrepeated(value).shape[-3]:
        key, value, (heads,) = once, _unrepeated(value), static([once.shape[-3]])

    def by_head(x: Array) -> Array:
        x = expand(x, [*batch, heads, -1, -1]).merge(0, -3)
        return wrap(x.in_order(), [[1], [0], [2]])

    def in_blocks(x: Array) -> Array:
        x = expand(x, [*batch, query_heads, -1, -1]).split(-3, heads, -1).merge(0, -4)
        return windows(x, 2, Window(blocks.size, blocks.size, fill=0.0), blocks.count).move(-1, -2)

    def by_tap(table: np.ndarray, axes: int, outside: float) -> Array:
        """`table[*heads, phase, ..., distance]` for the queries of each block, by key."""
        table = np.broadcast_to(table, (*batch, query_heads, *table.shape[-axes:]))
        table = table.reshape(-1, query_heads // heads, *table.shape[-axes:])
        return blocks.current(blocks.distances_as_taps(table, outside), 2)

    if (bias := blocks.pattern.bias) is None and (cap is not None or sinks is not None):
        back, ahead = blocks.pattern.back[:, None], blocks.pattern.ahead[:, None]
        distance = np.arange(-back.max(), ahead.max() + 1)
        bias = np.where((distance >= -back) & (distance <= ahead), 0, -math.inf).astype(FLOAT)
    if bias is None:
        y = _within_ranges(blocks, in_blocks(query), by_head(key), by_head(value))
    else:
        terms = by_tap(bias, 2, -math.inf)
        visible = (bias > -math.inf).reshape(-1, *bias.shape[-2:]).max(0)
        for relative in (mask.relative for mask in masks if mask.relative):
            table = by_tap(relative.by_distance(visible, int(blocks.pattern.back.max())), 3, 0)
            terms = matmul(in_blocks(relative.query).unsqueeze(-2), table).squeeze(-2) + terms
        if sinks is not None:
            sinks = in_blocks(p.cast(sinks, FLOAT).isolated(sinks.rank - 2))
        y = _with_terms(blocks, in_blocks(query), by_head(key), by_head(value), terms, cap, sinks)
    y = shifted(y.merge(2, 3), 2, 0, blocks.frames)
    return y.merge(0, 1).split(0, *batch, query_heads)


def _within_ranges(blocks: _Blocks, query: Array, key: Array, value: Array) -> Array:
    """`query[heads, sharing, block, queries, features]` attends to `key[heads, time, features]`."""
    own_tap = blocks.offsets + blocks.left
    firsts, stops = own_tap - blocks.pattern.back, own_tap + blocks.pattern.ahead + 1
    keys, values = (blocks.windows(x, 1).move(-1, 0).in_order() for x in (key, value))
    signal_start = blocks.left - positions(blocks.count) * blocks.size
    future = Window(blocks.right, blocks.size, fill=0.0)
    arrived = total(windows(filled([blocks.frames], 1, FLOAT), 0, future, blocks.count), -1)
    signal_stop = p.cast(arrived, INDEX) + blocks.left

    def bounds(index: int) -> tuple[Tensor, Tensor]:
        first = lift(firsts[index])
        if blocks.size == 1 and np.ptp(firsts):
            first = blocks.current(firsts).squeeze(1)
        stop = lift(stops[index])
        if blocks.right > 1:
            stop = p.at_most(signal_stop, stop)
        return p.at_least(signal_start, first).tensor, stop.tensor

    parts = []
    for _, run in itertools.groupby(range(blocks.size), lambda i: (firsts[i], stops[i])):
        start, *rest = run
        alike = narrow(query, 3, start, 1 + len(rest)).move(3, 2).merge(1, 2)
        tensor = primitives.attend(alike.in_order(), keys, values, *bounds(start))
        parts.append(wrap(tensor, [[1], [2], [0], [3]]).split(1, -1, 1 + len(rest)).move(2, 3))
    return parts[0] if len(parts) == 1 else cat(parts, 3)


def _with_terms(
    blocks: _Blocks,
    query: Array,
    key: Array,
    value: Array,
    terms: Array,
    cap: float | None,
    sinks: Array | None,
) -> Array:
    """The same on the whole window, with `terms` added to the scores."""
    keys, values = (blocks.windows(x, 1, 0.0).unsqueeze(1) for x in (key, value))
    exists = blocks.windows(filled([blocks.frames], 1, FLOAT), 0, 0.0).unsqueeze(1)
    products = matmul(query, keys)
    scores = p.add(products if cap is None else p.tanh(products) * cap, terms)
    scores = p.where(exists > 0, scores, -math.inf)
    shares = softmax(scores if sinks is None else cat([scores, sinks], -1), -1)
    return matmul(narrow(shares, -1, 0, scores.shape[-1]), values.move(-1, -2))
