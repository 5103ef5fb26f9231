"""Walks all that a model's code can reach from some values, with a way to replace each of them."""

import collections
import dis
import functools
import gc
import io
import logging
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tickwise.importers.torch.blame import is_users
from tickwise.torch_private import CONTENTS

OUTPUTS = (io.IOBase, logging.Logger)
CONTAINERS = (dict, list, set, collections.deque, bytearray)
ABSENT: Any = type("Absent", (), {})()  # in an empty slot or cell

_OWN = "tickwise.importers."
_WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property, frozenset)
_CACHE = type(functools.cache(print))
_PLAIN = (str, bytes, int, float, complex, type(None), torch.Tensor, type(ABSENT))

Path: TypeAlias = tuple[Hashable, ...]
Put: TypeAlias = Callable[[Any], object]


class Opaque:
    """What the walk does not look into."""


@dataclass
class Slot:
    name: str  # for people, as in a module's `state_dict`
    value: Any
    writer: Put | None
    owner: Path = ()  # the first path that reaches this value, if it has parts
    is_attribute: bool = False  # of something that is no container, so that only `put` restores it

    def put(self, value: Any) -> None:
        assert self.writer is not None
        self.writer(value)


_Found: TypeAlias = Iterator[tuple[Path, Slot]]


def reach(roots: Iterable[tuple[Path, Slot]]) -> dict[Path, Slot]:
    found: dict[Path, Slot] = {}
    owners: dict[int, Path] = {}
    waiting = collections.deque(roots)
    while waiting:
        path, slot = waiting.popleft()
        if found.setdefault(path, slot) is not slot:
            continue
        if isinstance(slot.value, _PLAIN):
            waiting += _of_tensor(path, slot) if isinstance(slot.value, torch.Tensor) else ()
            continue
        # Nothing can tell equal tuples apart.
        is_tuple = isinstance(slot.value, tuple)
        slot.owner = path if is_tuple else owners.setdefault(id(slot.value), path)
        if slot.owner is path:
            waiting += _parts(path, slot)
    return found


def globals_of(code: types.CodeType, namespace: Mapping[str, Any]) -> _Found:
    """Those that the code names, also within the modules that it names."""
    names, imported = _names(code), map(sys.modules.get, _imports(code))
    waiting = [namespace, *(vars(module) for module in imported if _is_users(module))]
    yield from _numbers_in(namespace) if "globals" in names else ()
    for own in waiting:
        for name in names:
            value, put = own.get(name, ABSENT), functools.partial(_assign, own, name)
            if isinstance(value, types.ModuleType):
                is_new = _is_users(value) and all(vars(value) is not each for each in waiting)
                waiting += [vars(value)] * is_new
            elif value is not ABSENT or own is namespace:
                yield (id(own), name), Slot(name, value, put, is_attribute=True)


def _numbers_in(namespace: Mapping[str, Any]) -> _Found:
    """For code that does not name them, or names them on a module that it was given."""
    for name, value in [*namespace.items()]:
        if isinstance(value, int | float | torch.Tensor | Opaque):
            put = functools.partial(_assign, namespace, name)
            yield (id(namespace), name), Slot(name, value, put, is_attribute=True)


def _of_tensor(path: Path, slot: Slot) -> _Found:
    """The numbers that the model's code has pinned to it."""
    for key, value in vars(slot.value).items():
        if isinstance(value, int | float | Opaque) and not key.startswith("_"):
            yield (*path, key), _attribute(_within(slot.name, key), slot.value, key)


