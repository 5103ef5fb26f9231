"""Notes all that a model's code can reach, to tell what a call changed, and to undo that."""

import collections
import copy
import functools
import gc
import io
import logging
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tickwise.importers.torch.blame import is_users
from tickwise.importers.torch.rehearsal import put_back
from tickwise.torch_private import CONTENTS, write_count

_CONTAINERS = (dict, list, set, collections.deque, bytearray)
_WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property)
_ADVANCING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_OUTPUTS = (io.IOBase, logging.Logger)
_ABSENT = object()


@dataclass(frozen=True)
class _Watched:
    changes: Callable[[], list[str]]  # their names
    undo: Callable[[], object]


class Footprint:
    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []  # one may have several names
        self._watched: list[_Watched] = []
        self._seen: dict[int, Any] = {}
        waiting = collections.deque([("", model)])
        while waiting:
            path, value = waiting.popleft()
            if isinstance(value, torch.Tensor):
                self.tensors.append((path, value))
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._note(path, value)

    def changes(self) -> list[str]:
        return [name for each in self._watched for name in each.changes()]

    def undo(self) -> None:
        """An iterator or a generator of random numbers cannot be put back."""
        for each in self._watched:
            if each.changes():
                each.undo()

    def _watch(self, path: str, is_same: Callable[[], object], undo: Callable[[], object]) -> None:
        self._watched.append(_Watched(lambda: [] if is_same() else [path], undo))

    def _note(self, path: str, x: Any) -> list[tuple[str, Any]]:
        """Returns what `x` holds, each with its path."""
        if isinstance(x, torch.Tensor):
            self._note_tensor(path, x)
        elif isinstance(x, np.ndarray):
            old = x.copy()
            self._watch(path, lambda: x.tobytes() == old.tobytes(), lambda: np.copyto(x, old))
        elif isinstance(x, _ADVANCING) and not isinstance(x, _OUTPUTS):
            state = _pickled(x)
            self._watch(path, lambda: state and _pickled(x) == state, lambda: None)
        elif isinstance(x, dict):
            self._note_entries(path, x)
            return [(_within(path, key), value) for key, value in x.items()]
        elif isinstance(x, _CONTAINERS):
            before = copy.copy(x)
            self._watch(
                path, lambda: [*map(id, x)] == [*map(id, before)], lambda: put_back(x, before)
            )
            return [(path, item) for item in x]
        elif isinstance(x, (tuple, frozenset, *_WRAPPERS)):
            return [(path, item) for item in gc.get_referents(x)]
        elif isinstance(x, types.FunctionType):
            return self._note_function(path, x)
        elif isinstance(x, type):
            return self._note_class(x) if _is_users(sys.modules.get(x.__module__)) else []
        elif not isinstance(x, _OUTPUTS) and (_is_users(x) or not isinstance(x, types.ModuleType)):
            members = (m for kind in type(x).__mro__ for m in vars(kind).values())
            has_slots = hasattr(type(x), "__slots__")
            slots = (
                m.__name__
                for m in members
                if has_slots and isinstance(m, types.MemberDescriptorType)
            )
            held = [self._note_attribute(_within(path, name), x, name) for name in slots]
            return [*held, (path, getattr(x, "__dict__", None)), (path, type(x))]
        return []

    def _note_tensor(self, path: str, x: torch.Tensor) -> None:
        if (
            x.layout != torch.strided
            or x.is_meta
            or x.is_inference()
            or torch.nn.parameter.is_lazy(x)
        ):
            return
        memory, old, writes = x.data, x.detach().clone(), write_count(x)

        def is_same() -> bool:
            is_untouched = x.is_set_to(memory) and write_count(x) == writes
            return is_untouched and bool(((x == old) | (x != x) & (old != old)).all())

        def undo() -> None:
            x.data = memory if torch.equal(memory, old) else memory.copy_(old)

        self._watch(path, is_same, undo)

    def _note_entries(self, path: str, x: dict[Any, Any]) -> None:
        before = dict(x)
        # The hooks of torch's norms make a weight anew on each call, from these parameters.
        stored = (name for table in CONTENTS for name in x.get(table, ()))
        sources = [name for name in stored if name.endswith(("_g", "_orig"))]
        harmless = {"__warningregistry__", *(name.rpartition("_")[0] for name in sources)}

        def changes() -> list[str]:
            keys = (k for k in {**before, **x} if x.get(k, _ABSENT) is not before.get(k, _ABSENT))
            return [_within(path, key) for key in keys if key not in harmless]

        self._watched.append(_Watched(changes, lambda: put_back(x, before)))

    def _note_attribute(self, path: str, owner: Any, name: str) -> tuple[str, Any]:
        def read() -> Any:
            try:
                return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
            except (AttributeError, KeyError, ValueError):  # an empty slot or cell
                return _ABSENT

        old = read()
        self._watch(
            path,
            lambda: read() is old,
            lambda: delattr(owner, name) if old is _ABSENT else setattr(owner, name, old),
        )
        return path, old

    def _note_class(self, kind: type) -> list[tuple[str, Any]]:
        own = {*vars(kind)}

        def added() -> list[str]:
            return [name for name in vars(kind) if name not in own and not name.startswith("__")]

        def undo() -> None:
            for name in added():
                delattr(kind, name)

        self._watched.append(_Watched(added, undo))
        held = [self._note_attribute(f"{kind.__name__}.{name}", kind, name) for name in sorted(own)]
        return [*held, *(("", base) for base in kind.__bases__)]

    def _note_function(self, path: str, f: types.FunctionType) -> list[tuple[str, Any]]:
        cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        held = [self._note_attribute(name, cell, "cell_contents") for name, cell in cells]
        held += [(path, each) for each in (f.__defaults__, f.__kwdefaults__, vars(f))]
        if is_users(f.__code__.co_filename):
            self._note_entries("", f.__globals__)
            held += [(n, f.__globals__[n]) for n in _names(f.__code__) if n in f.__globals__]
        return held


def _within(path: str, key: Any) -> str:
    """As in a module's `state_dict`."""
    return path if key in CONTENTS else f"{path}.{key}".lstrip(".")


def _is_users(module: Any) -> bool:
    if not isinstance(module, types.ModuleType):
        return False
    return module.__name__ == "__main__" or is_users(
        getattr(module, "__file__", None) or torch.__file__
    )


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _pickled(x: Any) -> bytes | None:
    try:
        return pickle.dumps(x)
    except Exception:  # a generator, or an iterator of the user's
        return None
