"""Reads an ONNX file and the tensors in it, trusting none of what it says."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tickwise import torch_files
from tickwise.errors import BadInput, Unsupported

OLDEST_OPSET = 11
MOST_ELEMENTS = 1 << 26  # in a frame, or in a constant that the file computes
_LARGEST_PROTOBUF = 2**31

Stored = onnx.TensorProto | onnx.SparseTensorProto


class Invalid(Exception):
    """What is wrong with one node or tensor of a file. Whoever catches it adds the place."""


@dataclass(frozen=True)
class File:
    path: Path
    proto: onnx.ModelProto

    @classmethod
    def read(cls, name: str | os.PathLike[str]) -> "File":
        path = Path(name)
        try:
            if path.exists() and not path.is_file():
                raise BadInput(f"{path} is not a regular file")
            if path.stat().st_size >= _LARGEST_PROTOBUF:
                raise BadInput(f"{path} is too large to be an ONNX file")
            if other := torch_files.described(path):
                raise BadInput(f"cannot use {path}: {other}.")
            file = cls(path, onnx.ModelProto.FromString(path.read_bytes()))
        except OSError as cause:
            raise BadInput(f"cannot read {path}: {cause.strerror}") from cause
        except DecodeError as cause:
            raise file_error(path, "it is cut short, or is not an ONNX file") from cause
        if not file.proto.graph.output or not file.proto.opset_import:
            raise file_error(path, "it holds no ONNX graph with outputs and an opset")
        if file.opset is None:
            raise Unsupported(
                f"{path} uses none of ONNX's standard ops. Fix: export it with those in "
                "docs/onnx.md."
            )
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= file.opset <= newest:
            fix = "export it again, or convert it with `onnx.version_converter`"
            raise Unsupported(
                f"{path} has opset {file.opset}, outside {OLDEST_OPSET} to {newest}. "
                f"Fix: {'upgrade the onnx package' if file.opset > newest else fix}."
            )
        return file

    @cached_property
    def opset(self) -> int | None:
        versions = (entry.version for entry in self.proto.opset_import if is_standard(entry.domain))
        return next(versions, None)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Without those that have a stored value, as weights do in older files."""
        stored = stored_in(self.proto.graph)
        return tuple(dict.fromkeys(x.name for x in self.proto.graph.input if x.name not in stored))

    @cached_property
    def functions(self) -> dict[tuple[str, str, str], onnx.FunctionProto]:
        return {(each.domain, each.name, each.overload): each for each in self.proto.functions}

    @cached_property
    def in_float16(self) -> set[str]:
        """Those inner tensors, which a file need not annotate. A cut may start at one."""
        half = onnx.TensorProto.FLOAT16
        if any(tensor.data_type == half for tensor in self.proto.graph.initializer):
            with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
                inner = onnx.shape_inference.infer_shapes(self.proto).graph.value_info
                return {x.name for x in inner if x.type.tensor_type.elem_type == half}
        return set()

    def array(self, tensor: Stored) -> np.ndarray:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            return onnx.numpy_helper.to_array(self.inlined(tensor))
        except (ValueError, TypeError, KeyError, OverflowError) as cause:
            raise Invalid(f"has a tensor `{tensor.name}` that cannot be read ({cause})") from cause

    def _dense(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        name, shape = sparse.values.name, tuple(sparse.dims)
        values, index = self.array(sparse.values), self.array(sparse.indices)
        if math.prod(shape) > MOST_ELEMENTS:
            raise Unsupported(
                f"{self.path} has a sparse tensor `{name}` of shape {list(shape)}, which is too "
                "large. Fix: store it as a dense tensor."
            )
        try:
            dense = np.zeros(shape, values.dtype)
            if index.ndim == 2:
                index = np.ravel_multi_index(tuple(index.T), shape)
            if index.shape != values.shape or (index < 0).any():
                raise ValueError("its indices do not fit its values")
            dense.reshape(-1)[index] = values
        except (ValueError, TypeError, IndexError) as cause:
            raise Invalid(f"has a tensor `{name}` that cannot be read ({cause})") from cause
        return dense

    def inlined(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """The tensor, holding any data that it keeps in another file."""
        if tensor.data_location != tensor.EXTERNAL:
            return tensor
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        most = math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
        offset, size = int(entries.get("offset", 0)), min(int(entries.get("length", most)), most)
        kept = f"keeps `{tensor.name}` in {location!r}, which"
        target = Path(os.path.realpath(self.path.parent / location))
        # Caches such as Hugging Face's link both the model and its data into one other folder.
        homes = self.path.parent.resolve(), self.path.resolve().parent
        steps = Path(location)
        if steps.is_absolute() or ".." in steps.parts or not any(map(target.is_relative_to, homes)):
            raise Invalid(f"{kept} is outside the model's folder")
        try:
            if not target.is_file():
                raise Invalid(f"{kept} is not in the model's folder")
            if not 0 <= offset <= offset + size <= target.stat().st_size:
                raise Invalid(f"{kept} is too short")
            with target.open("rb") as source:
                source.seek(offset)
                data = source.read(size)
        except OSError as cause:
            raise Invalid(f"{kept} cannot be read: {cause.strerror}") from cause
        return onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
        )


def file_error(path: Path, reason: str) -> BadInput:
    return BadInput(f"cannot use {path}: {reason}. Fix: download or export it again.")


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def dtype_of(code: int) -> np.dtype[Any]:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise Invalid(f"has an unknown element type, {code}") from None


def stored_in(graph: onnx.GraphProto) -> dict[str, Stored]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            yield attribute.g


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {x.name for x in graph.input} | stored_in(graph).keys()
        own.update(name for inner in graph.node for name in inner.output)
        inside = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*inside, *(y.name for y in graph.output)) if name not in own]
    return names
