"""Exports one step as an ONNX graph with explicit state."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tickwise import torch_private
from tickwise.continual._base import _calls
from tickwise.continual._base._layers import Stateful, Stateless
from tickwise.continual._capture._driven import Driven
from tickwise.continual._routing._containers import Router
from tickwise.continual._routing._flow import map_streams
from tickwise.continual._routing._tagged import Tagged, TaggedFlow, is_plain
from tickwise.continual.module import CoModule
from tickwise.continual.utils import flatten
from tickwise.errors import BadInput, Unsupported


def _state_holders(module: Any) -> Iterator[tuple[Any, int]]:
    """Each layer with state, and its number of tensors, in the order of `get_state`."""
    if isinstance(module, Driven):
        raise Unsupported(
            "a captured or compiled module cannot be exported; build it from continual layers"
        )
    if is_plain(module, Router):
        for child in torch_private.children(module).values():
            yield from _state_holders(child)
    elif isinstance(module, Stateful):
        yield from [(module, module._state_tensors)] * bool(module._state_tensors)
    elif any(
        isinstance(inner, Stateful) and inner._state_tensors for inner in module.modules()
    ) and not is_plain(module, Stateless):
        raise Unsupported(
            f"{type(module).__name__} steps layers from its own code, which cannot be exported; "
            "build it from containers"
        )
    elif isinstance(module, CoModule) and type(module).get_state is not CoModule.get_state:
        if module.get_state() is None:
            raise BadInput(f"step {type(module).__name__} once first, so that its state is known")
        yield module, len(flatten(module.get_state()))


class _Masked(TaggedFlow):
    """One step without Python branches. A tag tells whether the frame counts."""

    def __init__(self, states: dict[Any, Sequence[Tensor]]) -> None:
        self.states = states

    def meet(self, nested: Any, streams: list[Tagged]) -> tuple[Any, Any]:
        return self.values(nested), functools.reduce(operator.and_, (x.tag for x in streams))

    def leaf(self, child: Any, x: Any, tag: Any) -> Any:
        if child not in self.states:
            y = child.forward_step(x)
        elif isinstance(child, Stateful):
            y, tag, self.states[child] = child._masked(x, tag, self.states[child])
        else:
            y, after = child._forward_step(x, tuple(before := self.states[child]))
            self.states[child] = [
                torch.where(tag, *pair) for pair in zip(flatten(after), before, strict=True)
            ]
        return map_streams(lambda value: Tagged(value, tag), y)


class OnnxWrapper(nn.Module):
    """`(frame, *state) -> (output, *next_state)`. A step that has no output gives NaN."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._holders = list(_state_holders(model))
        count = sum(tensors for _, tensors in self._holders)
        self.state_input_names = [f"s{index}" for index in range(count)]
        self.state_output_names = [f"ns{index}" for index in range(count)]
        batch_axes = [
            axis for layer, tensors in self._holders for axis in _batch_axes(layer, tensors)
        ]
        self.state_dynamic_axes = {
            name: {axis: "batch"}
            for names in (self.state_input_names, self.state_output_names)
            for name, axis in zip(names, batch_axes, strict=True)
            if axis is not None
        }

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Any, ...]:
        if len(state) != len(self.state_input_names):
            raise BadInput(
                f"expected {len(self.state_input_names)} state tensors, got {len(state)}; "
                "call `_forward_step` until every layer has state (in both branches of a "
                "Conditional too), and pass `flatten` of that"
            )
        given = iter(state)
        flow = _Masked({layer: [next(given) for _ in range(n)] for layer, n in self._holders})
        with _calls.in_mode("forward"):
            outputs = flatten(flow.run(self.model, Tagged(x, torch.tensor(True))))
        marked = [torch.where(y.tag, y.value, torch.full_like(y.value, math.nan)) for y in outputs]
        return (*marked, *(tensor for tensors in flow.states.values() for tensor in tensors))


def _batch_axes(layer: Any, tensors: int) -> list[int | None]:
    if isinstance(layer, nn.RNNBase):
        return [1] * tensors
    has_history = isinstance(layer, Stateful) and tensors > 1
    return [0 if has_history and index == 0 else None for index in range(tensors)]


def export(
    model: nn.Module,
    args: Sequence[Tensor],
    f: Any,
    export_params: bool = True,
    verbose: bool = False,
    training: Any = torch.onnx.TrainingMode.EVAL,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    operator_export_type: Any = torch.onnx.OperatorExportTypes.ONNX,
    opset_version: int | None = None,
    do_constant_folding: bool = True,
    keep_initializers_as_inputs: bool | None = None,
    custom_opsets: Any = None,
) -> None:
    """Write one step. `args` is a frame and the flattened state of a warmed-up stream.

    The graph takes the state as `s0, s1, ...` and gives the next one as `ns0, ns1, ...`.
    """
    wrapper = OnnxWrapper(model)
    inputs, outputs = list(input_names or ["input"]), list(output_names or ["output"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of the exporter that traces
        torch.onnx.export(
            wrapper,
            tuple(x.detach() for x in flatten(args)),
            f,
            dynamo=False,
            export_params=export_params,
            verbose=verbose,
            training=training,
            input_names=inputs + wrapper.state_input_names,
            output_names=outputs + wrapper.state_output_names,
            operator_export_type=operator_export_type,
            opset_version=opset_version,
            do_constant_folding=do_constant_folding,
            dynamic_axes={name: {0: "batch"} for name in inputs + outputs}
            | wrapper.state_dynamic_axes,
            keep_initializers_as_inputs=bool(keep_initializers_as_inputs),
            custom_opsets=custom_opsets,
        )
