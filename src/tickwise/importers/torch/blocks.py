"""Imports a module that takes one block. The buffers that it writes are state."""

import dataclasses
from typing import Any

import torch

from tickwise.errors import Blocker, Error, refuse, unsupported
from tickwise.importers.blocks import Blocks, one_block
from tickwise.importers.torch import aten, blame
from tickwise.importers.torch.capture import Capture, of_exported
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.lower import lower
from tickwise.importers.torch.rehearsal import Caches, rehearsal
from tickwise.importers.torch.tracer import Failed, Tracer
from tickwise.ir.model import Model


def import_blocks(model: Any, example: Example, blocks: Blocks) -> Model:
    try:
        is_module, single = isinstance(model, torch.nn.Module), one_block(example)
        traced = Tracer(model).trace(single) if is_module else of_exported(model, single)
    except Failed as failure:
        raise failure.error from failure.error.__cause__
    if is_module:
        _refuse_other_state(model, traced, example)
    block, written = lower(traced, None), traced.written
    inputs, outputs = len(example.tensors), len(block.outputs) - len(written)
    calls = blocks.calls(example, [""] * inputs, [""] * outputs)
    if calls.fed:
        block = dataclasses.replace(
            block, pack=tuple if outputs > len({*calls.fed.values()}) + 1 else None
        )
    values = [*example.tensors, *(traced.weights[node.name][1] for node in written)]
    fed = {**calls.fed, **{inputs + at: outputs + at for at in range(len(written))}}
    starts = {at: aten.as_array(values[at]) for at in fed}
    return dataclasses.replace(calls, fed=fed).streamed(traced.name, block, starts)


def _refuse_other_state(model: torch.nn.Module, traced: Capture, example: Example) -> None:
    """A trace only shows the writes to buffers. Any other would be lost from call to call."""
    known = {traced.weights[node.name][0] for node in traced.written}
    inputs, caches = example.resized(example.total).tensors, Caches()
    with rehearsal(model):
        before = {name: (x, x.clone()) for name, x in _tensors(model).items()}
        kinds = {type(module) for module in model.modules()}
        own = (kind.forward for kind in kinds if blame.is_users(_file_of(kind.forward)))
        caches.remember([*model.modules(), *kinds, *(f.__globals__ for f in own)], blame.is_users)
        try:
            model(*inputs)
            after = _tensors(model)
            changed = [
                name
                for name, x in after.items()
                if name not in before or not _are_same(x, before[name][1])
            ]
            changed += caches.changed_names(ignoring=[*after.values()])
        except Exception as cause:  # user code can raise anything
            raise blame.failure(model, cause) from cause
        finally:
            caches.put_back()
            for x, value in before.values():
                if not _are_same(x, value):
                    x.data = value if x.shape != value.shape else x.data.copy_(value)
    if lost := [name for name in changed if name not in known]:
        raise _lost(traced.name, lost[0])


def _file_of(function: Any) -> str:
    return str(getattr(getattr(function, "__code__", None), "co_filename", torch.__file__))


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    plain = {
        f"{path}.{name}".lstrip("."): x
        for path, module in model.named_modules()
        for name, x in vars(module).items()
        if torch.is_tensor(x)
    }
    return {**plain, **dict(model.named_parameters()), **dict(model.named_buffers())}


def _lost(model: str, name: str) -> Error:
    refusal = unsupported(
        "changes something besides its buffers, which the next call could read",
        "register it with `register_buffer` at its full size, or pass it in and out as `state`",
    )
    return refuse([Blocker(model, f"`{name}`", refusal)])
