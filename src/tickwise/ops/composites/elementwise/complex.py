"""Complex arithmetic, on a real and an imaginary array. The IR itself has no complex dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import Refusal, unsupported
from tickwise.ir import BOOL, Size
from tickwise.ops.array import Array, Operand, lift
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import power
from tickwise.ops.composites.indexing.shapes import expand, select, stack
from tickwise.ops.composites.products import linear
from tickwise.ops.composites.sliding.windows import filled
from tickwise.ops.table import aten


@dataclass(frozen=True)
class Complex:
    real: Array
    imag: Array

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape

    def map(self, function: Callable[[Array], Array]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    return isinstance(value, Complex | complex) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "c"
    )


def complex_port() -> Refusal:
    return unsupported(
        "takes or returns complex numbers",
        "pass them as pairs, with `torch.view_as_real` and `torch.view_as_complex`",
    )


def _parts(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. None stands for a part that is zero."""
    if isinstance(value, complex):
        return value.real or None, value.imag
    return (value.real, value.imag) if is_complex(value) else (value, None)


def as_complex(value: Any) -> Complex:
    return value if isinstance(value, Complex) else _joined(*_parts(value))


def converted(value: Any, dtype: np.dtype[Any]) -> Array | Complex:
    """Each part in this dtype. A complex number is true if either part is."""
    if not is_complex(value):
        return p.cast(value, dtype)
    z = as_complex(value).map(lambda part: p.cast(part, dtype))
    return p.logical_or(z.real, z.imag) if dtype == BOOL else z


@aten("complex", takes="real imag")
def _joined(real: Operand | None, imag: Operand | None) -> Complex:
    """Both parts in one shape and dtype."""
    given = [lift(part) for part in (real, imag) if part is not None]
    rank, dtype = max(x.rank for x in given), np.result_type(np.float32, *(x.dtype for x in given))
    sizes = zip(*(x.with_rank(rank).shape for x in given), strict=True)
    shape = [next((size for size in axis if size != 1), 1) for axis in sizes]
    first, second = (
        filled(shape, 0, dtype) if part is None else expand(p.cast(part, dtype), shape)
        for part in (real, imag)
    )
    return Complex(first, second)


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else p.add(a, b)


def _difference(a: Any, b: Any) -> Any:
    return a if b is None else p.neg(b) if a is None else p.sub(a, b)


def product(a: Any, b: Any, times: Callable[..., Any] = p.mul) -> Complex:
    """Any product that is linear in both operands."""

    def term(x: Any, y: Any) -> Any:
        return None if x is None or y is None else times(x, y)

    (a_real, a_imag), (b_real, b_imag) = _parts(a), _parts(b)
    return _joined(
        _difference(term(a_real, b_real), term(a_imag, b_imag)),
        _sum(term(a_real, b_imag), term(a_imag, b_real)),
    )


def _both_parts(value: Any) -> list[Any]:
    """With zeros spelled out: they decide the sign of a zero result, and so of an angle of pi."""
    return [0.0 if part is None else part for part in _parts(value)]


def _multiply(a: Any, b: Any) -> Complex:
    (a_real, a_imag), (b_real, b_imag) = _both_parts(a), _both_parts(b)
    return _joined(
        p.sub(p.mul(a_real, b_real), p.mul(a_imag, b_imag)),
        p.add(p.mul(a_real, b_imag), p.mul(a_imag, b_real)),
    )


def _add(a: Any, b: Any, alpha: complex = 1, combine: Callable[..., Array] = p.add) -> Complex:
    b = b if alpha == 1 else _multiply(b, alpha)
    return _joined(*map(combine, _both_parts(a), _both_parts(b)))


def _subtract(a: Any, b: Any, alpha: complex = 1) -> Complex:
    return _add(a, b, alpha, p.sub)


def _scaled_down(z: Complex) -> tuple[Complex, Array]:
    """`z` as a factor times a number whose square neither overflows nor vanishes."""
    limits = np.finfo(z.real.dtype)
    largest = p.maximum(p.absolute(z.real), p.absolute(z.imag))
    factor = p.at_most(p.at_least(largest, float(limits.tiny) * 2), float(limits.max) / 8)
    inverse = 1 / factor
    return z.map(lambda part: p.mul(part, inverse)), factor


def _squared_length(z: Complex) -> Array:
    return p.add(z.real * z.real, z.imag * z.imag)


def _magnitude(z: Complex) -> Array:
    unit, factor = _scaled_down(z)
    return p.mul(p.sqrt(_squared_length(unit)), factor)


def _divide(a: Any, b: Any, rounding_mode: None = None) -> Complex:
    if not is_complex(b):
        return product(a, b, p.div)
    if isinstance(b, complex):
        return product(a, 1 / b)
    unit, factor = _scaled_down(as_complex(b))
    return product(product(a, _conjugate(unit)), _squared_length(unit) * factor, p.div)


@aten("conj", "_conj", "conj_physical", "_conj_physical")
def _conjugate(z: Any) -> Any:
    return Complex(z.real, -z.imag) if isinstance(z, Complex) else z


