"""A convolution that is written as a product of two Fourier transforms over all of time."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from tickwise.errors import Refusal, doubtful, unsupported
from tickwise.ir import Length, Role, Size, length
from tickwise.ops.array import Array, known_value, static
from tickwise.ops.builder import current
from tickwise.ops.composites.indexing.shapes import expand, slice_axis
from tickwise.ops.composites.sliding.convolution import conv
from tickwise.ops.composites.sliding.windows import pad_axis
from tickwise.ops.primitives.time import Position, Repeat

_LARGEST_KERNEL = 1 << 27  # elements


def over_all_time() -> Refusal:
    return doubtful(
        "takes a Fourier transform over all time",
        "apply it to windows from `unfold`, or use `torch.stft`",
    )


@dataclass(frozen=True)
class Spectrum:
    """Of a signal, a kernel, or their convolution, with time last. It is held back until used."""

    points: Length
    power: Fraction  # it is scaled by the number of points to this power
    signal: Array | None = None
    kernel: np.ndarray | None = None
    taps: Size = 0  # of the kernel, which may be cut to the length
    is_inverted: bool = False


def _power(norm: str | None, default: str) -> Fraction:
    return -{"ortho": Fraction(1, 2), default: Fraction(1)}.get(norm or "backward", Fraction(0))


def kernel_total(kernel: Array) -> int:
    """The T at which a kernel that is computed from positions has all the taps that can matter."""
    builder = current()
    makers = (node.op for node in builder.graph((), [kernel.tensor]).nodes)
    if any(op.role is Role.TIME and not isinstance(op, Position | Repeat) for op in makers):
        raise over_all_time()
    total = min(
        filter(None, [builder.max_total, builder.limit.total if builder.limit else 0]), default=0
    )
    if not total or total * kernel.tensor.frame_size * kernel.frames.rate > _LARGEST_KERNEL:
        raise unsupported(
            "convolves with a kernel that is as long as the input",
            "pass `max_length`, or write the layer as a recurrence in a Python loop over time",
        )
    builder.bound_total(total, f"{builder.source} has a kernel of that length")
    return total


def spectrum(x: Any, points: Length, dim: int, norm: str | None, taps: Size) -> Spectrum:
    """Of an `Array` with time last, or of a kernel's values."""
    is_signal = isinstance(x, Array)
    if dim not in (-1, len(x.shape) - 1):
        raise over_all_time()
    if is_signal and x.time_axis is None:
        x, is_signal = known_value(x, "a kernel"), False
    elif is_signal and x.time_axis != x.rank - 1:
        raise over_all_time()
    power = _power(norm, "forward")
    return Spectrum(points, power, x) if is_signal else Spectrum(points, power, None, x, taps)


def on_spectra(op: str, *arguments: Any) -> Any:
    """Lower an op that has a `Spectrum` among its arguments."""
    match op, arguments:
        case ("mul", (Spectrum(is_inverted=False) as a, Spectrum(is_inverted=False) as b)):
            x, k = (a, b) if a.kernel is None else (b, a)
            if x.kernel is None and k.signal is None and length.same(x.points, k.points):
                return replace(k, signal=x.signal, power=x.power + k.power)
        case ("div" | "mul", (Spectrum() as z, Length() as n)) if length.same(n, z.points):
            return _finished(replace(z, power=z.power + (1 if op == "mul" else -1)))
        case ("unsqueeze", (Spectrum(kernel=np.ndarray() as k, signal=None) as z, dim)):
            if (y := np.expand_dims(k, dim)).shape[-1] == k.shape[-1]:
                return replace(z, kernel=y)
        case (
            "fft_irfft",
            (Spectrum(Length() as n, _, Array(), np.ndarray()) as z, size, dim, norm),
        ):
            size = n // 2 * 2 if size is None else size
            if length.same(size, n) and dim in (-1, _rank(z) - 1) and not z.is_inverted:
                power = z.power + _power(norm, "backward") + 1
                return _finished(replace(z, power=power, is_inverted=True))
        case (
            "slice",
            (Spectrum(is_inverted=True, power=0) as z, dim, start, Length() as end, step),
        ):
            if dim in (-1, _rank(z) - 1):
                return slice_axis(_convolved(z, end), dim, start, None, step)
    raise over_all_time()


def _rank(z: Spectrum) -> int:
    return max(len(x.shape) for x in (z.signal, z.kernel) if x is not None)


def _finished(z: Spectrum) -> Any:
    """A result that is longer than the signal by more than a bounded amount waits for its crop."""
    is_ready = z.is_inverted and not z.power and z.signal and z.points.rate == z.signal.frames.rate
    return _convolved(z, z.points) if is_ready else z


def _convolved(z: Spectrum, count: Length) -> Array:
    x, kernel = z.signal, z.kernel
    assert x is not None and kernel is not None
    frames, taps = x.shape[-1], kernel.shape[-1]
    slack = z.points - (frames + length.minimum(z.taps, taps) - 1)
    is_cut = isinstance(z.taps, Length) and not length.never_negative(z.taps - count)
    if (
        is_cut
        or length.rate(slack) < 0
        or length.late_values(slack).max() < 0 == length.rate(slack)
    ):
        raise over_all_time()  # the end of the signal wraps round to its start
    current().require(slack, "an input so long that its Fourier transform does not wrap round")
    current().require(z.points - count, "no more frames than its Fourier transform has")
    batch = np.broadcast_shapes(static(x.shape[:-1]), kernel.shape[:-1])
    weight = np.broadcast_to(kernel[..., ::-1], (*batch, taps)).reshape(-1, 1, taps)
    x = expand(x, [*batch, frames]).unsqueeze(0).unsqueeze(0).merge(1, -2)
    x = pad_axis(x, 2, taps - 1, count - frames, 0.0)
    y = conv(x, weight.astype(x.dtype), None, [1], [0], [1], len(weight))
    return y.split(1, *batch, 1).squeeze(0, -2)
