"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import FLOAT
from tickwise.ops import builder, primitives
from tickwise.ops.array import Array, Operand, known_value, lift, wrap
from tickwise.ops.composites.elementwise.pointwise import add, at_least, mul, scaled, sqrt
from tickwise.ops.composites.products.reductions import norm, reduce
from tickwise.ops.table import aten

_FEW_POINTS = 25  # beyond these, PyTorch too takes distances by a product, which rounds more
_NEVER_BY_PRODUCT = 2  # ATen's number for compute_mode="donot_use_mm_for_euclid_dist"


def contract(
    x: Array, axes: Sequence[int], weight: np.ndarray, bias: np.ndarray | None, groups: int = 1
) -> Array:
    """Sum `x` over `axes` against `weight[outputs, *axes]`.

    The last of `axes` holds the channels, and then the outputs; the others keep size 1.
    """
    if x.time_axis in axes:
        raise not_streamable(
            "mixes all frames with a matrix", "apply it to the channels, or use a convolution"
        )
    if x.dtype != FLOAT:
        return _contract_exactly(x, axes, weight, bias, groups)
    outputs = weight.shape[0]
    if outputs == groups == x.shape[axes[-1]] or weight[0].size * groups == 1:
        # One input channel per output: nothing to sum across lanes.
        shape = [1] * x.rank
        for axis, size in zip(axes, (*weight.shape[1:-1], outputs), strict=True):
            shape[axis] = size
        factor = np.moveaxis(weight[..., 0], 0, -1).transpose(np.argsort(axes)).reshape(shape)
        y = reduce("sum", [x, factor.astype(FLOAT, copy=False)], axes[:-1])
        trailing = [1] * (x.rank - 1 - axes[-1])
        return y if bias is None else add(y, bias.astype(FLOAT, copy=False).reshape(-1, *trailing))
    rows = x.others(*axes)
    arranged = x.arrange([*([row] for row in rows), *(x.axes[axis] for axis in axes)])
    offsets = np.zeros(outputs, FLOAT) if bias is None else bias.astype(FLOAT, copy=False)
    weights = builder.weight(weight.astype(FLOAT, copy=False))
    result = x.renumbered(rows)
    result[axes[-1]] = (len(rows) + 1,)
    return wrap(primitives.dense(arranged, weights, builder.weight(offsets), groups), result)


def _contract_exactly(
    x: Array, axes: Sequence[int], weight: np.ndarray, bias: np.ndarray | None, groups: int
) -> Array:
    """For float64 and integers, which have no tuned kernel."""
    rank, moved = x.rank, [*(a for a in range(x.rank) if a not in axes), *axes]
    x = x.permute(moved).split(-1, groups, 1, -1)  # [..., *taps, group, output, channel]
    factor = np.moveaxis(weight.reshape(groups, -1, *weight.shape[1:]), (0, 1), (-3, -2))
    summed = [*range(rank - len(axes), rank - 1), rank + 1]
    y = reduce("sum", [x, factor], summed).merge(-3, -1)
    return (y if bias is None else add(y, bias)).permute(np.argsort(moved).tolist())


def _is_constant(x: Operand | None) -> bool:
    return not isinstance(x, Array) or x.tensor.value is not None


def _times_matrix(x: Array, axis: int, matrix: np.ndarray, bias: np.ndarray | None) -> Array:
    return contract(x, [x.axis(axis)], matrix, bias)


@aten("matmul", "mm", "bmm", "mv", takes="self other|mat2|vec")
def matmul(left: Operand, right: Operand) -> Array:
    a, b = lift(left), lift(right)
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    rank = max(a.rank, b.rank)
    if _is_constant(b) and not any(b.axes[:-2]):
        matrix = known_value(b, "a matrix")
        return _times_matrix(a, -1, matrix.reshape(matrix.shape[-2:]).T, None).with_rank(rank)
    if _is_constant(a) and not any(a.axes[:-2]):
        matrix = known_value(a, "a matrix")
        return _times_matrix(b, -2, matrix.reshape(matrix.shape[-2:]), None).with_rank(rank)
    return reduce("sum", [a.unsqueeze(-1), b.unsqueeze(-3)], [rank - 1]).squeeze(-2)


