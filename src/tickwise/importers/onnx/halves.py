"""Has a file's float16 tensors computed in float32, except for constants."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tickwise.importers import halves
from tickwise.importers.onnx import places, reference
from tickwise.importers.onnx.file import stored_in
from tickwise.importers.onnx.part import Part
from tickwise.importers.onnx.slots import Slot
from tickwise.importers.onnx.values import Parts, Sizes, element_type
from tickwise.ir import FLOAT, Length
from tickwise.ops.array import Array
from tickwise.ops.builder import current

HALF = np.dtype(np.float16)
_CODE = onnx.TensorProto.FLOAT16
_COUNTING = ("Cast", "CumSum", "CumProd", "Range", "Pow")  # by which a count gets into float16
_BOUNDED = "Sin Cos Tanh Sigmoid Softmax Sign OneHot Reciprocal Shape Size".split()
_SIZED_BY_FIRST = "Gather GatherElements GatherND Div Expand Reshape Slice Tile".split()


def _has_half_layers(part: Part) -> bool:
    """Whether a float16 weight meets the data, and is not cast to float32 before."""
    graph = part.file.proto.graph
    weights = {n for n, x in stored_in(graph).items() if getattr(x, "data_type", None) == _CODE}
    varying = set(part.inputs)
    for node in part.nodes:
        has_half = weights.intersection(node.input) or any(map(_holds_half, node.attribute))
        if varying.intersection(node.input):
            if has_half:
                return True
            varying.update(filter(None, node.output))
        elif has_half and node.op_type not in ("Cast", "CastLike"):
            weights.update(filter(None, node.output))
    return False


def _holds_half(attribute: onnx.AttributeProto) -> bool:
    return bool(attribute.t.data_type == _CODE)


def _items(value: Any) -> list[Any]:
    return [*value] if isinstance(value, Parts) else [value]


def _is_half_constant(slot: Slot) -> bool:
    return any(isinstance(x, np.ndarray) and x.dtype == HALF for x in _items(slot.value))


def _wide(x: Any) -> Any:
    return x.astype(FLOAT) if isinstance(x, np.ndarray) and x.dtype == HALF else x


class Halves:
    """Follows which tensors the file has in float16, and which may grow with the length."""

    def __init__(self, part: Part, inputs: Sequence[Slot], examples: Sequence[np.ndarray]) -> None:
        self._file = part.file
        pairs = [*zip(inputs, examples, strict=True)]
        self.widened = {slot for slot, x in pairs if x.dtype == HALF}
        self._counts = {slot for slot, x in pairs if x.dtype in (np.int32, np.int64)}
        self._is_half_model = bool(self.widened) or _has_half_layers(part)
        self._constants: dict[Slot, Slot] = {}

    def dtype(self, slot: Slot) -> np.dtype[Any]:
        """As the file has it."""
        return HALF if slot in self.widened else element_type(slot.value)

    def in_float32(
        self, node: onnx.NodeProto, inputs: list[Slot | None]
    ) -> tuple[onnx.NodeProto, list[Slot | None]]:
        """The node and its inputs, or a `Refusal` where float32 would mean something else."""
        given = [slot for slot in inputs if slot]
        are_known = all(isinstance(x, np.ndarray) for slot in given for x in _items(slot.value))
        if are_known and reference.can_fold(node.op_type) and self.widened.isdisjoint(given):
            return node, inputs
        if node.op_type in ("Identity", "CastLike") or not self._gives_half(node, given):
            return node, inputs
        if node.op_type == "Cast" and not self._is_half_model:
            raise halves.rounds_on_purpose(HALF)
        casts_size = node.op_type == "Cast" and any(isinstance(x.value, Sizes) for x in given)
        if casts_size or (node.op_type in _COUNTING and self._is_count(node, given)):
            raise halves.counts(HALF)
        node = copy.deepcopy(node)
        for attribute in node.attribute:
            if _holds_half(attribute):
                wide = _wide(self._file.array(attribute.t))
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))
            elif attribute.name == "to" and attribute.i == _CODE:
                attribute.i = onnx.TensorProto.FLOAT
        return node, [x and self._operand(x, n) for x, n in zip(inputs, node.input, strict=True)]

    def note(
        self, node: onnx.NodeProto, inputs: Sequence[Slot | None], results: Sequence[Slot]
    ) -> None:
        """Takes the node and its inputs as the file has them."""
        given = [slot for slot in inputs if slot]
        if self._gives_half(node, given):
            floats = (y for y in results if getattr(y.value, "dtype", FLOAT) == FLOAT)
            self.widened.update(y for y in floats if not _is_half_constant(y))
        elif self._is_count(node, given):
            varying = (y for y in results if not isinstance(y.value, np.ndarray | Sizes))
            self._counts.update(y for y in varying if getattr(y.value, "dtype", None) != np.bool_)

    def _gives_half(self, node: onnx.NodeProto, given: Sequence[Slot]) -> bool:
        if node.op_type == "Cast":
            return any(each.name == "to" and each.i == _CODE for each in node.attribute)
        has_half = any(slot in self.widened or _is_half_constant(slot) for slot in given)
        return has_half or any(map(_holds_half, node.attribute))

    def _is_count(self, node: onnx.NodeProto, given: Sequence[Slot]) -> bool:
        op = node.op_type
        if op in ("CumSum", "CumProd") and len(given) == 2:
            x, axis = (slot.value for slot in given)
            if not isinstance(x, Array) or not isinstance(axis, np.ndarray):
                return True
            sizes = (size for at, size in enumerate(x.shape) if (axis % x.rank == at).any())
            if any(isinstance(size, Length) for size in sizes):
                return True
        is_total = any(x.origin and x.origin.call.op == "CumSum" for x in given[:1])
        if op == "Div" and is_total and self._counts.intersection(given[1:]):
            return False  # a running mean
        sources = given[: 1 if op in _SIZED_BY_FIRST else None]
        return op == "Range" or (op not in _BOUNDED and not self._counts.isdisjoint(sources))

    def _operand(self, slot: Slot, name: str) -> Slot:
        if _is_half_constant(slot) and slot not in self._constants:
            if isinstance(value := _wide(slot.value), Parts):
                value = Parts(map(_wide, value))
            else:
                current().name(value, places.plain(name))
            self._constants[slot] = replace(slot, value=value, origin=None)
        return self._constants.get(slot, slot)
