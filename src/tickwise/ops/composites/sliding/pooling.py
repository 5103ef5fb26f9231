"""Pooling: windows, then a reduction."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import Fill, Length, Size, Window, length
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise.pointwise import div, mul
from tickwise.ops.composites.indexing.shapes import cat
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.composites.sliding.patches import patches, per_axis
from tickwise.ops.composites.sliding.windows import filled, window_count, windows
from tickwise.ops.primitives import Reduction
from tickwise.ops.table import aten

Side: TypeAlias = tuple[Window, Size]  # one axis: its window, and its padding on the right


def pool_padding(window: Window, ceil: bool, right: Any = None) -> Any:
    """With `ceil`, a last, partial window counts if it starts before the right padding."""
    right = -window.start if right is None else right
    return min(window.stride + right, window.span) - 1 if ceil else right


def _sides(rank: int, size: Any, stride: Any, padding: Any, dilation: Any) -> list[Side]:
    if not isinstance(size, int) and any(isinstance(n, Length) for n in size):
        raise _pools_all_time()
    options = (per_axis(option, rank) for option in (size, stride or size, dilation, padding))
    return [(Window(k, step, gap, -pad), pad) for k, step, gap, pad in zip(*options, strict=True)]


def _pool(x: Array, how: Reduction, sides: Sequence[Side], ceil: bool, fill: Fill) -> Array:
    if x.dtype.kind != "f":
        raise unsupported("pools integers", "convert them with `.float()` first")
    geometry = [dataclasses.replace(window, fill=fill) for window, _ in sides]
    counts = [
        window_count(size, window, pool_padding(window, ceil, right))
        for size, (window, right) in zip(x.shape[-len(sides) :], sides, strict=True)
    ]
    taps = range(x.rank, x.rank + len(sides))
    return reduce(how, [patches(x, geometry, counts, fill)], taps).squeeze(*taps)


def pooled_maximum(x: Array, sides: Sequence[Side], ceil: bool) -> Array:
    return _pool(x, "max", sides, ceil, -math.inf)


def pooled_mean(
    x: Array, sides: Sequence[Side], ceil: bool, counts_padding: bool, divisor: int | None = None
) -> Array:
    y, scale = _pool(x, "sum", sides, ceil, 0.0), 1.0
    if divisor is not None:
        return mul(y, 1 / divisor)
    for axis, (window, right) in enumerate(sides, -len(sides)):
        if not ceil and (counts_padding or window.start == right == 0):
            scale /= window.size
            continue
        left, right = (-window.start, right) if counts_padding else (0, 0)
        ones = filled([x.shape[axis] + left + right], 1, x.dtype)
        inside = dataclasses.replace(window, start=window.start + left, fill=0.0)
        taps = reduce("sum", [windows(ones, 0, inside, y.shape[axis])], [1])
        y = div(y, taps.reshape([-1, *[1] * (-1 - axis)]))
    return y if scale == 1 else mul(y, scale)


def max_pool(rank: int, x: Array, *options: Any) -> Array:
    size, stride, padding, dilation, ceil = options
    return pooled_maximum(x, _sides(rank, size, stride, padding, dilation), ceil)


def avg_pool(rank: int, x: Array, *options: Any) -> Array:
    size, stride, padding, ceil, counts_padding = options[:5]
    divisor = options[5] if rank > 1 else None
    return pooled_mean(x, _sides(rank, size, stride, padding, 1), ceil, counts_padding, divisor)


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
