"""Ops on constants that the onnx package's reference gets wrong, at some opset or in some case.

Each gives its first output, or None for a case that the reference has right.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tickwise.importers.onnx.call import LOWERINGS, Call, check, check_shape
from tickwise.importers.onnx.file import dtype_of
from tickwise.importers.onnx.quantisation import code_range, code_type, scale_and_zero
from tickwise.ir import FLOAT, INDEX


def _squeeze(call: Call) -> Any:
    return call[0].squeeze(tuple(call.distinct_axes(call[0].ndim)) or None)


def _unsqueeze(call: Call) -> Any:
    return np.expand_dims(call[0], call.ints("axes") or [])


def _slice(call: Call) -> Any:
    x, starts, ends = call[0], call.ints("starts") or [], call.ints("ends") or []
    axes, steps = call.axes(x.ndim) or range(len(starts)), call.ints("steps") or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, ONNX moves a start from before the first entry onto it.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _over_trailing_axes(call: Call) -> Any:
    """Before opset 13, the softmaxes take every axis from `axis` on as one."""
    x = call[0]
    if call.opset >= 13 or not x.size:
        return None
    rows = x.reshape(math.prod(x.shape[: call.axis(x.ndim)]), -1).astype(np.float64)
    lowered = rows - rows.max(1, keepdims=True)
    logs = lowered - np.log(np.exp(lowered).sum(1, keepdims=True))
    if call.op == "Hardmax":
        y = np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True)
    else:
        y = np.exp(logs) if call.op == "Softmax" else logs
    return y.reshape(x.shape).astype(x.dtype)


def _batch_norm(call: Call) -> Any:
    x = call[0]
    if call["training_mode"]:
        return None
    for each in call.inputs[1:]:
        check_shape("parameters", each, x.shape[1:2] or [1])
    weight, bias, mean, variance = (
        each.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)) for each in call.inputs[1:]
    )
    if any(call.node.output[1:]):  # which is how opsets before 14 ask for training
        others = (0, *range(2, x.ndim))
        mean, variance = x.mean(others, keepdims=True), x.var(others, keepdims=True)
    return ((x - mean) / np.sqrt(variance + call["epsilon"]) * weight + bias).astype(x.dtype)


def _group_norm(call: Call) -> Any:
    x, groups = call[0], call["num_groups"]
    check(groups > 0, f"has {groups} groups")
    each = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:])).astype(float)
    centred = each - each.mean((2, 3), keepdims=True)
    y = centred / np.sqrt(centred.var((2, 3), keepdims=True) + call["epsilon"])
    for parameter in call.inputs[1:]:  # before opset 21, one for each group
        check_shape("parameters", parameter, [x.shape[1] if call.opset >= 21 else groups])
    weight, bias = (parameter.astype(float).reshape(groups, -1, 1) for parameter in call.inputs[1:])
    return (y * weight + bias).reshape(x.shape).astype(x.dtype)


def _integer_mean(call: Call) -> Any:
    x = call[0]
    if x.dtype.kind not in "iu" or not x.size:
        return None
    axes = call.reduced_axes(x.ndim)
    total = np.sum(x.astype(object), tuple(axes), keepdims=bool(call["keepdims"]))
    count = math.prod(x.shape[axis] for axis in axes)
    return np.array(np.sign(total) * (abs(total) // count), x.dtype)


def _one_hot(call: Call) -> Any:
    index, depth, values = call[0].astype(INDEX)[..., None], int(call[1].item()), call[2]
    check_shape("values", values, [2])
    chosen = np.where(index < 0, index + depth, index) == np.arange(depth)
    return np.moveaxis(values[chosen.astype(int)], -1, call.axis(chosen.ndim))


def _quantise(call: Call) -> Any:
    x, dtype = call[0], code_type(call)
    if (ends := code_range(dtype)) is None or call["precision"] or call[1].dtype != FLOAT:
        return None
    scale, zero = scale_and_zero(call, x.shape)
    return np.fmin(np.fmax(np.rint(x.astype(FLOAT) / scale) + zero, ends[0]), ends[1]).astype(dtype)


def _dequantise(call: Call) -> Any:
    scale, zero = scale_and_zero(call, call[0].shape)
    dtype = dtype_of(call["output_dtype"]) if call["output_dtype"] else call[1].dtype
    return ((call[0].astype(FLOAT) - zero) * scale).astype(dtype)


FOLDS: dict[str, Callable[[Call], Any]] = {
    "BatchNormalization": _batch_norm,
    "DequantizeLinear": _dequantise,
    "GroupNormalization": _group_norm,
    "Hardmax": _over_trailing_axes,
    "LogSoftmax": _over_trailing_axes,
    "OneHot": _one_hot,
    "QuantizeLinear": _quantise,
    "ReduceMean": _integer_mean,
    "SequenceInsert": lambda call: LOWERINGS[call.op](call),
    "Slice": _slice,
    "Softmax": _over_trailing_axes,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
