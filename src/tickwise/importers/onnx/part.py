"""The part of a file's graph that lies between the chosen inputs and outputs."""

import dataclasses
import difflib
import graphlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from tickwise.errors import BadInput, CaptureError
from tickwise.importers.example import Example, TimeDims
from tickwise.importers.onnx.file import File, Invalid, dtype_of, file_error, names_read, stored_in
from tickwise.ir import FLOAT

EXPORT_FIX = "export it with time as a dynamic axis, or compile the PyTorch module itself"
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Declared:
    """What a file tells of an input. None stands for a size, or a whole shape, left open."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any] | None
    labels: tuple[str, ...] = ()  # the file's name for each axis, or ""

    def __str__(self) -> str:
        return "[" + ", ".join("?" if n is None else str(n) for n in self.shape or ()) + "]"


@dataclass(frozen=True)
class Part:
    file: File
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[onnx.NodeProto, ...]  # in the order in which they run
    chose_outputs: bool

    @classmethod
    def of(cls, file: File, inputs: Names = None, outputs: Names = None) -> "Part":
        graph = file.proto.graph
        stored = stored_in(graph)
        own_inputs = file.inputs
        made = [
            (name, index) for index, node in enumerate(graph.node) for name in node.output if name
        ]
        producers = dict(made)
        if len(producers) < len(made) or not producers.keys().isdisjoint({*stored, *own_inputs}):
            raise file_error(file.path, "two of its tensors have one name")
        known = {*producers, *stored, *own_inputs}
        given = _checked_names("inputs", inputs, known, file)
        wanted = _checked_names("outputs", outputs, known, file) or [y.name for y in graph.output]

        waiting, needed, sources = list(wanted), set(), {}
        while waiting:
            name = waiting.pop()
            if name not in known:
                raise file_error(file.path, f"it needs a tensor `{name}` that nothing makes")
            if name not in needed and name not in given and name in producers:
                reads = names_read(graph.node[producers[name]])
                sources[producers[name]] = {
                    producers[read] for read in reads if read in producers and read not in given
                }
                waiting += reads
            needed.add(name)
        used = [name for name in own_inputs if name in needed and name not in given]
        if given and used:
            raise BadInput(
                f"the outputs {wanted} need {used} as well as inputs={given}. Fix: add those to "
                "`inputs`, or cut at every tensor that leads to the outputs."
            )
        if idle := [name for name in given if name not in needed and name not in own_inputs]:
            raise BadInput(f"the outputs {wanted} do not depend on {idle}")
        nodes = tuple(graph.node[index] for index in _ordered(sources, file))
        chosen = given or (own_inputs if outputs is None else used)
        return cls(file, tuple(chosen), tuple(wanted), nodes, outputs is not None)

    def taking(self, example: Any) -> "Part":
        """An example for all of the file's inputs also suits a cut that needs only some."""
        own, count = self.file.inputs, len(example) if isinstance(example, tuple | list) else 1
        if len(self.inputs) < count == len(own) and set(own).issuperset(self.inputs):
            return dataclasses.replace(self, inputs=own)
        return self

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        graph = self.file.proto.graph
        return {
            x.name: x.type.tensor_type for x in (*graph.value_info, *graph.output, *graph.input)
        }

    def declared(self, name: str) -> Declared:
        """From the file's annotations, filled in from a layer that reads the tensor."""
        stated, shape, dtype = self._types.get(name), None, None
        if stated is not None and stated.elem_type:
            try:
                dtype = dtype_of(stated.elem_type)
            except Invalid as cause:
                raise file_error(self.file.path, f"`{name}` {cause}") from None
        elif name in self.file.in_float16:
            dtype = np.dtype(np.float16)
        if stated is not None and stated.HasField("shape"):
            shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in stated.shape.dim)
        implied = self._implied_shape(name)
        if implied is not None and len(shape or implied) == len(implied):
            shape = tuple(a or b for a, b in zip(shape or implied, implied, strict=True))
            dtype = dtype or FLOAT
        labels = tuple(str(dim.dim_param) for dim in stated.shape.dim) if stated else ()
        return Declared(name, shape, dtype, labels or ("",) * len(shape or ()))

    def _implied_shape(self, name: str) -> tuple[int | None, ...] | None:
        weights = {name: tensor.dims for name, tensor in stored_in(self.file.proto.graph).items()}
        for node in self.nodes:
            if len(node.input) < 2 or node.input[0] != name:
                continue
            dims = weights.get(node.input[1], ())
            if node.op_type in ("Conv", "ConvTranspose") and len(dims) > 2:
                groups = next((a.i for a in node.attribute if a.name == "group"), 1)
                channels = dims[1] * groups if node.op_type == "Conv" else dims[0]
                return (None, channels, *[None] * (len(dims) - 2))
            if node.op_type in ("LSTM", "GRU", "RNN") and len(dims) == 3:
                return None, None, dims[2]
        return None

    def example(self, example: Any, time_dim: TimeDims, is_block: bool = False) -> Example:
        """The user's example as arrays, checked against what the file declares."""
        given = example if isinstance(example, tuple | list) else (example,)
        if len(given) != len(self.inputs):
            raise BadInput(
                f"expected one example for each of the inputs {list(self.inputs)} of "
                f"{self.file.path.name}, got {len(given)}"
            )
        declared = [self.declared(name) for name in self.inputs]
        arrays = [_as_input(x, wanted) for x, wanted in zip(given, declared, strict=True)]
        checked = Example.along(arrays, time_dim)
        for x, axis, wanted in zip(arrays, checked.time_axes, declared, strict=True):
            sizes = enumerate(zip(wanted.shape or (), x.shape, strict=False))
            if wanted.shape is None:
                continue
            if len(wanted.shape) != x.ndim or any(
                size not in (None, own) and (index != axis or is_block)
                for index, (size, own) in sizes
            ):
                raise BadInput(
                    f"input `{wanted.name}` of {self.file.path.name} has shape {wanted}, "
                    f"but its example has {list(x.shape)}"
                )
            # Inner tensors are often annotated with the length that they had when exported.
            is_time = axis is not None and not is_block
            if is_time and wanted.shape[axis or 0] and wanted.name in self.file.inputs:
                raise CaptureError(
                    f"input `{wanted.name}` of {self.file.path.name} has shape {wanted}, so axis "
                    f"{axis} is fixed and cannot be time. Fix: check `time_dim`, which is None "
                    "for an input that is fixed for a stream; pass `hop` to slide the model along "
                    f"a longer input; or {EXPORT_FIX}."
                )
        return checked


