"""`grid_sample`: reads each image at positions that the model computes."""

import functools
from collections.abc import Sequence

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import INDEX, Size
from tickwise.ops.array import Array, Operand, lift, static
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import clamp
from tickwise.ops.composites.indexing.gather import gather
from tickwise.ops.composites.indexing.shapes import expand, select
from tickwise.ops.composites.products.linear import matmul
from tickwise.ops.table import aten

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2


def _position(x: Array, size: int, padding: int, corners: bool) -> Array:
    """In pixels, for a coordinate that runs from -1 to 1."""
    span, low = (size - 1, 0.0) if corners else (size, -0.5)
    x = (x + 1) * (span / 2) + low
    if padding == _REFLECTION and span:
        folded = p.fmod(p.absolute(x - low), 2 * span)
        x = p.minimum(folded, 2 * span - folded) + low
    return x if padding == _ZEROS else p.where(x > 0, clamp(x, None, size - 1), 0)


def _neighbours(x: Array, mode: int) -> list[tuple[Array, Operand]]:
    """Each with its share."""
    if mode == _NEAREST:
        return [(p.round_even(x), 1.0)]
    low = p.floor(x)
    return [(low, 1 - (x - low)), (low + 1, x - low)]


@aten(
    "grid_sampler",
    "grid_sampler_2d",
    takes="self grid interpolation_mode padding_mode align_corners",
)
def grid_sample(x: Array, places: Operand, mode: int, padding: int, corners: bool) -> Array:
    if x.rank != 4 or mode not in (_BILINEAR, _NEAREST):
        raise unsupported("samples volumes, or with 'bicubic'", "sample images with 'bilinear'")
    height, width = (x.static_size(axis, "samples") for axis in (2, 3))
    grid, images = lift(places).unsqueeze(1), x.merge(2, 3)
    across, down = (
        _neighbours(_position(select(grid, -1, axis), size, padding, corners), mode)
        for axis, size in enumerate((width, height))
    )

    def pixels(row: Array, column: Array) -> Array:
        edges = row >= 0, row < height, column >= 0, column < width
        inside = functools.reduce(p.logical_and, edges)
        y, x = (p.cast(p.where(inside, each, 0), INDEX) for each in (row, column))
        index = expand(y * width + x, [*images.shape[:2], -1, -1])
        found = gather(images, 2, index.merge(2, 3)).reshape(index.shape)
        return p.where(inside, found, 0)

    terms = (p.mul(pixels(y, x), p.mul(a, b)) for y, a in down for x, b in across)
    return functools.reduce(p.add, terms)


@aten("affine_grid_generator", takes="theta size align_corners")
def affine_grid(theta: Array, size: Sequence[Size], corners: bool) -> Array:
    sizes = static(size[2:])
    lines = [(2 * np.arange(n) + 1 - n) / max(n - corners, 1) for n in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)])
    moved: Array = matmul(theta, points.reshape(len(points), -1).astype(theta.dtype))
    return moved.move(1, -1).split(1, *sizes)
