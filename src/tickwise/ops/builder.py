"""Collects the nodes of a graph while ops are called."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tickwise.errors import not_streamable
from tickwise.ir import Graph, Length, Node, Size, Tensor, length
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
    _known: dict[Hashable, Tensor] = field(default_factory=dict)

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def add(
        self, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **attrs: Any
    ) -> None:
        node = Node(op, tuple(inputs), tuple(outputs), attrs, self.source)
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(outputs, node))

    def emit(self, op: str, inputs: Sequence[Tensor], output: Tensor, **attrs: Any) -> Tensor:
        """Add a node, unless an equal one exists; return its output."""
        operands = tuple(_identity(tensor) for tensor in inputs)
        key = (op, operands, output.frames, output.frame, output.dtype, repr(attrs))
        if key not in self._known:
            self.add(op, inputs, [output], **attrs)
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


def current() -> Builder:
    return _CURRENT.get()
