"""Graphs as JSON values and named arrays.

Decoding checks only that each value has the right type. Whether a graph makes sense is for
`stream.verify` to say.
"""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.ir.graph import Graph, Kind, Node, Tensor, constant
from tickwise.ir.length import Floor, Length, Max, Size
from tickwise.ir.storage import Values
from tickwise.ir.window import Window
from tickwise.ops.primitives.base import PRIMITIVES, primitive_of

_MOST_DEPTH = 64  # of a length, an attribute or a graph within another
_Value = TypeVar("_Value")


def expect(value: Any, kind: type[_Value]) -> _Value:
    """JSON's own types, exactly: a bool is no int, and an int fits 64 bits."""
    too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
    if too_large or not isinstance(value, kind) or type(value) is not kind:
        raise BadInput(f"expected {kind.__name__}, got {value!r:.40}")
    return value


def fields(value: Any, *names: str) -> list[Any]:
    """The values of an object that has these keys and no others."""
    if set(expect(value, dict)) != set(names):
        raise BadInput(f"expected the fields {', '.join(names)}, got {list(value)!r:.80}")
    return [value[name] for name in names]


def pick(items: list[_Value], index: Any) -> _Value:
    if not 0 <= expect(index, int) < len(items):
        raise BadInput(f"{index} refers to no entry of a table of {len(items)}")
    return items[int(index)]


def look_up(table: Mapping[str, _Value], name: Any, what: str) -> _Value:
    if expect(name, str) not in table:
        raise BadInput(f"there is no {what} called {name!r:.40}")
    return table[name]


def deeper(depth: int) -> int:
    if depth >= _MOST_DEPTH:
        raise BadInput(f"it nests more than {_MOST_DEPTH} levels deep")
    return depth + 1


