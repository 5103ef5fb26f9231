"""Reads ATen ops on positions as formulas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tickwise.importers.torch.aten import as_array, fill_kind, op_name
from tickwise.ir import Length, Size, length
from tickwise.ops.positions import formula as f
from tickwise.ops.positions.formula import Formula, Index
from tickwise.ops.positions.terms import NoFormula, Term

_RESHAPES = """alias called_causal clone contiguous detach flatten lift_fresh_copy reshape
    reshape_as squeeze unflatten unsqueeze view view_as _unsafe_view""".split()
_NAMES = {
    **dict.fromkeys(["__and__", "bitwise_and", "logical_and"], "and"),
    **dict.fromkeys(["__or__", "bitwise_or", "logical_or"], "or"),
    **dict.fromkeys(["__invert__", "bitwise_not", "logical_not"], "not"),
    **dict.fromkeys(["maximum", "clamp_min"], "max"),
    **dict.fromkeys(["minimum", "clamp_max"], "min"),
    "true_divide": "div",
    "multiply": "mul",
    "absolute": "abs",
    "rsub": "sub",
    **{name: name for name in "add sub mul div neg abs floor_divide remainder max min".split()},
    **{name: name for name in "eq ne lt le gt ge floor ceil trunc round sqrt exp sin cos".split()},
    **{name: name for name in "log log2 log10 log1p tanh sigmoid".split()},
}


def of_constant(value: Any, dtype: Any = None) -> Formula:
    if isinstance(value, Formula):
        return value
    if not isinstance(value, torch.Tensor):
        own = np.int64 if isinstance(value, Length) else np.array(value).dtype
        return f.full((), value, dtype or own)
    return f.stored(as_array(value))


def _cast(x: Any, dtype: Any) -> Formula:
    return f.each("cast", np.asarray, [of_constant(x, dtype)], dtype)


def _pointwise(target: Any, given: dict[str, Any], dtype: Any) -> Formula:
    """Plain numbers and tensors without axes keep their form, which decides the dtype."""
    name, mode = op_name(target), given.get("rounding_mode")
    kinds = (Formula, torch.Tensor, int, float, Length)
    keys = [key for key, value in given.items() if isinstance(value, kinds) and key != "alpha"]
    moving = [
        key for key in keys if isinstance(given[key], Formula | Length) or np.ndim(given[key])
    ]

    def function(*values: np.ndarray) -> np.ndarray:
        arrays = dict(zip(keys, values, strict=True))
        own = given | {key: torch.from_numpy(arrays[key]) for key in moving}
        own = {key: x.cpu() if torch.is_tensor(x) else x for key, x in own.items()}
        first = own.pop(next(iter(own)))
        result = target.overloadpacket(first, **own)
        return np.broadcast_to(as_array(result), values[0].shape)

    operands = [of_constant(given[key]) for key in keys]
    is_plain = given.get("alpha", 1) == 1 and len(keys) < 3 and "decimals" not in given
    rule = _NAMES.get(name, "") * is_plain
    if name == "rsub":
        return f.each(rule, lambda *values: function(*values[::-1]), operands[::-1], dtype)
    if mode is not None:
        is_floor = mode == "floor" or f.is_never_negative(operands[0])
        rule = "floor_divide" * is_floor
    return f.each(rule, function, operands, dtype)


def _indexed(x: Formula, indices: Sequence[Any], shape: Sequence[Size]) -> Formula:
    """`x[indices]`, where the tensors among them are neighbours."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    first, count = axes[0], len(shape) - x.rank + len(axes)
    given = [of_constant(indices[axis]) for axis in axes]
    if axes != [*range(first, first + len(axes))] or any(y.dtype.kind != "i" for y in given):
        raise NoFormula

    def source(index: Index) -> list[Term]:
        picked = (y.broadcast_at(index[first : first + count]) for y in given)
        return [*index[:first], *picked, *index[first + count :]]

    return x.looked_up(shape, source)


def _start(start: Size | None, size: Size, total: int) -> Size:
    """Where a slice starts. Its sign is the example's; a guard of the trace holds it to that."""
    if length.value_at(start or 0, total) >= 0:
        return start or 0
    return length.maximum(size + (start or 0), 0)


