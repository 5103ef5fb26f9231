"""Attention: over time as one primitive on a window of keys, elsewhere as plain matmuls."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import FLOAT, Length, Size, Window, length
from tickwise.ops import linear, primitives, reductions
from tickwise.ops import pointwise as p
from tickwise.ops.activations import dropout, in_train_mode
from tickwise.ops.array import Array, Operand, lift, static, wrap
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.gather import positions
from tickwise.ops.masks import CAUSAL, PairMask, additive_to_bool, read_band
from tickwise.ops.shapes import expand, repeat_interleave, transpose
from tickwise.ops.table import aten
from tickwise.ops.windows import windows

_LEAST_SCALE_AFTER_MASK = 0.01  # a finite fill must still leave no weight


def _over_time(query: Array, key: Array, value: Array, masks: tuple[PairMask, ...]) -> Array:
    """Operands are [..., heads, time, features]; the query is already scaled."""
    query, key, value = (p.cast(x, FLOAT).isolated(x.rank - 2) for x in (query, key, value))
    builder, frames = current(), query.frames
    band = read_band(masks, frames)
    back = band.back
    if back is None:
        if builder.max_total is None:
            raise not_streamable(
                "attends to all past frames, so its state grows without bound",
                "pass `max_length` to `tw.compile`, or use a sliding window",
            )
        back = max(length.value_at(frames, builder.max_total) - 1, 0)
        builder.remembers_all = True
        builder.bound_total(builder.max_total, f"max_length bounds the state of {builder.source}")

    rank = max(query.rank, key.rank, value.rank, 3)
    query, key, value = (x.with_rank(rank) for x in (query, key, value))
    batch = np.broadcast_shapes(*(static(x.shape[:-3]) for x in (query, key, value)))
    heads = max(static([key.shape[-3], value.shape[-3]]))
    query_heads = max(static([query.shape[-3], heads]))
    window = Window(back + band.ahead + 1, start=-back)

    def remembered(x: Array) -> Any:
        x = expand(x, [*batch, heads, -1, -1]).merge(0, -3)
        x = wrap(x.in_order(), [[1], [0], [2]])
        return windows(x, 1, window, x.frames).move(-1, 0).in_order()

    grouped = expand(query, [*batch, query_heads, -1, -1]).split(-3, heads, -1).merge(0, -4)
    at = positions(frames)
    first, stop = p.at_least(back - at, 0), lift(window.size)
    if band.ahead:
        stop = p.at_most(Array(primitives.frame_count(frames), ((0,),)) - at + back, stop)
    tensor = primitives.attend(
        grouped.in_order(), remembered(key), remembered(value), first.tensor, stop.tensor
    )
    return wrap(tensor, [[1, 2], [0], [3]]).split(0, *batch, query_heads)


@aten("scaled_dot_product_attention")
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | PairMask | None,
    dropout_rate: float,
    is_causal: bool,
    scale: float | None,
    _grouped: bool = False,
) -> Array:
    q, k, v = lift(query), lift(key), lift(value)
    if dropout_rate > 0:
        raise in_train_mode("dropout makes the result random")
    q = q * (q.static_size(-1, "compares") ** -0.5 if scale is None else scale)
    if k.time_axis == k.rank - 2:
        if q.time_axis != q.rank - 2:
            raise not_streamable("attends to all time", "use one query per frame, with a mask")
        if mask is not None and not isinstance(mask, PairMask):
            raise unsupported(
                "has a mask that depends on the data", "build the mask from positions alone"
            )
        masks = (CAUSAL,) * is_causal + (() if mask is None else (mask.mapped(additive_to_bool),))
        y = _over_time(q, k, v, masks)
        return y.squeeze(0) if y.rank > max(q.rank, k.rank) else y
    if isinstance(mask, PairMask):
        raise two_time_axes()
    if min(q.rank, k.rank) > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1:
        many, few = static([q.shape[-3], k.shape[-3]])
        k, v = (repeat_interleave(x, many // few, -3) for x in (k, v))
    scores = linear.matmul(q, transpose(k, -1, -2))
    if is_causal:
        mask = np.tri(*static(scores.shape[-2:]), dtype=bool)
    if mask is None:
        return linear.matmul(reductions.softmax(scores, -1), v)
    scores = p.where(mask, scores, -math.inf) if lift(mask).dtype == bool else scores + mask
    all_hidden = p.eq(reductions.amax(scores, -1, True), -math.inf)
    return linear.matmul(p.where(all_hidden, 0, reductions.softmax(scores, -1)), v)


@dataclass(frozen=True)
class Scores:
    """`query @ key` over time, held back until its softmax meets the values."""

    query: Array
    key: Array
    masks: tuple[PairMask, ...] = ()
    normalised: bool = False

    @property
    def rank(self) -> int:
        return max(self.query.rank, self.key.rank)

    def permute(self, order: list[int]) -> "Scores":
        if order != sorted(order):
            raise two_time_axes()
        return self

    def scaled(self, factor: float) -> "Scores":
        if self.masks and factor < _LEAST_SCALE_AFTER_MASK:
            raise unsupported("scales its scores after masking them", "scale them first")
        return dataclasses.replace(self, query=self.query * factor)

    def reshaped(self, shape: Sequence[Size]) -> "Scores":
        """Only the batch and head axes can change."""
        if self.query.shape[:-2] != self.key.shape[:-2] or not all(
            isinstance(n, Length) for n in shape[-2:]
        ):
            raise two_time_axes()
        query, key = (x.reshape([*shape[:-2], *x.shape[-2:]]) for x in (self.query, self.key))
        return dataclasses.replace(self, query=query, key=key)

    def masked(self, mask: Any) -> "Scores":
        if self.normalised or not isinstance(mask, PairMask):
            raise unsupported(
                "changes attention scores in a way that is not a mask of positions",
                "use `F.scaled_dot_product_attention` with a causal or sliding-window mask",
            )
        return dataclasses.replace(self, masks=(*self.masks, mask))


@aten("matmul", "mm", "bmm")
def matmul(a: Any, b: Any) -> Array | Scores:
    b_time = b.time_axis - b.rank if isinstance(b, Array) and b.time_axis is not None else None
    if isinstance(a, Scores) and a.normalised and b_time == -2:
        return attention(a.query, a.key, b, _all_of(a.masks), 0, False, 1.0)
    if isinstance(a, Scores | PairMask) or isinstance(b, Scores | PairMask):
        raise two_time_axes()
    if isinstance(a, Array) and a.time_axis == a.rank - 2 and b_time == -1 and b.rank > 1:
        return Scores(a, transpose(b, -1, -2))
    return linear.matmul(a, b)


aten("einsum")(lambda equation, operands, path: linear.einsum(equation, operands, path, matmul))


def _all_of(masks: tuple[PairMask, ...]) -> PairMask | None:
    if not masks:
        return None
    return PairMask(
        lambda total: np.logical_and.reduce(np.broadcast_arrays(*(m.at(total) for m in masks))),
        max(mask.largest_number for mask in masks),
    )


def _number(value: Any) -> float:
    if isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.asarray(value).item())
    raise two_time_axes()


def _hidden_where(scores: Scores, mask: Any, fill: Any, visible: bool) -> Scores:
    if scores.normalised and _number(fill) == 0 and isinstance(mask, PairMask):
        # Zeroing weights that the softmax already left at zero changes nothing.
        both, frames = (*scores.masks, mask.mapped(lambda m: m == visible)), scores.query.frames
        if read_band(both, frames) == read_band(scores.masks, frames):
            return scores
    if additive_to_bool(np.array(_number(fill))):
        raise two_time_axes()
    is_mask = isinstance(mask, PairMask)
    return scores.masked(mask.mapped(lambda m: m == visible) if is_mask else mask)


def on_scores(op: str, *arguments: Any) -> Any:
    """Lower an op that has `Scores` or a `PairMask` among its arguments."""
    match op, arguments:
        case ("mul", (Scores() as s, factor) | (factor, Scores() as s)) if not s.normalised:
            return s.scaled(_number(factor))
        case ("div", (Scores() as s, divisor)) if not s.normalised:
            return s.scaled(1 / _number(divisor))
        case ("add", (Scores() as s, mask, 1) | (mask, Scores() as s, 1)):
            return s.masked(mask.mapped(additive_to_bool) if isinstance(mask, PairMask) else mask)
        case ("baddbmm", (PairMask() as mask, a, b, 1, 1)):
            return on_scores("add", matmul(a, b), mask, 1)
        case ("masked_fill", (Scores() as s, mask, fill)) | ("where", (mask, fill, Scores() as s)):
            return _hidden_where(s, mask, fill, visible=False)
        case ("where", (mask, Scores() as s, fill)):
            return _hidden_where(s, mask, fill, visible=True)
        case ("softmax" | "_softmax", (Scores() as s, dim, *_)) if not s.normalised:
            if dim % s.rank == s.rank - 1:
                return dataclasses.replace(s, normalised=True)
        case ("view" | "reshape" | "_unsafe_view", (Scores() as s, shape)):
            return s.reshaped(shape)
        case ("dropout", (Scores() as s, *options)):
            dropout(s.query, *options)
            return s
        case ("to" | "_to_copy" | "type_as" | "clone" | "contiguous", (Scores() as s, *_)):
            return s
        case ("matmul" | "mm" | "bmm", _):
            return matmul(*arguments)
        case ("einsum", (equation, operands, path)):
            return linear.einsum(equation, operands, path, matmul)
        case ("scaled_dot_product_attention", (q, k, v, *_)):
            if not any(isinstance(x, Scores | PairMask) for x in (q, k, v)):
                return attention(*arguments)
    raise two_time_axes()
