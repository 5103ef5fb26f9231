"""What every container shares: its children, their state, and the three ways to call it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from tickwise.continual import _calls, utils
from tickwise.continual._flow import FORWARD, STEP, Eager, Flow
from tickwise.continual._layers import has_frames
from tickwise.continual.convert import continual
from tickwise.continual.module import CoModule


class Router(CoModule):
    """A module that is defined by how it passes values on."""

    def _route(self, x: Any, flow: Flow) -> Any:
        raise NotImplementedError

    def forward(self, input: Any) -> Any:
        return self._route(input, FORWARD)

    def forward_step(self, input: Any, update_state: bool = True) -> Any:
        return self._route(input, STEP[bool(update_state)])

    def forward_steps(self, input: Any, pad_end: bool = False, update_state: bool = True) -> Any:
        return self._route(input, Eager("forward_steps", pad_end, update_state))


class Container(Router):
    """A router with children."""

    flatten_state_dict = False

    def _adopt(self, children: Mapping[str, Any]) -> None:
        """Add children. A layer that is already here gets a twin, for a state of its own."""
        seen = {id(module) for module in self.modules()}
        for name, child in children.items():
            nn.Module.add_module(self, name, _with_twins(continual(child), seen))

    @property
    def _children(self) -> list[Any]:
        return list(self._modules.values())

    @property
    def _bursts(self) -> bool:
        return any(getattr(child, "_bursts", False) for child in self._modules.values())

    def forward(self, input: Any) -> Any:
        with _calls.in_mode("forward"):
            return self._route(input, FORWARD)

    def forward_step(self, input: Any, update_state: bool = True) -> Any:
        return _calls.all_or_nothing(self._route, input, STEP[bool(update_state)])

    def forward_steps(self, input: Any, pad_end: bool = False, update_state: bool = True) -> Any:
        return _calls.all_or_nothing(
            self._steps, input if has_frames(input) else None, pad_end, update_state
        )

    def _steps(self, clip: Any, pad_end: bool, update_state: bool) -> Any:
        if not (pad_end and update_state):
            return self._route(clip, Eager("forward_steps", pad_end, update_state))
        # Later layers must not keep what earlier ones make of the padding, so state comes second.
        output = self._route(_cloned(clip), Eager("forward_steps", True, False))
        with _calls.without_hooks():
            self._route(clip, Eager("forward_steps"))
        return output

    def get_state(self) -> Any:
        states = tuple(child.get_state() for child in self._children)
        return states if any(state is not None for state in states) else None

    def set_state(self, state: Any) -> None:
        for child, own in zip(self._children, state or [None] * len(self._modules), strict=True):
            if own is None:
                child.clean_state()
            else:
                child.set_state(own)

    def clean_state(self) -> None:
        self.set_state(None)

    def _pass_on_call_mode(self, name: str) -> None:
        for child in self._children:
            child.call_mode = name

    def state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = False,
    ) -> Any:
        return utils.state_dict(self, destination, prefix, keep_vars, flatten)

    def load_state_dict(  # type: ignore[override]
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        flatten: bool = False,
        assign: bool = False,
    ) -> Any:
        return utils.load_state_dict(self, state_dict, strict, flatten, assign)


def named(modules: tuple[Any, ...]) -> Mapping[str, Any]:
    if len(modules) == 1 and isinstance(modules[0], Mapping):
        return modules[0]
    return {str(index): module for index, module in enumerate(modules)}


def _cloned(x: Any) -> Any:
    """The first of two passes must not change the input in place."""
    if isinstance(x, list | tuple):
        return [_cloned(item) for item in x]
    return x.clone() if hasattr(x, "clone") else x


def _with_twins(module: Any, seen: set[int]) -> Any:
    """A twin shares parameters, buffers and hooks with its original, but not stream state."""
    is_repeat = id(module) in seen
    seen.add(id(module))
    children = {
        name: _with_twins(child, seen)
        for name, child in module._modules.items()
        if child is not None
    }
    changed = any(child is not module._modules[name] for name, child in children.items())
    has_state = isinstance(module, CoModule) and type(module).get_state is not CoModule.get_state
    if not (changed and isinstance(module, Container)) and not (is_repeat and has_state):
        return module
    twin = copy.copy(module)
    if isinstance(module, Container):
        vars(twin)["_modules"] = OrderedDict({**module._modules, **children})
    else:
        twin.clean_state()
    return twin
