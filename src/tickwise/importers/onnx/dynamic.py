"""Reads the integer products of ONNX Runtime's `quantize_dynamic` as products of floats.

It writes `Cast(MatMulInteger(codes, weight, zero, weight_zero)) * (scale * weight_scale)`, where
`DynamicQuantizeLinear` gives the codes, zero and scale. That only rounds the product's input.
"""

import copy
import dataclasses
import math

import onnx
from onnx.helper import make_node

from tickwise.importers.onnx.file import File, is_standard, stored_in

_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def dequantised(file: File) -> File:
    """The file itself if it has no such product."""
    graph = file.proto.graph
    makers = {y: node for node in graph.node if is_standard(node.domain) for y in node.output}
    shapes = {name: tuple(tensor.dims) for name, tensor in stored_in(graph).items()}
    found = [_in_floats(node, makers, shapes) for node in graph.node]
    if not any(found):
        return file
    proto = copy.deepcopy(file.proto)
    del proto.graph.node[:]
    for node, replacement in zip(graph.node, found, strict=True):
        proto.graph.node.extend(replacement or [node])
    return dataclasses.replace(file, proto=proto)


def _in_floats(
    last: onnx.NodeProto, makers: dict[str, onnx.NodeProto], shapes: dict[str, tuple[int, ...]]
) -> list[onnx.NodeProto]:
    def operands(name: str, count: int, *ops: str) -> list[str]:
        node = makers.get(name)
        fits = node is not None and node.op_type in ops and len(node.input) == count
        return [*node.input] if node and fits else [""] * count

    y = next(iter(last.output), "")
    floats, scales = operands(y, 2, "Mul")
    (sums,), (scale, weight_scale) = operands(floats, 1, "Cast"), operands(scales, 2, "Mul")
    codes, weight, zero, weight_zero = operands(sums, 4, *_PRODUCTS)
    (x,) = operands(codes, 1, "DynamicQuantizeLinear")
    if not x or [*makers[codes].output] != [codes, scale, zero]:
        return []
    product, is_float = makers[sums], [a.i for a in makers[floats].attribute if a.name == "to"]
    if is_float != [onnx.TensorProto.FLOAT] or not {weight, weight_scale, weight_zero} <= {*shapes}:
        return []
    has_columns = product.op_type == "MatMulInteger" and len(shapes[weight]) == 2
    for shape in (shapes[weight_scale], shapes[weight_zero]):
        if len(shape) > 1 or not (has_columns or math.prod(shape) == 1):
            return []
    wide, middle, steps, values = (f"{y} {each}" for each in ("codes", "zero", "steps", "weight"))
    layer = make_node(_PRODUCTS[product.op_type], [x, values], [y], product.name)
    layer.attribute.extend(product.attribute)
    return [
        make_node("Cast", [weight], [wide], product.name, to=onnx.TensorProto.FLOAT),
        make_node("Cast", [weight_zero], [middle], product.name, to=onnx.TensorProto.FLOAT),
        make_node("Sub", [wide, middle], [steps], product.name),
        make_node("Mul", [steps, weight_scale], [values], product.name),
        layer,
    ]
