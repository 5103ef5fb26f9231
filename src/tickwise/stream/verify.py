"""Whether an offline graph makes sense. Back ends trust a graph, so one from a file passes here.

Each primitive has a rule, which takes the node's output, inputs and attributes. A pointwise op
needs none of its own. An op without a rule can be neither saved nor loaded.
"""

import inspect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir import BOOL, FLOAT, INDEX, TIME, Graph, Kind, Length, Node, Tensor, Window, length
from tickwise.ops import primitives
from tickwise.ops.composites.elementwise.pointwise import CAST, WHERE
from tickwise.ops.table import PRIMITIVES, Role, role_of
from tickwise.stream import limits

RULES: dict[str, Callable[..., None]] = {}


def verify(graph: Graph) -> None:
    """Raises `BadInput`, or `Unsupported` for a graph past the limits."""
    limits.check_graph(graph)
    _verify_nodes(graph)
    streamed = [x.frames for x in graph.inputs if x.frames is not None]
    _need(bool(streamed and graph.outputs), "a model needs a streamed input and an output")
    for frames in streamed:
        _need(frames == TIME * int(length.rate(frames)), "an input's length is no multiple of T")
    _need(all(y.frames is not None for y in graph.outputs), "an output has no time axis")


def _need(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BadInput(otherwise)


def _verify_nodes(graph: Graph) -> None:
    known: set[Tensor] = set()

    def define(tensors: Sequence[Tensor]) -> None:
        for y in tensors:
            _need(y.kind is Kind.INTERMEDIATE and y not in known, "a tensor is written twice")
            _need(y.frames is None or length.rate(y.frames) > 0, "a time axis does not grow")
            _need(all(size > 0 for size in y.frame), "a tensor is empty")
            known.add(y)

    def use(tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            _need(x in known or x.kind is Kind.CONSTANT, "a tensor is read before it is written")
            _need(all(x.frame), "a constant is empty")

    define(graph.inputs)
    for node in graph.nodes:
        try:
            use(node.inputs)
            define(node.outputs)
            _verify_node(node)
        except BadInput as cause:
            raise BadInput(f"{node.op!r:.40} in {node.source!r:.80}: {cause}") from None
    use(graph.outputs)


def _verify_node(node: Node) -> None:
    is_pointwise = node.op in PRIMITIVES and role_of(node.op) is Role.POINTWISE
    is_known = (is_pointwise and PRIMITIVES[node.op].streams) or node.op in RULES
    _need(is_known, "no such op; a later tickwise may have it")
    is_scan = node.op == primitives.SCAN
    _need(len(node.outputs) == 1 or (is_scan and bool(node.outputs)), "it needs one output")
    if is_pointwise:
        _need(not node.attrs, "it takes no attributes")
        _pointwise(node.op, node.output, node.inputs)
    else:
        rule, first = RULES[node.op], node.outputs if is_scan else node.output
        try:
            inspect.signature(rule).bind(first, *node.inputs, **node.attrs)
        except TypeError:
            raise BadInput("it has the wrong operands or attributes") from None
        rule(first, *node.inputs, **node.attrs)
    if role_of(node.op) not in (Role.WINDOW, Role.UNFOLD, Role.SOURCE):
        timed = [x.frames for x in node.inputs if x.frames is not None]
        _need(len(set(map(length.rate, timed))) < 2, "its operands differ in rate")
        _need(
            all(y.frames == (timed[0] if timed else None) for y in node.outputs),
            "its output is not as long as its operands",
        )


def _gives(y: Tensor, frame: Sequence[int], dtype: np.dtype[Any]) -> None:
    _need(
        (y.frame, y.dtype) == (tuple(frame), dtype),
        f"its output must be {dtype} {tuple(frame)}, not {y.dtype} {y.frame}",
    )


def _common_dtype(operands: Sequence[Tensor]) -> np.dtype[Any]:
    _need(len({x.dtype for x in operands}) == 1, "its operands must have one dtype")
    return operands[0].dtype


def _broadcast(operands: Sequence[Tensor]) -> list[int]:
    _need(len({len(x.frame) for x in operands}) == 1, "its operands must have one rank")
    sizes = list(zip(*(x.frame for x in operands), strict=True))
    _need(all(len({*each, 1}) < 3 for each in sizes), "its operands do not broadcast")
    return [max(each) for each in sizes]


def _are_ints(*values: Any) -> bool:
    return all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in values)


def _check_axes(rank: int, *axes: Any) -> None:
    _need(_are_ints(*axes) and all(1 <= axis <= rank for axis in axes), "an axis is out of range")


def _check_window(window: Any, dtype: np.dtype[Any]) -> None:
    _need(isinstance(window, Window), "it needs a window")
    _need(min(window.size, window.stride, window.dilation) > 0, "its window is empty")
    fill = window.fill
    if isinstance(fill, float):
        if dtype.kind == "f":
            fits = not math.isfinite(fill) or abs(fill) <= float(np.finfo(dtype).max)
        else:
            low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = low <= fill <= high
        _need(fits, f"it pads {dtype} with {fill}")
    else:
        _need(fill in (None, "reflect", "replicate"), "its padding is unknown")


def _pointwise(name: str, y: Tensor, operands: Sequence[Tensor]) -> None:
    op = PRIMITIVES[name]
    count = len({field for _, field, _, _ in string.Formatter().parse(op.c) if field}) or 1
    _need(len(operands) == count, f"it takes {count} operands")
    if name == WHERE:
        _need(operands[0].dtype == BOOL != operands[1].dtype, "it picks numbers by a bool")
    dtype = _common_dtype(operands[name == WHERE :])
    kinds = {"floats": "f", "bools": "b"}.get(op.takes, "fiub")
    _need(dtype.kind in kinds, f"it takes {op.takes}")
    _gives(y, _broadcast(operands), y.dtype if name == CAST else op.gives or dtype)


def _rule(op: str) -> Callable[[Callable[..., None]], None]:
    return lambda function: RULES.update({op: function})


@_rule(primitives.RESHAPE)
def _reshape(y: Tensor, x: Tensor, /) -> None:
    _need((y.frame_size, y.dtype) == (x.frame_size, x.dtype), "it must keep every element")


@_rule(primitives.TRANSPOSE)
def _transpose(y: Tensor, x: Tensor, /, *, order: Any) -> None:
    _need(isinstance(order, tuple) and _are_ints(*order), "its order must list axes")
    _need([*order[:1], *sorted(order[1:])] == [*range(len(x.frame) + 1)], "it must keep each axis")
    _gives(y, [x.frame[axis - 1] for axis in order[1:]], x.dtype)


@_rule(primitives.EXPAND)
def _expand(y: Tensor, x: Tensor, /) -> None:
    _gives(y, _broadcast([x, y]), x.dtype)


@_rule(primitives.SLIDE)
def _slide(y: Tensor, x: Tensor, /, *, axis: Any, window: Any) -> None:
    _check_axes(min(len(x.frame), len(y.frame)), axis)
    _check_window(window, x.dtype)
    count = y.frame[axis - 1]
    _need(window.start >= 0 and count <= window.count(x.frame[axis - 1]), "it reads past its input")
    _gives(y, (*x.frame[: axis - 1], count, window.size, *x.frame[axis:]), x.dtype)


@_rule(primitives.CONCAT)
def _concat(y: Tensor, /, *parts: Tensor, axis: Any) -> None:
    _check_axes(len(y.frame), axis)
    dtype, before, after = _common_dtype(parts), y.frame[: axis - 1], y.frame[axis:]
    for x in parts:
        fits = len(x.frame) == len(y.frame) and x.frame == (*before, x.frame[axis - 1], *after)
        _need(fits, "its parts differ on another axis")
    _gives(y, (*before, sum(x.frame[axis - 1] for x in parts), *after), dtype)


@_rule(primitives.DENSE)
def _dense(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, /, *, groups: Any) -> None:
    _need(weight.kind is bias.kind is Kind.CONSTANT, "its weights must be constant")
    _need(_common_dtype([x, weight, bias]) == FLOAT, "it takes float32")
    _need(len(weight.frame) > 1 and bias.frame == weight.frame[:1], "its bias does not fit")
    outputs, *taps, channels = weight.frame
    _need(_are_ints(groups) and groups > 0 and outputs % groups == 0, "its groups are uneven")
    depth = len(taps) + 1
    _need(x.frame[-depth:] == (*taps, channels * groups), "its weights do not fit its input")
    _gives(y, (*x.frame[:-depth], outputs), FLOAT)


@_rule(primitives.REDUCE)
def _reduce(y: Tensor, /, *factors: Tensor, how: Any, axes: Any) -> None:
    _need(len(factors) in (1, 2) and how in ("sum", "max", "min"), "it is no known reduction")
    _need(isinstance(axes, tuple) and bool(axes), "it needs axes")
    full = _broadcast(factors)
    _check_axes(len(full), *axes)
    _need([*axes] == sorted(set(axes)), "its axes must ascend")
    kept = [size for axis, size in enumerate(full, 1) if axis not in axes]
    _gives(y, kept, _common_dtype(factors))


@_rule(primitives.TAKE)
def _take(y: Tensor, table: Tensor, index: Tensor, /) -> None:
    _need(bool(table.frame) and index.dtype.kind in "iu", "it takes a table and integers")
    _gives(y, (*index.frame, *table.frame[1:]), table.dtype)


@_rule(primitives.ATTEND)
def _attend(
    y: Tensor, query: Tensor, keys: Tensor, values: Tensor, first: Tensor, stop: Tensor, /
) -> None:
    _need(all(len(x.frame) == 3 and x.dtype == FLOAT for x in (query, keys, values)), "wrong ranks")
    _need(all(x.frame == () and x.dtype == INDEX for x in (first, stop)), "its range is no pair")
    heads, sharing, features = query.frame
    fits = keys.frame[1:] == (heads, features) and values.frame[:2] == keys.frame[:2]
    _need(fits, "its keys or values do not fit its queries")
    _gives(y, (heads, sharing, values.frame[2]), FLOAT)


@_rule(primitives.WINDOW)
def _window(y: Tensor, x: Tensor, /, *, window: Any) -> None:
    _check_window(window, x.dtype)
    _need(
        isinstance(x.frames, Length)
        and length.rate(y.frames or 0) * window.stride == x.frames.rate,
        "its stride does not fit the rates",
    )
    _gives(y, x.frame if window.size == 1 else (window.size, *x.frame), x.dtype)


@_rule(primitives.UNFOLD)
def _unfold(y: Tensor, x: Tensor, /) -> None:
    fits = x.frames is not None and bool(x.frame) and y.frames == x.frames * x.frame[0]
    _need(fits, "its output has the wrong length")
    _gives(y, x.frame[1:], x.dtype)


@_rule(primitives.POSITION)
def _position(y: Tensor, /) -> None:
    _need(y.frames is not None, "its output needs a time axis")
    _gives(y, (), INDEX)


@_rule(primitives.REPEAT)
def _repeat(y: Tensor, x: Tensor, /) -> None:
    _need(x.frames is None and y.frames is not None, "it must add a time axis")
    _gives(y, x.frame, x.dtype)


@_rule(primitives.SCAN)
def _scan(ys: Sequence[Tensor], /, *operands: Tensor, body: Any, axis: Any, reverse: Any) -> None:
    _need(isinstance(body, Graph) and isinstance(reverse, bool), "it needs a body and a direction")
    _need(_are_ints(axis) and axis in (0, 1), "it runs along time or axis 1")
    _need(len(operands) > len(ys), "it needs a sequence")
    sequences, carries = operands[: -len(ys)], operands[-len(ys) :]
    steps = sequences[0].frame[:axis]
    _need(len(steps) == axis and all(x.frame[:axis] == steps for x in sequences), "uneven steps")
    if axis == 0:
        timed = [x.frames is not None for x in operands]
        _need(timed == [True] * len(sequences) + [False] * len(ys), "only sequences have time")
        _need(not reverse, "it cannot run against time")
    items = [(x.frame[axis:], x.dtype) for x in sequences]
    carried = [(x.frame, x.dtype) for x in carries]
    inside = [*body.inputs, *(y for node in body.nodes for y in node.outputs)]
    _need(
        [(x.frame, x.dtype) for x in body.inputs] == items + carried
        and [(y.frame, y.dtype) for y in body.outputs] == carried
        and all(x.frames is None for x in inside),
        "its body does not fit its operands",
    )
    _need(all(node.op != primitives.SCAN for node in body.nodes), "scans do not nest")
    _verify_nodes(body)
    for y, (frame, dtype) in zip(ys, carried, strict=True):
        _gives(y, (*steps, *frame), dtype)