def _checked_names(option: str, names: Names, known: set[str], file: File) -> list[str]:
    if names is None:
        return []
    given = list(names) if isinstance(names, list | tuple) else [names]
    texts = [name for name in given if isinstance(name, str)]
    if not given or len(set(texts)) < len(given):
        raise BadInput(f"{option}: expected names of tensors, each once, got {names!r}")
    for name in texts:
        if name not in known:
            nodes = (node for node in file.proto.graph.node if node.name == name)
            similar = difflib.get_close_matches(name, list(map(str, known)), n=3)
            hint = next(
                (f"; that node reads {list(n.input)} and makes {list(n.output)}" for n in nodes),
                f"; similar names: {similar}" if similar else "",
            )
            raise BadInput(f"{option}: {file.path.name} has no tensor `{name}`{hint}")
    return texts


def _ordered(sources: dict[int, set[int]], file: File) -> list[int]:
    if all(source < index for index, each in sources.items() for source in each):
        return sorted(sources)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as cycle:
        node = file.proto.graph.node[cycle.args[1][0]]
        raise file_error(file.path, f"node `{node.name}` depends on its own output") from None


def _as_input(x: Any, wanted: Declared) -> np.ndarray:
    if not isinstance(x, np.ndarray | np.generic) and not hasattr(x, "numpy"):
        raise BadInput(
            f"expected the example of `{wanted.name}` to be an array, got {type(x).__name__}"
        )
    x = x.float() if str(x.dtype) == "torch.bfloat16" else x  # which NumPy lacks
    array = np.asarray(x.numpy(force=True) if hasattr(x, "numpy") else x)
    dtype = wanted.dtype or (FLOAT if array.dtype.kind == "f" else array.dtype)
    if not np.can_cast(array.dtype, dtype, "same_kind") and dtype.kind in "biuf":
        raise BadInput(f"input `{wanted.name}` takes {dtype}, but its example is {array.dtype}")
    return array.astype(dtype, copy=False)
