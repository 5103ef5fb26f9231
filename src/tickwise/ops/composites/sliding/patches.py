"""Windows over several axes at once, as convolution and pooling read them."""

from collections.abc import Sequence

from tickwise.ir import Fill, Size, Window
from tickwise.ops.array import Array, static
from tickwise.ops.composites.sliding.windows import before_time_pad, shifted, windows


def per_axis(values: int | Sequence[Size], rank: int) -> list[int]:
    given = [values] if isinstance(values, int) else static(values)
    return given * rank if len(given) == 1 else given


def patches(x: Array, geometry: Sequence[Window], counts: Sequence[Size], fill: Fill) -> Array:
    """Slide one window over each of the last axes; their taps become as many new last axes."""
    first = x.rank - len(geometry)
    slides = dict(enumerate(zip(geometry, counts, strict=True), first))
    x, redo_time_pad = before_time_pad(x, fill)
    if x.time_axis != first - 1:
        x = x.innermost(first - 1)
    for axis, (window, count) in slides.items():
        reach = (count - 1) * window.stride + window.span
        size = x.shape[axis]
        if isinstance(size, int) and (window.start < 0 or static([reach])[0] + window.start > size):
            x = shifted(x, axis, window.start, reach, fill)
            slides[axis] = Window(window.size, window.stride, window.dilation), count
    x = redo_time_pad(x)
    # Time first: its history then holds plain frames rather than overlapping patches.
    order = sorted(slides, key=lambda axis: axis != x.time_axis)
    rank = x.rank
    for axis in order:
        x = windows(x, axis, *slides[axis])
    return x.permute([*range(rank), *(rank + order.index(axis) for axis in slides)])
