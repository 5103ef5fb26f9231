"""Whether a loop over blocks of frames can tell its rounds apart.

If it cannot, every further round repeats those that were traced. It can by computing with where a
block starts, by a counter, or by doing more with the list of its results than to join them.
"""

import collections
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from tickwise.importers.torch.blame import is_users
from tickwise.importers.torch.collected import Loop
from tickwise.importers.torch.pinning import shadowing
from tickwise.importers.torch.rehearsal import rehearsal

_COMPARISONS = "eq ne lt le gt ge".split()
_USES = [*_COMPARISONS, *"bool float mul rmul truediv floordiv mod divmod pow and rshift".split()]
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_MOVES = "add radd sub rsub".split()


class _Loops:
    def __init__(self, steps: Collection[int]) -> None:
        self.steps = steps
        self.stop: int | None = None  # of the loop that is running
        self.counts = False
        methods = {f"__{name}__": self._using(name) for name in _USES}
        methods |= {f"__{name}__": self._moving(name) for name in _MOVES}
        self.position = type("int", (int,), {**methods, "__hash__": int.__hash__})

    def _using(self, name: str) -> Any:
        def method(position: int, *other: Any) -> Any:
            is_read = is_users(sys._getframe(1).f_code.co_filename)
            is_end = any(isinstance(x, self.position) or x == self.stop for x in other)
            self.counts |= is_read and not (is_end and name in _COMPARISONS)
            return getattr(int, f"__{name}__")(position, *other)

        return method

    def _moving(self, name: str) -> Any:
        def method(position: int, other: Any) -> Any:
            result = getattr(int, f"__{name}__")(position, other)
            return self.position(result) if type(other) is int else result

        return method

    def range(self, *args: Any) -> Iterable[int]:
        is_blocks = len(args) == 3 and args[2] in self.steps
        if not is_blocks:
            return range(*args)
        return self._rounds(range(*args), frame := sys._getframe(1), Loop(frame))

    def _rounds(self, starts: Any, frame: Any, loop: Loop) -> Iterator[int]:
        self.stop, numbers, sizes = starts.stop, [], []
        for start in starts:
            yield self.position(start)
            own = frame.f_locals.items()
            numbers.append({k: v for k, v in own if type(v) in (int, float, bool, str)})
            sizes.append({(k, len(v)) for k, v in own if isinstance(v, _CONTAINERS)})
        self.stop = None
        # The first round starts things off, and the last may be short.
        self.counts |= any(a != b for a, b in itertools.pairwise(numbers[1:-1]))
        growing = {name for a, b in itertools.pairwise(sizes) for name, _ in a ^ b}
        tensors = [k for k, v in frame.f_locals.items() if isinstance(v, torch.Tensor)]
        self.counts |= not loop.only_joins(growing, tensors)


def rounds_are_alike(
    model: torch.nn.Module,
    inputs: Iterable[torch.Tensor],
    namespaces: Collection[dict[str, Any]],
    steps: Collection[int],
) -> bool:
    """The inputs are long enough for several rounds of the loops that have these steps."""
    loops = _Loops(steps)
    try:
        with rehearsal(model), shadowing(namespaces, {"range": loops.range}):
            model(*inputs)
    except Exception:  # user code can raise anything
        return False
    return not loops.counts
