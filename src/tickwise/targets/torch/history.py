"""A window over time that steps on torch tensors, outside any graph."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tickwise.ir import Window
from tickwise.ops.primitives.history import with_edges


@dataclass(frozen=True)
class Slide:
    """One window over a stream of tensors, for a layer that steps by itself.

    It follows the rules by which a machine is timed, and keeps autograd intact.
    """

    window: Window
    right: int = 0  # frames of padding after the signal; negative crops
    axis: int = 2
    extra_wait: int = 0

    @cached_property
    def wait(self) -> int:
        """The input frame with which output 0 comes. No output comes before frame 0."""
        return max(self.window.last_tap, self.window.last_tap - self.right, 0) + self.extra_wait

    @property
    def depth(self) -> int:
        return self.wait - self.window.start

    def emitted(self, age: int) -> int:
        return max(0, (age - 1 - self.wait) // self.window.stride + 1)

    def advance(
        self, history: Tensor | None, age: int, x: Tensor, end: bool
    ) -> tuple[Tensor | None, Tensor]:
        """The frames that the newly final windows cover, and the next history.

        With `end`, that includes the windows over the right padding; the history never does.
        """
        window, axis, total = self.window, self.axis, age + x.shape[self.axis]
        first = self.emitted(age)
        stop = window.count(total, self.right) if end and total else self.emitted(total)
        covered = window.start + (stop - 1) * window.stride + window.span

        def blank(frames: int) -> Tensor:
            return x.new_zeros(*x.shape[:axis], frames, *x.shape[axis + 1 :])

        parts = [blank(self.depth) if history is None else history, x]
        if stop > first and covered > total:
            parts.append(blank(covered - total))
        oldest = age - self.depth
        frames = with_edges(torch.cat(parts, axis), axis, oldest, total, window.fill)
        kept = frames.narrow(axis, total - age, self.depth)
        if total - age > self.depth:  # a view would keep the whole chunk alive
            kept = kept.clone()
        if stop <= first:
            return None, kept
        begin = window.start + first * window.stride
        return frames.narrow(axis, begin - oldest, covered - begin), kept
