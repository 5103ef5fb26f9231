"""Spells each ONNX op with the composites of the op table, and explains the ops that it lacks.

A file's shapes are not to be trusted, so each lowering checks its operands first.
"""

from typing import Any

import onnx

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.importers.onnx import places
from tickwise.importers.onnx.call import LOWERINGS, Call
from tickwise.importers.onnx.file import is_standard
from tickwise.importers.onnx.ops import (
    attention,
    elementwise,
    indexing,
    layout,
    linear,
    quantised,
    random,
    recurrent,
    reductions,
    resize,
    spectral,
    windows,
)
from tickwise.importers.onnx.values import NanWeights, Stacked
from tickwise.ops.array import Array
from tickwise.ops.composites.attention.scores import Scores
from tickwise.ops.composites.indexing.shapes import FirstFrames

__all__ = [
    "attention",
    "elementwise",
    "indexing",
    "layout",
    "linear",
    "quantised",
    "random",
    "recurrent",
    "reductions",
    "resize",
    "spectral",
    "windows",
]

READ_ONLY_SHAPES = ("Shape", "Size")
_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def lower(call: Call) -> Any:
    if call.has(Stacked) and call.op != "ConcatFromSequence":
        raise unsupported("does more with a loop's sequence than to join it", "join it first")
    if call.op not in READ_ONLY_SHAPES and call.has(Scores | NanWeights):
        return attention.on_weights(call)
    if call.op not in READ_ONLY_SHAPES and call.has(FirstFrames):
        return layout.on_first_frames(call)
    return LOWERINGS[call.op](call)


def takes_pending(call: Call) -> bool:
    """Whether the op can use a mask, an index into time, or the first frames of a sequence."""
    if call.op in READ_ONLY_SHAPES:
        return True
    if call.has(FirstFrames):
        return call.op in ("Concat", "Expand", "Tile")
    if call.op in ("Gather", "GatherND") and isinstance(x := call[0], Array):
        return x.time_axis == (call["axis"] or 0) % max(x.rank, 1)
    return call.op == "Attention" or call.has(Scores)


def is_random(call: Call) -> bool:
    return call.op in _RANDOM.split()


def spans_time(call: Call) -> bool:
    """Whether an op that has no lowering here could not stream in any case."""
    x = call[0]
    if not isinstance(x, Array) or x.time_axis is None:
        return False
    if call.op in ("Hardmax", "TopK"):
        return x.axis(call["axis"]) == x.time_axis
    return call.op in ("DynamicQuantizeLinear", "ReverseSequence")


def missing(node: onnx.NodeProto, call: Call | None) -> Refusal:
    name = places.plain(
        node.op_type if is_standard(node.domain) else f"{node.domain}.{node.op_type}"
    )
    if call is not None and is_random(call):
        return unsupported(
            f"draws random numbers with `{name}`", "make them from `RandomUniformLike`"
        )
    if call is not None and spans_time(call):
        return not_streamable("needs all of time at once", "apply it per frame, or to windows")
    if name in _SIZED_BY_DATA:
        return not_streamable("has a shape that depends on the data", "use `Where` with a mask")
    if "Quantize" in name or "Integer" in name or name.startswith("QLinear"):
        return unsupported(
            "computes with quantised values",
            "use the model's float32 version, or quantise it in the QDQ format",
        )
    return unsupported(
        f"uses `{name}`, which tickwise does not have",
        "write it with the ops in docs/onnx.md, or cut it off with `inputs` or `outputs`",
    )


def extra_output(call: Call) -> Refusal:
    return unsupported(f"uses a further output of `{call.op}`", "use its first output alone")
