"""A machine as a list of kernel calls. Each pass of the planner fills in more of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from tickwise.ir import Node, Tensor
from tickwise.ops.primitives.views import Reshape
from tickwise.plan.fuse import renames
from tickwise.plan.places import Buffer, Counter, Place
from tickwise.plan.target import Target
from tickwise.stream.machine import History, Machine

if TYPE_CHECKING:
    from tickwise.plan.kernel import Kernel, Split
    from tickwise.plan.memory import Memory


@dataclass(frozen=True)
class Tail:
    """Pointwise nodes on values in registers, and the stores that end a call.

    All its places have the call's shape. For each index, it loads them all before it stores any.
    """

    nodes: Sequence[Node]
    loads: Mapping[tuple[Node, Tensor], Place]
    stores: Sequence[tuple[Tensor, Place]]

    @property
    def places(self) -> list[Place]:
        return [*(place for _, place in self.stores), *self.loads.values()]

    @property
    def computing(self) -> list[Node]:
        return [node for node in self.nodes if not isinstance(node.op, Reshape)]

    def mapped(self, change: Callable[[Place], Place]) -> Tail:
        loads = {key: change(place) for key, place in self.loads.items()}
        return Tail(self.nodes, loads, [(y, change(place)) for y, place in self.stores])


@dataclass(frozen=True)
class Call:
    """An optional head, which is any primitive but a pointwise one, and then a tail."""

    head: Node | None
    operands: tuple[Place, ...]  # the head's; a kernel may put packed weights among them
    tail: Tail
    kernel: Kernel | None = None
    workspace: tuple[Place, ...] = ()  # the kernel's own: scratch, or a cache in the state
    split: Split | None = None

    @classmethod
    def copy(cls, source: Place, destination: Place, layer: str) -> Call:
        x, y = (Tensor(None, (), source.buffer.dtype) for _ in range(2))
        node = Node(Reshape(), (x,), (y,), layer)
        return cls(None, (), Tail([node], {(node, x): source}, [(y, destination)]))

    @property
    def is_copy(self) -> bool:
        return self.head is None and not self.tail.computing

    @property
    def result(self) -> Place:
        """The first place that it stores. Its shape is the call's."""
        return self.tail.stores[0][1]

    @property
    def reads(self) -> list[Place]:
        """Without the constants that are one number, which are no part of memory."""
        return [x for x in (*self.operands, *self.tail.loads.values()) if x.literal is None]

    @property
    def writes(self) -> list[Place]:
        return [*(place for _, place in self.tail.stores), *self.workspace]

    @cached_property
    def nodes(self) -> list[Node]:
        nodes = [*self.tail.nodes] if self.head is None else [self.head, *self.tail.nodes]
        return [node for node in nodes if not renames(node)] or nodes

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.source for node in self.nodes))

    def mapped(self, change: Callable[[Place], Place]) -> Call:
        operands = tuple(map(change, self.operands))
        return replace(self, operands=operands, tail=self.tail.mapped(change))


@dataclass(frozen=True)
class Mend:
    """Near the ends of a stream, overwrite the slots of a ring that lie outside the signal."""

    ring: Buffer


@dataclass(frozen=True)
class Loop:
    counter: Counter
    # A number above 1, the ticks of the batch, or a place that holds the number.
    trips: int | Literal["ticks"] | Place
    body: tuple[Statement, ...]
    layer: str
    reverse: bool = False


Statement: TypeAlias = Call | Mend | Loop


def buffers_of(statement: Statement) -> list[Buffer]:
    """Those that it reads or writes, in the order of use."""
    if isinstance(statement, Mend):
        return []
    if isinstance(statement, Loop):
        own = [statement.trips.buffer] if isinstance(statement.trips, Place) else []
        return own + [buffer for inner in statement.body for buffer in buffers_of(inner)]
    used = [place.buffer for place in (*statement.reads, *statement.writes)]
    return used + [buffer.cursor for buffer in used if buffer.cursor is not None]


def calls_of(statements: Sequence[Statement]) -> Iterator[Call]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield from calls_of(statement.body)
        elif isinstance(statement, Call):
            yield statement


@dataclass(frozen=True)
class Function:
    inputs: tuple[Buffer, ...]  # scratch that the caller fills,
    statements: tuple[Statement, ...]
    outputs: tuple[Buffer, ...]  # and scratch that it reads afterwards


@dataclass(frozen=True)
class State:
    """The buffers of one stream."""

    queues: tuple[Buffer, ...]  # for each input, the frames that do not fill a tick yet
    variables: Mapping[Tensor, Buffer]  # the past of a history has its ring here
    rings: Mapping[Buffer, History]
    caches: tuple[Buffer, ...] = ()  # what kernels derive from the rings; a start zeroes them


@dataclass(frozen=True)
class Schedule:
    machine: Machine
    target: Target
    step: Function
    setup: Function  # gives a fresh stream its variables, except for the settings
    adjust: Function  # computes the settings
    state: State
    flushes_denormals: bool
    memory: Memory | None = None

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.step, self.setup, self.adjust

    @property
    def statements(self) -> list[Statement]:
        return [each for function in self.functions for each in function.statements]

    def rewritten(self, change: Callable[[Function], Sequence[Statement]]) -> Schedule:
        """With new statements for each function."""
        step, setup, adjust = (replace(f, statements=tuple(change(f))) for f in self.functions)
        return replace(self, step=step, setup=setup, adjust=adjust)
