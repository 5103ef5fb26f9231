"""Runs and traces the user's model so that nothing of it stays behind."""

import collections
import contextlib
import copy
import io
import logging
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tickwise.torch_private import is_fake, unwinding_transforms

_CONTAINERS = (dict, list, set, collections.deque)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DEEPEST = 3  # a global object, its attribute, and a container in that
_LARGEST_STATE = 1 << 22  # elements; more is a table
_MOST_ITEMS = 1000  # more is data, not a cache


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch.export warns, logs and prints partial graphs; our errors say what matters."""
    logger = logging.getLogger("torch")
    before = logger.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def rehearsal(model: Any, is_short: bool = True) -> Iterator[None]:
    """For running the user's model on inputs of our choosing: what it stores is put back.

    oneDNN crashes the process on some very short inputs. On long ones it saves much memory.
    """
    own = [vars(module) for module in model.modules()]
    containers = [*own, *(v for each in own for v in each.values() if isinstance(v, list | dict))]
    saved = [(container, copy.copy(container)) for container in containers]
    for named in (each for each in containers if isinstance(each, dict)):
        for name, x in named.items():
            if type(x) is torch.Tensor and x.numel() <= _LARGEST_STATE and not x.requires_grad:
                named[name] = x.clone()  # it may be written to
    uses_onednn = torch.backends.mkldnn.enabled and not is_short
    try:
        with (
            quietly(),
            unwinding_transforms(),
            torch.backends.mkldnn.flags(uses_onednn, allow_tf32=None, fp32_precision=None),
        ):
            yield
    finally:
        for container, before in saved:
            put_back(container, before)


def _entries(container: Any) -> list[Any]:
    is_mapping = isinstance(container, dict | types.MappingProxyType)
    return [*container, *container.values()] if is_mapping else [*container]


def put_back(container: Any, before: Any) -> None:
    if [*map(id, _entries(container))] == [*map(id, _entries(before))]:
        return
    if isinstance(container, dict):
        for key in container.keys() - before.keys():  # never empty, since it may be a namespace
            del container[key]
        container.update(before)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _is_traced(value: Any, depth: int = _DEEPEST) -> bool:
    if isinstance(value, _SYMBOLIC) or is_fake(value):
        return True
    if isinstance(value, type | types.ModuleType) or not depth:
        return False
    inside = value if isinstance(value, (*_CONTAINERS, tuple)) else getattr(value, "__dict__", ())
    return any(_is_traced(entry, depth - 1) for entry in _entries(inside)[:_MOST_ITEMS])


class Caches:
    """The places outside a module's own attributes where traced code could store a tensor.

    A traced tensor has no values, so a cache that kept one would break the model for good.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._memoised: list[tuple[Any, int]] = []

    def remember(self, values: Iterable[Any], files: Any, depth: int = _DEEPEST) -> None:
        """`files` tells whether a file's name is the user's."""
        for value in values:
            if id(value) in self._seen or isinstance(value, torch.Tensor | types.ModuleType):
                continue
            self._seen[id(value)] = value
            inside = self._note(value, files)
            if depth:
                self.remember(inside, files, depth - 1)

    def _note(self, value: Any, files: Any) -> list[Any]:
        """Returns what the value holds."""
        if type(value) in (*_CONTAINERS, collections.OrderedDict, collections.defaultdict):
            if len(value) > _MOST_ITEMS:
                return []
            self._containers.append((value, copy.copy(value)))
            return _entries(value)
        if isinstance(value, types.FunctionType):
            if not files(value.__code__.co_filename):
                return []
            cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
            self._cells += [(cell, cell.cell_contents) for cell in cells]
            held = [*(value.__defaults__ or ()), *(cell.cell_contents for cell in cells)]
            return [vars(value), *held]
        if isinstance(value, type):
            self._classes.append((value, dict(vars(value))))
            return [*vars(value).values()]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if hasattr(type(value), "cache_info"):
            self._memoised.append((value, value.cache_info().misses))
            return []
        own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
        return self._note(own, files) if type(own) is dict else []

    def forget_traced(self) -> None:
        """A flag may say that a cache is filled, so all that changed beside a leak goes too."""
        for function, misses in self._memoised:
            if function.cache_info().misses > misses:
                function.cache_clear()
        now = [*self._containers, *((vars(kind), before) for kind, before in self._classes)]
        now += [([cell.cell_contents], [before]) for cell, before in self._cells]
        if not any(_is_traced(x) for each, before in now for x in _gained(each, before)):
            return
        for container, before in self._containers:
            put_back(container, before)
        for cell, before in self._cells:
            cell.cell_contents = before
        for kind, before in self._classes:
            for name, value in [*vars(kind).items()]:
                if name not in before:
                    delattr(kind, name)
                elif value is not before[name]:
                    setattr(kind, name, before[name])


def _gained(container: Any, before: Any) -> list[Any]:
    old = set(map(id, _entries(before)))
    return [entry for entry in _entries(container) if id(entry) not in old]


@contextlib.contextmanager
def tracelessly(model: torch.nn.Module) -> Iterator[Caches]:
    caches = Caches()
    try:
        with rehearsal(model), contextlib.redirect_stdout(io.StringIO()):
            yield caches
    finally:
        caches.forget_traced()
