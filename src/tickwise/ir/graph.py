"""Tensors, nodes and graphs."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from tickwise.ir.length import Size
from tickwise.ir.storage import FLOAT32, Storage, Values


class Kind(enum.Enum):
    CONSTANT = "constant"  # known when compiling
    VARIABLE = "variable"  # always live, one per stream
    INTERMEDIATE = "intermediate"  # a graph's input, or live from its producer to its last reader


@dataclass(frozen=True, eq=False)
class Tensor:
    """Axis 0 is always time; a tensor that does not change over time has size 1 there."""

    frames: Size | None  # offline: a Length; in a step graph: per tick; None: static
    frame: tuple[int, ...]
    dtype: np.dtype[Any]
    kind: Kind = Kind.INTERMEDIATE
    values: Values | None = field(default=None, repr=False)  # constants only
    name: str = ""  # of a weight or a variable, as its user knows it

    @property
    def frame_size(self) -> int:
        return math.prod(self.frame)

    @property
    def rows(self) -> int:
        """The size of axis 0 in a step graph."""
        return self.frames if isinstance(self.frames, int) else 1

    @property
    def nbytes(self) -> int:
        return self.rows * self.frame_size * self.dtype.itemsize

    @property
    def held(self) -> Values:
        assert self.values is not None
        return self.values

    @property
    def value(self) -> np.ndarray | None:
        """Of a constant, with axis 0. For a narrow or a packed weight, each use makes a copy."""
        return None if self.values is None else self.values.read()[None]

    @property
    def storage(self) -> Storage:
        return FLOAT32 if self.values is None else self.values.storage

    @property
    def scalar(self) -> Any:
        """The one value of a constant that repeats it everywhere, else None."""
        return None if self.values is None else self.values.only


def constant(value: np.ndarray | Values, name: str = "") -> Tensor:
    values = value if isinstance(value, Values) else Values(np.asarray(value))
    return Tensor(None, values.shape, values.dtype, Kind.CONSTANT, values, name)


class Role(enum.Enum):
    """What passes need to know about an op that they do not know by name."""

    POINTWISE = enum.auto()
    VIEW = enum.auto()  # the same elements at other indices
    JOIN = enum.auto()  # its inputs side by side
    TILED = enum.auto()  # computed in registers, so pointwise ops can follow before the store
    OPAQUE = enum.auto()  # any other function
    TIME = enum.auto()  # its output has other frames than its input; streamify replaces it


@dataclass(frozen=True)
class Op:
    """What a node does. The fields of a subclass are its attributes; see `ops.primitives`."""

    name: ClassVar[str]
    role: ClassVar[Role] = Role.OPAQUE

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in vars(self).values() if isinstance(value, Graph)]


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    source: str  # the path of the user's module

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    def pruned(self) -> Graph:
        """The graph without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), self.outputs)

    def substituted(self, constants: Mapping[Tensor, Tensor]) -> Graph:
        """With other constants, also within bodies."""

        def changed(node: Node) -> Node:
            own = node.op.attributes.items()
            bodies = {key: x.substituted(constants) for key, x in own if isinstance(x, Graph)}
            inputs = tuple(constants.get(x, x) for x in node.inputs)
            return replace(
                node, op=replace(node.op, **bodies) if bodies else node.op, inputs=inputs
            )

        return replace(self, nodes=tuple(map(changed, self.nodes))) if constants else self

    def walk(self) -> Iterator[Node]:
        """Every node, also those within bodies."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies:
                yield from body.walk()

    def readers(self) -> dict[Tensor, list[Node]]:
        found: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                found.setdefault(tensor, []).append(node)
        return found

    def verify(self) -> None:
        """Check that every intermediate has one producer, which runs before its readers."""
        ready = set(self.inputs)
        for node in self.nodes:
            for tensor in node.inputs:
                if tensor.kind is Kind.INTERMEDIATE and tensor not in ready:
                    raise AssertionError(f"{node.op.name} in {node.source} reads too early")
            if ready.intersection(node.outputs):
                raise AssertionError(f"{node.op.name} in {node.source} writes a tensor again")
            ready.update(node.outputs)
            for body in node.op.bodies:
                body.verify()
        if any(t.kind is Kind.INTERMEDIATE and t not in ready for t in self.outputs):
            raise AssertionError("an output has no producer")

    def __str__(self) -> str:
        return "\n".join(Printer().graph(self))


class Printer:
    """Writes graphs for people. Within one printer, a tensor keeps its label."""

    def __init__(self) -> None:
        self._labels: dict[Tensor, str] = {}

    def label(self, x: Tensor) -> str:
        """A weight's name or only value, else a number after the first letter of its kind."""
        if x not in self._labels:
            known = x.name or ("" if x.scalar is None else str(x.dtype.type(x.scalar)))
            self._labels[x] = known or f"{x.kind.value[0]}{len(self._labels)}"
        return self._labels[x]

    def labels(self, tensors: Iterable[Tensor]) -> str:
        return ", ".join(map(self.label, tensors))

    def typed(self, tensors: Iterable[Tensor]) -> str:
        def sizes(x: Tensor) -> str:
            return ", ".join(map(str, ("-" if x.frames is None else x.frames, *x.frame)))

        return ", ".join(f"{self.label(x)}: {x.dtype}[{sizes(x)}]" for x in tensors)

    def node(self, node: Node) -> str:
        attributes = node.op.attributes.items()
        options = [f"{key}={value}" for key, value in attributes if not isinstance(value, Graph)]
        arguments = ", ".join([*map(self.label, node.inputs), *options])
        return f"{self.typed(node.outputs)} = {node.op.name}({arguments})  # {node.source}"

    def graph(self, graph: Graph, title: str = "graph") -> Iterator[str]:
        yield f"{title}({self.typed(graph.inputs)}):"
        for node in graph.nodes:
            yield f"  {self.node(node)}"
            for body in node.op.bodies:
                yield from (f"    {line}" for line in self.graph(body, "body"))
        yield f"  return {self.labels(graph.outputs)}"
