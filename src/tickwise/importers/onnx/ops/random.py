"""The ops that draw noise."""

from typing import Any

import onnx
from onnx.helper import make_attribute

from tickwise.importers.onnx.call import Call, check_size, defaults_of, lowers
from tickwise.importers.onnx.file import dtype_of
from tickwise.importers.onnx.values import computed_dtype, element_type, shape_of
from tickwise.ops.array import Array
from tickwise.ops.composites import noise
from tickwise.ops.composites.elementwise.pointwise import cast

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@lowers(*_DRAWS)
def draw(call: Call) -> Array:
    """One with a `seed` is refused, as any attribute is that nothing reads."""
    shape = shape_of(call[0]) if call.op.endswith("Like") else call["shape"]
    check_size(shape)
    dtype = computed_dtype(dtype_of(call["dtype"]) if call["dtype"] else element_type(call[0]))
    if "Normal" in call.op:
        return cast(noise.normal(shape) * call["scale"] + call["mean"], dtype)
    return cast(noise.uniform(shape) * (call["high"] - call["low"]) + call["low"], dtype)


def freeze(node: onnx.NodeProto) -> None:
    """Makes it give what a program with frozen noise has in its place."""
    if node.op_type not in _DRAWS:
        return
    given: dict[str, Any] = {**defaults_of(node.op_type, 1), **{a.name: a for a in node.attribute}}
    if "Normal" in node.op_type:
        value = given.pop("mean").f + given.pop("scale").f * noise.FROZEN_NORMAL
    else:
        low, high = given.pop("low").f, given.pop("high").f
        value = low + (high - low) * noise.FROZEN_UNIFORM
    kept = [a for a in node.attribute if a.name in given]
    fixed = [*map(make_attribute, ("low", "high"), (value, value))]
    changed = onnx.NodeProto(attribute=[*kept, *fixed])
    del node.attribute[:]
    node.attribute.extend(changed.attribute)
    node.op_type = node.op_type.replace("Normal", "Uniform")
