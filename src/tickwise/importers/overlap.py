"""Computes once what overlapping blocks share.

The first layers of a block model often treat all its frames alike, as a convolution without padding
does. Those run on the stream itself, and each block then takes a window of their results.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tickwise.ir import TIME, Graph, Kind, Node, Role, Size, Tensor, Window
from tickwise.ops import primitives
from tickwise.ops.array import Array, from_order
from tickwise.ops.builder import current, weight
from tickwise.ops.composites.sliding.windows import windows
from tickwise.ops.primitives.base import Primitive, primitive_of
from tickwise.ops.primitives.products import Dense, Reduce
from tickwise.ops.primitives.views import Concat, Contiguous, Reshape, Slide, Transpose


@dataclass(frozen=True)
class Shared:
    """A stream of which block `k` has the frames from `k * step` on, as one of its tensors."""

    array: Array  # with that tensor's axes
    step: int

    @property
    def axis(self) -> int:
        assert self.array.time_axis is not None
        return self.array.time_axis

    def blocks(self, size: int, count: Size, start: int = 0) -> Tensor:
        taken = windows(self.array, self.axis, Window(size, self.step, start=start), count)
        return taken.move(self.axis, 0).move(-1, self.axis + 1).in_order()


@dataclass(frozen=True)
class Overlap:
    total: int  # the length of a block, and the hop, in units of T
    hop: int

    def cut(
        self, graph: Graph, inputs: Mapping[Tensor, Shared]
    ) -> tuple[Graph, dict[Tensor, Shared]]:
        """What is left to compute for each block, and the shared tensors that it reads."""
        shared, ready, left = dict(inputs), dict(inputs), []
        for node in graph.nodes:
            found = self._streamed(node, shared) if self.hop < self.total else None
            if found is not None:
                shared[node.output] = found
            if found is None or node.op.role is Role.VIEW:  # a view repeats what it is taken of
                left.append(node)
            else:
                ready[node.output] = found
        rest = replace(graph, nodes=tuple(left)).pruned()
        read = {*rest.outputs, *(x for node in rest.nodes for x in node.inputs)}
        return rest, {x: each for x, each in ready.items() if x in read}

    def _streamed(self, node: Node, shared: Mapping[Tensor, Shared]) -> Shared | None:
        if (x := next((shared[x] for x in node.inputs if x in shared), None)) is None:
            return None
        current().source, frame = node.source, node.outputs[0].frame
        match node.op:
            case Contiguous():
                return x
            case Transpose(order):
                return replace(x, array=x.array.permute([axis - 1 for axis in order[1:]]))
            case Reshape():
                return _reshaped(x, node.inputs[0].frame, frame)
            case Slide(axis, window):
                return self._slid(x, axis - 1, window, frame[axis - 1])
        if (op := _without_axis(node, x.axis + 1)) is None:
            return None
        operands = [
            _operand(each, x, shared)
            for each in node.inputs[: 1 if isinstance(op, Dense) else None]
        ]
        if None in operands:
            return None
        tensors = [*filter(None, operands), *node.inputs[len(operands) :]]
        axis = x.axis - sum(
            a <= x.axis for a in (node.op.axes if isinstance(node.op, Reduce) else ())
        )
        y = primitives.framewise(op, tensors, frame[:axis] + frame[axis + 1 :], node.output.dtype)
        return replace(x, array=from_order(y, axis))

    def _slid(self, x: Shared, axis: int, window: Window, count: int) -> Shared | None:
        step, rest = divmod(x.step, window.stride if axis == x.axis else 1)
        size: Size = count
        if axis == x.axis:
            if rest or count <= step:  # the blocks then have no window in common
                return None
            size = (TIME - self.total) * step // self.hop + count
        return Shared(windows(x.array, axis, window, size).move(-1, axis + 1), step)


def _reshaped(x: Shared, old: tuple[int, ...], new: tuple[int, ...]) -> Shared | None:
    """Only where time keeps an axis of its own."""
    for axis, size in enumerate(new):
        if size == old[x.axis] and math.prod(new[:axis]) == math.prod(old[: x.axis]):
            frame = new[:axis] + new[axis + 1 :]
            return replace(x, array=from_order(primitives.reshape(x.array.in_order(), frame), axis))
    return None


def _without_axis(node: Node, time: int) -> Primitive | None:
    """The op for operands that lack this axis, if it treats each of its entries alike."""
    op = primitive_of(node)
    match op:
        case Dense() if time < len(node.output.frame):
            return op
        case Reduce(how, axes) if time not in axes:
            return Reduce(how, tuple(axis - (axis > time) for axis in axes))
        case Concat(axis) if axis != time:
            return Concat(axis - (axis > time))
    return op if op.role is Role.POINTWISE else None


def _operand(x: Tensor, like: Shared, shared: Mapping[Tensor, Shared]) -> Tensor | None:
    """Another stream that moves alike, or a constant that is the same for every frame."""
    if x in shared:
        own = shared[x]
        is_alike = (own.axis, own.step, own.array.frames) == (
            like.axis,
            like.step,
            like.array.frames,
        )
        return own.array.in_order() if is_alike else None
    if x.kind is not Kind.CONSTANT or len(x.frame) != like.array.rank:
        return None
    value = x.held.read()
    first = value.take([0], like.axis)
    return weight(first.squeeze(like.axis), x.name) if (value == first).all() else None
