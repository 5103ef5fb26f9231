"""Turns "compute, then copy over the old value" into an update in place, where that is safe.

Variables, carries and the tables of `put` all get their new value by such a copy.
"""

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tickwise.plan.places import Buffer, Place, Space
from tickwise.plan.schedule import Call, Loop, Schedule, Statement, buffers_of


def drop_copies(schedule: Schedule) -> Schedule:
    return schedule.rewritten(lambda f: _without_copies(f.statements, {*f.inputs, *f.outputs}))


def _walk(place: Place) -> tuple[object, ...]:
    strides = [stride for size, stride in zip(place.shape, place.strides, strict=True) if size > 1]
    return (place.offset, place.shifts, *strides)


def _whole_copy(statement: Statement) -> tuple[Buffer, Buffer] | None:
    """The source and destination of a call that makes one buffer equal to another."""
    if not isinstance(statement, Call) or not statement.is_copy or len(statement.tail.places) > 2:
        return None
    destination, source = statement.tail.places
    sizes = {source.buffer.elements, destination.buffer.elements, math.prod(source.shape)}
    if len(sizes) > 1 or source.literal is not None or _walk(source) != _walk(destination):
        return None
    return None if destination.buffer.space is Space.RING else (source.buffer, destination.buffer)


class _Merges:
    def __init__(self) -> None:
        self.into: dict[Buffer, Buffer] = {}

    def final(self, buffer: Buffer) -> Buffer:
        while buffer in self.into:
            buffer = self.into[buffer]
        return buffer

    def may_overwrite(self, call: Statement, old: Buffer, new: Buffer) -> bool:
        """Whether the call is done with each element of `old` when it writes that of `new`."""
        if not isinstance(call, Call) or old in (self.final(x.buffer) for x in call.operands):
            return False
        places = [place for place in call.tail.places if self.final(place.buffer) in (old, new)]
        return len(set(map(_walk, places))) == 1

    def moved(self, place: Place) -> Place:
        return replace(place, buffer=self.final(place.buffer))

    def renamed(self, statement: Statement) -> Statement:
        if isinstance(statement, Loop):
            trips, body = statement.trips, tuple(map(self.renamed, statement.body))
            trips = self.moved(trips) if isinstance(trips, Place) else trips
            return replace(statement, trips=trips, body=body)
        return statement.mapped(self.moved) if isinstance(statement, Call) else statement


def _without_copies(statements: Sequence[Statement], outer: Collection[Buffer]) -> list[Statement]:
    """The statements, less each copy whose source could be computed in its destination instead.

    The `outer` buffers are in use before or after these statements.
    """
    statements = list(statements)
    uses: dict[Buffer, set[int]] = collections.defaultdict(set)
    for moment, statement in enumerate(statements):
        for buffer in buffers_of(statement):
            uses[buffer].add(moment)
    for moment, loop in enumerate(statements):
        if isinstance(loop, Loop):
            held = {each for each in buffers_of(loop) if len(uses[each]) > 1 or each in outer}
            statements[moment] = replace(loop, body=tuple(_without_copies(loop.body, held)))
    merges, dropped = _Merges(), set()
    for moment in reversed(range(len(statements))):
        if (pair := _whole_copy(statements[moment])) is None:
            continue
        new, old = map(merges.final, pair)
        if new is not old:
            first = min(uses[new])
            if (
                new.space is not Space.SCRATCH
                or new in outer
                or max(uses[new]) > moment
                or any(first < use < moment for use in uses[old])
                or (first in uses[old] and not merges.may_overwrite(statements[first], old, new))
            ):
                continue
            merges.into[new] = old
            uses[old] |= uses.pop(new)
        dropped.add(moment)
    kept = [statement for moment, statement in enumerate(statements) if moment not in dropped]
    return _stored_twice(list(map(merges.renamed, kept)) if merges.into else kept)


def _stored_twice(statements: Sequence[Statement]) -> list[Statement]:
    """Where a carry is a copy of an output, the call that computes the output stores both."""
    kept: list[Statement] = []
    for statement in statements:
        if kept and (both := _with_copy(kept[-1], statement)) is not None:
            kept[-1] = both
        else:
            kept.append(statement)
    return kept


def _with_copy(call: Statement, copy: Statement) -> Call | None:
    if not (isinstance(call, Call) and isinstance(copy, Call) and call.head is None):
        return None
    if not copy.is_copy or len(copy.tail.places) > 2 or not call.tail.computing:
        return None
    to, source = copy.tail.places
    if to.buffer.space is not Space.STATE or any(y.buffer is to.buffer for y in call.writes):
        return None
    shape = call.result.shape
    if math.prod(to.shape) != math.prod(shape) or to.shape[0] != shape[0]:
        return None
    original, to_place = source.reshaped(shape), to.reshaped(shape)
    value = next((y for y, at in call.tail.stores if original and at.holds_same(original)), None)
    if value is None or to_place is None:
        return None
    if any(x.buffer is to.buffer and not x.holds_same(to_place) for x in call.reads):
        return None
    return replace(call, tail=replace(call.tail, stores=[*call.tail.stores, (value, to_place)]))
