"""A copy of a model that computes in float64 wherever the original does in float32 or less."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

_NAMING_A_TYPE = ("to", "dtype", "output_datatype")
_NARROW = (TensorProto.FLOAT, TensorProto.FLOAT16)


def widened_model(original: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    _widen_graph(model.graph)
    for function in model.functions:
        for node in function.node:
            _widen_node(node)
    return model


def widened_array(x: np.ndarray) -> Any:
    return x.astype(np.float64) if x.dtype in (np.float32, np.float16) else x


def _widen_graph(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _NARROW:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for node in graph.node:
        _widen_node(node)


def _widen_node(node: onnx.NodeProto) -> None:
    if node.op_type == "ConstantOfShape" and not node.attribute:
        node.attribute.append(_value(np.zeros(1)))
    for attribute in node.attribute:
        if node.op_type == "Constant" and attribute.name in ("value_float", "value_floats"):
            attribute.CopyFrom(_value(np.array(onnx.helper.get_attribute_value(attribute))))
        elif attribute.type == attribute.TENSOR:
            _widen_tensor(attribute.t)
        elif attribute.type == attribute.GRAPH:
            _widen_graph(attribute.g)
        elif attribute.name in _NAMING_A_TYPE and attribute.i in _NARROW:
            attribute.i = TensorProto.DOUBLE


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _NARROW:
        wide = widened_array(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _value(array: np.ndarray) -> onnx.AttributeProto:
    return onnx.helper.make_attribute("value", numpy_helper.from_array(array))
