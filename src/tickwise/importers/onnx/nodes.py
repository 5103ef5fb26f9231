"""Lowers one node. What cannot stream becomes a blocker, and a stand-in for the nodes after it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tickwise.errors import Blocker, CaptureError, Refusal, unsupported
from tickwise.importers.assembly import Unknown, stand_in, unexpected
from tickwise.importers.onnx import arithmetic, ops, places, positional, reference
from tickwise.importers.onnx.call import LOWERINGS, Call, check_size
from tickwise.importers.onnx.file import Invalid
from tickwise.importers.onnx.part import EXPORT_FIX
from tickwise.importers.onnx.slots import Origin, Slot, all_blockers
from tickwise.importers.onnx.values import (
    Parts,
    Positional,
    Sizes,
    computed_dtype,
    element_type,
    shape_of,
)
from tickwise.ir import Node, Tensor, length
from tickwise.ops.array import Array
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.composites.indexing.shapes import FirstFrames
from tickwise.ops.composites.scans import FinalState
from tickwise.ops.primitives.time import TimeWindow

_REARRANGE = (
    "Concat Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)


def lower(call: Call, inputs: Sequence[Slot | None], place: onnx.NodeProto) -> list[Slot]:
    """`place` is the node of the file that errors name."""
    given = [slot for slot in inputs if slot is not None]
    reads_values = call.op not in ops.READ_ONLY_SHAPES
    reads_data = reads_values and (ops.is_random(call) or any(slot.reads_data for slot in given))
    blockers = all_blockers(slot.blockers for slot in given)
    pending = next((slot.pending for slot in given if slot.pending), None)
    can_defer = reads_values and reference.can_fold(call.op) and not is_constant(call)
    can_defer &= not (reads_data or blockers)
    if pending and can_defer and positional.can_follow(call, inputs):
        return _positional(call, inputs, pending)
    if pending and not blockers and positional.meets_table(call, inputs):
        return _positional(call, inputs, places.blocker(place, two_time_axes()))
    if pending and not ops.takes_pending(call) and not call.has(Unknown):
        inputs = [slot and settled(slot, bool(blockers)) for slot in inputs]
        return lower(call.on([slot and slot.value for slot in inputs]), inputs, place)

    call = dataclasses.replace(call, by_length=lambda index: positional.by_length(inputs[index]))
    results = _results(call, bool(blockers))
    if can_defer and isinstance(results[0], Refusal):
        return _positional(call, inputs, places.blocker(place, results[0]))
    is_final = reads_data and call.op in _REARRANGE
    is_final &= all(slot.is_final_state for slot in given if slot.reads_data)

    def slot_of(index: int, y: Any) -> Slot:
        if not reads_values and isinstance(y, np.ndarray | Sizes):
            return Slot(y)  # right even if it is the shape of a stand-in
        if isinstance(y, FirstFrames):
            return Slot(y, reads_data, blockers, places.blocker(place, _cropped(y)))
        if isinstance(y, Refusal):
            # After a frozen length, ONNX's rules give shapes that only mislead.
            value = Unknown() if y.kind is CaptureError else _stand_in(call, index)
            own = (*blockers, places.blocker(place, y))
            return Slot(value, reads_data, own, None, isinstance(y, FinalState))
        if isinstance(y, Unknown):
            return Slot(_stand_in(call, index), reads_data, blockers)
        return Slot(y, reads_data, blockers, None, is_final, Origin(call, tuple(inputs), index))

    return [slot_of(index, y) for index, y in enumerate(results)]


def _results(call: Call, after_blocker: bool) -> list[Any]:
    """For each output its value, its refusal, or `Unknown` where an earlier one is to blame."""
    count, first_new = len(call.node.output), len(current().nodes)
    try:
        results = _evaluate(call)
        for node in current().nodes[first_new:]:
            _check_memory(node)
    except Refusal as refusal:
        return [refusal] * count
    except Exception as cause:
        if after_blocker:  # a stand-in is only a guess
            return [Unknown()] * count
        if isinstance(cause, reference.NotComputed):
            return [unsupported(str(cause), "compute it with the ops in docs/onnx.md")] * count
        if isinstance(cause, Invalid):
            raise
        return [unexpected(call.op, cause)] * count
    results = results if isinstance(results, list) else [results]
    return [*results, *[ops.extra_output(call)] * count][:count]


def _check_memory(node: Node) -> None:
    for y in node.outputs:
        check_size([math.ceil(length.rate(y.frames or 0)), *y.frame])
    if isinstance(node.op, TimeWindow):
        window, (x,) = node.op.window, node.inputs
        check_size([max(window.span, window.stride) + abs(window.start), *x.frame])


def is_constant(call: Call) -> bool:
    values = [x for value in call.inputs for x in (value if isinstance(value, Parts) else [value])]
    can_fold = reference.can_fold(call.op) and not ops.is_random(call)
    return can_fold and all(isinstance(x, np.ndarray | None) for x in values)


def _evaluate(call: Call) -> Any:
    if ops.is_random(call) and call.op not in LOWERINGS:
        raise ops.missing(call.node, call)
    if call.op in ("Constant", "SequenceEmpty"):
        return LOWERINGS[call.op](call)
    if is_constant(call):
        if call.op == "Dropout":
            ops.elementwise.check_not_training(call)
        try:
            return reference.fold(call)
        except reference.NotComputed:
            if call.op not in LOWERINGS:
                raise
            call = call.on(call.inputs)  # the lowering has read nothing yet
    if call.op not in LOWERINGS:
        if call.has(Unknown) and reference.has_definition(call):
            return [Unknown()] * len(call.node.output)
        raise ops.missing(call.node, call)
    if call.has(Unknown):
        return [Unknown()] * len(call.node.output)
    are_known = all(isinstance(x, np.ndarray | Sizes | None) for x in call.inputs)
    result = arithmetic.compute(call) if are_known and call.has(Sizes) else None
    result = ops.lower(call) if result is None else result
    call.refuse_unread()
    return result


def refused(node: onnx.NodeProto, inputs: Sequence[Slot | None], *own: Blocker) -> list[Slot]:
    blockers = all_blockers([*(settled(slot).blockers for slot in inputs if slot), own])
    return [Slot(Unknown(), True, blockers)] * len(node.output)


def _positional(call: Call, inputs: Sequence[Slot | None], pending: Blocker) -> list[Slot]:
    origins = [Origin(call, tuple(inputs), index) for index in range(len(call.node.output))]
    values = [positional.positional(origin) for origin in origins]
    if (mask := positional.padding_mask(call, values[0])) is not None:
        return [Slot(mask, origin=origins[0])]
    return [Slot(y, pending=pending, origin=at) for y, at in zip(values, origins, strict=True)]


def settled(slot: Slot, after_blocker: bool = False) -> Slot:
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
