"""What a schedule's buffers and loops are called in C."""

from collections.abc import Iterator

from tickwise.plan.memory import Memory
from tickwise.plan.names import Names
from tickwise.plan.places import Buffer, Counter, Place, Space
from tickwise.targets.cpu.syntax import Expr, Number, c_type, comment


class Symbols:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._used: set[Buffer] = set()
        self._counters: dict[Counter, Expr] = {}
        self._open = Names()

    def name(self, buffer: Buffer) -> str:
        return self.memory.labels[buffer].identifier

    def macro(self, buffer: Buffer) -> Expr:
        """Its address, or for a pooled variable its offset in each stream's state."""
        self._used.add(buffer)
        return Expr(self.name(buffer).upper())

    def ring(self, history: Buffer) -> str:
        """The `tw_ring` of a history, or in a pool an array of one for each item."""
        if history.cursor is not None:
            return str(self.macro(history.cursor))
        return self.name(history).replace("history", "ring")

    def counter(self, counter: Counter) -> Expr:
        if counter not in self._counters:
            self._counters[counter] = Expr(self._open.fresh(counter.name))
        return self._counters[counter]

    def leave_loops(self) -> None:
        """Their names are free again."""
        self._open = Names()

    def start(self, place: Place) -> Expr:
        """Like `macro`, for the first element of a place."""
        at: Number = 0
        for counter, stride in place.shifts:
            at += self.counter(counter) * (Expr("streams") if counter.over_streams else 1) * stride
        unit = place.buffer.dtype.itemsize if place.buffer.pooled else 1
        return self.macro(place.buffer) + (at + place.offset) * unit

    def definitions(self) -> Iterator[str]:
        """Of the macros that have been used."""
        for buffer, offset in self.memory.offsets.items():
            if buffer in self._used:
                kind = "tw_ring" if buffer.dtype.names else c_type(buffer.dtype)
                where = f"TW_{buffer.space.block.upper()}({kind}, {offset})"
                if buffer.shared:
                    where = f"TW_SHARED({kind}, {offset - self.memory.shared_at})"
                is_offset = buffer.pooled and buffer.space is Space.STATE
                about = comment(self.memory.labels[buffer].owner)
                yield f"#define {self.macro(buffer)} {offset if is_offset else where} {about}"
