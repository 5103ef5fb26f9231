"""Byte offsets for every buffer: in the scratch arena, the weights, and a stream's state."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.plan.arena import ALIGNMENT, Lifetime, aligned, plan
from tickwise.targets.cpu.lowering import Function
from tickwise.targets.cpu.places import Buffer, Space
from tickwise.targets.cpu.steps import Loop, Step, buffers_of

SLACK = 64  # a vector load may run this far past the last element
_CLOCK_BYTES = 24


@dataclass(frozen=True)
class Layout:
    offsets: dict[Buffer, int]
    scratch_bytes: int
    weight_bytes: int
    state_bytes: int
    functions: tuple[Function, ...]

    @property
    def weights(self) -> list[Buffer]:
        return [buffer for buffer in self.offsets if buffer.space is Space.WEIGHTS]

    def pack_weights(self, memory: np.ndarray) -> None:
        """Moves the weights into zeroed bytes."""
        for buffer in self.weights:
            assert buffer.data is not None
            start = self.offsets[buffer]
            packed = memory[start : start + buffer.nbytes].view(buffer.dtype)
            packed.reshape(buffer.data.shape)[...] = buffer.data
            buffer.data = None


def _uses(steps: Sequence[Step], elsewhere: set[Buffer]) -> list[list[Buffer]]:
    """The buffers that each call needs. A loop needs throughout those that it does not own."""
    each = [buffers_of(step) for step in steps]
    users = Counter(buffer for buffers in each for buffer in set(buffers))
    uses = []
    for step, buffers in zip(steps, each, strict=True):
        if isinstance(step, Loop):
            held = [buffer for buffer in buffers if users[buffer] > 1 or buffer in elsewhere]
            inner = _uses(step.body, set(held)) or [[]]
            uses += [used + held * (at in (0, len(inner) - 1)) for at, used in enumerate(inner)]
        else:
            uses.append(buffers)
    return uses


def lifetimes(function: Function) -> dict[Buffer, Lifetime]:
    """Of the scratch buffers. Moment 0 is before the first step."""
    ends = {*function.inputs, *function.outputs}
    uses = [function.inputs, *_uses(function.steps, ends), function.outputs]
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for moment, buffers in enumerate(uses):
        for buffer in (buffer for buffer in buffers if buffer.space is Space.SCRATCH):
            first.setdefault(buffer, moment)
            last[buffer] = moment
    return {buffer: Lifetime(buffer.nbytes, first[buffer], last[buffer]) for buffer in first}


def _in_a_row(buffers: Iterable[Buffer], offsets: dict[Buffer, int], start: int = 0) -> int:
    for buffer in buffers:
        if buffer not in offsets:
            start = aligned(start) if buffer.nbytes >= ALIGNMENT else -(-start // 8) * 8
            offsets[buffer] = start
            start += buffer.nbytes
    return start


def lay_out(functions: Sequence[Function], state: Sequence[Buffer]) -> Layout:
    offsets: dict[Buffer, int] = {}
    scratch_bytes = 0
    for function in functions:
        placed, size = plan(lifetimes(function))
        offsets.update(placed)
        scratch_bytes = max(scratch_bytes, size)
    # In the order of use, so that the hardware prefetcher runs ahead from layer to layer.
    used = [buffer for f in functions for step in f.steps for buffer in buffers_of(step)]
    weight_bytes = _in_a_row(
        (b for b in used if b.space is Space.WEIGHTS and b.nbytes >= ALIGNMENT), offsets
    )
    weight_bytes = _in_a_row((b for b in used if b.space is Space.WEIGHTS), offsets, weight_bytes)
    state_bytes = _in_a_row(sorted(state, key=lambda buffer: buffer.nbytes), offsets, _CLOCK_BYTES)
    return Layout(offsets, scratch_bytes + SLACK, weight_bytes + SLACK, state_bytes, (*functions,))
