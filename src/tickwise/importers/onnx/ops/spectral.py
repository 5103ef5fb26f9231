"""Fourier transforms. ONNX keeps the real and imaginary parts on a last axis."""

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import Call, check, check_shape, check_size, lowers, shown
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise.complex import Complex, view_as_complex, view_as_real
from tickwise.ops.composites.spectral import stft
from tickwise.ops.table import ATEN


def _signal(x: Array) -> Array | Complex:
    parts = x.static_size(-1, "spreads real and imaginary parts")
    check(parts in (1, 2), f"needs one or two parts on the last axis of {shown(x.shape)}")
    return x.squeeze(-1) if parts == 1 else view_as_complex(x)


def _check_halving(call: Call, z: Array | Complex) -> None:
    if call["onesided"] and isinstance(z, Complex):
        raise unsupported("halves the spectrum of a complex signal", "use onesided=0, and `Slice`")


def _points(call: Call, key: str, default: int) -> int:
    (points,) = [default] if call[key] is None else call.per_axis(key, 1, 1)
    check_size([points, 1 << 10])  # a prime count needs a full matrix
    return points


@lowers("DFT")
def transform(call: Call) -> Array:
    x = call.array(0, 2)
    axis, z = call.axis(x.rank, default=-2), _signal(x)
    check(axis < x.rank - 1, "transforms along the axis of the parts")
    size = x.static_size(axis, "takes a Fourier transform")
    if call["inverse"] and call["onesided"]:
        points = _points(call, "dft_length", 2 * (size - 1))
        check(points, "transforms no points")
        y: Array = ATEN["fft_irfft"](z, points, axis, None)
        return y.unsqueeze(-1)
    _check_halving(call, z)
    name = "fft_ifft" if call["inverse"] else "fft_rfft" if call["onesided"] else "fft_fft"
    return view_as_real(ATEN[name](z, _points(call, "dft_length", size), axis, None))


@lowers("STFT")
def short_time_transform(call: Call) -> Array:
    x, window = call.array(0, 2), call.constant("window", "a window")
    check(x.rank <= 3, f"needs 3 axes, got shape {shown(x.shape)}")
    z, (hop,) = x if x.rank == 2 else _signal(x), call.per_axis("frame_step", 1, 1)
    _check_halving(call, z)
    if window is None and call["frame_length"] is None:
        points = _points(call, "frame_length", x.static_size(1, "takes a Fourier transform"))
    else:
        points = _points(call, "frame_length", 0 if window is None else window.size)
    if window is not None:
        check_shape("a window", window, [points])
    check(
        points and not (isinstance(x.shape[1], int) and x.shape[1] < points), "has no whole frame"
    )
    y = stft.stft(z, points, hop, None, window, False, bool(call["onesided"]), True)
    assert isinstance(y, Complex)
    return view_as_real(y).move(1, 2)