def _assign(namespace: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _parts(path: Path, slot: Slot) -> _Found:
    x, name = slot.value, slot.name
    if _is_users(x) and not _is_standard(x.__name__):
        yield from _numbers_in(vars(x))
    if isinstance(x, (Opaque, types.ModuleType, *OUTPUTS)):
        return
    if isinstance(x, dict | list | collections.deque):
        for key, value in x.items() if isinstance(x, dict) else enumerate(x):
            own = _within(name, key) if isinstance(x, dict) else name
            yield (*path, key), Slot(own, value, functools.partial(operator.setitem, x, key))
    elif isinstance(x, tuple):
        items = list(x)
        for at, value in enumerate(x):
            put = slot.writer and functools.partial(_replace_item, slot, items, at)
            yield (*path, at), Slot(name, value, put)
    elif isinstance(x, (set, *_WRAPPERS)) or _is_users_cache(x):
        parts = gc.get_referents(x)
        yield from (((*path, at), Slot(name, value, None)) for at, value in enumerate(parts))
    elif isinstance(x, types.FunctionType):
        yield from _of_function(path, name, x)
    elif isinstance(x, type):
        is_own = _is_users(sys.modules.get(x.__module__)) and not _is_standard(x.__module__)
        yield from _of_class(x) if is_own else ()
    elif isinstance(x, torch.nn.Module) or not _is_machinery(type(x)):
        kinds = type(x).__mro__ if hasattr(type(x), "__slots__") else ()
        for member in (member for kind in kinds for member in vars(kind).values()):
            if isinstance(member, types.MemberDescriptorType):
                own = member.__name__
                yield (*path, own), _attribute(_within(name, own), x, own)
        if isinstance(attributes := getattr(x, "__dict__", None), dict):
            yield (*path, "__dict__"), Slot(name, attributes, None)
        kind: Any = type(x)
        yield (kind,), Slot(name, kind, None)


def _replace_item(owner: Slot, items: list[Any], at: int, value: Any) -> None:
    items[at], kind = value, type(owner.value)
    owner.put(kind(*items) if hasattr(kind, "_fields") else kind(items))


def _attribute(name: str, owner: Any, key: str) -> Slot:
    def put(value: Any) -> None:
        if value is ABSENT:
            delattr(owner, key)
        else:
            setattr(owner, key, value)

    try:
        value = vars(owner)[key] if isinstance(owner, type) else getattr(owner, key)
    except (AttributeError, ValueError):
        value = ABSENT
    return Slot(name, value, put, is_attribute=True)


def _of_class(kind: type) -> _Found:
    for key in sorted(vars(kind)):
        if not key.startswith("__") or callable(vars(kind)[key]):
            yield (kind, key), _attribute(f"{kind.__name__}.{key}", kind, key)
    yield from (((base,), Slot("", base, None)) for base in kind.__bases__)


def _of_function(path: Path, name: str, f: types.FunctionType) -> _Found:
    if f.__module__ and f.__module__.startswith(_OWN):  # a hook of the tracer's
        return
    for key, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        yield (*path, key), _attribute(key, cell, "cell_contents")
    for key in ("__defaults__", "__kwdefaults__", "__dict__"):
        yield (*path, key), Slot(name, getattr(f, key), None)
    if is_users(f.__code__.co_filename) and not _is_standard(f.__module__):
        yield from globals_of(f.__code__, f.__globals__)


def _within(name: str, key: Any) -> str:
    return name if key in CONTENTS else f"{name}.{key}".lstrip(".")


def _is_users_cache(x: Any) -> bool:
    """What an `lru_cache` returns can be changed in place."""
    return isinstance(x, _CACHE) and _is_users(sys.modules.get(x.__module__))


def _is_machinery(kind: type) -> bool:
    """The tracer's own objects change while it runs."""
    return f"{kind.__module__}.".startswith(("torch.", "sympy.", _OWN))


def _is_standard(module: str | None) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _is_users(module: Any) -> bool:
    if not isinstance(module, types.ModuleType):
        return False
    return module.__name__ == "__main__" or is_users(
        getattr(module, "__file__", None) or torch.__file__
    )


@functools.lru_cache(4096)
def _imports(code: types.CodeType) -> list[str]:
    steps = [*dis.get_instructions(code)] if dis.opmap["IMPORT_NAME"] in code.co_code[::2] else []
    return [x.argval for x in steps if x.opname == "IMPORT_NAME" and not _is_standard(x.argval)]


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*dict.fromkeys([*code.co_names, *(name for each in inner for name in _names(each))])]
