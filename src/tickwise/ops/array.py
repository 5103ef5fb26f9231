"""The value that composite ops compute with: an IR tensor seen in the user's layout.

Transposes and reshapes only change how logical axes map to the tensor's axes. Data moves when an
op needs a certain order, so a chain of convolutions stays time-major and channels-last throughout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tickwise.errors import Refusal, doubtful, not_streamable, unsupported
from tickwise.ir import Length, Size, Tensor, Window
from tickwise.ops import primitives
from tickwise.ops.builder import current, weight
from tickwise.ops.table import ATEN

Axes: TypeAlias = tuple[tuple[int, ...], ...]


def _operator(name: str, reflected: bool = False) -> Any:
    # Looked up late: the pointwise ops are themselves written in terms of Array.
    def apply(self: Array, *other: Operand) -> Any:
        return ATEN[name](*other, self) if reflected else ATEN[name](self, *other)

    return apply


@dataclass(frozen=True, eq=False)
class Array:
    tensor: Tensor  # has no static axis of size 1
    axes: Axes  # for each logical axis, the tensor's axes that it merges, outermost first

    __array_ufunc__ = None  # makes `ndarray + Array` use the reflected operator
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __neg__ = _operator("floor_divide"), _operator("neg")
    __lt__, __le__, __gt__, __ge__ = (_operator(name) for name in ("lt", "le", "gt", "ge"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(_product(self.factors(axis)) for axis in range(self.rank))

    @property
    def time_axis(self) -> int | None:
        return next((axis for axis, group in enumerate(self.axes) if 0 in group), None)

    @property
    def frames(self) -> Length:
        assert isinstance(self.tensor.frames, Length)
        return self.tensor.frames

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def factors(self, axis: int) -> list[Size]:
        sizes = (self.tensor.frames or 1, *self.tensor.frame)
        return [sizes[physical] for physical in self.axes[axis]]

    def static_size(self, dim: int, doing: str) -> int:
        """The size of an axis that must not be time."""
        size = self.shape[dim]
        if isinstance(size, Length):
            raise not_streamable(
                f"{doing} over all time", "apply it to another axis, or to a sliding window"
            )
        return size

    def others(self, *logical: int) -> list[int]:
        """The tensor's static axes outside these logical axes, in memory order."""
        taken = {physical for axis in logical for physical in self.axes[axis]}
        return [axis for axis in range(1, len(self.tensor.frame) + 1) if axis not in taken]

    def arrange(self, groups: Sequence[Sequence[int]]) -> Tensor:
        """The tensor with one static axis for each group of its present axes."""
        moved = primitives.transpose(self.tensor, [axis for group in groups for axis in group])
        frame = self.tensor.frame
        return primitives.reshape(moved, [math.prod(frame[a - 1] for a in g) for g in groups])

    def renumbered(self, order: Sequence[int | None]) -> list[tuple[int, ...]]:
        """`axes` for a tensor whose static axes were `order` here; axes not in it are dropped."""
        new = {old: new for new, old in enumerate((0, *order))}
        return [tuple(new[old] for old in group if old in new) for group in self.axes]

    def permute(self, order: Sequence[int]) -> Array:
        return Array(self.tensor, tuple(self.axes[axis] for axis in order))

    def move(self, source: int, destination: int) -> Array:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    def unsqueeze(self, dim: int) -> Array:
        axis = dim % (self.rank + 1)
        return Array(self.tensor, (*self.axes[:axis], (), *self.axes[axis:]))

    def squeeze(self, *dims: int) -> Array:
        dropped = {self.axis(dim) for dim in dims}
        kept = [group for axis, group in enumerate(self.axes) if group or axis not in dropped]
        return Array(self.tensor, tuple(kept))

    def with_rank(self, rank: int) -> Array:
        return Array(self.tensor, ((),) * (rank - self.rank) + self.axes)

    def merge(self, first: int, last: int) -> Array:
        first, stop = self.axis(first), self.axis(last) + 1
        merged = tuple(itertools.chain(*self.axes[first:stop]))
        return Array(self.tensor, (*self.axes[:first], merged, *self.axes[stop:]))

    def split(self, dim: int, *sizes: Size) -> Array:
        axis = self.axis(dim)
        return self.reshape([*self.shape[:axis], *sizes, *self.shape[axis + 1 :]])

    def reshape(self, shape: Sequence[Size]) -> Array:
        """At most one size may be -1."""
        if self.time_axis is not None:
            return _reshape_around_time(self, list(shape))
        known = -math.prod(static(shape))
        sizes = [self.tensor.frame_size // known if n == -1 else n for n in static(shape)]
        return _regroup(self.merge(0, -1), 0, sizes)

    def isolated(self, axis: int) -> Array:
        """The same array, with at most one tensor axis behind this logical axis."""
        group = self.axes[axis]
        if len(group) <= 1:
            return self
        others = self.others(axis)
        if group[0] == 0:
            tensor = primitives.unfold(self.arrange([group[1:], *([a] for a in others)]))
            return Array(tensor, tuple(self.renumbered(others)))
        if 0 in group:
            raise not_streamable(
                "works along an axis in which whole sequences follow one another",
                "keep time on its own axis, or make it the outer part of the merged axis",
            )
        order = sorted([*others, group[-1]])
        tensor = self.arrange([group if a == group[-1] else [a] for a in order])
        return Array(tensor, tuple(self.renumbered(order)))

    def innermost(self, axis: int) -> Array:
        """The same array, with this static axis contiguous in memory."""
        x = self.isolated(axis)
        order = [*x.others(axis), *x.axes[axis]]
        return Array(x.arrange([[a] for a in order]), tuple(x.renumbered(order)))

    def in_order(self) -> Tensor:
        """The tensor with time first and every other logical axis in place."""
        x = self if self.time_axis is None else self.isolated(self.time_axis)
        return x.arrange([group for group in x.axes if group != (0,)])


Operand: TypeAlias = Array | np.ndarray | float


def wrap(tensor: Tensor, axes: Sequence[Sequence[int]]) -> Array:
    """An Array of a tensor that may have axes of size 1."""
    if 0 in tensor.frame:
        raise unsupported("makes an empty tensor", "remove the branch that has no elements")
    kept = [axis for axis, size in enumerate(tensor.frame, 1) if size != 1]
    squeezed = primitives.reshape(tensor, [tensor.frame[axis - 1] for axis in kept])
    return Array(squeezed, tuple(Array(tensor, tuple(map(tuple, axes))).renumbered(kept)))


def from_order(tensor: Tensor, time_axis: int | None) -> Array:
    """The inverse of `Array.in_order`."""
    axes = [[axis] for axis in range(1, len(tensor.frame) + 1)]
    if time_axis is not None:
        axes.insert(time_axis, [0])
    return wrap(tensor, axes)


def length_as_value() -> Refusal:
    return not_streamable(
        "uses the input's length as a value", "use a constant, or a running count (cumsum)"
    )


def lift(value: Operand) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, Length):
        raise length_as_value()
    return from_order(weight(value), None)


