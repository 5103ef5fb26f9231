"""Whether two traces are one computation, by their graphs. It never looks at data.

Each node becomes a term: its op and its operands' terms. Ops that change nothing at the lengths in
question give no new term, so a pad of 0 frames is no difference.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tickwise.importers.torch.aten import named_arguments, op_name
from tickwise.importers.torch.capture import Capture
from tickwise.importers.torch.positional import data_inputs
from tickwise.importers.torch.symbols import on_arrays
from tickwise.torch_private import expression, schema

_RESHAPES = """alias clone contiguous detach expand expand_as flatten lift_fresh_copy reshape
    reshape_as squeeze to type_as unflatten unsqueeze view view_as _to_copy _unsafe_view""".split()
_PADS = ("pad", "constant_pad_nd", "reflection_pad1d", "replication_pad1d")
_FOLDED_TOTAL = 64  # at one length up to this, what reads no data is compared by its value


@dataclass(frozen=True)
class Varying:
    """A size, by its value at each length."""

    values: bytes

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.values)


def _size(values: Any) -> Any:
    values = np.asarray(values, float)
    return int(values.flat[0]) if not np.ptp(values) else Varying(values.tobytes())


def _values(size: Any) -> Any:
    return size.array if isinstance(size, Varying) else size


@dataclass(frozen=True, eq=False)
class Term:
    """There is one for each computation, so identity tells equality."""

    op: Any
    operands: tuple[Any, ...]
    shape: tuple[Any, ...] = ()
    dtype: Any = None
    value: torch.Tensor | None = None

    @property
    def name(self) -> str:
        return op_name(self.op)


class _Terms:
    def __init__(self, totals: np.ndarray) -> None:
        self.totals = totals
        self._known: dict[Hashable, Term] = {}

    def term(self, op: Any, operands: Sequence[Any], shape: Any = (), dtype: Any = None) -> Term:
        key = op, tuple(operands), dtype
        return self._known.setdefault(key, Term(op, tuple(operands), tuple(shape), dtype))

    def constant(self, x: torch.Tensor) -> Term:
        flat = x.detach().resolve_conj().cpu().flatten().contiguous()
        key = tuple(x.shape), x.dtype, flat.view(torch.uint8).numpy().tobytes()
        return self._known.setdefault(key, Term("constant", (), tuple(x.shape), x.dtype, x))

    def results(self, traced: Capture) -> list[Any]:
        found: dict[Node, Any] = {}
        is_folding = len(self.totals) == 1 and self.totals[0] <= _FOLDED_TOTAL

        def sized(size: Any) -> Any:
            if not isinstance(size, torch.SymInt):
                return size
            return _size(on_arrays(expression(size), traced.symbols, self.totals))

        def hashable(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(hashable, value))
            return found[value] if isinstance(value, Node) else value

        for node in traced.needed:
            example = node.meta.get("val")
            shape = tuple(map(sized, getattr(example, "shape", ())))
            dtype = getattr(example, "dtype", None)
            if traced.is_size(node):
                found[node] = sized(example)
            elif node in traced.user_inputs:
                found[node] = self.term("input", [traced.user_inputs.index(node)], shape, dtype)
            elif node.name in traced.weights:
                name, value = traced.weights[node.name]
                is_stored = name in traced.exported.state_dict and value.numel() > 1
                found[node] = (
                    self.term("weight", [name], shape, dtype) if is_stored else self.constant(value)
                )
            elif is_folding and (value := _folded(node, found)) is not None:
                found[node] = self.constant(value) if torch.is_tensor(value) else value
            else:
                given = [*node.args, *node.kwargs.items()]
                if schema(node.target) is not None:
                    given = [*named_arguments(node.target, node.args, node.kwargs).values()]
                op = node.target if node.op == "call_function" else node  # a body is never equal
                found[node] = self.simplest(op, hashable(given), shape, dtype)
        return [found[y] if isinstance(y, Node) else y for y in traced.user_results]

    def simplest(self, op: Any, operands: tuple[Any, ...], shape: Any, dtype: Any) -> Term:
        name, x = op_name(op), operands[0] if operands else None
        if name in ("cat", "concat", "concatenate"):
            parts = [part for part in operands[0] if 0 not in part.shape]
            whole = self.joined(parts, operands[1] % len(shape)) if parts else None
            if whole is not None and whole.dtype == dtype:
                return whole
            return self.term("cat", [tuple(parts), operands[1] % len(shape)], shape, dtype)
        if not isinstance(x, Term) or x.dtype != dtype:
            return self.term(op, operands, shape, dtype)
        if name in _RESHAPES and np.all(_count(shape) == _count(x.shape)):
            x = x.operands[0] if x.op == "reshape" else x
            return x if x.shape == shape else self.term("reshape", [x, shape], shape, dtype)
        if name in _PADS and not any(operands[1]):
            return x
        if name == "narrow":
            _, axis, start, count = operands
            name, operands = "slice", (x, axis, start, _size(_values(start) + _values(count)), 1)
        if name == "slice" and operands[4] == 1:
            return self.sliced(x, operands[1] % len(shape), *operands[2:4])
        if name in ("add", "sub", "masked_fill") and shape == x.shape and _is_zero(operands[1]):
            return x
        if name == "scaled_dot_product_attention" and operands[1].shape[-2] == 1:
            mask = operands[3]  # the only key gets all the weight, unless it is hidden
            if mask is None or (_is_true if mask.dtype == torch.bool else _is_zero)(mask):
                operands = (*operands[:3], None, operands[4], False, *operands[6:])
        return self.term(op, operands, shape, dtype)

    def sliced(self, x: Term, axis: int, start: Any, stop: Any) -> Term:
        size = _values(x.shape[axis])
        ends = _values(start or 0), size if stop is None else _values(stop)
        start, stop = (_size(np.clip(n + size * (n < 0), 0, size)) for n in ends)
        if start == 0 and stop == x.shape[axis]:
            return x
        count = _size(np.maximum(_values(stop) - _values(start), 0))
        return self.term("slice", [x, axis, start, stop], _with(x.shape, axis, count), x.dtype)

    def joined(self, parts: Sequence[Term], axis: int) -> Term | None:
        """The whole, if each part is the same computation on the next block of frames."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if any(part.op != first.op or part.dtype != first.dtype for part in parts):
            return None
        shape = _with(first.shape, axis, _size(sum(_values(part.shape[axis]) for part in parts)))
        columns = [*zip(*(part.operands for part in parts), strict=True)]
        if first.op == "slice":
            sources, axes, starts, stops = columns
            is_row = len(set(sources)) == 1 and set(axes) == {axis} and starts[1:] == stops[:-1]
            return self.sliced(sources[0], axis, starts[0], stops[-1]) if is_row else None
        if first.op is operator.getitem and set(columns[1]) == {0}:
            whole = self.recurrence(columns[0], axis)
            return whole and self.term(first.op, [whole, 0], shape, first.dtype)
        operands = []
        for column in columns:
            inner = _inner_axis(first, column[0], axis)
            if len(set(column)) == 1 and inner is None:
                operands.append(column[0])
            elif inner is not None and (whole := self.joined(column, inner)) is not None:
                operands.append(whole)
            else:
                return None
        is_joined = operands != [*first.operands]
        return self.simplest(first.op, tuple(operands), shape, first.dtype) if is_joined else None

    def recurrence(self, calls: Sequence[Term], axis: int) -> Term | None:
        """One call on all blocks, if each starts from the state in which the last one ended."""
        if any(call.name != "recurrent" for call in calls):
            return None
        kind, _, initial, *options = calls[0].operands
        *_, is_bidirectional, batch_first = options
        for before, call in itertools.pairwise(calls):
            states = [(state.op, *state.operands) for state in call.operands[2]]
            ended = [(operator.getitem, before, 1 + at) for at in range(len(initial))]
            if states != ended or (call.operands[0], *call.operands[3:]) != (kind, *options):
                return None
        x = self.joined([call.operands[1] for call in calls], axis)
        if x is None or is_bidirectional or axis != batch_first:
            return None
        return self.term(calls[0].op, [kind, x, initial, *options])


