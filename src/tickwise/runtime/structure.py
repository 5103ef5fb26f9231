"""How a model nests its outputs, as JSON. No class of the user's is stored, or imported again."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import BadInput, Unsupported
from tickwise.runtime.serial import decode_float, deeper, expect
from tickwise.stream.limits import MOST_NESTING

Pack: TypeAlias = Callable[[Sequence[Any]], Any]


class Record(dict[Any, Any]):
    """Stands in for a dataclass, or a dict of a class of its own. Its items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@functools.cache
def _tuple_class(name: str, names: tuple[str, ...]) -> Any:
    def reduce(items: Any) -> Any:  # pickle cannot find this class by its name
        return _named_tuple, (name, names, tuple(items))

    base = collections.namedtuple(name, names, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})


def _named_tuple(name: str, names: tuple[str, ...], items: Sequence[Any]) -> Any:
    return _tuple_class(name, names)(*items)


def describe(pack: Pack, count: int) -> Any:
    markers = [np.zeros(1) for _ in range(count)]
    numbers = {id(marker): number for number, marker in enumerate(markers)}

    def described(value: Any, depth: int = 0) -> Any:
        if depth > MOST_NESTING:
            raise Unsupported(
                f"cannot save a model whose result nests more than {MOST_NESTING} levels deep. "
                "Fix: return a flatter one."
            )
        if id(value) in numbers:
            return {"output": numbers[id(value)]}
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": repr(value)}
        if isinstance(value, tuple | list):
            items = [described(item, depth + 1) for item in value]
            if hasattr(value, "_fields"):
                return {"tuple": items, "name": type(value).__name__, "fields": value._fields}
            return {"tuple" if isinstance(value, tuple) else "list": items}
        if isinstance(value, dict):
            pairs = list(value.items())
        elif dataclasses.is_dataclass(value):
            pairs = [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value)]
        else:
            raise Unsupported(
                f"cannot save a model that returns a {type(value).__name__}. "
                "Fix: return tensors in tuples, lists, dicts or dataclasses."
            )
        kind = "dict" if type(value) is dict else "record"
        return {kind: [[described(key), described(item, depth + 1)] for key, item in pairs]}

    return described(pack(markers))


def packer(description: Any, count: int) -> Pack:
    used: list[int] = []

    def literal(value: Any, depth: int = 0) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case {"float": str(text)}:
                return decode_float(text)
            case {"tuple": list(items)}:
                return tuple(literal(item, deeper(depth)) for item in items)
        raise BadInput(f"expected a part of the result's structure, got {value!r:.40}")

    def made(value: Any, depth: int) -> Pack:
        match value:
            case {"output": number}:
                used.append(expect(number, int))
                return lambda arrays: arrays[number]
            case {"tuple": list(items)} | {"list": list(items)}:
                parts, kind = [made(item, deeper(depth)) for item in items], _sequence(value)
                return lambda arrays: kind([part(arrays) for part in parts])
            case {"dict": list(pairs)} | {"record": list(pairs)} if all(
                type(pair) is list and len(pair) == 2 for pair in pairs
            ):
                named = {literal(key): made(item, deeper(depth)) for key, item in pairs}
                if len(named) < len(pairs):
                    raise BadInput("the result's structure has a key twice")
                mapping = dict if "dict" in value else Record
                return lambda arrays: mapping({key: part(arrays) for key, part in named.items()})
        constant = literal(value)
        return lambda _arrays: constant

    pack = made(description, 0)
    if sorted(used) != list(range(count)):
        raise BadInput("the result's structure must hold each output once")
    return pack


def _sequence(value: dict[str, Any]) -> Pack:
    if "tuple" not in value:
        return list
    if "fields" not in value:
        return tuple
    name = expect(value.get("name"), str)
    names = tuple(expect(field, str) for field in expect(value["fields"], list))
    try:
        _named_tuple(name, names, expect(value["tuple"], list))
    except (ValueError, TypeError, SyntaxError):
        raise BadInput(f"there can be no named tuple {name!r:.40} with these fields") from None
    return functools.partial(_named_tuple, name, names)
