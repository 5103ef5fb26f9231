"""Pooling: windows, then a reduction."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import Fill, Length, Size, Window, length
from tickwise.ops.array import Array
from tickwise.ops.composites.elementwise.pointwise import div, divided, mul, scaled
from tickwise.ops.composites.indexing.shapes import cat
from tickwise.ops.composites.products.reductions import reduce
from tickwise.ops.composites.sliding.patches import patches, per_axis
from tickwise.ops.composites.sliding.windows import filled, window_count, windows
from tickwise.ops.primitives import Reduction
from tickwise.ops.table import aten, aten_table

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
    y = _pool(x, "sum", sides, ceil, 0.0)
    if divisor is not None:
        return divided(y, divisor)
    whole, partial_counts = 1, []
    for axis, (window, right) in enumerate(sides, -len(sides)):
        if not ceil and (counts_padding or window.start == right == 0):
            whole *= window.size
            continue
        left, right = (-window.start, right) if counts_padding else (0, 0)
        ones = filled([x.shape[axis] + left + right], 1, x.dtype)
        inside = dataclasses.replace(window, start=window.start + left, fill=0.0)
        taps = reduce("sum", [windows(ones, 0, inside, y.shape[axis])], [1])
        partial_counts.append(taps.reshape([-1, *[1] * (-1 - axis)]))
    if not partial_counts:
        return divided(y, whole)
    return div(y, scaled(functools.reduce(mul, partial_counts), whole))


def max_pool(
    rank: int, x: Array, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Array:
    return pooled_maximum(x, _sides(rank, size, stride, padding, dilation), ceil)


def avg_pool(
    rank: int,
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Array:
    return pooled_mean(x, _sides(rank, size, stride, padding, 1), ceil, counts_padding, divisor)


@aten("pool", takes="x kind size stride padding dilation ceil counts_padding divisor")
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
    counts: list[np.ndarray] = []  # for each pooled axis, the entries in each of its bins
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
        parts = [reduce(how, [windows(x, axis, *each)], [x.rank]).squeeze(-1) for each in bins]
        x = cat(parts, axis)
        taps = np.array([window.size for window, _ in bins], x.dtype)
        counts.append(taps.reshape(-1, *[1] * (x.rank - 1 - axis)))
    if how != "sum":
        return x
    # As PyTorch rounds: a mean of everything divides once, any other axis by axis.
    if all(wanted == 1 for wanted in sizes):
        return divided(x, math.prod(taps.item() for taps in counts))
    for taps in counts:
        x = divided(x, taps.item()) if taps.size == 1 else div(x, taps)
    return x


_WINDOW = "self kernel_size stride padding"
for _rank in (1, 2, 3):
    aten_table(
        {
            f"avg_pool{_rank}d: {_WINDOW} ceil_mode count_include_pad divisor_override?": (
                functools.partial(avg_pool, _rank)
            ),
            f"max_pool{_rank}d: {_WINDOW} dilation ceil_mode": functools.partial(max_pool, _rank),
            f"max_pool{_rank}d_with_indices: {_WINDOW} dilation ceil_mode": (
                lambda *arguments, rank=_rank: [max_pool(rank, *arguments)]
            ),
            f"adaptive_avg_pool{_rank}d: self output_size": functools.partial(adaptive_pool, "sum"),
            f"adaptive_max_pool{_rank}d: self output_size": (
                lambda x, sizes: [adaptive_pool("max", x, sizes)]
            ),
        }
    )