def of_op(
    target: Any, given: dict[str, Any], shape: Sequence[Size], dtype: Any, total: int
) -> Formula:
    """`given` has the op's arguments by name. `total` is the example's T."""
    name = op_name(target)
    if (kind := fill_kind(name)) is not None or name == "scalar_tensor":
        value = {"zeros": 0, "empty": 0, "ones": 1}.get(kind or "")
        value = next(
            x for x in (value, *map(given.get, ("fill_value", "value", "s"))) if x is not None
        )
        return _cast(value, dtype).expand(shape)
    if name == "arange":
        return f.count_up(given.get("start", 0), given.get("step", 1), shape[0], dtype)
    first, *rest = given.values()
    if name in ("cat", "concat", "stack"):
        axis, parts = given["dim"] % len(shape), [_cast(part, dtype) for part in first]
        if name == "stack":
            parts = [part.reshape([*shape[:axis], 1, *shape[axis + 1 :]]) for part in parts]
        return f.joined(parts, axis)
    x = of_constant(first)
    match name, rest:
        case (_, _) if name in _RESHAPES:
            return x.reshape(shape)
        case ("to" | "_to_copy" | "type_as", _):
            return _cast(x, dtype)
        case ("expand" | "expand_as" | "broadcast_to", _):
            return x.expand(shape)
        case ("repeat" | "tile", _):
            return x.tile(shape)
        case ("permute", [order]):
            return x.permute(order)
        case ("t" | "numpy_T", _):
            return x.permute(range(x.rank)[::-1])
        case ("transpose" | "swapaxes" | "mT", _):
            order, (a, b) = [*range(x.rank)], rest or (-1, -2)
            order[a], order[b] = order[b], order[a]
            return x.permute(order)
        case ("slice", [axis, start, _, step]):
            return x.slice(axis, _start(start, x.shape[axis], total), step, shape[axis])
        case ("narrow", [axis, start, _]):
            return x.slice(axis, _start(start, x.shape[axis], total), 1, shape[axis])
        case ("select", [axis, at]):
            return x.slice(axis, _start(at, x.shape[axis], total), 1, 1).reshape(shape)
        case ("flip", [axes]):
            for axis in axes:
                x = x.slice(axis, x.shape[axis] - 1, -1, x.shape[axis])
            return x
        case ("pad", [sides, "constant", value]) | ("constant_pad_nd", [sides, value]):
            for at in range(0, len(sides), 2):
                x = f.padded(x, -1 - at // 2, sides[at], sides[at + 1], value or 0)
            return x
        case ("tril" | "triu", [diagonal]):
            return x.triangle(diagonal, name == "triu")
        case ("diff", [1, axis, before, None]):
            x = f.joined([of_constant(y) for y in (before, x) if y is not None], axis)
            later, earlier = (x.slice(axis, start, 1, shape[axis]) for start in (1, 0))
            return f.each("sub", np.subtract, [later, earlier], dtype)
        case ("sum" | "cumsum" | "all" | "any", [int(axis) | [int(axis)], *_]):
            return _cast(x.reduced(name, axis), dtype).reshape(shape)
        case ("index", [indices]):
            return _indexed(x, indices, shape)
        case ("index_select", [axis, indices]):
            return _indexed(x, [None] * (axis % x.rank) + [indices], shape)
        case ("embedding", [indices, *_]):
            return _indexed(x, [indices], shape)
        case ("gather", [axis, indices, _]):
            at, picks = axis % x.rank, of_constant(indices).at
            return x.looked_up(shape, lambda index: [*index[:at], picks(index), *index[at + 1 :]])
        case ("outer", [other]):
            return f.product(x.reshape([shape[0], 1]), of_constant(other).reshape([1, shape[1]]))
        case ("matmul" | "mm" | "bmm", [other]) if min(x.rank, len(other.shape)) > 1:
            return f.product(x, of_constant(other))
        case ("linear", [torch.Tensor(ndim=2) as weight, torch.Tensor() | None as bias]):
            y = f.product(x.reshape([1, *x.shape]), of_constant(weight.T)).reshape(shape)
            return y if bias is None else f.each("add", np.add, [y, of_constant(bias)], dtype)
        case ("where", [yes, no]):
            return f.each("where", None, [x, _cast(yes, dtype), _cast(no, dtype)], dtype)
        case ("masked_fill", [mask, value]):
            return f.each("where", None, [of_constant(mask), _cast(value, dtype), x], dtype)
        case ("clamp" | "clip", ends):
            return f.clamped(*(None if y is None else _cast(y, dtype) for y in (x, *ends)))
    is_pointwise = torch.Tag.pointwise in target.tags or (name in _NAMES and "dim" not in given)
    if is_pointwise and (name not in ("max", "min") or rest):
        return _pointwise(target, given, dtype)
    raise NoFormula
