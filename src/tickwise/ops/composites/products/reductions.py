"""Sums, extremes and the normalisations made of them. All work within one frame."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import BOOL, FLOAT, INDEX
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, along, known_value, lift, static, wrap
from tickwise.ops.broadcast import align, common_dtype
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import clamp, in_train_mode, power
from tickwise.ops.composites.indexing.shapes import expand
from tickwise.ops.primitives import Reduction
from tickwise.ops.table import aten, aten_table

Dims: TypeAlias = int | Sequence[int] | None

_RUNNING = "use a cumulative version (cumsum), a sliding window (pooling), or a per-frame one"


def _axes(x: Array, dims: Dims, doing: str) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    axes = [x.axis(dim) for dim in dims if x.rank]  # a scalar's axis 0 is none
    if x.time_axis in axes:
        raise not_streamable(f"{doing} over all time", _RUNNING)
    return axes


def _counter(most: int) -> np.dtype[Any]:
    """The fastest dtype that counts this far exactly."""
    return FLOAT if most <= 2**24 else INDEX


def reduce(how: Reduction, factors: Sequence[Operand], axes: Sequence[int]) -> Array:
    """Reduce one operand, or the product of two; the reduced axes stay, with size 1."""
    dtype = common_dtype(factors)
    if dtype == BOOL:
        dtype = _counter(math.prod(lift(x).tensor.frame_size for x in factors))
    elif dtype.kind not in "fc" and dtype != np.uint64:
        dtype = INDEX
    tensors, groups = align([p.cast(x, dtype) for x in factors])
    reduced = [physical for axis in axes for physical in groups[axis]]
    if 0 in reduced:
        raise not_streamable("sums over all time", _RUNNING)
    if not reduced:
        return p.mul(*factors) if len(factors) == 2 else lift(factors[0])
    kept = [axis for axis in range(1, len(tensors[0].frame) + 1) if axis not in reduced]
    tensor = primitives.reduce(how, tensors, reduced)
    return wrap(tensor, Array(tensor, groups).renumbered(kept))


def _reduced(how: Reduction, x: Array, dims: Dims, keep: bool, doing: str) -> Array:
    axes = _axes(x, dims, doing)
    y = reduce(how, [x], axes)
    return y if keep else y.squeeze(*axes)


def _count(x: Array, axes: Sequence[int]) -> int:
    return math.prod(static([x.shape[axis] for axis in axes]))


@aten("sum", takes="self dim? keepdim?", casts=True)
def total(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    return _reduced("sum", x, dims, keep, "sums")


@aten("mean", takes="self dim? keepdim?", casts=True)
def mean(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    """That of integers is rounded towards zero."""
    count, y = _count(x, _axes(x, dims, "averages")), total(x, dims, keep)
    return p.div(y, count, "trunc") if y.dtype.kind in "iu" else p.divided(y, count)


@aten("amax", "max.default", takes="self dim? keepdim?")
def amax(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    return _reduced("max", x, dims, keep, "takes the maximum")


@aten("amin", "min.default", takes="self dim? keepdim?")
def amin(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    return _reduced("min", x, dims, keep, "takes the minimum")


def _with_index(
    extreme: Callable[..., Array], x: Array, dim: int | None, keep: bool
) -> list[Array]:
    if dim is None or not x.rank:
        found = _with_index(extreme, x.merge(0, -1), 0, False)
        return [y.with_rank(x.rank * keep) for y in found]
    best, count = extreme(x, dim, True), _count(x, [dim])
    order = along(np.arange(count, dtype=_counter(count)), dim, x.rank)
    first = amin(p.where(p.logical_or(p.eq(x, best), p.ne(x, x)), order, count), dim, True)
    return [y if keep else y.squeeze(dim) for y in (best, first)]


def _truth(extreme: Callable[..., Array], x: Array, dims: Dims = None, keep: bool = False) -> Array:
    """Unlike the other reductions, these take an empty list to mean no axis."""
    x = p.cast(x, BOOL)
    return x if dims in ([], ()) else extreme(x, dims, keep)


aten_table(
    {
        "max.dim: self dim keepdim": partial(_with_index, amax),
        "min.dim: self dim keepdim": partial(_with_index, amin),
        "argmax: self dim keepdim": lambda x, dim, keep: _with_index(amax, x, dim, keep)[1],
        "argmin: self dim keepdim": lambda x, dim, keep: _with_index(amin, x, dim, keep)[1],
        "any: self dim? keepdim?": partial(_truth, amax),
        "all: self dim? keepdim?": partial(_truth, amin),
    }
)


def _centred(x: Array, axes: Sequence[int], correction: float = 0) -> tuple[Array, Array]:
    """`x` less its mean, and its variance."""
    centred, freedom = x - mean(x, axes, True), max(0, _count(x, axes) - correction)
    return centred, p.divided(reduce("sum", [centred, centred], axes), freedom)


_SPREAD = "self dim? correction|unbiased keepdim?"  # `unbiased` is a correction of 1 or 0


@aten("var", takes=_SPREAD)
def var(x: Array, dims: Dims = None, correction: float | None = None, keep: bool = False) -> Array:
    axes = _axes(x, dims, "takes the variance")
    y = _centred(x, axes, 1 if correction is None else correction)[1]
    return y if keep else y.squeeze(*axes)


@aten("std", takes=_SPREAD)
def std(x: Array, dims: Dims, correction: float | None, keep: bool = False) -> Array:
    return p.sqrt(var(x, dims, correction, keep))


@aten("var_mean", takes=_SPREAD)
def var_mean(x: Array, dims: Dims, correction: float | None, keep: bool = False) -> list[Array]:
    return [var(x, dims, correction, keep), mean(x, dims, keep)]


@aten("std_mean", takes=_SPREAD)
def std_mean(x: Array, dims: Dims, correction: float | None, keep: bool = False) -> list[Array]:
    return [std(x, dims, correction, keep), mean(x, dims, keep)]


@aten("linalg_vector_norm", "norm", takes="self ord|p dim? keepdim?", casts=True)
def norm(x: Array, order: float | None, dims: Dims = None, keep: bool = False) -> Array:
    axes = _axes(x, dims, "takes a norm")
    if order in (2, None):
        y = p.sqrt(reduce("sum", [x, x], axes))
    elif order == 0:
        y = total(p.ne(x, 0), axes, True)
    elif order == 1:
        y = total(p.absolute(x), axes, True)
    elif order is not None and math.isfinite(order):
        y = power(total(power(p.absolute(x), order), axes, True), 1 / order)
    else:
        y = (amax if order == math.inf else amin)(p.absolute(x), axes, True)
    return y if keep else y.squeeze(*axes)


@aten("linalg_norm", takes="self ord dim keepdim", casts=True)
def linalg_norm(x: Array, order: Any, dims: Dims, keep: bool) -> Array:
    if len(_axes(x, dims, "takes a norm")) > 1 and order not in (None, "fro"):
        raise unsupported("takes a matrix norm", "use `torch.linalg.vector_norm`")
    return norm(x, None if order == "fro" else order, dims, keep)


def _below_peak(x: Array, dims: Dims, doing: str) -> Array:
    return p.sub(x, amax(x, _axes(x, dims, doing), True))


@aten(
    "softmax", "_softmax", "special_softmax", takes="self dim", ignores="half_to_float", casts=True
)
def softmax(x: Array, dim: int) -> Array:
    weights = p.exp(_below_peak(x, dim, "takes a softmax"))
    return p.mul(weights, 1 / total(weights, dim, True))


@aten(
    "log_softmax",
    "_log_softmax",
    "special_log_softmax",
    takes="self dim",
    ignores="half_to_float",
    casts=True,
)
def log_softmax(x: Array, dim: int) -> Array:
    lowered = _below_peak(x, dim, "takes a softmax")
    return p.sub(lowered, p.log(total(p.exp(lowered), dim, True)))


@aten("logsumexp", takes="self dim keepdim")
def logsumexp(x: Array, dims: Dims, keep: bool) -> Array:
    x = p.as_float(x)
    largest = float(np.finfo(x.dtype).max)  # an infinite peak would turn its row into NaN
    peak = clamp(amax(x, dims, True), -largest, largest)
    y = p.add(p.log(total(p.exp(x - peak), dims, True)), peak)
    return y if keep else y.squeeze(*_axes(x, dims, "sums"))


def _affine(x: Array, weight: Operand | None, bias: Operand | None, trailing: int = 0) -> Array:
    for value, apply in ((weight, p.mul), (bias, p.add)):
        if value is not None:
            x = apply(x, lift(value).reshape([*lift(value).shape, *[1] * trailing]))
    return x


def _standardised(x: Array, axes: Sequence[int], eps: float) -> Array:
    if x.time_axis in axes:
        raise _spans_time()
    centred, variance = _centred(x, axes)
    return p.mul(centred, 1 / p.sqrt(variance + eps))


def _spans_time() -> Refusal:
    return not_streamable(
        "averages over all time",
        "use a per-frame norm (LayerNorm over channels), BatchNorm in eval mode, "
        "or a cumulative norm made of cumsum",
    )


@aten("layer_norm", takes="self normalized_shape weight bias eps", ignores="cudnn_enable")
def layer_norm(
    x: Array, shape: Sequence[int], weight: Operand | None, bias: Operand | None, eps: float
) -> Array:
    return _affine(_standardised(x, range(x.rank - len(shape), x.rank), eps), weight, bias)


@aten("rms_norm", takes="self normalized_shape weight eps")
def rms_norm(x: Array, shape: Sequence[int], weight: Operand | None, eps: float | None) -> Array:
    axes = _axes(x, range(x.rank - len(shape), x.rank), "averages")
    square = p.divided(reduce("sum", [x, x], axes), _count(x, axes))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _affine(x * (1 / p.sqrt(square + eps)), weight, None)


@aten("group_norm", takes="self num_groups weight bias eps", ignores="cudnn_enabled")
def group_norm(
    x: Array, groups: int, weight: Operand | None, bias: Operand | None, eps: float
) -> Array:
    if x.time_axis:
        raise _spans_time()
    y = _standardised(x.split(1, groups, -1), range(2, x.rank + 1), eps).merge(1, 2)
    return _affine(y, weight, bias, x.rank - 2)


@aten(
    "batch_norm",
    takes="self weight bias running_mean running_var training momentum eps",
    ignores="cudnn_enabled",
)
def batch_norm(
    x: Array,
    weight: Operand | None,
    bias: Operand | None,
    average: Operand | None,
    variance: Operand | None,
    training: bool,
    _momentum: float,
    eps: float,
) -> Array:
    if average is None or variance is None:
        y = _standardised(x, [0, *range(2, x.rank)], eps)
        return _affine(y, weight, bias, x.rank - 2)
    if training:
        raise in_train_mode("batch norm averages over all time")
    gain, shift, centre, spread = (
        known_value(default if value is None else value, "a statistic").astype(np.float64)
        for value, default in ((weight, 1), (bias, 0), (average, 0), (variance, 1))
    )
    gain = gain / np.sqrt(spread + eps)
    return _affine(x, gain.astype(x.dtype), (shift - centre * gain).astype(x.dtype), x.rank - 2)


@aten(
    "_native_batch_norm_legit_no_training",
    takes="self weight bias running_mean running_var eps",
    ignores="momentum",
)
def _batch_norm_in_eval(
    x: Array, weight: Operand, bias: Operand, average: Operand, variance: Operand, eps: float
) -> list[Array]:
    return [batch_norm(x, weight, bias, average, variance, False, 0, eps)]


@aten(
    "instance_norm",
    takes="self weight bias running_mean running_var use_input_stats momentum eps",
    ignores="cudnn_enabled",
)
def instance_norm(
    x: Array,
    weight: Operand | None,
    bias: Operand | None,
    average: Operand | None,
    variance: Operand | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
) -> Array:
    if not own_statistics:
        return batch_norm(x, weight, bias, average, variance, False, momentum, eps)
    if average is not None and x.time_axis:
        raise in_train_mode("instance norm averages over all time")
    return _affine(_standardised(x, range(2, x.rank), eps), weight, bias, x.rank - 2)


@aten("cosine_similarity", takes="x1 x2 dim eps")
def cosine_similarity(a: Operand, b: Operand, dim: int, eps: float) -> Array:
    shape = p.add(a, b).shape
    first, second = (expand(x, shape) for x in p.promoted(a, b))
    first, second = (x / p.maximum(norm(x, 2, [dim], True), eps) for x in (first, second))
    return total(first * second, [dim])
