"""An imported model: its offline graph, and what a caller must know to feed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.ir.dtypes import INDEX
from tickwise.ir.graph import Graph
from tickwise.ir.length import Size, value_at
from tickwise.ir.storage import FLOAT32


@dataclass(frozen=True)
class Port:
    """An input or output as the user lays it out. The graph's tensor has time moved first."""

    name: str
    frame: tuple[int, ...]
    dtype: np.dtype[Any]
    time_axis: int | None  # None: fixed for a stream
    index_range: range | None = None  # the valid values, where the input indexes a table

    def shape(self, frames: Any) -> tuple[Any, ...]:
        if self.time_axis is None:
            return self.frame
        return (*self.frame[: self.time_axis], frames, *self.frame[self.time_axis :])


SEED = Port("seed", (), INDEX, None)


@dataclass(frozen=True)
class Requirement:
    """The graph equals the model only for a T at which `slack` is not negative."""

    slack: Size
    source: str
    need: str
    too_short: bool = False  # the model itself rejects such a T, so "no frames" is a right answer

    def holds(self, total: int) -> bool:
        return value_at(self.slack, total) >= 0


@dataclass(frozen=True)
class Limit:
    """The longest stream, in units of T."""

    total: int
    cause: str


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    requirements: tuple[Requirement, ...]
    limit: Limit | None
    remembers_all: bool  # attends to the whole past, up to the limit
    pack: Callable[[Sequence[Any]], Any] | None  # rebuilds nested outputs; None for a bare tensor
    turning_points: tuple[int, ...] = ()  # values of T just beyond each guard; not stored in files

    @property
    def draws_noise(self) -> bool:
        """The graph then has the seed as a last input, which the offline model lacks."""
        return len(self.graph.inputs) > len(self.inputs)

    @property
    def all_inputs(self) -> tuple[Port, ...]:
        return (*self.inputs, *[SEED] * self.draws_noise)

    def __str__(self) -> str:
        ports = [("takes", x) for x in self.all_inputs] + [("gives", y) for y in self.outputs]
        lines = [
            f"{verb} {p.name}: {p.dtype}[{', '.join(map(str, p.shape('time')))}]"
            for verb, p in ports
        ]
        lines += [f"needs {need.slack} >= 0  # {need.source}" for need in self.requirements]
        lines += [f"needs T <= {self.limit.total}  # {self.limit.cause}"] if self.limit else []
        for x in dict.fromkeys(x for node in self.graph.walk() for x in node.inputs if x.name):
            fits = f", as {x.storage.name}" * (x.storage is not FLOAT32)
            lines.append(f"holds {x.name}: {x.dtype}{list(x.frame)}{fits}")
        return "\n".join([*lines, "", str(self.graph)])


def leaves(value: Any) -> list[Any]:
    """The arrays in a nested result, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    if hasattr(value, "__dataclass_fields__"):
        return leaves(vars(value))
    return [value] if hasattr(value, "shape") else []
