"""Cross products, inverses and linear systems of the sizes that sensor models use."""

import numpy as np

from tickwise.errors import unsupported
from tickwise.ops.array import Array, Operand, lift, static
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.shapes import cat, expand, narrow, select, stack, transpose
from tickwise.ops.composites.products.reductions import total
from tickwise.ops.table import ATEN, aten

_MOST_UNKNOWNS = 32  # each adds some kernels


@aten("cross", "linalg_cross", takes="self other dim")
def cross(a: Array, other: Operand, dim: int | None) -> Array:
    if dim is None:
        if a.time_axis is not None and 3 not in a.shape[: a.time_axis]:
            raise unsupported("would cross along time in an input of three frames", "pass `dim`")
        dim = a.shape.index(3)
    u, v = ([select(x, dim, i) for i in range(3)] for x in p.promoted(a, other))
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], dim)


def _solved(matrix: Array, sides: Array) -> Array:
    """Gauss-Jordan elimination, which takes the largest entry of each column as its pivot."""
    size, count = matrix.static_size(-1, "inverts"), sides.static_size(-1, "solves for")
    if size > _MOST_UNKNOWNS:
        raise unsupported(
            f"inverts a matrix of {size} rows", f"use at most {_MOST_UNKNOWNS}, or a constant one"
        )
    rank = max(matrix.rank, sides.rank)
    parts = [x.with_rank(rank) for x in p.promoted(matrix, sides)]
    batch = [b if a == 1 else a for a, b in zip(*(x.shape[:-2] for x in parts), strict=True)]
    system, rows = cat([expand(x, [*batch, -1, -1]) for x in parts], -1), np.arange(size)[:, None]
    for k in range(size):
        candidates = p.where(rows >= k, p.absolute(narrow(system, -1, 0, 1)), -1)
        is_pivot = p.eq(ATEN["argmax"](candidates, -2, True), rows)
        pivot = total(p.where(is_pivot, system, 0), [-2], True)
        swapped = p.where(is_pivot, narrow(system, -2, k, 1), system)
        left = size + count - k - 1  # the columns that are not done
        unit = narrow(pivot, -1, 1, left) / narrow(pivot, -1, 0, 1)
        others = narrow(swapped, -1, 1, left) - narrow(swapped, -1, 0, 1) * unit
        system = p.where(rows == k, unit, others)
    return system


@aten("linalg_inv", "inverse", takes="self|A")
def inverse(x: Array) -> Array:
    return _solved(x, lift(np.eye(*static(x.shape[-1:]), dtype=x.dtype)))


@aten("linalg_solve", takes="A B left")
def solve(matrix: Array, known: Operand, left: bool) -> Array:
    sides = lift(known)
    if sides.rank == 1 or sides.shape == matrix.shape[:-1]:
        return _solved(matrix, sides.unsqueeze(-1)).squeeze(-1)
    pairs = zip(sides.shape, matrix.shape, strict=False)
    if sides.rank == matrix.rank - 1 and all(
        a == b or {type(a), type(b)} != {int} for a, b in pairs
    ):
        raise unsupported(
            "has right-hand sides that PyTorch reads as vectors at just one length",
            "give them as many axes as the matrices have",
        )
    if left:
        return _solved(matrix, sides)
    return transpose(_solved(transpose(matrix, -1, -2), transpose(sides, -1, -2)), -1, -2)
