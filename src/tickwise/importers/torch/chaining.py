"""A program as a layer of another model: one op in the trace, whose graph is then copied in."""

import operator
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise import ir
from tickwise.errors import BadInput, unsupported
from tickwise.importers.torch.aten import as_array
from tickwise.importers.torch.frozen_noise import FrozenNoise
from tickwise.ir import Length, Size, length
from tickwise.ir.model import Model, leaves
from tickwise.ops.array import Array, Operand, from_order, lift
from tickwise.ops.builder import current
from tickwise.ops.composites import noise
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.composites.indexing.gather import note_range
from tickwise.ops.primitives.base import torch_dtype
from tickwise.ops.table import aten

_MODULES: "weakref.WeakValueDictionary[str, ProgramModule]" = weakref.WeakValueDictionary()


class ProgramModule(torch.nn.Module):
    """Made by `Program.as_module`."""

    def __init__(self, program: Any, model: Model) -> None:
        super().__init__()
        self._program, self._model, self._key = program, model, uuid.uuid4().hex
        _MODULES[self._key] = self

    def forward(self, *inputs: Tensor) -> Any:
        ports, pack = self._model.inputs, self._model.pack
        if len(inputs) != len(ports):
            raise BadInput(f"the program takes {len(ports)} inputs, got {len(inputs)}")
        for x, port in zip(inputs, ports, strict=True):
            sizes = [n for axis, n in enumerate(x.shape) if axis != port.time_axis]
            if x.ndim != len(port.shape(0)) or sizes != list(port.frame):
                raise BadInput(f"{port.name}: expected {port.shape('time')}, got {tuple(x.shape)}")
        results = _run([x.detach() for x in inputs], self._key)
        return results[0] if pack is None else pack(results)

    def __reduce__(self) -> Any:
        return operator.methodcaller("as_module"), (self._program,)


def _module(key: str) -> ProgramModule:
    if key not in _MODULES:
        raise BadInput("this trace calls a tickwise program that no longer exists; trace it again")
    return _MODULES[key]


def _total(model: Model, inputs: Sequence[Any]) -> Any:
    """The program's own T."""
    at, axis = next(
        (at, x.time_axis) for at, x in enumerate(model.inputs) if x.time_axis is not None
    )
    return inputs[at].shape[axis] // int(length.rate(model.graph.inputs[at].frames or 0))


@torch.library.custom_op("tickwise::program", mutates_args=())
def _run(inputs: list[Tensor], key: str) -> list[Tensor]:
    """Like the model that it was made from, it rejects an input that is too short."""
    own = _module(key)
    for need in own._model.requirements:
        if not need.holds(_total(own._model, inputs)):
            raise BadInput(f"{need.source} needs {need.need}")
    program = own._program._with_frozen_noise if FrozenNoise.is_active() else own._program
    results = leaves(program(*map(as_array, inputs)))
    return [torch.tensor(y).to(inputs[0].device).contiguous() for y in results]


@_run.register_fake
def _shapes(inputs: list[Tensor], key: str) -> list[Tensor]:
    total = _total(model := _module(key)._model, inputs)
    counts = (
        y.frames.at(total, torch.sym_max)
        for y in model.graph.outputs
        if isinstance(y.frames, Length)
    )
    pairs = zip(model.outputs, counts, strict=True)
    return [inputs[0].new_empty(y.shape(count), dtype=torch_dtype(y.dtype)) for y, count in pairs]


@aten("program", takes="inputs key")
def _inlined(inputs: Sequence[Operand], key: str) -> list[Array]:
    model, builder, layer = _module(key)._model, current(), current().source
    arrays = [cast(lift(x), port.dtype) for x, port in zip(inputs, model.inputs, strict=True)]
    total = _total(model, arrays)

    def outer(size: Size) -> Any:
        return size.at(total, length.maximum) if isinstance(size, Length) else size

    tensors: dict[ir.Tensor, ir.Tensor] = {}
    arrays += [noise.new_seeds()] if model.draws_noise else []
    for x, port, own in zip(arrays, model.all_inputs, model.graph.inputs, strict=True):
        if x.time_axis != port.time_axis:
            raise unsupported(
                f"gives `{port.name}` time on axis {x.time_axis}, but the program was compiled "
                f"with time_dim={port.time_axis}",
                "transpose that input, or compile the program with that `time_dim`",
            )
        if own.frames is not None and not length.same(x.frames, outer(own.frames)):
            raise unsupported(
                f"gives `{port.name}` a length that need not fit the program's other inputs",
                "crop them to the same number of whole frames",
            )
        tensors[own] = x.in_order()
        if (valid := port.index_range) is not None:
            note_range(tensors[own], valid)
            known = tensors[own].value
            if known is not None and not valid.start <= known.min() <= known.max() < valid.stop:
                raise unsupported(f"gives `{port.name}` a value outside {valid}", "pass another")
    for node in model.graph.nodes:
        results = [ir.Tensor(y.frames and outer(y.frames), y.frame, y.dtype) for y in node.outputs]
        builder.source = f"{layer}.{node.source}"
        builder.add(node.op, [tensors.get(x, x) for x in node.inputs], results)
        tensors.update(zip(node.outputs, results, strict=True))
    builder.source = layer
    for need in model.requirements:
        builder.require(outer(need.slack), need.need, need.too_short)
    if model.limit is not None:
        builder.bound(total, model.limit.total, model.limit.cause)
    builder.remembers_all |= model.remembers_all
    pairs = zip(model.graph.outputs, model.outputs, strict=True)
    return [from_order(tensors[y], port.time_axis) for y, port in pairs]
