"""`Attention`, and the ops between the two products where an exporter has spelled it out."""

from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import (
    LOWERINGS,
    Call,
    check,
    check_broadcast,
    lowers,
    same_size,
    shown,
)
from tickwise.importers.onnx.ops.elementwise import check_not_training
from tickwise.importers.onnx.ops.layout import resolved_shape
from tickwise.importers.onnx.values import NanWeights, Positional, shape_of
from tickwise.ir import FLOAT, Length
from tickwise.ops.array import Array
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.attention.scores import Scores, attention, on_scores

_TAKE_MASKS = ("Add", "Attention", "Sub", "Where")


def _operand(call: Call, index: int) -> Any:
    """A mask that is the same for every query only shows by its use what it is."""
    value = call[index]
    if isinstance(value, Array) and value.time_axis == value.rank - 1 and call.op in _TAKE_MASKS:
        return call.by_length(index) or value
    return value.mask if isinstance(value, Positional) else value


def on_weights(call: Call) -> Any:
    """Lower a node that reads scores which relate every frame to every other."""
    operands = [_operand(call, index) for index in range(len(call.inputs))]
    match call.op, operands:
        case ("MatMul" | "Einsum", _):
            return LOWERINGS[call.op](call)
        case ("Add", _):
            return on_scores("add", *operands, 1)
        case ("Sub", [Scores() as scores, PairMask() as mask]):
            return on_scores("add", scores, mask.mapped(np.negative), 1)
        case ("IsNaN", [Scores(normalised=True) as weights]):
            return NanWeights(weights)
        case ("Where", [NanWeights(weights), np.ndarray() as zero, kept]) if kept is weights:
            if not zero.any():  # every frame sees at least itself, so no row is fully masked
                return weights
        case ("Mul" | "Div" | "Tanh" | "Where", _):
            return on_scores(call.op.lower(), *operands)
        case ("Max", [_, _]) | ("Clip", [_, _]):
            return on_scores("maximum", *operands)
        case ("Softmax", [Scores() as scores]):
            return on_scores("softmax", scores, call.axis(scores.rank))
        case ("Reshape", [Scores() as scores, _]):
            return on_scores("reshape", scores, resolved_shape(call, shape_of(scores)))
        case ("Cast", [Scores() as scores]) if call.cast_type() == FLOAT:
            return scores
        case ("Dropout", [Scores() as scores, *_]):
            check_not_training(call)
            return scores
    return on_scores(call.op, *operands)  # which knows no such name, and says why not


def _by_head(call: Call, index: int, key: str) -> Array:
    x, heads = call.array(index, 3), call[key] or 0
    if x.rank == 3:
        check(heads > 0 and x.static_size(2, "compares") % heads == 0, f"has a wrong `{key}`")
        return x.split(2, heads, -1).move(2, 1)
    check(x.rank == 4, f"needs 3 or 4 axes, got shape {shown(x.shape)}")
    return x


@lowers("Attention")
def attend(call: Call) -> Array:
    windows = [call[f"{side}_window_size"] not in (None, -1) for side in ("left", "right")]
    if call["softcap"] or any(windows) or any(x is not None for x in call.inputs[4:]):
        raise unsupported(
            "has a cache, a cap, lengths or a window size",
            "export the model without its cache, and with a mask for the window",
        )
    if call["scale"] is not None and not call["scale"] > 0:
        raise unsupported(f"has a scale of {call['scale']}", "use a positive one")
    call.check_precision("softmax_precision")
    call.ignore("qk_matmul_output_mode")  # for a further output
    query = _by_head(call, 0, "q_num_heads")
    key, value = (_by_head(call, index, "kv_num_heads") for index in (1, 2))
    for a, b in ((query.shape[::3], key.shape[::3]), (key.shape[:3], value.shape[:3])):
        for sizes in zip(a, b, strict=True):
            same_size(*sizes, "its queries, keys and values")
    heads, shared = (x.static_size(1, "splits heads") for x in (query, key))
    check(heads % shared == 0, f"has {heads} heads of queries for {shared} of keys")
    mask = _operand(call, 3)
    mask = mask if isinstance(mask, PairMask | None) else call.array(3)
    if isinstance(mask, Array):
        check_broadcast(mask.shape, (*query.shape[:3], key.shape[2]))
        if call["is_causal"] and not isinstance(key.shape[2], Length):
            raise unsupported("has both a mask and `is_causal`", "put both into the mask")
    y = attention(query, key, value, mask, 0, bool(call["is_causal"]), call["scale"])
    return y.move(1, 2).merge(2, 3) if call.array().rank == 3 else y
