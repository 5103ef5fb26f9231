"""Collects the nodes of a graph while ops are called."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tickwise.errors import not_streamable
from tickwise.ir import INDEX, Graph, Length, Node, Size, Tensor, constant, length
from tickwise.ir.graph import Op
from tickwise.ir.model import Limit, Requirement

_CURRENT: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


@dataclass
class Builder:
    max_total: int | None = None  # the user's `max_length`, in units of T
    source: str = ""
    nodes: list[Node] = field(default_factory=list)
    producers: dict[Tensor, Node] = field(default_factory=dict)
    requirements: dict[Size, Requirement] = field(default_factory=dict)
    limit: Limit | None = None
    remembers_all: bool = False
    index_ranges: dict[Tensor, range] = field(default_factory=dict)
    seed: Tensor = field(default_factory=lambda: Tensor(None, (), INDEX))  # an input, if it is read
    draws: int = 0  # of noise, so far
    rounds: Any = None  # a `composites.loops.Rounds`, while a step of a loop over time is built
    _known: dict[Hashable, Tensor] = field(default_factory=dict)
    _names: dict[int, tuple[weakref.ref[np.ndarray], str]] = field(default_factory=dict)

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def for_body(self) -> Builder:
        """A builder for the body of a node that this one is about to add."""
        return Builder(source=self.source, _names=self._names)

    def name(self, array: np.ndarray, name: str) -> None:
        """Have each constant that is a view of this array carry the name."""
        owner = _owner(array)
        self._names[id(owner)] = weakref.ref(owner), name

    def name_of(self, array: np.ndarray) -> str:
        owner = _owner(array)
        named, name = self._names.get(id(owner), (None, ""))
        return name if named is not None and named() is owner else ""

    def add(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        node = Node(op, tuple(inputs), tuple(outputs), self.source)
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(outputs, node))

    def emit(self, op: Op, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
        """Add a node, unless an equal one exists; return its output."""
        operands = tuple(_identity(tensor) for tensor in inputs)
        key = (repr(op), operands, output.frames, output.frame, output.dtype)
        if key not in self._known:
            self.add(op, inputs, [output])
            self._known[key] = output
        return self._known[key]

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        return Graph(tuple(inputs), tuple(self.nodes), tuple(outputs)).pruned()

    def require(self, slack: Size, need: str, too_short: bool = False) -> None:
        """Record that the graph is only right for lengths at which `slack >= 0`."""
        if not length.never_negative(slack):
            self.requirements.setdefault(slack, Requirement(slack, self.source, need, too_short))

    def require_equal(self, a: Size, b: Size, need: str) -> None:
        if length.same(a, b):
            return
        if length.rate(a) != length.rate(b) or length.late_values(a - b).all():
            raise not_streamable(
                f"needs {need}, but they are {a} and {b} for an input of T frames",
                "crop or pad one branch so that both have the same length for every input",
            )
        self.require(a - b, need)
        self.require(b - a, need)

    def bound(self, frames: Length, most: int, cause: str) -> None:
        """Record that a stream must end before `frames` exceeds `most`."""
        self.bound_total(length.longest_total(frames, most), cause)

    def bound_total(self, total: int, cause: str) -> None:
        if self.limit is None or total < self.limit.total:
            self.limit = Limit(total, cause)


def _identity(tensor: Tensor) -> Hashable:
    """Small constants are equal by value, so that expressions with literals are shared."""
    if tensor.value is not None and tensor.value.size == 1:
        return tensor.frame, tensor.dtype, np.asarray(tensor.value).tobytes()
    return tensor


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def current() -> Builder:
    return _CURRENT.get()


def current_if_any() -> Builder | None:
    return _CURRENT.get(None)


def bound_to_sample(total: int) -> int:
    """Ends every stream at this T, or where it has to end anyway, and returns that."""
    builder = current()
    cause = f"the positions that {builder.source} computes are only checked that far"
    builder.bound_total(min(total, builder.max_total or total), cause)
    assert builder.limit is not None
    return builder.limit.total


def weight(value: np.ndarray | float, name: str = "") -> Tensor:
    """A constant. Without a `name`, it takes that of the array that it is a view of."""
    value = np.asarray(value)  # indexing can leave a NumPy scalar
    if (builder := current_if_any()) is not None:
        if name:
            builder.name(value, name)
        name = builder.name_of(value)
    return constant(value, name)