def _inner_axis(result: Term, operand: Any, axis: int) -> int | None:
    """The axis of an operand whose blocks give the blocks of the result, one by one."""
    if not isinstance(operand, Term):
        return None
    rank, is_first = len(result.shape), operand is result.operands[0]
    if torch.Tag.pointwise in getattr(result.op, "tags", ()):
        inner = axis - rank + len(operand.shape)
        return inner if inner >= 0 and operand.shape[inner] != 1 else None
    if result.name == "transpose" and is_first:
        a, b = (each % rank for each in result.operands[1:])
        return int({a: b, b: a}.get(axis, axis))
    if result.name == "permute" and is_first:
        return int(result.operands[1][axis] % rank)
    return axis if result.name == "linear" and is_first and axis < rank - 1 else None


def _folded(node: Node, found: dict[Node, Any]) -> Any:
    """The value of a node that reads neither data nor a weight; else None."""
    reads = [found[source] for source in data_inputs(node)]
    is_known = all(not isinstance(x, Term) or x.value is not None for x in reads)
    if not is_known or node.op != "call_function" or "rand" in op_name(node.target):
        return None

    def value(source: Node) -> Any:
        x = found[source]
        if not isinstance(x, Term):
            return x
        device = source.meta["val"].device
        return torch.empty(x.shape, dtype=x.dtype, device=device) if x.value is None else x.value

    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    return result if torch.is_tensor(result) or isinstance(result, int | float) else None


def _with(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _count(shape: Sequence[Any]) -> Any:
    count = 1.0
    for size in shape:
        count = count * _values(size)
    return count


def _is_zero(x: Any) -> bool:
    return isinstance(x, Term) and x.value is not None and not x.value.any()


def _is_true(x: Term) -> bool:
    return x.value is not None and bool(x.value.all())


def compute_the_same(valid: Capture, other: Capture, totals: np.ndarray) -> bool:
    """At these lengths, for any data. The guards of `valid` hold there, so its shapes are right."""
    terms = _Terms(totals)
    try:
        ours, theirs = terms.results(valid), terms.results(other)
    except (KeyError, RuntimeError, IndexError):  # an unknown size, or an op that fails there
        return False
    structures = (traced.exported.call_spec.out_spec for traced in (valid, other))
    return ours == theirs and operator.eq(*structures)
