"""The part of a file that was compiled, run offline by ONNX Runtime."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tickwise.errors import BadInput, Unsupported
from tickwise.importers.example import Example
from tickwise.importers.onnx.file import File, names_read, subgraphs
from tickwise.importers.onnx.part import Part
from tickwise.importers.onnx.walk import Walk

_FATAL_ONLY = 4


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
        while node.input and not node.input[-1]:  # some of its kernels crash on these
            node.input.pop()
        for inner in subgraphs(node):
            _prepare(inner, file)


def _cut_model(walk: Walk) -> onnx.ModelProto:
    part, original = walk.part, walk.file.proto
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


def offline(
    path: str | os.PathLike[str], example: Any, options: Mapping[str, Any]
) -> tuple[Example, Callable[[Sequence[np.ndarray]], list[Any]]]:
    """The checked example, and a function of such inputs. `options` are those of `compile`."""
    part = Part.of(File.read(path), options.get("inputs"), options.get("outputs"))
    walk = Walk.of(part, example, options.get("time_dim", -1), options.get("max_length"))
    try:
        import onnxruntime
    except ImportError as cause:
        raise Unsupported("checking an ONNX file needs `pip install onnxruntime`") from cause
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, _FATAL_ONLY
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        model = _cut_model(walk).SerializeToString()
        session = onnxruntime.InferenceSession(
            model, settings, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as cause:  # its errors share no base class
        raise BadInput(
            f"ONNX Runtime cannot load {walk.file.path} to check with: {cause}"
        ) from cause
    names = walk.part.inputs
    return walk.example, lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
