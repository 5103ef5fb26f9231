"""What the onnx package knows about single nodes: their result's shape, value and definition."""

import dataclasses
import math
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tickwise.importers.onnx.call import Call, check_size, defaults_of, schema_of
from tickwise.importers.onnx.constants import FOLDS
from tickwise.importers.onnx.file import Invalid, dtype_of
from tickwise.importers.onnx.values import Parts, element_type, shape_of
from tickwise.ir import Length, Size
from tickwise.ops.array import static

_LARGEST_SHAPE_TENSOR = 64
# Their reference forms loop in Python, or can make far more than their shape rule tells.
_NOT_FOLDED = frozenset(
    """AffineGrid Attention AveragePool Col2Im Conv ConvInteger ConvTranspose DeformConv
    GridSample GRU ImageDecoder Loop LpPool LRN LSTM MaxPool MaxRoiPool MaxUnpool NonMaxSuppression
    QLinearConv Resize RNN RoiAlign Scan SequenceMap STFT TfIdfVectorizer Upsample""".split()
)


class NotComputed(Invalid):
    """The onnx package failed on a node, which may be the fault of either."""


def can_fold(op: str) -> bool:
    return op not in _NOT_FOLDED


def _standalone(call: Call) -> onnx.NodeProto:
    """The node with its tensors named by position, and its attributes in memory."""
    inputs = ["" if x is None else f"x{index}" for index, x in enumerate(call.inputs)]
    outputs = [f"y{index}" for index in range(len(call.node.output))]
    node = onnx.helper.make_node(call.op, inputs, outputs)
    # The reference would take a missing attribute from the newest opset.
    given = {**defaults_of(call.op, call.opset), **{a.name: a for a in call.node.attribute}}
    node.attribute.extend(attribute for name, attribute in given.items() if name in call.named)
    for attribute in node.attribute:
        if attribute.type == attribute.TENSOR:
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(call[attribute.name]))
    return node


def _type_of(value: Any, lengths: dict[Length, str]) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    dims = [
        lengths.setdefault(size, f"t{len(lengths)}") if isinstance(size, Length) else size
        for size in shape_of(value)
    ]
    code = onnx.helper.np_dtype_to_tensor_dtype(element_type(value))
    return onnx.helper.make_tensor_type_proto(code, dims)


def result_types(call: Call) -> list[tuple[list[Size], np.dtype[Any]] | None]:
    """The shape and dtype of each output, or None where ONNX's rules leave them open."""
    lengths: dict[Length, str] = {}
    node, given = _standalone(call), [(f"x{i}", x) for i, x in enumerate(call.inputs)]
    schema = schema_of(call.op, call.opset)
    if schema.deprecated:  # the package then has no rules for it
        return [None] * len(node.output)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            node,
            {name: _type_of(x, lengths) for name, x in given if x is not None},
            {
                name: onnx.numpy_helper.from_array(x, name)
                for name, x in given
                if isinstance(x, np.ndarray) and x.size <= _LARGEST_SHAPE_TENSOR
            },
            opset_imports=[onnx.helper.make_opsetid("", call.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as cause:
        raise NotComputed(f"has no shape by ONNX's rules: {str(cause).splitlines()[0]}") from cause
    by_name = {name: size for size, name in lengths.items()}

    def described(tensor: onnx.TypeProto.Tensor) -> tuple[list[Size], np.dtype[Any]] | None:
        sizes = [
            dim.dim_value if dim.HasField("dim_value") else by_name.get(dim.dim_param)
            for dim in tensor.shape.dim
        ]
        known = [size for size in sizes if size is not None]
        complete = tensor.HasField("shape") and len(known) == len(sizes)
        return (known, dtype_of(tensor.elem_type)) if complete else None

    return [described(found[y].tensor_type) if y in found else None for y in node.output]


def _by_reference(call: Call) -> Any:
    node = _standalone(call)
    feeds = {
        name: list(x) if isinstance(x, Parts) else x
        for name, x in zip(node.input, call.inputs, strict=True)
        if name
    }
    graph = onnx.helper.make_graph(
        [node],
        "fold",
        [onnx.ValueInfoProto(name=name) for name in feeds],
        [onnx.ValueInfoProto(name=name) for name in node.output],
    )
    return ReferenceEvaluator(graph, {"": call.opset}).run(None, feeds)


def _evaluate(call: Call) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            own = FOLDS[call.op](call) if call.op in FOLDS else None
            results = _by_reference(call) if own is None else [own]
    except Invalid:
        raise
    except Exception as cause:  # whatever NumPy raises
        reason = str(cause.__cause__ or cause).strip().partition("\n")[0][:200]
        raise NotComputed(f"cannot be computed: {reason}") from cause
    return [Parts(y) if isinstance(y, list | Parts) else np.asarray(y) for y in results]


def fold(call: Call) -> list[Any]:
    """The outputs of a node whose inputs are all constants."""
    if any(isinstance(x, Parts) for x in call.inputs):
        return _evaluate(call)
    if call.op == "Range":  # runtimes also take its numbers as vectors of one
        call = dataclasses.replace(call, inputs=tuple(x.squeeze() for x in call.inputs))
    given, types = sum(x.size for x in call.inputs if x is not None), result_types(call)
    for shape, _ in filter(None, types):
        if not 0 <= math.prod(static(shape)) <= given:
            check_size(shape)
    results = _evaluate(call)
    for index, (y, expected) in enumerate(zip(results, types, strict=False)):
        if expected is not None:
            if y.shape != tuple(expected[0]):
                raise NotComputed("has operands that do not fit each other")
            results[index] = y.astype(expected[1], copy=False)
    return results


def has_definition(call: Call) -> bool:
    schema = schema_of(call.op, call.opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(call: Call) -> onnx.FunctionProto | None:
    """The op in terms of other ops, if ONNX defines it so."""
    schema = schema_of(call.op, call.opset)
    fixed = [v for v in schema.function_opset_versions if v <= call.opset]
    by_context = [v for v in schema.context_dependent_function_opset_versions if v <= call.opset]
    if by_context:
        types = [_type_of(x, {}).SerializeToString() for x in call.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            max(by_context), call.node.SerializeToString(), types
        )
    elif schema.has_function:
        version = max(fixed, default=min(schema.function_opset_versions))
        body = schema.get_function_with_opset_version(version)
    else:
        return None
    if not body:
        return None
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(value for value in defaults if value.type)
    return function
