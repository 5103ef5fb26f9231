"""Collects ONNX nodes. Every shape is known, and is tracked beside each name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tickwise.ir import BOOL, Window
from tickwise.ir.storage import BFLOAT16, FLOAT32, Values

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_WIDE = np.dtype(np.int32)  # ONNX has no arithmetic on bools, and runtimes little on short ints


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def info(self, about: str = "") -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, self.shape, about)


@dataclass
class Writer:
    ticks: int  # how many one call of the model computes
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    initializers: list[onnx.TensorProto] = field(default_factory=list)
    numbers: itertools.count[int] = field(default_factory=itertools.count)
    literals: dict[Any, Value] = field(default_factory=dict)
    source: str = ""

    def subgraph(self) -> Writer:
        """A writer for a body, whose constants are those of this graph."""
        return replace(self, nodes=[])

    def fresh(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Value:
        return Value(f"t{next(self.numbers)}", tuple(shape), dtype)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 64 else object()
        if key not in self.literals:
            self.literals[key] = made = self.fresh(array.shape, array.dtype)
            self.initializers.append(numpy_helper.from_array(array, made.name))
        return self.literals[key]

    def weight(self, values: Values) -> Value:
        """With axis 0. The file holds it once, and as narrow as it is."""
        if values not in self.literals:
            words = values.words[None]
            if values.storage is BFLOAT16:
                words = words.view(helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
            self.literals[values] = self.constant(words)
        x = self.literals[values]
        if values.storage is not FLOAT32:
            x = self.cast(x, FLOAT32.dtype)
        if values.scales is None:
            return x
        return self.each(
            "Mul", x, self.constant(values.scales.reshape(-1, *[1] * (len(x.shape) - 2)))
        )

    def add(self, op: str, inputs: Sequence[Any], outputs: Sequence[Value], **attrs: Any) -> None:
        """An input that is no value is an int64 constant."""
        names = [(x if isinstance(x, Value) else self.constant(x, np.int64)).name for x in inputs]
        label = f"{ascii(self.source)[1:-1]}/{op}_{next(self.numbers)}"
        self.nodes.append(helper.make_node(op, names, [y.name for y in outputs], label, **attrs))

    def op(self, op: str, inputs: Sequence[Any], shape: Sequence[int], /, **attrs: Any) -> Value:
        self.add(op, inputs, [y := self.fresh(shape, inputs[0].dtype)], **attrs)
        return y

    def named(self, x: Value, name: str) -> Value:
        self.add("Identity", [x], [y := replace(x, name=name)])
        return y

    def cast(self, x: Value, dtype: np.dtype[Any]) -> Value:
        if x.dtype == dtype:
            return x
        y = self.fresh(x.shape, dtype)
        self.add("Cast", [x], [y], to=helper.np_dtype_to_tensor_dtype(dtype))
        return y

    def widened(self, x: Value) -> Value:
        return self.cast(x, _WIDE) if x.dtype.kind != "f" and x.dtype.itemsize < 4 else x

    def each(self, op: str, *operands: Any, **attrs: Any) -> Value:
        """A pointwise op. A plain number takes the dtype of the other operands."""
        given, condition = list(operands[op == "Where" :]), list(operands[: op == "Where"])
        dtype = next(x.dtype for x in given if isinstance(x, Value))
        given = [x if isinstance(x, Value) else self.constant(x, dtype) for x in given]
        if op not in ("And", "Or", "Xor", "Not"):
            given = [self.widened(x) for x in given]
        shape = np.broadcast_shapes(*(x.shape for x in condition + given))
        y = self.fresh(shape, BOOL if op in _COMPARISONS else given[0].dtype)
        self.add(op, condition + given, [y], **attrs)
        return y if op in _COMPARISONS else self.cast(y, dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """One size may be -1."""
        known = abs(math.prod(shape))
        shape = tuple(math.prod(x.shape) // known if size < 0 else size for size in shape)
        return x if shape == x.shape else self.op("Reshape", [x, shape], shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape, moved = [x.shape[a] for a in order], [a for a in order if x.shape[a] > 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("Transpose", [x], shape, perm=list(order))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(len(x.shape)) if axis != source]
        order.insert(destination, source)
        return self.transpose(x, order)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("Expand", [x, shape], shape)

    def same_rows(self, xs: Sequence[Value]) -> list[Value]:
        return [self.expand(x, (max(x.shape[0] for x in xs), *x.shape[1:])) for x in xs]

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(x.shape[axis] for x in parts)
        return self.op("Concat", parts, shape, axis=axis)

    def slice(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        shape, stop = (*x.shape[:axis], count, *x.shape[axis + 1 :]), start + (count - 1) * step + 1
        if shape == x.shape:
            return x
        return self.op("Slice", [x, [start], [stop], [axis], [step]], shape)

    def gather(self, x: Value, axis: int, index: Value) -> Value:
        shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
        return self.op("Gather", [x, index], shape, axis=axis)

    def windows(self, x: Value, axis: int, window: Window, count: int) -> Value:
        """Replace an axis by `count` windows and their taps."""
        shape = (*x.shape[:axis], count, window.size, *x.shape[axis + 1 :])
        if window.size == 1 or count == 1:
            step = window.dilation if count == 1 else window.stride
            return self.reshape(self.slice(x, axis, window.start, count * window.size, step), shape)
        starts = window.start + window.stride * np.arange(count, dtype=np.int64)[:, None]
        return self.gather(
            x, axis, self.constant(starts + window.dilation * np.arange(window.size))
        )

    def matmul(self, a: Value, b: Value) -> Value:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return self.op("MatMul", [a, b], (*batch, a.shape[-2], b.shape[-1]))