class Encoder:
    """Numbers tensors and lengths in the order of use, so that equal graphs encode equally."""

    def __init__(self, with_sources: bool = True) -> None:
        self.constants: dict[str, Values] = {}
        self._with_sources = with_sources
        self._tensors: dict[Tensor, int] = {}
        self._lengths: dict[Size, int] = {}

    def tables(self) -> dict[str, Any]:
        """What the values encoded so far refer to."""
        tensors = [self._described(x, number) for x, number in self._tensors.items()]
        return {"lengths": [_encode_size(size) for size in self._lengths], "tensors": tensors}

    def _described(self, x: Tensor, number: int) -> Any:
        if x.kind is Kind.CONSTANT:
            self.constants[f"constant.{number}"] = x.held
            return f"constant.{number}"
        frames = None if x.frames is None else self.size(x.frames)
        return {"frames": frames, "frame": [*map(int, x.frame)], "dtype": x.dtype.name}

    def size(self, size: Size) -> int:
        return self._lengths.setdefault(size, len(self._lengths))

    def _numbers(self, tensors: tuple[Tensor, ...]) -> list[int]:
        return [self._tensors.setdefault(x, len(self._tensors)) for x in tensors]

    def graph(self, graph: Graph) -> dict[str, Any]:
        return {
            "inputs": self._numbers(graph.inputs),
            "nodes": [self._node(node) for node in graph.nodes],
            "outputs": self._numbers(graph.outputs),
        }

    def _node(self, node: Node) -> dict[str, Any]:
        stored = primitive_of(node).stored_attributes(node)
        return {
            "op": node.op.name,
            "inputs": self._numbers(node.inputs),
            "outputs": self._numbers(node.outputs),
            "attrs": {name: self._attribute(stored[name]) for name in sorted(stored)},
            "source": node.source if self._with_sources else "",
        }

    def _attribute(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self._attribute(value.item())
            case None | bool() | int() | str():
                return value
            case float():
                return {"float": repr(value)}  # JSON has no infinity
            case tuple() | list():
                return [self._attribute(item) for item in value]
            case Window():
                return {"window": self._attribute(dataclasses.astuple(value))}
            case Graph():
                return {"graph": self.graph(value)}
        raise TypeError(f"an attribute of type {type(value).__name__} has no stored form")


def _encode_size(size: Size) -> Any:
    """An int, or a constant followed by terms, each a factor, a kind and its operands."""
    if not isinstance(size, Length):
        return int(size)
    encoded: list[Any] = [int(size.constant)]
    for atom, factor in size.terms:
        match atom:
            case Floor(numerator, divisor):
                encoded.append([int(factor), "floor", _encode_size(numerator), int(divisor)])
            case Max(faster, slower):
                encoded.append([int(factor), "max", _encode_size(faster), _encode_size(slower)])
            case None:
                encoded.append([int(factor), "time"])
    return encoded


def _decode_size(value: Any, depth: int = 0) -> Size:
    if type(value) is not list or len(value) < 2:
        return expect(value, int)
    terms: list[tuple[Floor | Max | None, int]] = []
    for term in value[1:]:
        match term:
            case [factor, "floor", [_, _, *_] as numerator, divisor] if expect(divisor, int) > 0:
                inner = expect(_decode_size(numerator, deeper(depth)), Length)
                terms.append((Floor(inner, divisor), expect(factor, int)))
            case [factor, "max", [_, _, *_] as faster, slower]:
                inner = expect(_decode_size(faster, deeper(depth)), Length)
                terms.append((Max(inner, _decode_size(slower, deeper(depth))), expect(factor, int)))
            case [factor, "time"]:
                terms.append((None, expect(factor, int)))
            case _:
                raise BadInput(f"expected a term of a length, got {term!r:.40}")
    return Length(tuple(terms), expect(value[0], int))


class Decoder:
    def __init__(self, tables: Any, constants: Mapping[str, Values]) -> None:
        lengths, tensors = fields(tables, "lengths", "tensors")
        self.lengths = [_decode_size(size) for size in expect(lengths, list)]
        self._tensors = [self._tensor(x, constants) for x in expect(tensors, list)]
        if sorted(x for x in tensors if type(x) is str) != sorted(constants):
            raise BadInput("each array must be the value of one constant")

    def _tensor(self, value: Any, constants: Mapping[str, Values]) -> Tensor:
        if type(value) is str:
            return constant(look_up(constants, value, "array"))
        frames, frame, dtype = fields(value, "frames", "frame", "dtype")
        return Tensor(
            None if frames is None else self.size(frames),
            tuple(expect(size, int) for size in expect(frame, list)),
            look_up(MODEL_DTYPES, dtype, "dtype"),
        )

    def size(self, index: Any) -> Size:
        return pick(self.lengths, index)

    def _listed(self, numbers: Any) -> tuple[Tensor, ...]:
        return tuple(pick(self._tensors, number) for number in expect(numbers, list))

    def graph(self, value: Any, depth: int = 0) -> Graph:
        inputs, nodes, outputs = fields(value, "inputs", "nodes", "outputs")
        decoded = tuple(self._node(node, depth) for node in expect(nodes, list))
        return Graph(self._listed(inputs), decoded, self._listed(outputs))

    def _node(self, value: Any, depth: int) -> Node:
        op, inputs, outputs, attrs, source = fields(
            value, "op", "inputs", "outputs", "attrs", "source"
        )
        inputs, outputs = self._listed(inputs), self._listed(outputs)
        place = f"{expect(op, str)!r:.40} in {expect(source, str)!r:.80}"
        if (kind := PRIMITIVES.get(op)) is None or not kind.stored:
            raise BadInput(f"{place}: no such op; a later tickwise may have it")
        stored = {name: self._attribute(item, depth) for name, item in expect(attrs, dict).items()}
        given, types = kind.attributes_of(stored, len(inputs), len(outputs)), _types(op)
        if given.keys() != types.keys() or not all(_is(given[key], types[key]) for key in types):
            raise BadInput(f"{place}: it has the wrong operands or attributes")
        return Node(kind(**given), inputs, outputs, source)

    def _attribute(self, value: Any, depth: int) -> Any:
        match value:
            case None | bool() | str():
                return value
            case list():
                return tuple(self._attribute(item, deeper(depth)) for item in value)
            case {"float": str(text)}:
                return decode_float(text)
            case {"window": [size, stride, dilation, start, fill]}:
                geometry = (expect(number, int) for number in (size, stride, dilation, start))
                return dataclasses.replace(
                    Window(*geometry), fill=self._attribute(fill, deeper(depth))
                )
            case {"graph": graph}:
                return self.graph(graph, deeper(depth))
        return expect(value, int)


@functools.cache
def _types(name: str) -> dict[str, Any]:
    """Of a primitive's attributes."""
    hints = typing.get_type_hints(kind := PRIMITIVES[name])
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _is(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return type(value) is tuple and all(_is(item, arguments[0]) for item in value)
    return value in arguments if origin is typing.Literal else type(value) is hint


def decode_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise BadInput(f"expected a number, got {text!r:.40}") from None