def along(values: Operand, axis: int, rank: int) -> Array:
    """A vector on this axis of an array whose other axes have size 1."""
    return lift(values).with_rank(rank).move(-1, axis)


def known_value(value: Operand, what: str) -> np.ndarray:
    """The data of an operand that has to be a constant."""
    if not isinstance(value, Array):
        return np.asarray(value)
    data = value.in_order().value if value.tensor.value is not None else None
    if data is None:
        raise unsupported(f"has {what} that depends on an input", "make it a parameter or buffer")
    return np.asarray(data[0])


def static(sizes: Sequence[Size]) -> list[int]:
    if any(isinstance(size, Length) for size in sizes):
        raise doubtful("needs a size that depends on the input's length", "use a constant size")
    return [size for size in sizes if isinstance(size, int)]


def _product(sizes: Sequence[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def _cuts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, lambda a, b: a * b, initial=1))


def _regroup(x: Array, axis: int, sizes: Sequence[int]) -> Array:
    """Split a static logical axis into axes of these sizes, moving data only if they straddle."""
    old, new = _cuts(static(x.factors(axis))), _cuts(sizes)
    assert old[-1] == new[-1], f"cannot reshape {x.shape[axis]} elements to {sizes}"
    cuts = sorted({*old, *new})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return _regroup(x.isolated(axis), axis, sizes)
    frame: list[int] = []
    number = {0: 0}
    starting_at = {}
    for physical, size in enumerate(x.tensor.frame, 1):
        if physical not in x.axes[axis]:
            frame.append(size)
            number[physical] = len(frame)
            continue
        begin = old[x.axes[axis].index(physical)]
        for low, high in itertools.pairwise(c for c in cuts if begin <= c <= begin * size):
            frame.append(high // low)
            starting_at[low] = len(frame)
    axes = [tuple(number.get(physical, -1) for physical in group) for group in x.axes]
    axes[axis : axis + 1] = [
        tuple(starting_at[cut] for cut in cuts if low <= cut < high)
        for low, high in itertools.pairwise(new)
    ]
    return Array(primitives.reshape(x.tensor, frame), tuple(axes))


def _reshape_around_time(x: Array, shape: list[Size]) -> Array:
    growing = [axis for axis, size in enumerate(shape) if isinstance(size, Length)]
    if len(growing) > 1 or not (growing or -1 in shape):
        raise not_streamable(
            f"reshapes time to {tuple(map(str, shape))}", "give time one axis, sized -1"
        )
    axis = growing[0] if growing else shape.index(-1)
    size = shape[axis]
    if isinstance(size, Length) and -1 in shape:
        known = -math.prod(static(shape[:axis] + shape[axis + 1 :])) * size.rate
        shape[shape.index(-1)] = int(x.tensor.frame_size * x.frames.rate / known)
    before, after = static(shape[:axis]), static(shape[axis + 1 :])

    order = x.merge(0, -1).axes[0]
    x = Array(x.tensor, (order[: order.index(0)], (0,), order[order.index(0) + 1 :]))
    outer, inner = static(x.shape[::2])
    if outer % math.prod(before):
        raise not_streamable(
            "cuts time into a fixed number of long pieces",
            "cut it into pieces of a fixed size, as in `reshape(..., -1, size)`",
        )
    fold = math.prod(after) // math.gcd(math.prod(after), inner)
    if fold > 1:
        current().require(-(x.frames % fold), f"a multiple of {fold} frames")
        folded = primitives.window(x.tensor, Window(fold, fold), x.frames // fold)
        first, _, last = x.renumbered([None, *x.others()])
        x = Array(folded, (first, (0,), (1, *last)))
    x = _regroup(x, 2, [inner * fold // math.prod(after), *after])
    x = _regroup(x, 0, [*before, outer // math.prod(before)])
    return x.merge(axis, axis + 2)
