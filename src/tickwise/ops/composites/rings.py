"""Finds the tensors of a step that only hold the last frames of another, through a shifted cache.

Each element is followed back through views, joins and carries, so the answer is exact.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.ir import INDEX, Node, Role, Size, Tensor, Window, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, from_order
from tickwise.ops.composites.sliding.windows import windows
from tickwise.ops.primitives.tables import Take
from tickwise.ops.primitives.views import Concat, Contiguous, Expand, Reshape, Slide, Transpose

_FEWEST_ELEMENTS = 256  # fewer are quicker to copy
_MOST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Ring:
    """`tensor` is a window along `axis` on what `source` had in the rounds so far."""

    tensor: Tensor
    source: Tensor
    axis: int
    picks: np.ndarray  # of the source's elements, for each frame that a round adds
    lag: int  # of the newest frames, in rounds
    fill: float

    def for_all_time(self, source: Tensor, rounds: Size) -> Tensor:
        size, step = self.tensor.frame[self.axis], len(self.picks)
        frames = from_order(_picked(source, self.picks), 0).merge(0, 1)
        window = Window(size, step, start=(1 - self.lag) * step - size, fill=self.fill)
        taken: Array = windows(frames, 0, window, rounds)
        return taken.move(-1, self.axis + 1).in_order()


def _picked(x: Tensor, picks: np.ndarray) -> Tensor:
    """As a view, if they are all of it in some order of axes."""
    steps = [
        picks.take(min(1, n - 1), a).flat[0] - picks.flat[0] for a, n in enumerate(picks.shape)
    ]
    order = np.argsort(steps, kind="stable")[::-1].tolist()
    if np.array_equal(picks.transpose(order).ravel(), np.arange(x.frame_size)):
        moved = primitives.reshape(x, [picks.shape[axis] for axis in order])
        return primitives.transpose(moved, (np.argsort(order) + 1).tolist())
    return primitives.take(primitives.reshape(x, [x.frame_size]), constant(picks.astype(INDEX)))


def _moved(node: Node, operands: Sequence[np.ndarray]) -> Any:
    x, frame = operands[0], node.output.frame
    match node.op:
        case Reshape() | Contiguous():
            return x.reshape(frame)
        case Transpose(order):
            return x[None].transpose(order)[0]
        case Expand():
            return np.broadcast_to(x, frame)
        case Slide(axis, window):
            return primitives.slide(constant(x), axis, window, frame[axis - 1]).held.read()
        case Concat(axis):
            return np.concatenate(operands, axis - 1)
    return x[node.inputs[1].held.read()]


def _only_moves(node: Node) -> bool:
    if isinstance(node.op, Take):
        index = node.inputs[1].value
        return index is not None and 0 <= index.min() <= index.max() < node.inputs[0].frame[0]
    return isinstance(node.op, Reshape | Contiguous | Transpose | Expand | Slide | Concat)


class _Elements:
    """Numbers them all: first those of the carries, then those of what is computed or given."""

    def __init__(self, nodes: Sequence[Node], nexts: Mapping[Tensor, Tensor]) -> None:
        self.sources: list[Tensor] = []
        self.starts = [0]
        self._numbers: dict[Tensor, np.ndarray] = {}
        self.makers = {node.output: node for node in nodes if _only_moves(node)}
        for carry in nexts:
            self.of(carry)
        self.carried = self.starts[-1]
        # For each element of a carry: which it was, and how many rounds ago.
        self.origins = np.concatenate([self.of(y).ravel() for y in nexts.values()])
        self.lags = np.ones(self.carried, INDEX)
        for _ in range(self.carried.bit_length()):
            older = np.flatnonzero(self.origins < self.carried)
            self.lags[older] += self.lags[self.origins[older]]
            self.origins[older] = self.origins[self.origins[older]]

    def of(self, x: Tensor) -> np.ndarray:
        if x not in self._numbers and (node := self.makers.get(x)) is not None:
            operands = node.inputs[: 1 if isinstance(node.op, Take) else None]
            self._numbers[x] = _moved(node, [*map(self.of, operands)])
        elif x not in self._numbers:
            self._numbers[x] = self.starts[-1] + np.arange(x.frame_size).reshape(x.frame)
            self.sources.append(x)
            self.starts.append(self.starts[-1] + x.frame_size)
        return self._numbers[x]

    def ring(self, x: Tensor, firsts: np.ndarray) -> Ring | None:
        numbers = self.of(x)
        is_old = numbers < self.carried
        places = np.where(is_old, numbers, 0)
        origins = np.where(is_old, self.origins[places], numbers)
        if not is_old.any() or origins.min() < self.carried:
            return None
        at = int(np.searchsorted(self.starts, origins.min(), "right")) - 1
        source, start, lags = self.sources[at], self.starts[at], self.lags[places] * is_old
        # What it shows in the first rounds has passed through the elements of smaller lags.
        passed = np.isin(self.origins, origins) & (self.lags <= lags.max())
        fill = firsts[passed]
        if origins.max() >= self.starts[at + 1] or source.values or not (fill == fill[0]).all():
            return None
        for axis, size in enumerate(x.frame):
            own, late = np.moveaxis(origins, axis, 0), np.moveaxis(lags, axis, 0)
            step = int((late.reshape(size, -1)[:, -1] == late.flat[-1]).sum())
            wanted = late.flat[-1] + np.arange(size)[::-1] // step
            if step < size and (wanted == late.T).all() and (own[step:] == own[:-step]).all():
                return Ring(x, source, axis, own[-step:] - start, int(wanted[-1]), float(fill[0]))
        return None


def rings(
    nodes: Sequence[Node], firsts: Mapping[Tensor, Tensor], nexts: Mapping[Tensor, Tensor]
) -> Iterator[Ring]:
    is_cache = _FEWEST_ELEMENTS <= sum(x.frame_size for x in nexts) <= _MOST_ELEMENTS
    if not is_cache or not any(node.op.role is Role.JOIN for node in nodes):
        return
    elements = _Elements(nodes, nexts)
    values = np.concatenate(
        [
            np.full(x.frame_size, np.nan) if x.value is None else x.value.astype(float).ravel()
            for x in firsts.values()
        ]
    )
    held = {*nexts}
    for y, node in elements.makers.items():
        held |= {y} if held.intersection(node.inputs) else set()
    for x in [*nexts, *(y for y, node in elements.makers.items() if node.op.role is not Role.VIEW)]:
        is_large = x in held and x.dtype.kind == "f" and x.frame_size >= _FEWEST_ELEMENTS
        if is_large and (ring := elements.ring(x, values)) is not None:
            yield ring
