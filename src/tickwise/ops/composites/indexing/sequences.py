"""Several sequences, one after another on one axis, as Emformer lays out what it attends to.

Such a tensor cannot stream, but each of its parts can, through ops that treat all frames alike.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tickwise.errors import NotStreamable, Refusal
from tickwise.ir import Length, Role, Size, length
from tickwise.ops.array import Array
from tickwise.ops.builder import current
from tickwise.ops.primitives.base import primitive_of


class OneAfterAnother(Refusal):
    is_doubtful = True

    def __init__(self, parts: Sequence[Array]) -> None:
        super().__init__(
            NotStreamable,
            "puts one sequence after another",
            "join them on another axis, or use two streams",
        )
        self.parts = parts


@dataclass(frozen=True)
class Joined:
    parts: tuple[Array, ...]
    refusal: Refusal  # of the op that first joined them

    @property
    def time_axis(self) -> int:
        return self.parts[0].time_axis or 0

    @property
    def rank(self) -> int:
        return self.parts[0].rank

    @property
    def starts(self) -> list[Size]:
        """Where each part starts, and where the last one ends."""
        return [*itertools.accumulate((x.shape[self.time_axis] for x in self.parts), initial=0)]

    @property
    def shape(self) -> tuple[Size, ...]:
        own = self.parts[0].shape
        return (*own[: self.time_axis], self.starts[-1], *own[self.time_axis + 1 :])

    def map(self, function: Callable[[Array], Array]) -> "Joined":
        return Joined(tuple(map(function, self.parts)), self.refusal)

    def __mul__(self, factor: float) -> "Joined":
        return self.map(lambda x: x * factor)

    def reshape(self, shape: Sequence[Size]) -> Any:
        return each_part(lambda x, sizes: x.reshape(sizes), [self, shape])

    def between(self, start: Size, stop: Size) -> "Joined | Array":
        """Whole parts only."""
        places = [
            next((at for at, own in enumerate(self.starts) if _agree(own, end)), None)
            for end in (start, stop)
        ]
        if None in places or not (parts := self.parts[places[0] : places[1]]):
            raise self.refusal
        return parts[0] if len(parts) == 1 else Joined(parts, self.refusal)


def _agree(a: Size, b: Size) -> bool:
    """They may differ for an input so short that a part would have a negative length."""
    if length.rate(a) != length.rate(b) or length.late_values(a - b).any():
        return False
    current().require_equal(a, b, "a longer input")
    return True


def parts_of(x: Any) -> tuple[Array, ...]:
    return x.parts if isinstance(x, Joined) else (x,)


def each_part(lowering: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """The op on each part by itself. Its own nodes show whether that is right."""
    flat = [x for item in arguments for x in (item if isinstance(item, list | tuple) else [item])]
    first, *others = [x for x in flat if isinstance(x, Joined)]
    if any(isinstance(x, Array) and x.time_axis is not None for x in flat) or not all(
        len(x.parts) == len(first.parts) and all(map(_agree, x.starts, first.starts))
        for x in others
    ):
        raise first.refusal

    def own(x: Any, at: int) -> Any:
        if isinstance(x, list | tuple):
            return [own(item, at) for item in x]
        if isinstance(x, Length):
            if not _agree(x, first.starts[-1]):
                raise first.refusal
            return first.parts[at].shape[first.time_axis]
        return x.parts[at] if isinstance(x, Joined) else x

    def joined(results: Sequence[Any]) -> Any:
        if isinstance(results[0], list):
            return [joined(each) for each in zip(*results, strict=True)]
        if not all(isinstance(y, Array) and y.time_axis is not None for y in results) or any(
            y.axes[y.time_axis][0] != 0 for y in results
        ):
            raise first.refusal
        return Joined(tuple(results), first.refusal)

    begin = len(current().nodes)
    try:
        results = [lowering(*own(arguments, at)) for at in range(len(first.parts))]
    except Refusal as refusal:
        raise first.refusal if refusal.kind is NotStreamable else refusal from None
    made = map(primitive_of, current().nodes[begin:])
    if any(op.role is Role.TIME or not op.is_framewise for op in made):
        raise first.refusal
    return joined(results)
