"""Lowers `Scan` and `Loop`. One with a fixed count is unrolled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tickwise.errors import Blocker, CaptureError, Refusal, not_streamable, unsupported
from tickwise.importers.onnx import arithmetic
from tickwise.importers.onnx.call import Call, as_array, check, checked_axes, same_size
from tickwise.importers.onnx.slots import Slot
from tickwise.importers.onnx.values import Parts, Sizes, Stacked
from tickwise.ir import INDEX, Length, Size, length
from tickwise.ops.array import Array
from tickwise.ops.composites import loops
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.composites.indexing.gather import flip, positions
from tickwise.ops.composites.indexing.shapes import stack
from tickwise.ops.composites.scans import FinalState

_MOST_UNROLLED = 1024

# Walks nodes of the body, given its inputs, and returns the tensors of these names.
Run = Callable[[Sequence[onnx.NodeProto], Mapping[str, Slot], Sequence[str]], list[Slot]]


class Blocked(Exception):
    """The body has blockers of its own."""

    def __init__(self, blockers: Sequence[Blocker]) -> None:
        self.blockers = blockers


@dataclass(frozen=True)
class _Body:
    graph: onnx.GraphProto
    run: Run

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        slots = [Slot(x, isinstance(x, Array)) for x in inputs]
        names = [x.name for x in self.graph.input]
        check(len(names) == len(inputs), f"has a body with {len(names)} inputs")
        found = self.run(self.graph.node, dict(zip(names, slots, strict=True)), outputs)
        if blockers := [blocker for slot in found for blocker in slot.blockers]:
            raise Blocked(blockers)
        return [slot.value for slot in found]

    @property
    def outputs(self) -> list[str]:
        return [y.name for y in self.graph.output]

    def maker(self, name: str) -> tuple[str, list[str]]:
        """The op and operands that give this tensor; `("", [name])` if no node does."""
        nodes = {y: node for node in self.graph.node for y in node.output}
        for _ in range(len(nodes)):
            if name in nodes and nodes[name].op_type == "Identity" and nodes[name].input:
                name = nodes[name].input[0]
        return (nodes[name].op_type, [*nodes[name].input]) if name in nodes else ("", [name])

    def source(self, name: str) -> str:
        op, operands = self.maker(name)
        return name if op else operands[0]


def lower(call: Call, run: Run) -> list[Any]:
    body = _Body(call["body"], run)
    results = (_scan if call.op == "Scan" else _loop)(call, body)
    check(len(results) == len(call.node.output), "has a body with other outputs")
    return results


def _checked(firsts: Sequence[Any], new: Sequence[Any]) -> list[Array]:
    found = [*map(as_array, new)]
    pairs = zip(map(as_array, firsts), found, strict=True)
    if any((x.shape, x.dtype) != (y.shape, y.dtype) or x.time_axis is not None for x, y in pairs):
        raise unsupported(
            "carries a state that grows, or has the length of the input",
            "collect the results as scan outputs, or compile the PyTorch module itself",
        )
    return found


def _scan(call: Call, body: _Body) -> list[Any]:
    if call.opset < 9:
        raise unsupported("is a `Scan` of opset 8", "export the model with a later opset")
    count = len(call.inputs) - call["num_scan_inputs"]
    check(0 <= count < len(call.inputs) and count <= len(body.outputs), "has no fitting inputs")

    def each(kind: str, arrays: Sequence[Array]) -> Any:
        axes, ways = (
            call[f"scan_{kind}_{key}"] or [0] * len(arrays) for key in ("axes", "directions")
        )
        check(len(axes) == len(ways) == len(arrays), f"has wrong axes for its {kind}s")
        for x, axis, way in zip(arrays, axes, ways, strict=True):
            yield x, checked_axes([axis], x.rank)[0], [0] * bool(way)

    given = [*map(call.array, range(count, len(call.inputs)))]
    sequences = [flip(x.move(axis, 0), way) for x, axis, way in each("input", given)]
    for x in sequences:
        same_size(x.shape[0], sequences[0].shape[0], "its scanned inputs")
    _check_count(sequences[0].shape[0])

    def step(items: list[Any], carries: list[Any]) -> tuple[list[Any], list[Any]]:
        found = body([*carries, *items], body.outputs)
        return _checked(carries, found[:count]), [*map(as_array, found[count:])]

    firsts = _checked(call.inputs[:count], call.inputs[:count])
    lasts, outputs = loops.loop(step, sequences, firsts)
    return [*lasts, *(flip(y, way).move(0, axis) for y, axis, way in each("output", outputs))]


def _check_count(count: Size) -> None:
    if isinstance(count, int) and not 0 < count <= _MOST_UNROLLED:
        raise unsupported(
            f"repeats its body {count} times", f"let it follow time, or run 1 to {_MOST_UNROLLED}"
        )


def _ends_on_data() -> Refusal:
    return Refusal(
        CaptureError,
        "ends a loop on a condition that tickwise cannot foresee",
        "give the `Loop` a trip count from a shape, and a condition that is always true",
    )


def _number(value: Any) -> Size:
    if isinstance(value, Sizes) and value.bottom == 1 and value.tops.size == 1:
        size: Size = value.tops.item()
        return size
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biu":
        return int(value.item())
    raise _ends_on_data()


def _loop(call: Call, body: _Body) -> list[Any]:
    firsts, names = call.inputs[2:], [x.name for x in body.graph.input]
    check(len(names) == len(firsts) + 2 <= len(body.outputs) + 1, "has a body that does not fit")
    kept, counters = {}, {}
    for name, new, first in zip(names[2:], body.outputs[1:], firsts, strict=False):
        if body.source(new) == name:
            kept[name] = first
        elif _step_of(body, new, name) == 1 and isinstance(first, np.ndarray) and not first.ndim:
            counters[name] = first
    counts = [] if call[0] is None else [_number(call[0])]
    if call[1] is not None:
        if not arithmetic.decided(_number(call[1])):
            raise unsupported("has a loop that never runs", "remove it")
        starts = {names[0]: 0, **{name: _number(first) for name, first in counters.items()}}
        counts += _counts(body, body.outputs[0], names[1], starts, kept)
    if not counts:
        raise _ends_on_data()
    # An exporter writes "no limit" as the largest integer.
    timed = [count for count in counts if isinstance(count, Length)]
    if timed and any(isinstance(count, int) and count < 2**31 - 1 for count in counts):
        raise not_streamable("stops after a fixed number of frames", "loop over all of them")
    if not timed:
        return _unrolled(body, min(counts), list(firsts))  # type: ignore[type-var, arg-type]
    count = timed[0]
    for other in timed[1:]:
        count = length.minimum(count, other)  # type: ignore[assignment]
    count = length.maximum(count, 0)  # type: ignore[assignment]
    return _over_time(body, count, dict(zip(names[2:], firsts, strict=True)), kept, counters)


def _outer(body: _Body, name: str, kept: Mapping[str, Any]) -> Any:
    """The value of a tensor that is the same in every round, else None."""
    name = body.source(name)
    if name in kept or name in (x.name for x in body.graph.input):
        return kept.get(name)
    makers = [node for node in body.graph.node if name in node.output]
    is_fixed = all(node.op_type == "Constant" for node in makers)
    return body.run(makers, {}, [name])[0].value if is_fixed else None


def _step_of(body: _Body, name: str, start: str) -> int | None:
    """How much more this tensor is than that input."""
    op, operands = body.maker(name)
    if not op:
        return 0 if operands == [start] else None
    for x, other in (operands, operands[::-1]) if op == "Add" and len(operands) == 2 else ():
        step = _outer(body, other, {})
        if body.source(x) == start and isinstance(step, np.ndarray) and step.shape == ():
            return int(step) if step.dtype.kind == "i" else None
    return None


def _counts(
    body: _Body, name: str, given: str, starts: Mapping[str, Size], kept: Mapping[str, Any]
) -> list[Size]:
    """The numbers of rounds after which this condition may end the loop."""
    op, operands = body.maker(name)
    if op in ("And", "Cast") and (op == "And" or body.maker(operands[0])[0] in ("", "Constant")):
        return [n for each in operands for n in _counts(body, each, given, starts, kept)]
    if op == "Less" and len(operands) == 2:
        for counter, start in starts.items():
            if (ahead := _step_of(body, operands[0], counter)) is not None:
                return [_number(_outer(body, operands[1], kept)) - start - ahead + 1]
    if (op, operands) == ("", [given]) or _number(_outer(body, name, kept)) == 1:
        return []
    raise _ends_on_data()


def _unrolled(body: _Body, count: int, carries: list[Any]) -> list[Any]:
    _check_count(count)
    passes = []
    for number in range(count):
        found = body([np.array(number, INDEX), np.array(True), *carries], body.outputs[1:])
        carries = found[: len(carries)]
        passes.append([*map(as_array, found[len(carries) :])])
    return [*carries, *(stack(each, 0) for each in zip(*passes, strict=True))]


def _over_time(
    body: _Body,
    count: Length,
    firsts: Mapping[str, Any],
    kept: Mapping[str, Any],
    counters: Mapping[str, np.ndarray],
) -> list[Any]:
    nexts = dict(zip(firsts, body.outputs[1:], strict=False))
    lists = [name for name, x in firsts.items() if isinstance(x, Parts) and name not in kept]
    state = [name for name in firsts if name not in (*kept, *counters, *lists)]
    for name in lists:
        op, operands = body.maker(nexts[name])
        uses = sum(name in node.input for node in body.graph.node)
        if firsts[name] or (op, operands[0], len(operands), uses) != ("SequenceInsert", name, 2, 1):
            raise unsupported(
                "does more with a sequence in a loop than to append once to an empty one",
                "compile the PyTorch module itself",
            )
    wanted = [*(nexts[name] for name in (*state, *lists)), *body.outputs[1 + len(firsts) :]]

    def step(items: list[Any], carries: list[Any]) -> tuple[list[Any], list[Any]]:
        counted = {name: cast(items[0] + first, first.dtype) for name, first in counters.items()}
        given = {**firsts, **counted, **dict(zip(state, carries, strict=True))}
        found = body([items[0], np.array(True), *given.values()], wanted)
        outputs = (y[0] if isinstance(y, Parts) else y for y in found[len(state) :])
        return _checked(carries, found[: len(state)]), [*map(as_array, outputs)]

    starts = [firsts[name] for name in state]
    lasts, outputs = loops.loop(step, [positions(count)], _checked(starts, starts))
    ends = {**kept, **dict(zip(lists, map(Stacked, outputs), strict=False))}
    ends |= dict(zip(state, lasts, strict=True))
    return [*(ends.get(name, FinalState()) for name in firsts), *outputs[len(lists) :]]
