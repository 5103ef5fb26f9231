"""Discrete Fourier transforms within a frame, as products with constant matrices.

A long one takes two small products with a twiddle between them (the four-step FFT), so it runs on
the same tuned kernels as any layer and its tables stay in the cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tickwise.ir import Size
from tickwise.ops.array import Array, static
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.complex import Complex, as_complex, product
from tickwise.ops.composites.indexing.shapes import select, stack
from tickwise.ops.composites.products.linear import contract
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.composites.sliding.windows import shifted
from tickwise.ops.composites.spectral.convolution import over_all_time
from tickwise.ops.primitives.products import FOURIER_BASIS
from tickwise.ops.table import ATEN, aten

_LONGEST_DIRECT = 64
_WIDEST_VECTOR = 16


def _roots(outputs: int, inputs: int, n: int, sign: int) -> np.ndarray:
    turns = np.outer(np.arange(outputs), np.arange(inputs)) % n
    return np.asarray(np.exp(sign * 2j * np.pi * turns / n))


def _on_parts(matrix: np.ndarray, x: Array, parts: int) -> np.ndarray:
    """A complex matrix as a real one, [parts, outputs, x's parts, inputs]."""
    blocks = np.array([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]], x.dtype)
    return blocks[:parts, : x.static_size(-2, "transforms")].swapaxes(1, 2)


def _direct(x: Array, matrix: np.ndarray, parts: int) -> Array:
    weight = _on_parts(matrix, x, parts)
    current().name(weight := weight.reshape(-1, *weight.shape[2:]), FOURIER_BASIS)
    y = contract(x, [x.rank - 2, x.rank - 1], weight, None)
    return y.squeeze(-2).split(-1, parts, -1)


def _first_factor(n: int) -> int:
    def cost(first: int) -> int:
        return -(-first // _WIDEST_VECTOR) * _WIDEST_VECTOR * (n + (n // first) ** 2)

    factors = [size for size in range(2, n + 1) if n % size == 0]
    return n if n <= _LONGEST_DIRECT else min(factors, key=cost)


def _transform(x: Array, n: int, count: int, sign: int, scale: float, parts: int) -> Array:
    """The first `count` terms for `x[..., parts, inputs]`, which is padded to `n` with zeros."""
    inputs, first = x.static_size(-1, "transforms"), _first_factor(n)
    if first == n:
        return _direct(x, _roots(count, inputs, n, sign) * scale, parts)
    # Input j * second + k meets output a + b * first in three factors: (a, j), (a, k) and (b, k).
    second = n // first
    rows, columns = -(-inputs // second), -(-count // first)
    x = shifted(x, x.rank - 1, 0, rows * second, 0.0).split(-1, rows, second).move(-1, -3)
    z = _complex(_direct(x, _roots(first, rows, first, sign) * scale, 2))
    twiddle = _roots(second, first, n, sign).astype(np.result_type(x.dtype, np.complex64))
    x = _stacked(product(z, twiddle)).move(-3, -1)  # [..., parts, a, k]
    weight = _on_parts(_roots(columns, second, second, sign), x.move(-2, -3), parts)
    x = x.unsqueeze(-4).unsqueeze(-4)
    y = reduce("sum", [x, weight[:, :, :, None]], [x.rank - 3, x.rank - 1]).squeeze(-3, -1)
    return shifted(y.merge(-2, -1), y.rank - 2, 0, count)


def _stacked(z: Array | Complex) -> Array:
    return stack([z.real, z.imag], -2) if isinstance(z, Complex) else z.unsqueeze(-2)


def _complex(x: Array) -> Complex:
    return Complex(select(x, -2, 0), select(x, -2, 1))


def _fitted(z: Array | Complex, most: int) -> Array:
    x = _stacked(z if isinstance(z, Complex) else as_complex(z).real)
    return shifted(x, x.rank - 1, 0, min(most, x.static_size(-1, "transforms")))


def _own_mirror_image(count: int, n: int) -> np.ndarray:
    """The bins of a real signal's spectrum that have no imaginary part."""
    return np.asarray(2 * np.arange(count) % n == 0)


def fft(z: Array | Complex, n: int, scale: float, count: int = 0, sign: int = -1) -> Complex:
    """Along the last axis; only the first `count` bins, if given."""
    y = _complex(_transform(_fitted(z, n), n, count or n, sign, scale, 2))
    if isinstance(z, Complex):
        return y
    # Exactly zero, or rounding would turn an angle of pi into one of -pi.
    return Complex(y.real, p.where(_own_mirror_image(count or n, n), 0, y.imag))


def irfft(z: Array | Complex, n: int, scale: float) -> Array:
    x = _fitted(z, n // 2 + 1)
    copies = np.where(_own_mirror_image(x.static_size(-1, "transforms"), n), 1, 2)
    return _transform(x * copies.astype(x.dtype), n, n, 1, scale, 1).squeeze(-2)


def _entry(
    transform: Callable[[Any, int, float], Any], default: str, halved: bool = False
) -> Callable[..., Any]:
    """`default` is the `norm` under which this transform divides by `n`."""

    def lower(z: Array | Complex, n: Size | None, dim: int, norm: str | None) -> Any:
        z = _each(z, lambda x: x.move(dim, -1))
        if not isinstance(size := z.shape[-1], int):
            raise over_all_time()
        (points,) = static([n or (2 * (size - 1) if halved else size)])
        scale = points ** -{"ortho": 0.5, default: 1.0}.get(norm or "backward", 0.0)
        return _each(transform(z, points, scale), lambda x: x.move(-1, dim))

    return lower


def _each(z: Array | Complex, function: Callable[[Array], Array]) -> Any:
    return z.map(function) if isinstance(z, Complex) else function(z)


def _over_axes(last: str, others: str) -> Callable[..., Any]:
    """One axis after another. The last axis is the one on which the signal is real."""

    def lower(z: Any, sizes: Sequence[Size] | None, dims: Sequence[int] | None, norm: Any) -> Any:
        dims = dims or range(-len(sizes or z.shape), 0)
        points = [None if n == -1 else n for n in sizes or [-1] * len(dims)]
        steps = list(zip([others] * (len(dims) - 1) + [last], points, dims, strict=True))
        for name, n, dim in steps[:: -1 if last == "rfft" else 1]:
            z = ATEN[f"fft_{name}"](z, n, dim, norm)
        return z

    return lower


_ONE_AXIS = "self n dim norm"
aten("fft_fft", takes=_ONE_AXIS)(_entry(fft, "forward"))
aten("fft_ifft", takes=_ONE_AXIS)(_entry(lambda z, n, scale: fft(z, n, scale, sign=1), "backward"))
aten("fft_rfft", takes=_ONE_AXIS)(
    _entry(lambda x, n, scale: fft(x, n, scale, n // 2 + 1), "forward")
)
aten("fft_irfft", takes=_ONE_AXIS)(_entry(irfft, "backward", halved=True))
for _name in ("fft", "ifft", "rfft", "irfft"):
    aten(f"fft_{_name}2", f"fft_{_name}n", takes="self s dim norm")(
        _over_axes(_name, _name.replace("r", ""))
    )
