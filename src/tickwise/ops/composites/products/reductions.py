"""Sums, extremes and the normalisations made of them. All work within one frame."""

import math
from collections.abc import Sequence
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
from tickwise.ops.table import ATEN, aten

Dims: TypeAlias = int | Sequence[int] | None

_RUNNING = "use a cumulative version (cumsum), a sliding window (pooling), or a per-frame one"


def _axes(x: Array, dims: Any, doing: str) -> list[int]:
    if not isinstance(dims, int | Sequence) or dims in ([], ()):
        dims = range(x.rank)
    axes = [x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    if x.time_axis in axes:
        raise not_streamable(f"{doing} over all time", _RUNNING)
    return axes


def reduce(how: Reduction, factors: Sequence[Operand], axes: Sequence[int]) -> Array:
    """Reduce one operand, or the product of two; the reduced axes stay, with size 1."""
    dtype = common_dtype(factors)
    if dtype.kind not in "fc" and dtype != np.uint64:
        dtype = FLOAT if dtype == BOOL else INDEX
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


@aten("sum")
def total(x: Array, dims: Dims = None, keep: bool = False, *_: Any) -> Array:
    return _reduced("sum", x, dims, keep, "sums")


@aten("mean")
def mean(x: Array, dims: Dims = None, keep: bool = False, *_: Any) -> Array:
    return p.mul(1 / _count(x, _axes(x, dims, "averages")), total(x, dims, keep))


@aten("amax", "max.default")
def amax(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    return _reduced("max", x, dims, keep, "takes the maximum")


@aten("amin", "min.default")
def amin(x: Array, dims: Dims = None, keep: bool = False) -> Array:
    return _reduced("min", x, dims, keep, "takes the minimum")


def _with_index(best: Array, x: Array, dim: int | None, keep: bool) -> list[Array]:
    if dim is None:
        raise not_streamable("searches all time", "pass `dim`")
    count = _count(x, [dim])
    order = along(np.arange(count, dtype=FLOAT), dim, x.rank)
    first = amin(p.where(p.logical_or(p.eq(x, best), p.ne(x, x)), order, count), dim, True)
    return [y if keep else y.squeeze(dim) for y in (best, first)]


aten("max.dim")(lambda x, dim, keep: _with_index(amax(x, dim, True), x, dim, keep))
aten("min.dim")(lambda x, dim, keep: _with_index(amin(x, dim, True), x, dim, keep))
aten("argmax")(lambda x, dim, keep: _with_index(amax(x, dim, True), x, dim, keep)[1])
aten("argmin")(lambda x, dim, keep: _with_index(amin(x, dim, True), x, dim, keep)[1])
aten("any")(lambda x, *where: amax(p.cast(x, BOOL), *where))
aten("all")(lambda x, *where: amin(p.cast(x, BOOL), *where))


def _centred(x: Array, axes: Sequence[int], correction: float = 0) -> tuple[Array, Array]:
    """`x` less its mean, and its variance."""
    centred = x - mean(x, axes, True)
    freedom = _count(x, axes) - correction
    return centred, reduce("sum", [centred, centred], axes) * (1 / freedom if freedom else math.nan)


@aten("var")
def var(x: Array, dims: Any = None, correction: float | None = None, keep: bool = False) -> Array:
    axes = _axes(x, None if isinstance(dims, bool) else dims, "takes the variance")
    y = _centred(x, axes, 1 if correction is None else correction)[1]
    return y if keep else y.squeeze(*axes)


aten("var_mean.correction")(lambda x, dims, n, keep: [var(x, dims, n, keep), mean(x, dims, keep)])
aten("std_mean.correction")(
    lambda x, dims, n, keep: [p.sqrt(var(x, dims, n, keep)), mean(x, dims, keep)]
)
aten("var_mean.dim")(ATEN["var_mean.correction"])
aten("std_mean.dim")(ATEN["std_mean.correction"])
aten("std")(lambda *arguments: p.sqrt(var(*arguments)))


@aten("linalg_vector_norm", "norm")
def norm(x: Array, order: float | None, dims: Dims = None, keep: bool = False, *_: Any) -> Array:
    axes = _axes(x, dims, "takes a norm")
    if order in (2, None):
        y = p.sqrt(reduce("sum", [x, x], axes))
    elif order == 0:
        y = total(p.ne(x, 0), axes, True)
    elif order is not None and math.isfinite(order):
        y = power(total(power(p.absolute(x), order), axes, True), 1 / order)
    else:
        y = (amax if order == math.inf else amin)(p.absolute(x), axes, True)
    return y if keep else y.squeeze(*axes)


@aten("linalg_norm")
def linalg_norm(x: Array, order: Any, dims: Dims, *options: Any) -> Array:
    if len(_axes(x, dims, "takes a norm")) > 1 and order not in (None, "fro"):
        raise unsupported("takes a matrix norm", "use `torch.linalg.vector_norm`")
    return norm(x, None if order == "fro" else order, dims, *options)


def _below_peak(x: Array, dims: Dims, doing: str) -> Array:
    return p.sub(x, amax(x, _axes(x, dims, doing), True))


@aten("softmax", "_softmax", "special_softmax")
def softmax(x: Array, dim: int, *_: Any) -> Array:
    weights = p.exp(_below_peak(x, dim, "takes a softmax"))
    return p.mul(weights, 1 / total(weights, dim, True))


@aten("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(x: Array, dim: int, *_: Any) -> Array:
    lowered = _below_peak(x, dim, "takes a softmax")
    return p.sub(lowered, p.log(total(p.exp(lowered), dim, True)))


@aten("logsumexp")
def logsumexp(x: Array, dims: Dims, keep: bool) -> Array:
    largest = float(np.finfo(FLOAT).max)  # an infinite peak would turn its row into NaN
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


@aten("layer_norm")
def layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    *_: Any,
) -> Array:
    return _affine(_standardised(x, range(x.rank - len(shape), x.rank), eps), weight, bias)


@aten("rms_norm")
def rms_norm(x: Array, shape: Sequence[int], weight: Operand | None, eps: float | None) -> Array:
    axes = _axes(x, range(x.rank - len(shape), x.rank), "averages")
    square = reduce("sum", [x, x], axes) * (1 / _count(x, axes))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _affine(x * (1 / p.sqrt(square + eps)), weight, None)


@aten("group_norm")
def group_norm(
    x: Array, groups: int, weight: Operand | None, bias: Operand | None, eps: float, *_: Any
) -> Array:
    if x.time_axis:
        raise _spans_time()
    y = _standardised(x.split(1, groups, -1), range(2, x.rank + 1), eps).merge(1, 2)
    return _affine(y, weight, bias, x.rank - 2)


@aten("batch_norm")
def batch_norm(
    x: Array,
    weight: Operand | None,
    bias: Operand | None,
    average: Operand | None,
    variance: Operand | None,
    training: bool,
    _momentum: float,
    eps: float,
    *_: Any,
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


@aten("_native_batch_norm_legit_no_training")
def _batch_norm_in_eval(x: Array, *arguments: Any) -> list[Array]:
    weight, bias, average, variance, momentum, eps = arguments
    return [batch_norm(x, weight, bias, average, variance, False, momentum, eps)]


@aten("instance_norm")
def instance_norm(x: Array, weight: Any, bias: Any, *arguments: Any) -> Array:
    average, variance, own_statistics, momentum, eps, *_ = arguments
    if not own_statistics:
        return batch_norm(x, weight, bias, average, variance, False, momentum, eps)
    if average is not None and x.time_axis:
        raise in_train_mode("instance norm averages over all time")
    return _affine(_standardised(x, range(2, x.rank), eps), weight, bias, x.rank - 2)


@aten("cosine_similarity")
def cosine_similarity(a: Operand, b: Operand, dim: int, eps: float) -> Array:
    shape = p.add(a, b).shape
    first, second = (expand(x, shape) for x in (a, b))
    first, second = (x / p.maximum(norm(x, 2, [dim], True), eps) for x in (first, second))
    return total(first * second, [dim])
