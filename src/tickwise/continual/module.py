"""The interface that every continual module has."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tickwise import torch_private
from tickwise.continual._base import _calls
from tickwise.continual._base._calls import call_mode

__all__ = ["CoModule", "PaddingMode", "call_mode"]

_INTERFACE = ("forward", "forward_step", "forward_steps", "clean_state", "delay", "receptive_field")

if TYPE_CHECKING:
    _Beside = nn.Module
else:
    _Beside = object  # a mixin, so that it can stand before or after nn.Module among the bases


class PaddingMode(enum.Enum):
    ZEROS = "zeros"
    REPLICATE = "replicate"
    NEG_INF = "neg_inf"


class _Default:
    """A computed attribute that an instance or a subclass may simply assign."""

    def __init__(self, compute: Any) -> None:
        self.compute = compute

    def __get__(self, module: Any, _owner: Any = None) -> Any:
        return self if module is None else self.compute(module)


class CoModule(_Beside):
    """A mixin beside `nn.Module`. Clips are `(B, C, T, *space)`; frames lack the `T`.

    A subclass supplies `forward`, and either both stepping methods, or
    `_forward_step(input, state) -> (output or None, state)` with `get_state`, `set_state` and
    `clean_state`.
    """

    receptive_field: Any = 1
    stride: Any = (1,)
    padding: Any = (0,)
    delay: Any = _Default(lambda m: max(0, m.receptive_field - 1 - m.padding[0]))

    _latest_frame: Any = None  # for the shape of the end padding
    _bursts: Any = False  # whether a step can give several frames

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__call__ is nn.Module.__call__:
            type.__setattr__(cls, "__call__", CoModule.__call__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (mode := _calls.current_mode(self)) == "forward":
            return nn.Module.__call__(self, *args, **kwargs)
        return _calls.call(self, getattr(self, mode), *args, **kwargs)

    @property
    def call_mode(self) -> Any:
        """What a call runs. Set by name; reads as 0 (forward), 1 (steps) or 2 (step)."""
        return torch.tensor(_calls.MODES.index(vars(self).get("call_mode", "forward")))

    @call_mode.setter
    def call_mode(self, mode: Any) -> None:
        vars(self)["call_mode"] = name = _calls.mode_name(mode)
        self._pass_on_call_mode(name)

    def _pass_on_call_mode(self, name: str) -> None:
        pass

    @staticmethod
    def is_valid(module: Any) -> bool:
        """Whether a module, or a class, has the stepping interface."""
        owner = module if isinstance(module, type) else type(module)
        return all(hasattr(owner, name) or hasattr(module, name) for name in _INTERFACE)

    def get_state(self) -> Any:
        """A value that later steps leave as it is; None while the stream is fresh.

        By default, the states of the layers within.
        """
        states = tuple(layer.get_state() for layer in layers_within(self))
        return states if any(state is not None for state in states) else None

    def set_state(self, state: Any) -> None:
        layers = list(layers_within(self))
        for layer, own in zip(layers, state or [None] * len(layers), strict=bool(layers)):
            CoModule._restore(layer, own)

    def clean_state(self) -> None:
        """Start a fresh stream."""
        for layer in layers_within(self):
            layer.clean_state()

    def _forward_step(self, input: Any, prev_state: Any = None) -> tuple[Any, Any]:
        """One step from a given state, which leaves the module's own state alone."""
        if type(self).forward_step is CoModule.forward_step:
            raise NotImplementedError(
                f"{type(self).__name__} needs `_forward_step` or `forward_step`"
            )
        own = self.get_state()
        try:
            self._restore(prev_state)
            return self.forward_step(input), self.get_state()
        finally:
            self._restore(own)

    def _restore(self, state: Any) -> None:
        if state is None:
            self.clean_state()
        else:
            self.set_state(state)

    def _commit(self, before: Any, after: Any) -> None:
        if (log := _calls.undo_log.get()) is not None:
            log.append(functools.partial(self._restore, before))
        if after is not None:
            self.set_state(after)

    def forward_step(self, input: Any, update_state: bool = True) -> Any:
        """One frame in; one frame out, or None during warm-up and in the gaps of a stride."""
        vars(self)["_latest_frame"] = input.detach() if isinstance(input, Tensor) else None
        before = self.get_state()
        output, after = self._forward_step(input, before if update_state else _copied(before))
        if update_state:
            self._commit(before, after)
        return output

    def forward_steps(self, input: Any, pad_end: bool = False, update_state: bool = True) -> Any:
        """The outputs of a step on each frame, stacked on axis 2, or None if there are none.

        With `pad_end`, also those that the end padding gives; the stream can still go on.
        """
        before = self.get_state()
        state, outputs = _copied(before), []
        for frame in () if input is None else input.unbind(2):
            output, state = self._forward_step(frame, state)
            outputs.append(output)
            vars(self)["_latest_frame"] = frame.detach()
        ending = _copied(state)
        for _ in range(self.padding[0] if pad_end and state is not None else 0):
            output, ending = self._forward_step(torch.zeros_like(self._latest_frame), ending)
            outputs.append(output)
        if update_state:
            self._commit(before, state)
        outputs = [output for output in outputs if output is not None]
        return torch.stack(outputs, 2) if outputs else None

    def warm_up(self, step_shape: Any) -> None:
        """Feed `delay` fill frames of this shape, batch included."""
        like = next(self.parameters(), torch.empty(0))
        fill = -math.inf if getattr(self, "temporal_fill", None) == "neg_inf" else 0
        with torch.no_grad():
            for _ in range(self.delay):
                self.forward_step(like.new_full(tuple(step_shape), fill))


def layers_within(module: nn.Module) -> Iterator[Any]:
    """The outermost descendants that have the state methods."""
    for child in torch_private.children(module).values():
        if child is not None:
            yield from [child] if hasattr(child, "get_state") else layers_within(child)


def _copied(state: Any) -> Any:
    """A subclass may change the state that it is given in place."""
    if isinstance(state, list | tuple):
        return [*map(_copied, state)] if isinstance(state, list) else tuple(map(_copied, state))
    return state.clone() if isinstance(state, Tensor) else state
