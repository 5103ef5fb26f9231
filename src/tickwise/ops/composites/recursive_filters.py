"""Recursive (IIR) filters, in SciPy's transposed direct form II and in float64 like it."""

import numpy as np

from tickwise.ir import FLOAT
from tickwise.ops.array import Array, Operand, known_value
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.shapes import cat, narrow
from tickwise.ops.composites.scans import along_one_axis, scan
from tickwise.ops.composites.sliding.convolution import conv
from tickwise.ops.composites.sliding.windows import pad_axis
from tickwise.ops.table import aten

_DOUBLE = np.dtype(np.float64)
_MOST_SEPARATE_DELAYS = 16  # which one kernel computes; more of them form a row that shifts


def _without_feedback(x: Array, b: np.ndarray) -> Array:
    width = x.static_size(2, "filters")
    signal = pad_axis(x.permute([1, 2, 0]), 2, len(b) - 1, 0, 0.0)
    weight = np.tile(b[::-1].astype(FLOAT), (width, 1, 1))
    return conv(signal, weight, None, [1], [0], [1], width).permute([2, 0, 1])


def _with_separate_delays(x: Array, b: np.ndarray, a: np.ndarray) -> Array:
    def cell(item: Array, _: Array, *delays: Array) -> list[Array]:
        signal, later, old = p.cast(item, _DOUBLE), [], iter(delays)
        for forward, back in zip(b.tolist(), a.tolist(), strict=True):
            y = p.scaled(signal, forward[0]) + next(old)
            for tap in range(1, len(forward)):
                fed = p.scaled(signal, forward[tap])
                later.append((fed + next(old) if tap + 1 < len(forward) else fed) - y * back[tap])
            signal = y
        return [p.cast(signal, item.dtype), *later]

    silence = np.zeros((1, x.static_size(2, "filters")))
    return scan(cell, x, [silence.astype(x.dtype), *[silence] * b[:, 1:].size])[0]


def _with_a_row_of_delays(x: Array, b: np.ndarray, a: np.ndarray) -> Array:
    width, order = x.static_size(2, "filters"), len(b) - 1

    def cell(item: Array, _: Array, row: Array) -> list[Array]:
        signal, delays = p.cast(item, _DOUBLE).unsqueeze(-2), row.split(-1, order, width)
        y = signal * float(b[0]) + narrow(delays, -2, 0, 1)
        silence = np.zeros((*y.shape[:-1], width))
        shifted = cat([narrow(delays, -2, 1, order - 1), silence], -2)
        later = signal * b[1:, None] + shifted - y * a[1:, None]
        return [p.cast(y.squeeze(-2), item.dtype), later.merge(-2, -1)]

    return scan(cell, x, [np.zeros((1, width), x.dtype), np.zeros((1, order * width))])[0]


@aten("recursive_filter", takes="x b a dim")
def recursive_filter(x: Array, forward: Operand, back: Operand, dim: int) -> Array:
    """Each row of the coefficients is one section of a cascade."""
    b, a = (known_value(each, "filter coefficients") for each in (forward, back))
    b, a = b / a[:, :1], a / a[:, :1]
    if len(b) == 1 and not a[0, 1:].any() and x.dtype == FLOAT:
        return along_one_axis(x, dim, lambda flat: _without_feedback(flat, *b))
    if b.shape[1] - 1 <= _MOST_SEPARATE_DELAYS:
        return along_one_axis(x, dim, lambda flat: _with_separate_delays(flat, b, a))
    return along_one_axis(x, dim, lambda flat: _with_a_row_of_delays(flat, *b, *a))


@aten("feedback", takes="x flipped")
def feedback(x: Array, flipped: Operand) -> Array:
    """Of `x[batch, channels, time]`, with a reversed denominator for each channel."""
    rows = known_value(flipped, "filter coefficients")[:, ::-1].astype(_DOUBLE)
    impulse = np.eye(1, rows.shape[1])
    parts = [narrow(x, 1, channel, 1) for channel in range(len(rows))]
    return cat(
        [recursive_filter(y, impulse, a[None], 2) for y, a in zip(parts, rows, strict=True)], 1
    )
