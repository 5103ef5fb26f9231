"""Imports a module that takes one block. The buffers that it writes are state."""

import dataclasses
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook

from tickwise.errors import Blocker, Error, refuse, unsupported
from tickwise.importers.blocks import Blocks, one_block
from tickwise.importers.torch import aten, blame
from tickwise.importers.torch.capture import Capture, of_exported
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.footprint import Footprint, TensorValues
from tickwise.importers.torch.lower import lower
from tickwise.importers.torch.reach import Slot
from tickwise.importers.torch.rehearsal import quietly
from tickwise.importers.torch.tracer import Failed, Tracer
from tickwise.ir.model import Model
from tickwise.torch_private import is_fake


def import_blocks(model: Any, example: Example, blocks: Blocks) -> Model:
    is_module = isinstance(model, torch.nn.Module)
    traced = _traced(model, example) if is_module else of_exported(model, one_block(example))
    block, written = lower(traced, None), traced.written
    inputs, outputs = len(example.tensors), len(block.outputs) - len(written)
    calls = blocks.calls(example, [""] * inputs, [""] * outputs)
    if calls.fed:
        returned = outputs - len({*calls.fed.values()})
        block = dataclasses.replace(block, pack=tuple if returned > 1 else None)
    values = [*example.tensors, *(traced.weights[node.name][1] for node in written)]
    fed = {**calls.fed, **{inputs + at: outputs + at for at in range(len(written))}}
    starts = {at: aten.as_array(values[at]) for at in fed}
    return dataclasses.replace(calls, fed=fed).streamed(traced.name, block, starts)


def _traced(model: torch.nn.Module, example: Example) -> Capture:
    """A trace only shows the writes to buffers. Any other would be lost from call to call."""
    state = _changed_by_a_call(model, example)
    try:
        # torch.export fails where a buffer becomes one of the trace's inputs itself.
        with register_module_buffer_registration_hook(
            lambda _, __, x: x.clone() if is_fake(x) else x
        ):
            traced = Tracer(model, state).trace(one_block(example))
    except Failed as failure:
        raise failure.error from failure.error.__cause__
    if lost := state - {traced.weights[node.name][0] for node in traced.written}:
        raise _lost(model, min(lost), "is written in a way that a trace does not show")
    return traced


def _changed_by_a_call(model: torch.nn.Module, example: Example) -> set[str]:
    """The names of those buffers and parameters. Any other change is refused."""
    footprint = Footprint(lambda: [((), Slot("", model, None))])
    values = TensorValues(footprint)
    try:
        with quietly():
            model(*example.resized(example.total).tensors)
        later = footprint.again()
    except Exception as cause:  # user code can raise anything
        raise blame.failure(model, cause) from cause
    finally:
        footprint.undo()
        changed = values.undo()
    slots = later.slots | footprint.slots
    changed += [slots[path].name for path in footprint.changes(later)]
    stored = {*dict(model.named_parameters()), *dict(model.named_buffers())}
    for name, x in (each for each in values.tensors if each[0] in changed):
        twins = (other for other, y in values.tensors if other != name and _share_memory(x, y))
        if name in stored and (twin := next(twins, None)) is not None:
            raise _lost(model, name, f"is written, and shares its memory with `{twin}`")
    if others := [name for name in changed if name not in stored]:
        raise _lost(model, others[0], "changes in a call, but is no buffer")
    return set(changed)


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_plain = a.layout == b.layout == torch.strided
    return is_plain and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _lost(model: torch.nn.Module, name: str, why: str) -> Error:
    refusal = unsupported(
        f"has state that a stream cannot carry: `{name}` {why}",
        "give it a `register_buffer` of its own, at its full size, or pass it in and out as "
        "`state`; if it is only filled once, call the model before you compile it",
    )
    return refuse([Blocker(type(model).__name__, "in `forward`", refusal)])
