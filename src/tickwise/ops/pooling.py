"""Pooling: windows, then a reduction."""

import math
from collections.abc import Sequence
from typing import Any

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import Fill, Length, Size, Window, length
from tickwise.ops.array import Array, lift
from tickwise.ops.patches import patches, per_axis
from tickwise.ops.pointwise import div, mul
from tickwise.ops.primitives import Reduction
from tickwise.ops.reductions import reduce
from tickwise.ops.shapes import cat
from tickwise.ops.table import aten
from tickwise.ops.windows import filled, window_count, windows


def pool_padding(window: Window, ceil: bool) -> int:
    """With `ceil`, a last, partial window counts if it starts before the right padding."""
    return min(window.stride - window.start, window.span) - 1 if ceil else -window.start


def _pool_geometry(
    x: Array, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, fill: Fill
) -> tuple[list[Window], list[Size]]:
    if not isinstance(size, int) and any(isinstance(n, Length) for n in size):
        raise _pools_all_time()
    options = (per_axis(option, rank) for option in (size, stride or size, dilation, padding))
    geometry = [
        Window(k, step, gap, -pad, fill) for k, step, gap, pad in zip(*options, strict=True)
    ]
    sides = zip(x.shape[-rank:], geometry, strict=True)
    return geometry, [window_count(n, window, pool_padding(window, ceil)) for n, window in sides]


def _pool(x: Array, how: Reduction, geometry: Sequence[Window], counts: Sequence[Size]) -> Array:
    if x.dtype.kind != "f":
        raise unsupported("pools integers", "convert them with `.float()` first")
    taps = range(x.rank, x.rank + len(geometry))
    return reduce(how, [patches(x, geometry, counts, geometry[0].fill)], taps).squeeze(*taps)


def max_pool(rank: int, x: Array, *options: Any) -> Array:
    size, stride, padding, dilation, ceil = options
    return _pool(
        x, "max", *_pool_geometry(x, rank, size, stride, padding, dilation, ceil, -math.inf)
    )


def avg_pool(rank: int, x: Array, *options: Any) -> Array:
    size, stride, padding, ceil, counts_padding = options[:5]
    divisor = options[5] if rank > 1 else None
    geometry, counts = _pool_geometry(x, rank, size, stride, padding, 1, ceil, 0.0)
    y = _pool(x, "sum", geometry, counts)
    if divisor is not None:
        return mul(y, 1 / divisor)
    scale = 1.0
    for i, (window, count) in enumerate(zip(geometry, counts, strict=True)):
        counted = -window.start if counts_padding else 0
        if not ceil and (counts_padding or window.start == 0):
            scale /= window.size
            continue
        ones = filled([x.shape[i - rank] + 2 * counted], 1, x.dtype)
        inside = Window(window.size, window.stride, 1, window.start + counted, 0.0)
        taps = reduce("sum", [windows(ones, 0, inside, count)], [1])
        y = div(y, taps.reshape([-1, *[1] * (rank - 1 - i)]))
    return y if scale == 1 else mul(y, scale)


@aten("pool")
def pool(x: Array, kind: str, size: Sequence[int], *options: Any) -> Array:
    stride, padding, dilation, ceil, counts_padding, divisor = options
    if kind == "max":
        return max_pool(len(size), x, size, stride, padding, dilation, ceil)
    return avg_pool(len(size), x, size, stride, padding, ceil, counts_padding, divisor)


def _pools_all_time() -> Exception:
    return not_streamable(
        "pools over all time", "pool over a sliding window, or use a cumulative mean (cumsum)"
    )


def adaptive_pool(how: Reduction, x: Array, sizes: Sequence[Size]) -> Array:
    for axis, wanted in enumerate(sizes, x.rank - len(sizes)):
        size = x.shape[axis]
        if length.same(size, wanted):
            continue
        if isinstance(size, Length) or isinstance(wanted, Length):
            raise _pools_all_time()
        if size % wanted == 0:
            bins = [(Window(size // wanted, size // wanted), wanted)]
        else:
            edges = [(i * size // wanted, -(-(i + 1) * size // wanted)) for i in range(wanted)]
            bins = [(Window(stop - start, start=start), 1) for start, stop in edges]
        parts = []
        for window, count in bins:
            part = reduce(how, [windows(x, axis, window, count)], [x.rank]).squeeze(-1)
            parts.append(mul(part, 1 / window.size) if how == "sum" else part)
        x = cat(parts, axis)
    return x


for _rank in (1, 2, 3):
    aten(f"avg_pool{_rank}d")(lambda *a, rank=_rank: avg_pool(rank, *a))
    aten(f"max_pool{_rank}d")(lambda *a, rank=_rank: max_pool(rank, *a))
    aten(f"max_pool{_rank}d_with_indices")(lambda *a, rank=_rank: [max_pool(rank, *a)])
    aten(f"adaptive_avg_pool{_rank}d")(lambda x, sizes: adaptive_pool("sum", x, sizes))
    aten(f"adaptive_max_pool{_rank}d")(lambda x, sizes: [adaptive_pool("max", lift(x), sizes)])