@aten("linear", takes="self weight bias")
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Array:
    if _is_constant(weight) and _is_constant(bias) and lift(weight).rank == 2:
        matrix = known_value(weight, "a weight")
        offsets = None if bias is None else known_value(bias, "a bias")
        if offsets is None or offsets.shape == matrix.shape[:1]:
            return _times_matrix(lift(x), -1, matrix, offsets)
    y = matmul(x, lift(weight).move(0, -1))
    return y if bias is None else add(y, bias)


@aten("addmm", "baddbmm", takes="self mat1|batch1 mat2|batch2 beta alpha")
def addmm(bias: Operand, a: Operand, b: Operand, beta: float, alpha: float) -> Array:
    if alpha == beta == 1 and lift(b).rank == 2:
        return linear(a, lift(b).move(0, 1), bias)
    product = scaled(matmul(a, b), alpha)
    return product if beta == 0 else add(product, bias, beta)


def subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The subscripts of each operand and of the result, with any ellipsis spelled out."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    spare = [rank - len(term) + 3 for term, rank in zip(terms.split(","), ranks, strict=True)]
    widest = max(
        (n for n, term in zip(spare, terms.split(","), strict=True) if "." in term), default=0
    )
    dots = "0123456789"[:widest]
    inputs = [
        t.replace("...", dots[widest - n :]) for t, n in zip(terms.split(","), spare, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    return inputs, result.replace("...", dots)


def einsum_as_matmul(
    a: Any, a_letters: str, b: Any, b_letters: str, wanted: str, multiply: Any
) -> tuple[Any, str]:
    """Contract two operands with `multiply`, a matmul. Letters not `wanted` must be in both."""
    shared = [c for c in a_letters if c in b_letters]
    batch, summed = [c for c in shared if c in wanted], [c for c in shared if c not in wanted]
    rows, columns = ([c for c in own if c not in shared] for own in (a_letters, b_letters))

    def grouped(x: Any, letters: str, first: list[str], second: list[str]) -> Any:
        x = x.permute([letters.index(c) for c in batch + first + second])
        for start, group in ((len(batch) + len(first), second), (len(batch), first)):
            if len(group) != 1:
                x = x.merge(start, start + len(group) - 1) if group else x.unsqueeze(start)
        return x

    y = multiply(grouped(a, a_letters, rows, summed), grouped(b, b_letters, summed, columns))
    for axis, group, x, letters in ((1, columns, b, b_letters), (0, rows, a, a_letters)):
        if len(group) != 1:
            y = y.split(len(batch) + axis, *(x.shape[letters.index(c)] for c in group))
    return y, "".join(batch + rows + columns)


@aten("einsum", takes="equation tensors path")
def einsum(
    equation: str, operands: Sequence[Any], _path: Any = None, multiply: Any = matmul
) -> Any:
    arrays = [lift(x) if isinstance(x, np.ndarray) else x for x in operands]
    inputs, result = subscripts(equation, [x.rank for x in arrays])
    if any(len(set(letters)) != len(letters) for letters in inputs):
        raise unsupported("takes a diagonal in einsum", "multiply by an identity matrix instead")
    for index, letters in enumerate(inputs):
        elsewhere = "".join([*inputs[:index], *inputs[index + 1 :], result])
        if lone := [axis for axis, c in enumerate(letters) if c not in elsewhere]:
            arrays[index] = reduce("sum", [arrays[index]], lone).squeeze(*lone)
            inputs[index] = "".join(c for c in letters if c in elsewhere)
    y, letters = arrays[0], inputs[0]
    for index in range(1, len(arrays)):
        wanted = "".join([*inputs[index + 1 :], result])
        y, letters = einsum_as_matmul(y, letters, arrays[index], inputs[index], wanted, multiply)
    order = [letters.index(c) for c in result]
    return y if order == sorted(order) else y.permute(order)


@aten("outer", takes="self vec2")
def outer(a: Operand, b: Operand) -> Array:
    return mul(lift(a).unsqueeze(1), b)


@aten("cdist", takes="x1 x2 p compute_mode")
def cdist(left: Operand, right: Operand, order: float, mode: int | None) -> Array:
    a, b = lift(left), lift(right)
    may_multiply = order == 2 and mode != _NEVER_BY_PRODUCT and _is_constant(b)
    if not may_multiply or b.static_size(-2, "compares") <= _FEW_POINTS:
        return norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)
    points = known_value(b, "a codebook")
    squares = reduce("sum", [a, a], [a.rank - 1]) + (points * points).sum(-1)[..., None, :]
    return sqrt(at_least(matmul(a, -2 * points.swapaxes(-1, -2)) + squares, 0))
