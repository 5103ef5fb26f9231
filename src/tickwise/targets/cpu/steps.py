"""The statements of a step function, before memory is planned."""

from dataclasses import dataclass
from typing import TypeAlias

from tickwise.ir import Node
from tickwise.targets.cpu.places import Buffer, Place
from tickwise.targets.cpu.writer import Argument, Pointer


@dataclass(frozen=True)
class Call:
    text: str  # the kernel's definition, less its name
    arguments: tuple[Argument, ...]
    nodes: tuple[Node, ...]
    note: str
    # Places of the kernel's own shape: for each index, it loads them all before it stores any.
    elementwise: tuple[Place, ...] = ()
    other_buffers: tuple[Buffer, ...] = ()  # those that it uses in any other way


@dataclass(frozen=True)
class Mend:
    """Overwrite the slots of a ring that lie outside the signal."""

    ring: Buffer
    node: Node


@dataclass(frozen=True)
class Loop:
    header: str
    declarations: tuple[str, ...]
    body: tuple["Step", ...]
    arguments: tuple[Argument, ...] = ()  # for the `{}` in the header


Step: TypeAlias = Call | Mend | Loop


def buffers_of(step: Step) -> list[Buffer]:
    if isinstance(step, Mend):
        return []
    used = [argument.buffer for argument in step.arguments if isinstance(argument, Pointer)]
    if isinstance(step, Loop):
        return used + [buffer for inner in step.body for buffer in buffers_of(inner)]
    return used + [buffer.cursor for buffer in used if buffer.cursor is not None]


def calls_of(steps: tuple[Step, ...]) -> list[Call]:
    return [
        call
        for step in steps
        if not isinstance(step, Mend)
        for call in (calls_of(step.body) if isinstance(step, Loop) else [step])
    ]
