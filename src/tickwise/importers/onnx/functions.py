"""Functions, which a file or ONNX itself defines in terms of other ops."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from tickwise.importers.onnx.file import File, subgraphs


def local(file: File, node: onnx.NodeProto) -> onnx.FunctionProto | None:
    return file.functions.get((node.domain, node.op_type, node.overload))


def body(function: onnx.FunctionProto, caller: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The function's nodes, with the caller's attributes and without the inputs that it omits."""
    attributes = {each.name: each for each in (*function.attribute_proto, *caller.attribute)}
    given = {name for name, own in zip(function.input, caller.input, strict=False) if own}
    for node in function.node:
        bound = onnx.NodeProto()
        bound.CopyFrom(node)
        _bind(bound, attributes, set(function.input) - given)
        yield bound


def _bind(
    node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto], omitted: set[str]
) -> None:
    node.input[:] = ["" if name in omitted else name for name in node.input]
    for graph in subgraphs(node):
        for inner in graph.node:
            _bind(inner, attributes, omitted)
    for index, attribute in reversed(list(enumerate(node.attribute))):
        name, source = attribute.name, attribute.ref_attr_name
        if source in attributes:
            attribute.CopyFrom(attributes[source])
            attribute.name = name
        elif source:
            del node.attribute[index]


def as_cast(node: onnx.NodeProto, dtype: np.dtype[Any]) -> onnx.NodeProto:
    """`CastLike` reads nothing but the dtype of its second input."""
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    cast = onnx.helper.make_node("Cast", node.input[:1], node.output, to=code)
    cast.attribute.extend(node.attribute)
    return cast
