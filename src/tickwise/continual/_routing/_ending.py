"""`pad_end` on a stream that goes on: what layers make of the padding must stay out of state."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tickwise.continual._base import _calls
from tickwise.continual._base._timing import paced
from tickwise.continual._routing._flow import Eager, flushes, map_streams
from tickwise.continual.utils import flatten, num_from

# For each clip in flight, by its id: the clip, and how many of its last frames come from padding.
_tails: contextvars.ContextVar[dict[int, tuple[Tensor, int]] | None] = contextvars.ContextVar(
    "tails", default=None
)


def _frames(x: Any) -> int:
    return max((y.shape[2] for y in flatten(x) if isinstance(y, Tensor) and y.ndim > 2), default=0)


def _tail_of(x: Any) -> int:
    known = _tails.get() or {}
    return max((known.get(id(y), (y, 0))[1] for y in flatten(x)), default=0)


def _noted(x: Any, tail: int) -> Any:
    known = _tails.get()
    assert known is not None
    known.update({id(y): (y, min(tail, _frames(y))) for y in flatten(x)})
    return x


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, list) and isinstance(second, list):
        return [_joined(*pair) for pair in zip(first, second, strict=True)]
    return second if first is None else first if second is None else paced(first, second, None)[0]


def in_two_parts(steps: Callable[..., Any], x: Any, tail: int = 0) -> tuple[Any, int]:
    """Step on the real frames, then peek at the rest. Also gives the length of that rest."""
    real, rest = x, None
    if tail:
        real = map_streams(lambda y: y[:, :, :-tail], x) if _frames(x) > tail else None
        rest = map_streams(lambda y: y[:, :, -tail:], x)
    kept = None if real is None else steps(real, pad_end=False, update_state=True)
    peeked = steps(rest, pad_end=True, update_state=False)
    return _joined(kept, peeked), _frames(peeked)


class Ending(Eager):
    """Each layer is called once, with every frame; one that has state keeps only the real ones."""

    def run(self, child: Any, x: Any) -> Any:
        steps, tail, tails = child.forward_steps, _tail_of(x), [0]
        if x is None and not flushes(steps):
            return None

        def once(x: Any, **options: bool) -> Any:
            if getattr(child, "_follows_tails", False):
                y = steps(_noted(x, tail), **options)
                tails[0] = _tail_of(y)
            elif getattr(child, "_is_stateless", False):
                y, tails[0] = steps(x, **options), tail
            elif tail or flushes(steps):
                y, tails[0] = in_two_parts(steps, x, tail)
            else:  # the user's own method, which may not take a flush without frames
                pads = num_from(child.padding) > 0
                real = _frames(steps(x, pad_end=False, update_state=False)) if pads else 0
                y = steps(x, **options)
                tails[0] = (_frames(y) - real) * pads
            return y

        y = once(x, **self._options) if x is None else _calls.call(child, once, x, **self._options)
        return y if isinstance(y, list) and _tail_of(y) else _noted(y, tails[0])

    def join(self, streams: Any, reduce: Callable[[Any], Any]) -> Any:
        return _noted(super().join(streams, reduce), _tail_of(streams))


def with_end(route: Callable[[Any, Eager], Any], x: Any) -> Any:
    token = _tails.set({} if _tails.get() is None else _tails.get())
    try:
        return route(x, Ending("forward_steps", pad_end=True))
    finally:
        _tails.reset(token)
