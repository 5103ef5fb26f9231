"""The part of a file that was compiled, run offline by ONNX Runtime."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tickwise.errors import BadInput, Unsupported
from tickwise.importers.blocks import Blocks
from tickwise.importers.example import Example
from tickwise.importers.onnx.dynamic import dequantised
from tickwise.importers.onnx.file import File, names_read, subgraphs
from tickwise.importers.onnx.ops.random import freeze
from tickwise.importers.onnx.part import Part
from tickwise.importers.onnx.walk import Walk
from tickwise.importers.onnx.widening import widened_array, widened_model
from tickwise.importers.oracle import InFloat64, Offline
from tickwise.ir.storage import FLOAT16, FLOAT32, INT8, Storage

_FATAL_ONLY = 4
_ROUGHLY = 1e-3  # of the largest value


def _prepare(graph: onnx.GraphProto, file: File) -> None:
    """Loads the data, so that ONNX Runtime opens no file, and drops shapes that may be frozen."""
    held = [a.t for node in graph.node for a in node.attribute if a.type == a.TENSOR]
    sparse = [a.sparse_tensor for n in graph.node for a in n.attribute if a.type == a.SPARSE_TENSOR]
    for each in (*graph.sparse_initializer, *sparse):
        held += [each.values, each.indices]
    for tensor in (*graph.initializer, *held):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.CopyFrom(file.inlined(tensor))
    del graph.value_info[:]
    for node in graph.node:
        freeze(node)
        while node.input and not node.input[-1]:  # some of its kernels crash on these
            node.input.pop()
        for inner in subgraphs(node):
            _prepare(inner, file)


def _cut_model(part: Part, walk: Walk) -> onnx.ModelProto:
    original = part.file.proto
    read = {name for node in part.nodes for name in names_read(node)} - set(part.inputs)
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for name, x in zip(part.inputs, walk.example.tensors, strict=True)
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in walk.outputs]
    weights = [tensor for tensor in original.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(part.nodes, "part", inputs, outputs, weights)
    graph.sparse_initializer.extend(
        tensor for tensor in original.graph.sparse_initializer if tensor.values.name in read
    )
    for node in graph.node:  # a node with several outputs can also make one that was cut
        node.output[:] = [f"{y} unused" if y in part.inputs else y for y in node.output]
    _prepare(graph, walk.file)
    return onnx.ModelProto(
        ir_version=max(original.ir_version, 4),
        opset_import=original.opset_import,
        functions=original.functions,
        graph=graph,
    )


def _runner(model: onnx.ModelProto) -> Offline:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, _FATAL_ONLY
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"], enable_fallback=False
    )
    names = [x.name for x in model.graph.input]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


@dataclass
class _InFloat64:
    """ONNX Runtime lacks many ops in float64. ONNX's own evaluator has them, but is slow."""

    model: onnx.ModelProto
    example: Example
    as_it_is: Offline
    precision: Storage

    def __call__(self, inputs: Sequence[np.ndarray], at_any_cost: bool) -> list[Any] | None:
        run = self._runtime or (self._evaluator if at_any_cost else None)
        with contextlib.suppress(Exception):  # the errors of both share no base class
            return run([*map(widened_array, inputs)]) if run else None
        return None

    @cached_property
    def _runtime(self) -> Offline | None:
        with contextlib.suppress(Exception):
            return _runner(widened_model(self.model))
        return None

    @cached_property
    def _evaluator(self) -> Offline | None:
        """It misreads some ops, which must not pass for rounding. So it has to agree on noise."""
        names = [x.name for x in self.model.graph.input]

        def run(inputs: Sequence[np.ndarray]) -> list[Any]:
            with np.errstate(all="ignore"):
                return list(evaluator.run(None, dict(zip(names, inputs, strict=True))))

        with contextlib.suppress(Exception):
            evaluator = ReferenceEvaluator(widened_model(self.model))
            noise = self.example.resized(self.example.total).tensors
            pairs = zip(run([*map(widened_array, noise)]), self.as_it_is(noise), strict=True)
            slack = _ROUGHLY if self.precision is FLOAT32 else 2 * self.precision.tolerance
            if all(a.shape == b.shape and _roughly_equal(a, b, slack) for a, b in pairs):
                return run
        return None


def _roughly_equal(a: np.ndarray, b: np.ndarray, slack: float) -> bool:
    largest = np.abs(b[np.isfinite(b)].astype(float)).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=slack * largest, equal_nan=True)


def offline(
    path: str | os.PathLike[str],
    example: Any,
    options: Mapping[str, Any],
    draws_noise: bool = False,
) -> tuple[Example, Offline, InFloat64, Storage]:
    """The checked example, two functions of such inputs, and the file's own precision.

    `options` are those of `compile`. Any noise is frozen.
    """
    file, ends = File.read(path), (options.get("inputs"), options.get("outputs"))
    original, part = (Part.of(each, *ends).taking(example) for each in (file, dequantised(file)))
    time_dim, max_length = options.get("time_dim", -1), options.get("max_length")
    walk = Walk.of(part, example, time_dim, max_length, Blocks.of(options))
    is_quantised = part.file is not file and part.nodes != original.nodes
    precision = INT8 if is_quantised else FLOAT16 if walk.halves.widened else FLOAT32
    try:
        run = _runner(model := _cut_model(original, walk))
    except ImportError as cause:
        raise Unsupported("checking an ONNX file needs `pip install onnxruntime`") from cause
    except Exception as cause:  # its errors share no base class
        raise BadInput(
            f"ONNX Runtime cannot load {walk.file.path} to check with: {cause}"
        ) from cause
    in_floats = _cut_model(part, walk) if is_quantised else model
    if (calls := walk.calls) is None:
        return walk.example, run, _InFloat64(in_floats, walk.example, run, precision), precision
    wide = _InFloat64(in_floats, calls.example, run, precision)

    def in_float64(inputs: Sequence[np.ndarray], at_any_cost: bool) -> list[Any] | None:
        if wide(walk.example.tensors, at_any_cost) is None:
            return None
        return calls.offline(lambda block: wide(block, at_any_cost) or (), inputs, np)

    return calls.stream_example(), lambda x: calls.offline(run, x, np), in_float64, precision