@aten("angle")
def _angle(z: Any) -> Array:
    return p.atan2(z.imag, z.real) if isinstance(z, Complex) else p.atan2(0.0, z + 0.0)


@aten("polar", takes="abs angle")
def _polar(magnitude: Operand, angle: Operand) -> Complex:
    return _joined(p.mul(magnitude, p.cos(angle)), p.mul(magnitude, p.sin(angle)))


def _power(z: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int | float):
        raise unsupported("has a complex power or a varying one", "use `exp` and `log`")
    if exponent == 2:
        return product(z, z)
    return _polar(power(_magnitude(z), exponent), _angle(z) * exponent)


def _sign(z: Complex) -> Complex:
    size = _magnitude(z)
    return z.map(lambda part: p.where(p.eq(size, 0), 0, part / size))


def _einsum(equation: str, operands: Sequence[Any], _path: Any) -> Complex:
    if len(operands) == 1:
        return as_complex(operands[0]).map(lambda x: linear.einsum(equation, [x]))
    if len(operands) > 2:
        raise unsupported("has more than two complex factors in einsum", "take two at a time")
    return product(operands[0], operands[1], lambda a, b: linear.einsum(equation, [a, b]))


def _linear(x: Any, weight: Any, bias: Any) -> Complex:
    y = product(x, weight, linear.linear)
    return y if bias is None else _add(y, bias)


@aten("view_as_real")
def view_as_real(z: Complex) -> Array:
    return stack([z.real, z.imag], -1)


@aten("view_as_complex")
def view_as_complex(x: Array) -> Complex:
    return Complex(select(x, -1, 0), select(x, -1, 1))


aten("real")(lambda z: _parts(z)[0])
aten("imag")(lambda z: z.imag)
aten("resolve_conj", "resolve_neg")(lambda z: z)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": _magnitude,
    "add": _add,
    "sub": _subtract,
    "rsub": lambda a, b, alpha: _subtract(b, a, alpha),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda z: _divide(1.0, z),
    "square": lambda z: product(z, z),
    "pow": _power,
    "sqrt": lambda z: _power(z, 0.5),
    "exp": lambda z: _polar(p.exp(z.real), z.imag),
    "log": lambda z: Complex(p.log(_magnitude(z)), _angle(z)),
    "sgn": _sign,
    "einsum": _einsum,
    "linear": _linear,
    **dict.fromkeys(["matmul", "mm", "bmm"], lambda a, b: product(a, b, linear.matmul)),
}
# Ops that treat both parts alike, by the positions of the arguments that hold data.
_PART_BY_PART = {
    (0,): """alias chunk clone contiguous cumsum detach expand expand_as flatten flip index
        index_select lift_fresh_copy mean movedim mT narrow neg permute repeat repeat_interleave
        reshape reshape_as roll select slice split split_with_sizes squeeze sum t tile to _to_copy
        transpose type_as unbind unflatten unfold unsqueeze view view_as _unsafe_view
        cat concat concatenate stack broadcast_to moveaxis numpy_T swapaxes swapdims
        blocks_of first_frames wrapped_frame""",
    (0, 1): "copy select_scatter slice_scatter with_blocks with_frame",
    (0, 2): "constant_pad_nd index_put masked_fill",
    (0, 3): "index_copy pad",
    (1, 2): "where",
}
_TAKE_COMPLEX = """angle conj _conj conj_physical _conj_physical real imag resolve_conj resolve_neg
    view_as_real fft_fft fft_ifft fft_irfft fft_fft2 fft_ifft2 fft_irfft2 fft_fftn fft_ifftn
    fft_irfftn stft istft""".split()
_DATA_POSITIONS = {name: at for at, names in _PART_BY_PART.items() for name in names.split()}


def _part(value: Any, side: int) -> Any:
    if isinstance(value, list | tuple):
        return [_part(item, side) for item in value]
    if isinstance(value, int | float | complex):
        return (value.real, value.imag)[side]
    return None if value is None else _parts(as_complex(value))[side]


def on_complex(op: str, lowering: Callable[..., Any], *arguments: Any) -> Any:
    """Lower an op that has complex arguments. `lowering` is its entry in the table."""
    arguments = tuple(
        as_complex(x) if isinstance(x, np.ndarray) and is_complex(x) else x for x in arguments
    )
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*arguments)
    if op in _DATA_POSITIONS:
        data = _DATA_POSITIONS[op]
        real, imag = (
            lowering(*(_part(x, side) if i in data else x for i, x in enumerate(arguments)))
            for side in (0, 1)
        )
        if isinstance(real, Array):
            return Complex(real, imag)
        pairs = zip(real, imag, strict=True)
        return [Complex(a, b) if isinstance(a, Array) else a for a, b in pairs]
    if op in _TAKE_COMPLEX:
        return lowering(*arguments)
    raise unsupported(
        f"uses `{op}` on complex numbers", "write it out in terms of `.real` and `.imag`"
    )
