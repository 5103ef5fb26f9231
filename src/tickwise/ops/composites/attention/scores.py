"""Attention: as it is written: one call, or scores, masks and a softmax by hand."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import Length, Size
from tickwise.ops.array import Array, Operand, lift, static
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.composites.attention.in_parts import attend_in_parts
from tickwise.ops.composites.attention.key_windows import attend_over_time
from tickwise.ops.composites.attention.masks import CAUSAL, PairMask, hides
from tickwise.ops.composites.attention.patterns import hides_no_more
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import dropout, in_train_mode
from tickwise.ops.composites.indexing.join import join_static
from tickwise.ops.composites.indexing.sequences import Joined, each_part
from tickwise.ops.composites.indexing.shapes import repeat_interleave, transpose
from tickwise.ops.composites.products import linear, reductions
from tickwise.ops.table import aten

_CHANGE_SCORES = ("tanh", "clamp", "relu", "sigmoid", "pad", "gather")  # a mask may yet follow
_KEEP_SCORES = ("to", "_to_copy", "type_as", "clone", "contiguous", "detach")
# A finite fill must leave no weight beside any likely score, also once it is scaled.
_HIGHEST_FILL, _HIGHEST_SCALED_FILL = -1000, -100


@aten(
    "scaled_dot_product_attention",
    takes="query key value attn_mask dropout_p is_causal scale enable_gqa",
)
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: "Operand | PairMask | tuple[PairMask, ...] | Scores | None",
    dropout_rate: float,
    is_causal: bool,
    scale: float | None,
    _grouped: bool = False,
    *,
    cap: float | None = None,
    sinks: Array | None = None,
) -> Array:
    if dropout_rate > 0:
        raise in_train_mode("dropout makes the result random")
    if isinstance(mask, Scores):  # a further product, and the masks that were added to it
        own = matmul(query, transpose(lift(key), -1, -2))
        both = own.scaled(own.query.shape[-1] ** -0.5 if scale is None else scale).plus(mask)
        return attention(both.query, both.key, value, both.masks, 0, is_causal, 1.0)
    if _differ_in_rate(query, key, value) and not is_causal and cap is None and sinks is None:
        own = mask if isinstance(mask, tuple) else (mask,) if isinstance(mask, PairMask) else ()
        factor = query.shape[-1] ** -0.5 if scale is None else scale
        y: Array = attend_in_parts(query * factor, key, value, own)
        return y
    q, k, v = lift(query), lift(key), lift(value)
    q = q * (q.static_size(-1, "compares") ** -0.5 if scale is None else scale)
    if k.time_axis == k.rank - 2:
        if q.time_axis != q.rank - 2:
            raise not_streamable("attends to all time", "use one query per frame, with a mask")
        if mask is not None and not isinstance(mask, PairMask | tuple):
            raise unsupported(
                "has a mask that depends on the data", "build the mask from positions alone"
            )
        masks = mask if isinstance(mask, tuple) else () if mask is None else (mask,)
        y = attend_over_time(q, k, v, (CAUSAL,) * is_causal + masks, cap, sinks)
        return y.squeeze(0) if y.rank > max(q.rank, k.rank, v.rank) else y
    if isinstance(mask, PairMask | tuple):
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


def _differ_in_rate(*operands: Any) -> bool:
    if any(_time_from_end(x) != -2 for x in operands):
        return False
    rates = {x.shape[-2].rate for x in operands}
    return len(rates) > 1 or any(isinstance(x, Joined) for x in operands)


def _time_from_end(x: Any) -> int | None:
    return (
        x.time_axis - x.rank if isinstance(x, Array | Joined) and x.time_axis is not None else None
    )


def _unknown_change() -> Refusal:
    return unsupported(
        "uses attention scores for more than a scale, a mask or bias of positions, and a softmax",
        "use `F.scaled_dot_product_attention`, or take the keys from `unfold` windows",
    )


@dataclass(frozen=True)
class Scores:
    """`query @ key` over time, held back until its softmax meets the values."""

    query: Any  # an `Array`, or `Joined` ones
    key: Any
    masks: tuple[PairMask, ...] = ()  # all additive
    normalised: bool = False
    fill: float = -1e4  # the highest score that a hidden key may have
    cap: float | None = None  # the scores are this times the `tanh` of the product
    sinks: Array | None = None  # further scores of each query, which have no values

    @property
    def rank(self) -> int:
        return int(max(self.query.rank, self.key.rank))

    def permute(self, order: list[int]) -> "Scores":
        if order != sorted(order):
            raise two_time_axes()
        return self

    def scaled(self, factor: float) -> "Scores":
        if self.masks and self.fill * factor > _HIGHEST_SCALED_FILL:
            raise unsupported("scales its scores after masking them", "scale them first")
        masks = tuple(mask.added(factor) for mask in self.masks)
        fill = self.fill * factor if masks else self.fill
        if self.cap is not None:
            return dataclasses.replace(self, cap=self.cap * factor, masks=masks, fill=fill)
        return dataclasses.replace(self, query=self.query * factor, masks=masks, fill=fill)

    def reshaped(self, shape: Sequence[Size]) -> "Scores":
        """Only the batch and head axes can change."""
        keeps_time = all(isinstance(n, Length) or n == -1 for n in shape[-2:])
        if self.query.shape[:-2] != self.key.shape[:-2] or not keeps_time:
            raise two_time_axes()
        if self.sinks is not None:
            raise _unknown_change()
        query, key = (x.reshape([*shape[:-2], *x.shape[-2:]]) for x in (self.query, self.key))

        def regrouped(mask: np.ndarray) -> np.ndarray:
            pair = mask.shape[-2:]
            if mask.size == math.prod(pair):
                return mask.reshape(pair)
            heads = static(self.query.shape[:-2])
            return np.broadcast_to(mask, (*heads, *pair)).reshape(*static(query.shape[:-2]), *pair)

        masks = tuple(mask.mapped(regrouped) for mask in self.masks)
        return dataclasses.replace(self, query=query, key=key, masks=masks)

    def plus(self, other: "Scores") -> "Scores":
        """Two products add up to one of their features side by side."""
        if self.normalised or other.normalised or (self.cap, other.cap) != (None, None):
            raise _unknown_change()
        query = join_static([self.query, other.query], max(self.query.rank, other.query.rank) - 1)
        key = join_static([self.key, other.key], max(self.key.rank, other.key.rank) - 1)
        return Scores(query, key, self.masks + other.masks, fill=max(self.fill, other.fill))

    def masked(self, mask: Any) -> "Scores":
        if self.normalised or not isinstance(mask, PairMask):
            raise _unknown_change()
        return dataclasses.replace(self, masks=(*self.masks, mask))


@dataclass(frozen=True)
class _Rows(Scores):
    """Scores with their sinks still attached, or less their peak. Only a softmax may follow."""


@dataclass(frozen=True)
class _Peak(Scores):
    """The largest score of each query, which is only good for subtracting before a softmax."""


def _as(kind: type[Scores], scores: Scores, **changes: Any) -> Scores:
    return kind(**vars(scores) | changes)


def _on_rows(op: str, *arguments: Any) -> Any:
    """Ops along the keys of each query. None for any other op on plain scores."""
    flat = [x for item in arguments for x in (item if isinstance(item, list | tuple) else [item])]
    is_plain = not any(isinstance(x, _Rows | _Peak) for x in flat)
    match op, arguments:
        case (_, (Scores() as s, *_)) if op in _KEEP_SCORES:
            return s
        case (_, (_Peak(), *_)):
            pass
        case ("cat", ([Scores(normalised=False) as s, Array() as sinks], dim)) if is_plain:
            is_last = dim % s.rank == s.rank - 1 and isinstance(sinks.shape[-1], int)
            if is_last and not _differ_in_rate(s.query, s.key):
                return _as(_Rows, s, sinks=sinks)
        case ("max", (Scores() as s, dim, True)) | ("amax", (Scores() as s, [dim], True)):
            if dim % s.rank == s.rank - 1 and not s.normalised:
                return _as(_Peak, s) if op == "amax" else [_as(_Peak, s), _unknown_change()]
        case ("sub", (Scores(normalised=False) as s, _Peak() as peak, 1)):
            if all(map(operator.is_, vars(s).values(), vars(peak).values())):
                return _as(_Rows, s)
        case ("softmax" | "_softmax", (_Rows(normalised=False) as s, dim, *_)):
            if dim % s.rank == s.rank - 1:
                return _as(Scores if s.sinks is None else _Rows, s, normalised=True)
        case (
            "slice",
            (_Rows(normalised=True, sinks=Array() as sinks) as s, dim, 0 | None, end, 1),
        ):
            if dim % s.rank == s.rank - 1 and end == -sinks.shape[-1]:
                return _as(Scores, s)
    if is_plain:
        return None
    raise _unknown_change()


@aten("matmul", "mm", "bmm", takes="self other|mat2")
def matmul(a: Any, b: Any) -> Any:
    b_time = _time_from_end(b)
    if isinstance(a, Scores) and a.normalised and b_time == -2:
        return attention(a.query, a.key, b, a.masks, 0, False, 1.0, cap=a.cap, sinks=a.sinks)
    if isinstance(a, Scores | PairMask) or isinstance(b, Scores | PairMask):
        raise two_time_axes()
    if _time_from_end(a) == -2 and b_time == -1 and b.rank > 1:
        key = (
            b.map(lambda x: transpose(x, -1, -2)) if isinstance(b, Joined) else transpose(b, -1, -2)
        )
        return Scores(a, key)
    if isinstance(a, Joined) or isinstance(b, Joined):
        return each_part(linear.matmul, [a, b])
    return linear.matmul(a, b)


aten("einsum", takes="equation tensors path")(
    lambda equation, operands, path: linear.einsum(equation, operands, path, matmul)
)


def _number(value: Any) -> float:
    if isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.asarray(value).item())
    raise two_time_axes()


def _hidden_where(scores: Scores, mask: Any, fill: Any, visible: bool) -> Scores:
    is_mask = isinstance(mask, PairMask)
    if is_mask:
        mask = mask.hiding(not visible)
    # Zeroing weights that the softmax already left at zero changes nothing.
    zeroes_weights = is_mask and scores.normalised and _number(fill) == 0
    if zeroes_weights and hides_no_more(scores.masks, mask, scores.query.frames):
        return scores
    if not _number(fill) <= _HIGHEST_FILL:
        raise not_streamable(
            "relates every frame to every other frame: what it masks can still have a weight",
            f"mask with `-inf`, or a constant of {_HIGHEST_FILL} or less",
        )
    return dataclasses.replace(scores.masked(mask), fill=max(scores.fill, _number(fill)))


def on_scores(op: str, *arguments: Any) -> Any:
    """Lower an op that has `Scores` or a `PairMask` among its arguments."""
    if (rows := _on_rows(op, *arguments)) is not None:
        return rows
    match op, arguments:
        case ("mul", (Scores() as s, factor) | (factor, Scores() as s)) if not s.normalised:
            return s.scaled(_number(factor))
        case ("div", (Scores() as s, divisor)) if not s.normalised:
            return s.scaled(1 / _number(divisor))
        case ("tanh", (Scores(masks=(), normalised=False, cap=None) as s,)):
            return dataclasses.replace(s, cap=1.0)
        case ("add", (Scores() as s, Scores() as other, 1)):
            return s.plus(other)
        case ("add", (Scores() as s, mask, 1) | (mask, Scores() as s, 1)):
            return s.masked(mask.added() if isinstance(mask, PairMask) else mask)
        case ("baddbmm", (PairMask() as mask, a, b, beta, alpha)) if beta > 0:
            scores = on_scores("mul", matmul(a, b), alpha)
            return on_scores("add", scores, mask.added(beta), 1)
        case ("max" | "maximum" | "clamp_min", (Scores() as s, np.ndarray() | float() as low)):
            if hides(_number(low)):  # it only keeps hidden scores finite
                return s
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
        case ("matmul" | "mm" | "bmm", _):
            return matmul(*arguments)
        case ("einsum", (equation, operands, path)):
            return linear.einsum(equation, operands, path, matmul)
        case ("scaled_dot_product_attention", (q, k, v, *_)):
            if not any(isinstance(x, Scores | PairMask) for x in (q, k, v)):
                return attention(*arguments)
    if any(isinstance(x, Scores) and x.masks for x in arguments) or op in _CHANGE_SCORES:
        raise _unknown_change()
    raise two_time_axes()
