"""Walks a graph and lowers each node through the op table, collecting every blocker."""

import contextlib
import dataclasses
import math
from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx

from tickwise.errors import BadInput, Blocker, CaptureError, Error, Refusal
from tickwise.frontends.assembly import Assembly, Unknown, stand_in, unexpected
from tickwise.frontends.example import Example, TimeDims
from tickwise.frontends.onnx import arithmetic, functions, ops, places, reference
from tickwise.frontends.onnx.call import LOWERINGS, Call, check, check_size, schema_of, too_large
from tickwise.frontends.onnx.file import Invalid, file_error, is_standard, names_read
from tickwise.frontends.onnx.part import EXPORT_FIX, Part
from tickwise.frontends.onnx.slots import Origin, Slot, all_blockers, by_length, positional
from tickwise.frontends.onnx.values import (
    Parts,
    Positional,
    Sizes,
    computed_dtype,
    element_type,
    shape_of,
)
from tickwise.ir import Length, Tensor, length
from tickwise.ir.model import Model
from tickwise.ops.array import Array
from tickwise.ops.builder import Builder
from tickwise.ops.scans import FinalState
from tickwise.ops.shapes import FirstFrames

Scope = MutableMapping[str, Slot]

_MOST_NESTING = 32
_MOST_EXPANDED_NODES = 100_000
_REARRANGE = (
    "Concat Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)


class Walk:
    """Lowers a part of a file at once. `slots` then tells what became of each tensor."""

    def __init__(self, part: Part, example: Example, max_total: int | None) -> None:
        self.part, self.example, self.file = part, example, part.file
        self.assembly = Assembly(places.plain(self.file.path.name), Builder(max_total))
        self.slots: dict[str, Slot] = {}
        self.allowance = len(part.nodes) + _MOST_EXPANDED_NODES
        self.depth, self.tick = 0, 1
        with self.assembly.builder.active():
            names = [places.plain(name) for name in part.inputs]
            arrays = self.assembly.add_inputs(names, example, computed_dtype)
            needed = {*part.outputs, *(name for node in part.nodes for name in names_read(node))}
            stored = self.file.proto.graph.initializer
            try:
                self.slots.update(self.constants(x for x in stored if x.name in needed))
            except Invalid as cause:
                raise file_error(self.file.path, f"it {cause}") from cause
            self.slots.update(zip(part.inputs, (Slot(x, True) for x in arrays), strict=True))
            self.run(part.nodes, self.slots, self.file.opset or 0)
            self.outputs = self.streamed_outputs()

    @classmethod
    def of(cls, part: Part, example: Any, time_dim: TimeDims, max_length: int | None) -> "Walk":
        part = part.taking(example)
        checked = part.example(example, time_dim)
        return cls(part, checked, max_length and max_length // checked.rates[0])

    def model(self) -> Model:
        return self.assembly.model(tuple if len(self.outputs) > 1 else None)

    def constants(self, tensors: Iterable[onnx.TensorProto]) -> dict[str, Slot]:
        return {tensor.name: Slot(self.file.array(tensor)) for tensor in tensors}

    def streamed_outputs(self) -> list[str]:
        """A stream carries its recurrent state itself, so it leaves out the file's copies."""
        part, assembly = self.part, self.assembly
        kept = [y for y in part.outputs if part.chose_outputs or not self.slots[y].is_final_state]
        settled = {name: _settled(self.slots[name]) for name in kept or part.outputs}
        assembly.blockers += all_blockers(slot.blockers for slot in settled.values())
        for name, slot in settled.items():
            try:
                assembly.add_output(slot.value, places.plain(name))
            except Refusal as refusal:
                assembly.blockers.append(Blocker(assembly.name, f"output `{name}`", refusal))
        return list(settled)

    def run(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: Scope,
        opset: int,
        within: onnx.NodeProto | None = None,
    ) -> None:
        """`within` is the node of the file that stands for all of these in errors."""
        for node in nodes:
            place = node if within is None else within
            try:
                results = self.visit(node, scope, opset, place)
            except Invalid as cause:
                where = f"node `{places.label(place)}` ({places.plain(place.op_type)})"
                raise BadInput(
                    f"{where} of {self.file.path.name} {cause}. Fix: check the example's shape; "
                    "if that is right, the file is damaged."
                ) from cause
            scope.update((name, y) for name, y in zip(node.output, results, strict=False) if name)

    def visit(
        self, node: onnx.NodeProto, scope: Scope, opset: int, place: onnx.NodeProto
    ) -> list[Slot]:
        self.allowance -= 1
        check(self.allowance >= 0 and self.depth <= _MOST_NESTING, "expands without end")
        self.assembly.builder.source = places.module_path(place)
        inputs = [_looked_up(scope, name) if name else None for name in node.input]
        if (function := functions.local(self.file, node)) is not None:
            return self.inline(function, node, inputs, opset, place)
        if not is_standard(node.domain) or schema_of(node.op_type, opset) is None:
            return _refused(node, inputs, places.blocker(place, ops.missing(node, None)))
        given = [slot for slot in inputs if slot is not None]
        call = Call.of(node, opset, [slot and slot.value for slot in inputs], self.file)
        if call.op == "Identity":
            return given
        if call.op == "If":
            return self.branch(call, _settled(given[0]), scope, place)
        if call.op == "CastLike" and not isinstance(call[1], Unknown):
            return self.visit(functions.as_cast(node, element_type(call[1])), scope, opset, place)
        if not _is_constant(call) and call.op not in LOWERINGS and not call.has(Unknown):
            with contextlib.suppress(Refusal):  # an operand's shape may not be known
                if not ops.spans_time(call) and (function := reference.definition(call)):
                    return self.inline(function, node, inputs, opset, place)
        return self.lower(call, inputs, place)

    def inline(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Slot | None],
        opset: int,
        place: onnx.NodeProto,
    ) -> list[Slot]:
        scope = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        own = next((o.version for o in function.opset_import if is_standard(o.domain)), opset)
        check(len(node.output) <= len(function.output), f"has {len(node.output)} outputs")
        wanted = [
            name * bool(used) for name, used in zip(function.output, node.output, strict=False)
        ]
        return self.nested(functions.body(function, node), scope, own, place, wanted)

    def nested(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: Scope,
        opset: int,
        place: onnx.NodeProto | None,
        outputs: Sequence[str],
    ) -> list[Slot]:
        self.depth += 1
        self.run(nodes, scope, opset, place)
        self.depth -= 1
        return [_looked_up(scope, name) if name else Slot(Unknown()) for name in outputs]

    def branch(
        self, call: Call, condition: Slot, scope: Scope, place: onnx.NodeProto
    ) -> list[Slot]:
        if condition.blockers:
            return _refused(call.node, [condition])
        try:
            taken = self.decide(condition.value)
        except Refusal as refusal:
            return _refused(call.node, [condition], places.blocker(place, refusal))
        graph = call["then_branch" if taken else "else_branch"]
        check(len(graph.output) == len(call.node.output), "has a branch with other outputs")
        inner = ChainMap(self.constants(graph.initializer), scope)
        within = None if place is call.node else place
        return self.nested(graph.node, inner, call.opset, within, [y.name for y in graph.output])

    def decide(self, condition: Any) -> bool:
        if not isinstance(condition, np.ndarray | Sizes):
            raise Refusal(CaptureError, "branches on the data", "use `Where` instead of `If`")
        check(math.prod(condition.shape) == 1, "needs a single condition")
        if isinstance(condition, np.ndarray):
            return bool(condition.item())
        taken = arithmetic.decided(condition.tops.item())
        if taken != condition.at(self.example.total).item():
            raise arithmetic.branches_on_length()
        return taken

    def lower(self, call: Call, inputs: Sequence[Slot | None], place: onnx.NodeProto) -> list[Slot]:
        given = [slot for slot in inputs if slot is not None]
        reads_data = ops.is_random(call) or any(slot.reads_data for slot in given)
        reads_data &= call.op not in ops.READ_ONLY_SHAPES
        blockers = all_blockers(slot.blockers for slot in given)
        pending = next((slot.pending for slot in given if slot.pending), None)
        by_position = not (reads_data or blockers) and call.op not in ops.READ_ONLY_SHAPES
        by_position &= reference.can_fold(call.op) and not _is_constant(call)
        if pending and by_position:
            return _positional(call, inputs, pending)
        if pending and not ops.takes_pending(call) and not call.has(Unknown):
            inputs = [slot and _settled(slot, bool(blockers)) for slot in inputs]
            values = [slot and slot.value for slot in inputs]
            return self.lower(Call.of(call.node, call.opset, values, self.file), inputs, place)
        call = dataclasses.replace(call, by_length=lambda index: by_length(inputs[index]))
        results = self.results(call, bool(blockers))
        if by_position and isinstance(results[0], Refusal):
            return _positional(call, inputs, places.blocker(place, results[0]))
        final = call.op in _REARRANGE and reads_data
        final &= all(slot.is_final_state for slot in given if slot.reads_data)
        slots = []
        for index, y in enumerate(results):
            slot = Slot(y, reads_data, blockers, None, final, Origin(call, tuple(inputs), index))
            if call.op in ops.READ_ONLY_SHAPES and isinstance(y, np.ndarray | Sizes):
                slot = Slot(y)
            elif isinstance(y, FirstFrames):
                slot = dataclasses.replace(slot, pending=places.blocker(place, _cropped(y)))
            elif isinstance(y, Refusal):
                own = (*blockers, places.blocker(place, y))
                is_final = isinstance(y, FinalState)
                # After a frozen length, ONNX's rules give shapes that only mislead.
                value = Unknown() if y.kind is CaptureError else _stand_in(call, index)
                slot = Slot(value, reads_data, own, None, is_final)
            elif isinstance(y, Unknown):
                slot = Slot(_stand_in(call, index), reads_data, blockers)
            slots.append(slot)
        return slots

    def results(self, call: Call, after_blocker: bool) -> list[Any]:
        """For each output its value, its refusal, or `Unknown` where an earlier one is to blame."""
        count, first_new = len(call.node.output), len(self.assembly.builder.nodes)
        try:
            results = _evaluate(call)
            results = results if isinstance(results, list) else [results]
            self.check_growth(first_new)
        except Refusal as refusal:
            return [refusal] * count
        except Error:
            raise
        except Exception as cause:
            if after_blocker:  # a stand-in is only a guess
                return [Unknown()] * count
            if isinstance(cause, Invalid):
                raise
            return [unexpected(call.op, cause)] * count
        return [*results, *[ops.extra_output(call)] * count][:count]

    def check_growth(self, first_new: int) -> None:
        """Refuses steps and histories that no machine could hold."""
        for node in self.assembly.builder.nodes[first_new:]:
            for y in node.outputs:
                rate = length.rate(y.frames or 0)
                tick = math.lcm(self.tick, rate.denominator)
                check_size([int(tick * rate), *y.frame])
                if isinstance(y.frames, Length) and max(tick, abs(y.frames.constant)) > 1 << 22:
                    raise too_large(f"a sequence of {y.frames} frames for T")
                self.tick = tick
            if "window" in node.attrs:
                window = node.attrs["window"]
                timed = "axis" not in node.attrs
                check_size([(window.span + abs(window.start)) * timed, *node.inputs[0].frame])


def _is_constant(call: Call) -> bool:
    values = [x for value in call.inputs for x in (value if isinstance(value, Parts) else [value])]
    return reference.can_fold(call.op) and all(isinstance(x, np.ndarray | None) for x in values)


def _evaluate(call: Call) -> Any:
    if ops.is_random(call):
        raise ops.missing(call.node, call)
    if call.op == "Constant":
        return LOWERINGS[call.op](call)
    if _is_constant(call):
        return reference.fold(call)
    if call.op not in LOWERINGS:
        if call.has(Unknown) and reference.has_definition(call):
            return [Unknown()] * len(call.node.output)
        raise ops.missing(call.node, call)
    if call.has(Unknown):
        return [Unknown()] * len(call.node.output)
    on_sizes = call.has(Sizes) and all(
        isinstance(x, np.ndarray | Sizes | None) for x in call.inputs
    )
    if on_sizes and (result := arithmetic.compute(call)) is not None:
        return result
    return ops.lower(call)


def _looked_up(scope: Scope, name: str) -> Slot:
    check(name in scope, f"reads a tensor `{name}` that nothing makes")
    return scope[name]


def _refused(node: onnx.NodeProto, inputs: Sequence[Slot | None], *own: Blocker) -> list[Slot]:
    blockers = all_blockers([*(_settled(slot).blockers for slot in inputs if slot), own])
    return [Slot(Unknown(), True, blockers)] * len(node.output)


def _positional(call: Call, inputs: Sequence[Slot | None], pending: Blocker) -> list[Slot]:
    origins = [Origin(call, tuple(inputs), index) for index in range(len(call.node.output))]
    return [Slot(positional(origin), pending=pending, origin=origin) for origin in origins]


def _settled(slot: Slot, after_blocker: bool = False) -> Slot:
    """A value that was held back, for a use in which it cannot stream after all."""
    if slot.pending is None:
        return slot
    try:
        value: Any = stand_in(shape_of(slot.value), element_type(slot.value))
    except (Refusal, Invalid):
        value = Unknown()
    if after_blocker and isinstance(slot.value, Positional) and isinstance(value, Unknown):
        return Slot(value)  # a mask, which the scores could have used but for that blocker
    return Slot(value, slot.reads_data, (*slot.blockers, slot.pending))


def _stand_in(call: Call, output: int) -> Any:
    try:
        found = reference.result_types(call)[output]
        if found is not None:
            check_size(found[0])
            if isinstance(x := call[0], Array) and (list(x.shape), x.dtype) == found:
                # It keeps the layout, in which time may be merged with other axes.
                return Array(Tensor(x.tensor.frames, x.tensor.frame, x.dtype), x.axes)
            return stand_in(found[0], computed_dtype(found[1]))
    except Exception:  # an operand that has no shape, or one that ONNX's rules reject
        pass
    return Unknown()


def _cropped(head: FirstFrames) -> Refusal:
    if head.count < 2:
        return head
    return Refusal(
        CaptureError,
        f"keeps only the first {head.count} frames, whatever the length",
        f"return every frame; if the exporter froze the length, {EXPORT_FIX}",
    )
