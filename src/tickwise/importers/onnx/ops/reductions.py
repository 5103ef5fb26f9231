"""Reductions, running totals and normalisations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.errors import not_streamable
from tickwise.importers.onnx.call import (
    Call,
    check,
    check_broadcast,
    check_shape,
    lowers,
    too_large,
)
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import flip
from tickwise.ops.composites.indexing.shapes import unbind
from tickwise.ops.composites.products import reductions as r
from tickwise.ops.composites.sliding.pooling import adaptive_pool
from tickwise.ops.composites.sliding.windows import shifted
from tickwise.ops.table import ATEN

_MOST_FACTORS = 256


def _product(x: Array, axes: list[int], _keep: bool) -> Array:
    for axis in axes:
        if x.static_size(axis, "multiplies") > _MOST_FACTORS:
            raise too_large(f"a product of {x.shape[axis]} factors")
        x = functools.reduce(p.mul, unbind(x, axis)).unsqueeze(axis)
    return x


def _mean(x: Array, axes: list[int], keep: bool) -> Array:
    if x.dtype.kind == "f":
        return r.mean(x, axes, keep)
    count = math.prod(x.static_size(axis, "averages") for axis in axes)
    return p.div(r.total(x, axes, keep), count, "trunc")


def _precise(x: Array) -> Array:
    """For a root or a logarithm, which float32 would not give to the nearest integer."""
    return x if x.dtype.kind == "f" else p.cast(x, np.dtype(np.float64))


_REDUCTIONS: dict[str, Callable[[Array, list[int], bool], Array]] = {
    "L1": lambda x, *where: r.total(p.absolute(x), *where),
    "L2": lambda x, *where: r.norm(_precise(x), 2, *where),
    "LogSum": lambda x, *where: p.log(r.total(_precise(x), *where)),
    "LogSumExp": lambda x, *where: r.logsumexp(_precise(x), *where),
    "Max": r.amax,
    "Mean": _mean,
    "Min": r.amin,
    "Prod": _product,
    "Sum": r.total,
    "SumSquare": lambda x, *where: r.total(x * x, *where),
}


@lowers(*(f"Reduce{name}" for name in _REDUCTIONS))
def reduce(call: Call) -> Array:
    x = call.array()
    axes = call.reduced_axes(x.rank)
    # Over no axes, what comes before and after the reduction still applies.
    y = _REDUCTIONS[call.op.removeprefix("Reduce")](x.unsqueeze(-1), axes or [x.rank], True)
    return p.cast(y.squeeze(-1, *([] if call["keepdims"] else axes)), x.dtype)


@lowers("ArgMax", "ArgMin")
def find_extreme(call: Call) -> Array:
    x = call.array(0, 1)
    axis, find = call.axis(x.rank), ATEN[call.op.lower()]
    size = x.static_size(axis, "searches")
    if call["select_last_index"]:
        return p.cast(size - 1 - find(flip(x, [axis]), axis, call["keepdims"]), np.dtype(int))
    return p.cast(find(x, axis, call["keepdims"]), np.dtype(int))


@lowers("Softmax", "LogSoftmax")
def softmax(call: Call) -> Array:
    x = call.array(0, 1)
    axis, apply = call.axis(x.rank), r.softmax if call.op == "Softmax" else r.log_softmax
    if call.opset >= 13:
        return apply(x, axis)
    return apply(x.merge(axis, -1), axis).split(axis, *x.shape[axis:])


@lowers("CumSum", "CumProd")
def accumulate(call: Call) -> Array:
    x = call.array(0, 1)
    axis, start = call.axis(x.rank), float(call.op == "CumProd")
    backwards = [axis] * bool(call["reverse"])
    if backwards and axis == x.time_axis:
        raise not_streamable("runs backwards over time", "accumulate from the start")
    y = ATEN[call.op.lower()](flip(x, backwards), axis)
    if call["exclusive"]:
        y = shifted(y, axis, -1, y.shape[axis], start)
    return p.cast(flip(y, backwards), x.dtype)


@lowers("GlobalAveragePool", "GlobalMaxPool")
def pool_all(call: Call) -> Array:
    x = call.array(0, 3)
    return adaptive_pool("max" if "Max" in call.op else "sum", x, [1] * (x.rank - 2))


def _per_channel(call: Call, x: Array, count: int) -> list[Array]:
    given = [call.array(index) for index in range(1, count + 1)]
    for each in given:
        check_shape("parameters", each, [x.static_size(1, "has a parameter for each frame")])
    return [p.cast(each, x.dtype) for each in given]


@lowers("BatchNormalization")
def batch_norm(call: Call) -> Array:
    given = call.array(0, 1)
    x = given.unsqueeze(1) if given.rank == 1 else given  # which is one channel
    training = bool(call["training_mode"]) or any(call.node.output[1:])
    call.ignore("momentum")
    weight, bias, average, variance = _per_channel(call, x, 4)
    y = r.batch_norm(x, weight, bias, average, variance, training, 0, call["epsilon"])
    return y.squeeze(1) if given.rank == 1 else y


@lowers("InstanceNormalization")
def instance_norm(call: Call) -> Array:
    x = call.array(0, 3)
    weight, bias = _per_channel(call, x, 2)
    return r.instance_norm(x, weight, bias, None, None, True, 0, call["epsilon"])


@lowers("GroupNormalization")
def group_norm(call: Call) -> Array:
    x, groups = call.array(0, 2), call["num_groups"]
    call.check_precision("stash_type")
    channels = x.static_size(1, "normalises")
    check(groups > 0 and channels % groups == 0, f"splits {channels} channels in {groups} groups")
    if call.opset >= 21:
        weight, bias = _per_channel(call, x, 2)
    else:  # it had one scale and one bias for each group
        weight, bias = (
            lift(call.constant(i, "a scale").repeat(channels // groups)) for i in (1, 2)
        )
        check(weight.shape == bias.shape == (channels,), "needs a scale and a bias for each group")
    return r.group_norm(x, groups, weight, bias, call["epsilon"])


@lowers("LayerNormalization", "RMSNormalization")
def layer_norm(call: Call) -> Array:
    x = call.array(0, 1)
    call.check_precision("stash_type")
    shape: Any = x.shape[call.axis(x.rank) :]
    weight, bias = (None if call[i] is None else p.cast(call.array(i), x.dtype) for i in (1, 2))
    check_broadcast(x.shape, *(each.shape for each in (weight, bias) if each is not None))
    if call.op == "RMSNormalization":
        return r.rms_norm(x, shape, weight, call["epsilon"])
    return r.layer_norm(x, shape, weight, bias, call["epsilon"])


@lowers("LpNormalization")
def unit_norm(call: Call) -> Array:
    x = call.array(0, 1)
    check(call["p"] in (1, 2), f"has p={call['p']}")
    size = r.norm(x, call["p"], call.axis(x.rank), True)
    return p.where(p.eq(size, 0), 0, x / size)
