"""Where a tensor's elements are: a buffer, and strides into it."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tickwise.ir import Tensor, Window
from tickwise.ir.storage import FLOAT32
from tickwise.plan.packing import AsIs, Recipe

LARGE_BYTES = 256 << 10  # weights of this size seldom stay in a core's own cache
Runs: TypeAlias = tuple[tuple[int, ...], ...]  # each is some axes that one loop walks


class Space(enum.Enum):
    SCRATCH = "scratch"  # one copy for each item of a batch
    WEIGHTS = "weights"
    STATE = "state"  # one copy for each stream
    RING = "ring"  # likewise, and indices wrap around

    @property
    def block(self) -> str:
        """The block of memory that holds such buffers."""
        return "state" if self is Space.RING else self.value


@dataclass(eq=False)
class Buffer:
    space: Space
    dtype: np.dtype[Any]
    elements: int
    tensor: Tensor | None = None  # the one that it was made for
    recipe: Recipe | None = None  # of weights
    shared: bool = False  # weights that every build of a model packs alike, and so holds once
    tied: bool = False  # a matrix that a product reads, and something else too
    pooled: bool = False  # whether each item of a batch finds its stream's copy in a table
    frame: int = 0  # a ring's elements per frame
    is_mended_late: bool = False  # of a ring: padding may overwrite frames of earlier ticks
    cursor: Buffer | None = None  # the scratch that holds a pooled ring's head for each item

    @classmethod
    def of_constant(cls, x: Tensor, tied: bool = False) -> Buffer:
        shared = x.nbytes >= LARGE_BYTES and x.storage is FLOAT32
        return cls(Space.WEIGHTS, x.dtype, x.frame_size, x, AsIs(x.held), shared, tied)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Counter:
    """The index of a loop."""

    name: str
    over_streams: bool = False  # each trip passes one item of every stream in the batch


@dataclass(frozen=True)
class Place:
    """Axis 0 counts the items of a batch, axis 1 the frames of a tick. Strides count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    shifts: tuple[tuple[Counter, int], ...] = ()  # further offsets: a loop's index times a stride
    literal: Any = None  # the value of a constant that has only one

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int]) -> Place:
        strides = [*itertools.accumulate(shape[:0:-1], lambda a, b: a * b, initial=1)][::-1]
        if buffer.space in (Space.WEIGHTS, Space.STATE):
            strides[0] = 0
        return cls(buffer, tuple(shape), tuple(strides))

    @classmethod
    def scratch(cls, dtype: np.dtype[Any], shape: Sequence[int], x: Tensor | None = None) -> Place:
        return cls.dense(Buffer(Space.SCRATCH, dtype, math.prod(shape), x), shape)

    @classmethod
    def whole(cls, buffer: Buffer) -> Place:
        return cls.dense(buffer, (1, 1, buffer.elements))

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether a plain pointer walks its last axis."""
        last = len(self.shape) - 1
        is_next = self.shape[last] == 1 or (self.strides[last] == 1 and not self.wraps(last))
        return is_next and self.literal is None

    def size(self, axes: Iterable[int]) -> int:
        """How many indices these axes have together."""
        return math.prod(self.shape[axis] for axis in axes)

    def usual_size(self, axes: Sequence[int], items: int) -> int:
        """Likewise, in a batch of this many items."""
        return math.prod(self.shape[axis] if axis else min(items, self.shape[0]) for axis in axes)

    def wraps(self, axis: int) -> bool:
        """Whether a step along this axis goes to another frame of a ring."""
        stride = self.strides[axis] if self.shape[axis] > 1 else 0
        return self.buffer.space is Space.RING and stride != 0 and stride % self.buffer.frame == 0

    def merges(self, outer: int, inner: int) -> bool:
        """Whether two axes can be walked as one."""
        if outer == 0 and self.buffer.pooled:
            return False
        contiguous = self.strides[outer] == self.strides[inner] * self.shape[inner]
        return contiguous and self.wraps(outer) == self.wraps(inner)

    def is_lanes(self, axis: int) -> bool:
        """Whether one instruction loads a vector along this axis."""
        return self.shape[axis] == 1 or (self.strides[axis] <= 1 and not self.wraps(axis))

    def picked(self, axes: Sequence[int | None]) -> Place:
        """These axes in this order; None adds one of size 1."""
        return replace(
            self,
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in axes),
        )

    def without(self, axis: int) -> Place:
        """At index 0 of this axis."""
        return self.picked([other for other in range(len(self.shape)) if other != axis])

    def broadcast(self, shape: Sequence[int]) -> Place:
        pairs = zip(self.shape, shape, self.strides, strict=True)
        strides = tuple(stride if own == size else 0 for own, size, stride in pairs)
        return replace(self, shape=tuple(shape), strides=strides)

    def narrowed(self, axis: int, start: int, size: int) -> Place:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def windows(self, axis: int, window: Window, count: int) -> Place:
        step = self.strides[axis]
        return replace(
            self,
            shape=(*self.shape[:axis], count, window.size, *self.shape[axis + 1 :]),
            strides=(
                *self.strides[:axis],
                step * window.stride,
                step * window.dilation,
                *self.strides[axis + 1 :],
            ),
            offset=self.offset + window.start * step,
        )

    def reshaped(self, shape: Sequence[int]) -> Place | None:
        """The same elements in another shape, if strides can express that."""
        axes = [axis for axis in range(1, len(self.shape)) if self.shape[axis] > 1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape[1:]):
            if left == 1 and size > 1:
                left, stride = self.shape[axes[-1]], self.strides[axes.pop()]
            while left % size:
                if self.strides[axes[-1]] != stride * left:
                    return None
                left *= self.shape[axes.pop()]
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        place = replace(self, shape=tuple(shape), strides=(self.strides[0], *strides[::-1]))
        return place if place.keeps_frames_whole() else None

    def keeps_frames_whole(self) -> bool:
        """In a ring, an axis either steps from frame to frame or stays within one."""
        if self.buffer.space is not Space.RING:
            return True
        inner = [axis for axis in range(len(self.shape)) if not self.wraps(axis)]
        reach = sum((self.shape[axis] - 1) * self.strides[axis] for axis in inner)
        return self.offset % self.buffer.frame + reach < self.buffer.frame

    def holds_same(self, other: Place) -> bool:
        moving = [axis for axis, size in enumerate(self.shape) if size > 1]
        starts = {(x.buffer, x.offset, x.shifts) for x in (self, other)}
        return len(starts) == 1 and all(self.strides[a] == other.strides[a] for a in moving)


def runs(places: Sequence[Place], axes: Iterable[int]) -> Runs:
    """Axes of more than one index, grouped where every place walks them as one."""
    found: list[tuple[int, ...]] = []
    for axis in (axis for axis in axes if places[0].shape[axis] > 1):
        if found and all(place.merges(found[-1][-1], axis) for place in places):
            found[-1] += (axis,)
        else:
            found.append((axis,))
    return tuple(found)
