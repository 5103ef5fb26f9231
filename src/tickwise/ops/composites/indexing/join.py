"""Concatenation along a static axis."""

from collections.abc import Sequence

import numpy as np

from tickwise.ops import primitives
from tickwise.ops.array import Array, wrap
from tickwise.ops.broadcast import align


def join_static(parts: Sequence[Array], axis: int) -> Array:
    """Parts of one dtype side by side; they broadcast on every other axis."""
    tensors, axes = align(parts, skip=axis)
    (physical,) = axes[axis]
    index = physical - 1
    rest = np.broadcast_shapes(*(x.frame[:index] + x.frame[physical:] for x in tensors))
    full = [primitives.expand(x, (*rest[:index], x.frame[index], *rest[index:])) for x in tensors]
    return wrap(primitives.concat(full, physical), axes)
