"""Walks a graph, into its branches and functions, and collects every blocker."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx

from tickwise.errors import BadInput, Blocker, CaptureError, Refusal
from tickwise.importers.assembly import Assembly, Unknown
from tickwise.importers.blocks import Blocks, Calls, one_block
from tickwise.importers.example import Example, TimeDims
from tickwise.importers.onnx import arithmetic, functions, ops, places, reference, repeats
from tickwise.importers.onnx.call import LOWERINGS, Call, check, schema_of
from tickwise.importers.onnx.file import (
    Invalid,
    Stored,
    file_error,
    is_standard,
    names_read,
    stored_in,
)
from tickwise.importers.onnx.halves import HALF, Halves
from tickwise.importers.onnx.nodes import is_constant, lower, refused, settled
from tickwise.importers.onnx.part import Part
from tickwise.importers.onnx.slots import Slot, all_blockers
from tickwise.importers.onnx.steps import switches
from tickwise.importers.onnx.values import Parts, Sizes, computed_dtype
from tickwise.ir import FLOAT
from tickwise.ir.model import Model
from tickwise.ops.array import Array
from tickwise.ops.builder import Builder

Scope = MutableMapping[str, Slot]

_MOST_NESTING = 32
_MOST_EXPANDED_NODES = 100_000
# ONNX Runtime's quantiser writes these for 4 and 16 bits, which ONNX took up at this opset.
_RUNTIME_ALIASES = {("com.microsoft", op): 21 for op in ("DequantizeLinear", "QuantizeLinear")}


class Walk:
    """Lowers a part of a file at once. `slots` then tells what became of each tensor."""

    def __init__(
        self, part: Part, example: Example, max_total: int | None, calls: Calls | None = None
    ) -> None:
        self.part, self.example, self.file = part, example, part.file
        self.assembly = Assembly(places.plain(self.file.path.name), Builder(max_total))
        self.slots: dict[str, Slot] = {}
        self.allowance = len(part.nodes) + _MOST_EXPANDED_NODES
        self.depth, self.calls = 0, calls
        with self.assembly.builder.active():
            names = [places.plain(name) for name in part.inputs]
            arrays = self.assembly.add_inputs(names, example, _input_dtype)
            inputs = [Slot(x, True) for x in arrays]
            for name, value in switches(part, example, self.fixed_inputs()).items():
                at = part.inputs.index(name)
                inputs[at] = Slot(example.tensors[at])
                self.assembly.builder.index_ranges[self.assembly.inputs[at]] = range(
                    value, value + 1
                )
            self.halves = Halves(part, inputs, example.tensors)
            needed = {*part.outputs, *(name for node in part.nodes for name in names_read(node))}
            stored = stored_in(self.file.proto.graph).items()
            try:
                self.slots.update(self.constants({name: x for name, x in stored if name in needed}))
            except Invalid as cause:
                raise file_error(self.file.path, f"it {cause}") from cause
            self.slots.update(zip(part.inputs, inputs, strict=True))
            self.run(part.nodes, self.slots, self.file.opset or 0)
            self.outputs = self.streamed_outputs()

    @classmethod
    def of(
        cls,
        part: Part,
        example: Any,
        time_dim: TimeDims,
        max_length: int | None,
        blocks: Blocks | None = None,
    ) -> "Walk":
        part = part.taking(example)
        if blocks is not None:
            checked = part.example(example, blocks.time_dims(time_dim, example, part.inputs), True)
            return cls(
                part, one_block(checked), None, blocks.calls(checked, part.inputs, part.outputs)
            )
        checked = part.example(example, time_dim)
        return cls(part, checked, max_length and max_length // checked.rates[0])

    def fixed_inputs(self) -> set[str]:
        calls = self.calls
        axes, state = (
            (calls.example.time_axes, calls.fed) if calls else (self.example.time_axes, {})
        )
        return {x for at, x in enumerate(self.part.inputs) if axes[at] is None and at not in state}

    def model(self) -> Model:
        fed = self.calls.fed if self.calls else {}
        model = self.assembly.model(tuple if len(self.outputs) - len({*fed.values()}) > 1 else None)
        if self.calls is None:
            return model
        return self.calls.streamed(self.assembly.name, model, dict(enumerate(self.example.tensors)))

    def constants(self, tensors: Mapping[str, Stored]) -> dict[str, Slot]:
        arrays = {name: self.file.array(tensor) for name, tensor in tensors.items()}
        for name, array in arrays.items():
            self.assembly.builder.name(array, places.plain(name))
        return {name: Slot(array) for name, array in arrays.items()}

    def streamed_outputs(self) -> list[str]:
        """A stream carries its recurrent state itself, so it leaves out the file's copies."""
        part, assembly = self.part, self.assembly
        kept = [y for y in part.outputs if part.chose_outputs or not self.slots[y].is_final_state]
        results = {name: settled(self.slots[name]) for name in kept or part.outputs}
        assembly.blockers += all_blockers(slot.blockers for slot in results.values())
        for name, slot in results.items():
            try:
                if isinstance(slot.value, Array):
                    computed_dtype(slot.value.dtype)
                assembly.add_output(slot.value, places.plain(name))
            except Refusal as refusal:
                assembly.blockers.append(Blocker(assembly.name, f"output `{name}`", refusal))
        return list(results)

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
                    f"{where} of {self.file.path.name} {cause}. Fix: check the example's shape, "
                    "and that ONNX Runtime runs the file on it."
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
        if (node.domain, node.op_type) in _RUNTIME_ALIASES:
            opset = _RUNTIME_ALIASES[node.domain, node.op_type]
        elif not is_standard(node.domain) or schema_of(node.op_type, opset) is None:
            return refused(node, inputs, places.blocker(place, ops.missing(node, None)))
        given = [slot for slot in inputs if slot is not None]
        if (
            node.op_type == "CastLike"
            and len(given) == 2
            and not isinstance(given[1].value, Unknown)
        ):
            return self.visit(
                functions.as_cast(node, self.halves.dtype(given[1])), scope, opset, place
            )
        try:
            wide, operands = self.halves.in_float32(node, inputs)
            call = Call.of(wide, opset, [slot and slot.value for slot in operands], self.file)
        except Refusal as refusal:
            return refused(node, inputs, places.blocker(place, refusal))
        if call.op == "Identity":
            return given
        if call.op == "If":
            return self.branch(call, settled(given[0]), scope, place)
        if call.op in ("Loop", "Scan"):
            return self.repeat(call, operands, scope, place)
        if not is_constant(call) and call.op not in LOWERINGS and not call.has(Unknown | Parts):
            with contextlib.suppress(Refusal):  # an operand's shape may not be known
                if not ops.spans_time(call) and (function := reference.definition(call)):
                    results = self.inline(function, wide, operands, opset, place)
                    self.halves.note(node, inputs, results)
                    return results
        results = lower(call, operands, place)
        self.halves.note(node, inputs, results)
        return results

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
            return refused(call.node, [condition])
        try:
            taken = self.decide(condition.value)
        except Refusal as refusal:
            return refused(call.node, [condition], places.blocker(place, refusal))
        graph = call["then_branch" if taken else "else_branch"]
        check(len(graph.output) == len(call.node.output), "has a branch with other outputs")
        inner = ChainMap(self.constants(stored_in(graph)), scope)
        within = None if place is call.node else place
        return self.nested(graph.node, inner, call.opset, within, [y.name for y in graph.output])

    def repeat(
        self, call: Call, inputs: Sequence[Slot | None], scope: Scope, place: onnx.NodeProto
    ) -> list[Slot]:
        given = [slot and settled(slot) for slot in inputs]
        if any(slot.blockers for slot in given if slot):
            return refused(call.node, given)
        stored, within = (
            self.constants(stored_in(call["body"])),
            None if place is call.node else place,
        )

        def run(nodes: Any, own: Mapping[str, Slot], outputs: Sequence[str]) -> list[Slot]:
            found = self.nested(
                nodes, ChainMap({**stored, **own}, scope), call.opset, within, outputs
            )
            self.assembly.builder.source = places.module_path(place)
            return [*map(settled, found)]

        try:
            results = repeats.lower(call, run)
        except repeats.Blocked as blocked:
            return refused(call.node, [], *blocked.blockers)
        except Refusal as refusal:
            return refused(call.node, [], places.blocker(place, refusal))
        return [
            Slot(Unknown(), True, (places.blocker(place, y),), None, True)
            if isinstance(y, Refusal)
            else Slot(y, not isinstance(y, np.ndarray | Sizes))
            for y in results
        ]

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


def _input_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT if dtype == HALF else computed_dtype(dtype)


def _looked_up(scope: Scope, name: str) -> Slot:
    check(name in scope, f"reads a tensor `{name}` that nothing makes")
    return scope[name]
