"""Makes ONNX files, with either of PyTorch's exporters or from ONNX's text format."""

import warnings

import numpy as np
import onnx
import torch

import tickwise as tw
from tickwise.importers.torch.capture import quietly

EXPORTERS = ("legacy", "dynamo")


def export(model, x, path, exporter, time_dim=-1, **options):
    axis = time_dim % x.ndim
    if exporter == "dynamo":
        shapes = torch.export.ShapesCollection()
        shapes[x] = {axis: torch.export.Dim.DYNAMIC}
        options.update(
            dynamo=True, dynamic_shapes=shapes.dynamic_shapes(model, (x,)), verbose=False
        )
    else:
        options.update(dynamo=False, dynamic_axes={"x": {axis: "T"}})
    with quietly(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], **options)
    return path


def parsed(body, inputs="float[1, 4, T] x", outputs="y", opset=21, after="", **constants):
    """A constant is an array, a list, or the shape of a random tensor given as a tuple."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(
        f"{header} graph ({inputs}) => ({outputs}) {{ {body} }} {after}"
    )
    random = np.random.default_rng(0)
    for name, value in constants.items():
        value = random.normal(0, 0.5, value) if isinstance(value, tuple) else np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def example_for(model, frames=12):
    """Arrays for the model's inputs, and the `time_dim` of each: its axis named T."""
    random, arrays, time_dims = np.random.default_rng(1), [], []
    for x in model.graph.input:
        dims = x.type.tensor_type.shape.dim
        dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        shape = [dim.dim_value or frames for dim in dims]
        values = random.normal(size=shape) if dtype.kind == "f" else random.integers(0, 3, shape)
        arrays.append(np.asarray(values, dtype))
        time_dims.append(next((i for i, dim in enumerate(dims) if dim.dim_param == "T"), None))
    return tuple(arrays), time_dims


def run_on(function, model, folder, **options):
    """`tw.compile` or `tw.check` on a parsed model."""
    onnx.save(model, folder / "model.onnx")
    example, time_dims = example_for(model)
    return function(folder / "model.onnx", example, time_dim=time_dims, **options)


def assert_streams_like_runtime(model, folder, **options):
    report = run_on(tw.check, model, folder, **options)
    assert report.ok, report
    assert len(set(report.lengths)) > 1
