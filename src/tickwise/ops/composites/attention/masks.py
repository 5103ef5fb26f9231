"""Values computed from the length alone, and reading an attention pattern off such a mask."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import not_streamable, unsupported
from tickwise.ir import FLOAT, Length, length
from tickwise.ops.builder import current
from tickwise.ops.composites.attention.relative import RelativeScores

_LEAST_PROBE_FRAMES = 1024  # how far to look even if no number in the mask's code is as large
_SECOND_PROBE_FRAMES = 4096
_MOST_PROBE_FRAMES = 10_000
_MOST_BIAS_ELEMENTS = 1 << 28
_HIDES = -1e4  # an additive mask this low leaves no weight in float32


@dataclass(frozen=True)
class PairMask:
    """A tensor with two time axes that does not depend on the data, such as a causal mask.

    In attention, a bool one is true where a key is visible, and a float one adds to the scores.
    """

    at: Callable[[int], np.ndarray]  # its value for a given T
    largest_number: int  # in the code that computes it: a hint at how wide a window can be
    relative: RelativeScores | None = None  # what the queries add to that value

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "PairMask":
        if self.relative is not None:
            raise unsupported("reshapes scores of relative positions late", "keep their shape")
        return PairMask(lambda total: function(self.at(total)), self.largest_number)

    def added(self, factor: float = 1) -> "PairMask":
        """As a term of the scores. What it hides stays hidden, however small the factor."""

        def at(total: int) -> np.ndarray:
            value = self.at(total).astype(FLOAT, copy=False)
            return value if factor == 1 else np.where(hides(value), -np.inf, value) * factor

        return PairMask(at, self.largest_number, self.relative and self.relative.scaled(factor))

    def hiding(self, hidden: bool) -> "PairMask":
        """As a term of the scores that hides the keys where it has this value."""
        return self.mapped(lambda m: np.where(m == hidden, -FLOAT.type(np.inf), FLOAT.type(0)))


CAUSAL = PairMask(lambda total: np.ones((1, 1), bool), 0)  # stands for `is_causal=True`


@dataclass(frozen=True)
class Pattern:
    """Query `i` sees `back[i % period]` frames before it, itself, and `ahead[i % period]` after."""

    back: np.ndarray
    ahead: np.ndarray
    # Unless every head sees all of those frames alike: what each adds to its scores, as
    # [*heads, period, distance]. Distances run from `-back.max()` to `ahead.max()`.
    bias: np.ndarray | None = None

    @property
    def period(self) -> int:
        return len(self.back)


def hides(value: Any) -> Any:
    return value <= _HIDES


@dataclass(frozen=True)
class _Probe:
    """All masks together at one length, as [*heads, query, key]."""

    visible: np.ndarray
    bias: np.ndarray | None  # 0 on the diagonal, since softmax ignores a constant, and where hidden

    @classmethod
    def of(cls, masks: Sequence[PairMask], frames: Length, wanted: int) -> "_Probe":
        total = length.shortest_total(frames, wanted)
        size = length.value_at(frames, total)
        visible, biases = np.ones((size, size), bool), []
        for mask in masks:
            value = np.tri(size, dtype=bool) if mask is CAUSAL else mask.at(total)
            if value.dtype != bool:
                biases += [value] * bool(np.any(value, where=~hides(value)))
                value = ~hides(value)
            visible = visible & value
        if not np.diagonal(visible, 0, -2, -1).all():
            raise unsupported("hides a frame from itself", "leave the mask's diagonal visible")
        if not biases:
            rows = visible.reshape(-1, size, size)
            return cls(rows[0] if (rows == rows[0]).all() else visible, None)
        bias = sum(np.where(visible, value, 0) for value in biases)
        own = np.diagonal(bias, 0, -2, -1)[..., None]
        bias = np.where(visible, bias - own, 0)
        return cls(np.broadcast_to(visible, bias.shape), bias)

    @property
    def size(self) -> int:
        return int(self.visible.shape[-1])

    def part(self, rows: slice, keys: slice) -> "_Probe":
        bias = None if self.bias is None else self.bias[..., rows, keys]
        return _Probe(self.visible[..., rows, keys], bias)

    def matches(self, other: "_Probe") -> bool:
        if (self.visible != other.visible).any():
            return False
        a, b = (0 if probe.bias is None else probe.bias for probe in (self, other))
        return bool(np.abs(a - b).max() <= 1e-6 * np.abs(a).max())

    def period(self) -> int | None:
        """The least shift along the diagonal that changes nothing."""
        middle = self.size // 2 - 1
        for shift in range(1, self.size // 2 + 1):
            early, late = slice(None, -shift), slice(shift, None)
            one_row = self.part(slice(middle, middle + 1), early)
            if one_row.matches(
                self.part(slice(middle + shift, middle + shift + 1), late)
            ) and self.part(early, early).matches(self.part(late, late)):
                return shift
        return 1 if self.size == 1 else None

    def by_distance(self, row: int, first: int, stop: int) -> np.ndarray:
        """What a query adds to the keys at these distances from it."""
        keys = np.arange(row + first, row + stop)
        inside = keys.clip(0, self.size - 1)
        bias = 0 if self.bias is None else self.bias[..., row, inside]
        return np.where(self.visible[..., row, inside] & (keys == inside), bias, -np.inf)


def _frames_to_probe(masks: Sequence[PairMask], frames: Length, reach: int = 1) -> int:
    builder, hint = current(), max((mask.largest_number for mask in masks), default=0)
    furthest = max(hint + hint // 4 + 8, _LEAST_PROBE_FRAMES)
    if furthest > _MOST_PROBE_FRAMES and builder.max_total is not None:
        builder.bound_total(builder.max_total, f"max_length bounds the mask of {builder.source}")
    furthest = max(furthest, min(furthest * reach, _MOST_PROBE_FRAMES))
    if builder.limit is not None:
        furthest = min(furthest, length.value_at(frames, builder.limit.total))
    if furthest > _MOST_PROBE_FRAMES:
        raise unsupported(
            f"has a mask that may reach {hint} frames, too far to check",
            f"use a narrower window, `is_causal=True`, or a max_length below {_MOST_PROBE_FRAMES}",
        )
    return furthest


def _longest_past(frames: Length) -> int:
    builder = current()
    if builder.max_total is None:
        raise not_streamable(
            "attends to all past frames, so its state grows without bound",
            "pass `max_length` to `tw.compile`, or use a sliding window",
        )
    builder.bound_total(builder.max_total, f"max_length bounds the state of {builder.source}")
    assert builder.limit is not None
    return max(length.value_at(frames, builder.limit.total) - 1, 0)


def _periodic(masks: Sequence[PairMask], frames: Length, *sizes: int) -> tuple[_Probe, int]:
    """The masks at the first of these sizes at which they repeat, and their period."""
    for size in sizes:
        probe = _Probe.of(masks, frames, size)
        for shorter in (probe.size // 16 + 1, probe.size // 3 + 1):
            short = _Probe.of(masks, frames, shorter)
            if not probe.part(slice(short.size), slice(short.size)).matches(short):
                raise not_streamable(
                    "has a mask that changes with the length", "use a fixed window"
                )
        if (period := probe.period()) is not None:
            return probe, period
    raise unsupported(
        "has a mask that does not repeat along time", "use a causal, sliding-window or chunked mask"
    )


def _first_probe(masks: Sequence[PairMask], frames: Length) -> tuple[_Probe, int]:
    builder = current()
    while True:
        sizes = [_frames_to_probe(masks, frames, reach) for reach in (1, 3)]
        try:
            return _periodic(masks, frames, *sizes)
        except (RuntimeError, ValueError, IndexError) as cause:  # as from a table that ends
            total = builder.max_total
            if total is None or (builder.limit is not None and builder.limit.total <= total):
                raise unsupported(
                    f"has a mask that fails for long inputs ({cause})",
                    "pass a max_length that the model accepts",
                ) from None
            builder.bound_total(total, f"max_length bounds the mask of {builder.source}")


def read_pattern(masks: Sequence[PairMask], frames: Length) -> Pattern:
    """What all of `masks` together let each query see, checked at several lengths."""
    if masks and all(mask is CAUSAL for mask in masks):
        current().remembers_all = True
        return Pattern(np.array([_longest_past(frames)]), np.array([0]))
    return _read(masks, frames, *_first_probe(masks, frames))


def _read(masks: Sequence[PairMask], frames: Length, probe: _Probe, period: int) -> Pattern:
    seen = probe.visible.reshape(-1, probe.size, probe.size).max(0)
    # The first queries show how far ahead each phase sees, and the last ones how far back.
    early = np.arange(period)
    late = probe.size - 1 - (probe.size - 1 - early) % period
    newest, oldest = probe.size - 1 - seen[early, ::-1].argmax(1), seen[late].argmax(1)
    gap = max(int(np.diff(np.flatnonzero(row)).max(initial=1)) for row in seen[[*early, *late]])
    if probe.size > 1 and newest.max() + gap >= probe.size:
        raise not_streamable(
            "attends to all future frames", "mask it: `is_causal=True`, or a sliding window"
        )
    back, ahead = late - oldest, newest - early
    is_plain = gap == 1 and probe.bias is None and probe.visible.ndim == 2
    is_plain = is_plain and not any(mask.relative for mask in masks)
    if oldest.min() < gap:
        back = np.full(period, _longest_past(frames))
        is_plain = is_plain and not oldest.any()
        if is_plain and probe.size < (further := min(int(back[0]) + 1, _SECOND_PROBE_FRAMES)):
            # In case a window is wider than any number in its code suggests.
            return _read(masks, frames, *_periodic(masks, frames, further))
        current().remembers_all = True
        if not is_plain and back[0] >= probe.size:
            if probe.visible[..., 0, 0].size * int(back[0]) ** 2 > _MOST_BIAS_ELEMENTS:
                raise unsupported(
                    f"has a bias over {back[0] + 1} frames, too far to check",
                    "pass a smaller max_length, or use a sliding window",
                )
            probe, longer = _periodic(masks, frames, int(back[0]) + 1)
            if longer != period:
                raise unsupported("has a mask that changes late", "use one that repeats")
            late = probe.size - 1 - (probe.size - 1 - early) % period
    if is_plain:
        return Pattern(back, ahead)
    past = np.stack([probe.by_distance(row, -back.max(), 0) for row in late.tolist()], -2)
    future = np.stack([probe.by_distance(row, 0, ahead.max() + 1) for row in range(period)], -2)
    return Pattern(back, ahead, np.concatenate([past, future], -1).astype(FLOAT))


def hides_no_more(masks: Sequence[PairMask], other: PairMask, frames: Length) -> bool:
    size = _frames_to_probe([*masks, other], frames)
    return _Probe.of([*masks, other], frames, size).matches(_Probe.of(masks, frames, size))


def uniform_value(mask: PairMask, frames: Length) -> Any:
    """The one value that a mask has at every length, else None."""
    span = max(frames.settled + frames.period, _LEAST_PROBE_FRAMES // 4)
    far = math.ceil(2 * max(mask.largest_number, _LEAST_PROBE_FRAMES) / min(float(frames.rate), 1))
    seen: set[Any] = set()
    for total in (*range(1, span), *range(far, far + 16 + frames.period, frames.period // 16 + 1)):
        try:
            if length.value_at(frames, total) > 0:
                seen.update(np.unique(mask.at(total)).tolist())
        except Exception:  # it runs the model's own ops
            return None
        if len(seen) > 1:
            return None
    return seen.pop() if seen else None
