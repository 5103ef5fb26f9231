"""Turns "compute, then copy over the old value" into an update in place, where that is safe.

Variables, loop carries and the tables of `put` all get their new value by such a copy.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.steps import Call, Loop, Step, buffers_of
from tickwise.targets.cpu.writer import Argument, Pointer


def _walk(place: Place) -> tuple[object, ...]:
    strides = [stride for size, stride in zip(place.shape, place.strides, strict=True) if size > 1]
    return (place.offset, place.shift, *strides)


def _whole_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and destination of a step that makes one buffer equal to another."""
    if not isinstance(step, Call) or not step.note.startswith("copy"):
        return None
    destination, source = step.elementwise
    sizes = {source.buffer.elements, destination.buffer.elements, math.prod(source.shape)}
    if len(sizes) > 1 or source.literal is not None or _walk(source) != _walk(destination):
        return None
    return source.buffer, destination.buffer


class _Merges:
    def __init__(self) -> None:
        self.into: dict[Buffer, Buffer] = {}

    def final(self, buffer: Buffer) -> Buffer:
        while buffer in self.into:
            buffer = self.into[buffer]
        return buffer

    def may_overwrite(self, step: Step, old: Buffer, new: Buffer) -> bool:
        """Whether the step is done with each element of `old` when it writes that of `new`."""
        if not isinstance(step, Call) or old in map(self.final, step.other_buffers):
            return False
        places = [place for place in step.elementwise if self.final(place.buffer) in (old, new)]
        return len(set(map(_walk, places))) == 1

    def renamed(self, step: Step) -> Step:
        def argument(given: Argument) -> Argument:
            if isinstance(given, Pointer):
                return replace(given, buffer=self.final(given.buffer))
            return given

        if isinstance(step, Call):
            return replace(step, arguments=tuple(map(argument, step.arguments)))
        assert isinstance(step, Loop)
        arguments, body = map(argument, step.arguments), map(self.renamed, step.body)
        return replace(step, arguments=tuple(arguments), body=tuple(body))


def without_copies(steps: Sequence[Step], outer: Collection[Buffer]) -> tuple[Step, ...]:
    """The steps, less each copy whose source could be computed in its destination instead.

    The `outer` buffers are in use before or after these steps.
    """
    uses: dict[Buffer, set[int]] = {}
    for moment, step in enumerate(steps):
        for buffer in buffers_of(step):
            uses.setdefault(buffer, set()).add(moment)
    merges, dropped = _Merges(), set()
    for moment in reversed(range(len(steps))):
        if (pair := _whole_copy(steps[moment])) is None:
            continue
        new, old = map(merges.final, pair)
        if new is not old:
            first = min(uses[new])
            if (
                new.space is not Space.SCRATCH
                or new in outer
                or max(uses[new]) > moment
                or any(first < use < moment for use in uses[old])
                or (first in uses[old] and not merges.may_overwrite(steps[first], old, new))
            ):
                continue
            merges.into[new] = old
            uses[old] |= uses.pop(new)
        dropped.add(moment)
    return tuple(merges.renamed(step) for at, step in enumerate(steps) if at not in dropped)
