"""Tensors, nodes and graphs."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tickwise.ir.length import Size

FLOAT = np.dtype(np.float32)
INDEX = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)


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
    value: np.ndarray | None = field(default=None, repr=False)  # constants only, with axis 0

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
    def scalar(self) -> Any:
        """The one value of a constant that repeats it everywhere, else None."""
        if self.value is None:
            return None
        first = self.value.flat[0]
        if self.value.size > 1 and (self.value.flat[-1] != first or (self.value != first).any()):
            return None
        return first.item()


def constant(frame_value: np.ndarray) -> Tensor:
    return Tensor(None, frame_value.shape, frame_value.dtype, Kind.CONSTANT, frame_value[None])


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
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
                    raise AssertionError(f"{node.op} in {node.source} reads {tensor} too early")
            if ready.intersection(node.outputs):
                raise AssertionError(f"{node.op} in {node.source} writes a tensor again")
            ready.update(node.outputs)
            if "body" in node.attrs:
                node.attrs["body"].verify()
        if any(t.kind is Kind.INTERMEDIATE and t not in ready for t in self.outputs):
            raise AssertionError("an output has no producer")

    def __str__(self) -> str:
        numbers: dict[Tensor, int] = {}

        def name(tensor: Tensor) -> str:
            return f"{tensor.kind.value[0]}{numbers.setdefault(tensor, len(numbers))}"

        def typed(tensor: Tensor) -> str:
            sizes = ", ".join(map(str, (tensor.frames or "-", *tensor.frame)))
            return f"{name(tensor)}: {tensor.dtype}[{sizes}]"

        lines = [f"graph({', '.join(map(typed, self.inputs))}):"]
        for node in self.nodes:
            options = [f"{key}={value}" for key, value in node.attrs.items() if key != "body"]
            arguments = ", ".join([*map(name, node.inputs), *options])
            results = ", ".join(map(typed, node.outputs))
            lines.append(f"  {results} = {node.op}({arguments})  # {node.source}")
            if "body" in node.attrs:
                lines += [f"    {line}" for line in str(node.attrs["body"]).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(map(name, self.outputs))}"])
