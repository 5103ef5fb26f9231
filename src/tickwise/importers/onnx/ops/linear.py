"""Matrix products."""

from typing import Any

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import (
    Call,
    check,
    check_broadcast,
    check_size,
    lowers,
    same_size,
    shown,
)
from tickwise.importers.onnx.values import shape_of
from tickwise.ir import Length, Size
from tickwise.ops.array import Array
from tickwise.ops.composites.attention.scores import Scores
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.composites.products import linear
from tickwise.ops.table import ATEN


def _factors(call: Call) -> list[Any]:
    return [x if isinstance(x, Scores) else call.array(i) for i, x in enumerate(call.inputs)]


def _typed(y: Any, like: Any) -> Any:
    return cast(y, like.dtype) if isinstance(y, Array) and isinstance(like, Array) else y


@lowers("MatMul")
def matmul(call: Call) -> Any:
    a, b = _factors(call)
    left, right = shape_of(a), shape_of(b)
    check(left and right, "multiplies a scalar")
    same_size(left[-1], right[-min(2, len(right))], "its factors")
    check_broadcast(left[:-2], right[:-2])
    check_size([*max(left[:-2], right[:-2], key=len), *left[-2:-1], *right[1:][-1:]])
    return _typed(ATEN["matmul"](a, b), a)


@lowers("Gemm")
def gemm(call: Call) -> Any:
    a, b = (call.array(index) for index in (0, 1))
    check(a.rank > 0 and b.rank == 2, f"multiplies {shown(a.shape)} by {shown(b.shape)}")
    a = a.move(-1, -2) if call["transA"] and a.rank > 1 else a
    b = b.move(0, 1) if call["transB"] else b
    same_size(a.shape[-1], b.shape[0], "its factors")
    if not call["beta"] or call[2] is None:
        y = linear.matmul(a, b)
        return _typed(y if call["alpha"] == 1 else y * call["alpha"], a)
    bias = call.array(2)
    check(bias.rank <= a.rank, f"has a bias of shape {shown(bias.shape)}")
    check_broadcast(bias.shape, (*a.shape[:-1], b.shape[1]))
    return _typed(linear.addmm(bias, a, b, call["beta"], call["alpha"]), a)


@lowers("Einsum")
def einsum(call: Call) -> Any:
    factors, equation = _factors(call), call["equation"]
    shapes = [shape_of(x) for x in factors]
    problem = f"has an equation, {equation!r}, that does not fit its operands"
    check(equation.partition("->")[0].count(",") + 1 == len(shapes), problem)
    terms, result = linear.subscripts(equation, [len(shape) for shape in shapes])
    sizes: dict[str, Size] = {}
    for letters, shape in zip(terms, shapes, strict=True):
        check(len(letters) == len(shape), problem)
        for letter, size in zip(letters, shape, strict=True):
            known = sizes.setdefault(letter, size)
            if letter in result and 1 in (known, size):
                sizes[letter] = size if known == 1 else known
            elif known != size and 1 in (known, size):
                raise unsupported("broadcasts an axis that it sums over", "`Expand` it first")
            else:
                same_size(known, size, "its factors")
    check(len(set(result)) == len(result) and sizes.keys() >= set(result), problem)
    check_size([sizes[letter] for letter in result if not isinstance(sizes[letter], Length)])
    return _typed(ATEN["einsum"](equation, factors, None), factors[0])
