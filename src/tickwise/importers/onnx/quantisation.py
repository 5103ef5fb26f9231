"""How the integer codes of a quantised tensor stand for floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import Call, check, check_shape, shown
from tickwise.importers.onnx.file import dtype_of
from tickwise.ir import FLOAT, Length, Size
from tickwise.ops.array import Array


@dataclass(frozen=True, eq=False)
class Codes(Array):
    """What `QuantizeLinear` gives. Only `DequantizeLinear` reads a type that models cannot hold."""

    as_floats: Array
    stored: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored


def code_type(call: Call) -> np.dtype[Any]:
    """Of the result of `QuantizeLinear`."""
    stated = dtype_of(call["output_dtype"]) if call["output_dtype"] else None
    if call[2] is None:
        return stated or np.dtype(np.uint8)
    dtype: np.dtype[Any] = call[2].dtype
    check(stated is None or stated == dtype, "has a zero point of another type")
    return dtype


def code_range(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """The least and the greatest code, or None if they are floats. NumPy has no 4-bit types."""
    sign, is_integer, bits = dtype.name.partition("int")
    if not is_integer:
        return None
    low = 0 if sign == "u" else -(1 << int(bits) - 1)
    return low, low + (1 << int(bits)) - 1


def scale_and_zero(call: Call, shape: Sequence[Size]) -> tuple[np.ndarray, np.ndarray]:
    """As floats that broadcast to `shape`."""
    scale, zero = call.constant(1, "a scale"), call.constant(2, "a zero point")
    zero = np.zeros(scale.shape, FLOAT) if zero is None else zero
    scale, zero, block = scale.astype(FLOAT), zero.astype(FLOAT), call["block_size"] or 0
    check(zero.size == scale.size and block >= 0, "has scales and zero points that do not fit")
    if scale.size == 1:
        call.ignore("axis")
        return scale.reshape(()), zero.reshape(())
    axis = call.axis(len(shape), default=1)
    size = shape[axis]
    if isinstance(size, Length) or (block and any(isinstance(n, Length) for n in shape)):
        raise unsupported("has a scale for each frame", "use one for each tensor or channel")
    if not block:
        check_shape("scales", scale, [size])
        spread = (size, *[1] * (len(shape) - axis - 1))
        return scale.reshape(spread), zero.reshape(spread)
    check_shape("scales", scale, [*shape[:axis], -(-size // block), *shape[axis + 1 :]])
    check(zero.shape == scale.shape, f"has zero points of shape {shown(zero.shape)}")
    blocks = np.arange(size) // block
    return scale.take(blocks, axis), zero.take(blocks, axis)
