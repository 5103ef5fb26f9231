"""Rounding to integer codes with a fixed scale, and back."""

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import Call, lowers
from tickwise.importers.onnx.file import dtype_of
from tickwise.importers.onnx.quantisation import Codes, code_range, code_type, scale_and_zero
from tickwise.importers.onnx.values import computed_dtype
from tickwise.ir import FLOAT
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise import pointwise as p


def _check_float32(call: Call, key: str) -> None:
    """The attribute, or else the scale, gives the type of the arithmetic."""
    dtype = dtype_of(call[key]) if call[key] else call[1].dtype
    if computed_dtype(dtype) != FLOAT:
        raise unsupported(f"scales in {dtype}", "use a float32 scale")


@lowers("QuantizeLinear")
def quantise(call: Call) -> Codes:
    x, dtype = p.cast(call.array(), FLOAT), code_type(call)
    if (ends := code_range(dtype)) is None:
        raise unsupported(f"rounds to {dtype}", "quantise to integers, or use the float32 model")
    call.ignore("saturate")  # integers always do
    _check_float32(call, "precision")
    (scale, zero), (low, high) = scale_and_zero(call, x.shape), ends
    unbounded = p.add(p.round_even(p.div(x, scale)), zero)
    floats = p.where(unbounded > low, p.at_most(unbounded, high), low)  # NaN gives `low`
    held = p.cast(floats, dtype) if dtype.name in MODEL_DTYPES else floats
    return Codes(held.tensor, held.axes, floats, dtype)


@lowers("DequantizeLinear")
def dequantise(call: Call) -> Array:
    x = call[0].as_floats if isinstance(call[0], Codes) else p.cast(call.array(), FLOAT)
    _check_float32(call, "output_dtype")
    scale, zero = scale_and_zero(call, x.shape)
    return p.mul(p.sub(x, zero) if zero.any() else x, scale)
