"""Which keys each query sees, and what is added to their scores.

The masks' formulas prove that the pattern repeats and where it ends. Masks that have none are read
off at one length, and a stream is bounded to that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import FLOAT, Length, Size, length
from tickwise.ops.builder import bound_to_sample, current
from tickwise.ops.composites.attention.masks import CAUSAL, PairMask, hides
from tickwise.ops.positions.facts import bounds, drift
from tickwise.ops.positions.formula import pair_at
from tickwise.ops.positions.terms import NoFormula, Variable, evaluate

_DISTANCES = [1 << power for power in range(3, 21)]  # at which a window may have ended
_WIDEST_WINDOW = 1 << 14  # for a wider one, `max_length` bounds the state
_FAR = 4096
_SAMPLED_FRAMES, _MOST_SAMPLED_FRAMES = 2048, 10_000
_EVERY_LENGTH_UP_TO = 48
_MOST_ELEMENTS = 1 << 26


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

    def equals(self, other: "Pattern") -> bool:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(np.shape(a) == np.shape(b) and np.all(a == b) for a, b in pairs)


def _scores(values: Sequence[np.ndarray], own: np.ndarray) -> np.ndarray:
    """What the masks add together: -inf where hidden, and 0 at `own`; softmax ignores a shift."""
    total = np.zeros(own.shape, FLOAT)
    for value in values:
        hidden = ~value if value.dtype == bool else hides(value)
        total = total + np.where(hidden, -np.inf, 0 if value.dtype == bool else value).astype(FLOAT)
    diagonal = np.where(own, total, 0).sum(-1, keepdims=True)
    if np.isinf(diagonal).any():
        raise unsupported("hides a frame from itself", "leave the mask's diagonal visible")
    return np.asarray(total - diagonal)


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    is_seen = a > -np.inf
    if (is_seen != (b > -np.inf)).any():
        return False
    a, b = np.where(is_seen, a, 0), np.where(is_seen, b, 0)
    return bool(np.abs(a - b).max() <= 1e-6 * np.abs(a).max())


def _all_future() -> Refusal:
    return not_streamable(
        "attends to all future frames", "mask it: `is_causal=True`, or a sliding window"
    )


def _longest_past(frames: Length) -> int:
    builder = current()
    if builder.max_total is None:
        raise not_streamable(
            "attends to all past frames, so its state grows without bound",
            "pass `max_length` to `tw.compile`, or use a sliding window",
        )
    builder.bound_total(builder.max_total, f"max_length bounds the state of {builder.source}")
    builder.remembers_all = True
    assert builder.limit is not None
    return max(length.value_at(frames, builder.limit.total) - 1, 0)


def _pattern(rows: np.ndarray, back: int, masks: Sequence[PairMask]) -> Pattern:
    """From `rows[*heads, phase, distance]`, which start at `-back`."""
    count = rows.shape[-2]
    shifts = (n for n in range(1, count + 1) if count % n == 0)
    rows = rows[..., : next(n for n in shifts if _alike(rows, np.roll(rows, n, -2))), :]
    seen = (rows > -np.inf).reshape(-1, *rows.shape[-2:]).max(0)
    first, stop = seen.argmax(1), seen.shape[1] - seen[:, ::-1].argmax(1)
    distances = np.arange(seen.shape[1])
    plain = np.where((distances >= first[:, None]) & (distances < stop[:, None]), 0, -np.inf)
    if (rows == plain).all() and not any(mask.relative for mask in masks):
        return Pattern(back - first, stop - 1 - back)
    return Pattern(back - first, stop - 1 - back, rows[..., first.min() : stop.max()].astype(FLOAT))


def _are_equal(a: Size, b: Size) -> bool:
    """At every length that the model takes."""
    slacks = (a - b, b - a)
    is_required = all(length.never_negative(n) or n in current().requirements for n in slacks)
    return is_required or length.same(length.maximum(a, 0), length.maximum(b, 0))


class _Formulas:
    """Each method raises `NoFormula` where the masks' formulas prove nothing."""

    def __init__(self, masks: Sequence[PairMask], frames: Length) -> None:
        self.masks, self.frames = masks, frames
        self.is_causal = any(mask is CAUSAL for mask in masks)
        self.query, self.key = Variable("query", frames), Variable("key", frames)
        self.formulas = [mask.formula() for mask in masks]
        self.entries = [pair_at(x, self.query, self.key) for x in self.formulas]
        self.period = math.lcm(*(drift(term).period for term, _ in self.entries))
        sizes = (size for x in self.formulas for size in x.shape[-2:] if size != 1)
        if not all(_are_equal(n, frames) for n in sizes):
            raise NoFormula

    def values(self, queries: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
        shape, found = np.broadcast_shapes(queries.shape, keys.shape), []
        for x, (term, heads) in zip(self.formulas, self.entries, strict=True):
            sizes = [length.value_at(head.size, 1) for head in heads]
            if math.prod([*sizes, *shape]) > _MOST_ELEMENTS:
                raise NoFormula
            grids = (grid[..., None, None] for grid in np.indices(sizes, sparse=True))
            at = {**dict(zip(heads, grids, strict=True)), self.query: queries, self.key: keys}
            found.append(np.broadcast_to(evaluate(term, at).astype(x.dtype), (*sizes, *shape)))
        return found

    def rows(self, back: int, ahead: int, later: int = 0) -> np.ndarray:
        start = (-(-back // self.period) + later) * self.period
        queries, distances = start + np.arange(self.period)[:, None], np.arange(-back, ahead + 1)
        values = self.values(queries, queries + distances)
        values = [mask.then(value) for mask, value in zip(self.masks, values, strict=True)]
        own = np.broadcast_to(distances == 0, (self.period, len(distances)))
        return _scores([*values, *[distances <= 0] * self.is_causal], own)

    def far(self, gap: int, is_past: bool) -> list[np.ndarray]:
        """The least and the most that each mask can be, at this distance or more."""
        early, found = Variable("early", self.frames), []
        late = Variable("late", self.frames, early, gap)
        for mask, x in zip(self.masks, self.formulas, strict=True):
            term, _ = pair_at(x, *((late, early) if is_past else (early, late)))
            ends = np.array([bounds(term)]).clip(*((0, 1) if x.dtype == bool else (None, np.inf)))
            with np.errstate(all="ignore"):
                found.append(mask.then(ends.astype(bool if x.dtype == bool else float)))
        return found

    def reach(self, is_past: bool) -> int | None:
        """A distance from which on every key is hidden."""
        if self.is_causal and not is_past:
            return 0
        for gap in _DISTANCES:
            if any((~x if x.dtype == bool else hides(x)).all() for x in self.far(gap, is_past)):
                return gap - 1
        return None

    def sees_far(self, is_past: bool) -> bool:
        distance = _FAR + 2 * self.period
        rows = self.rows(distance, 0) if is_past else self.rows(0, distance)[..., ::-1]
        return bool((rows[..., : 2 * self.period + 64] > -np.inf).any())

    def check_against_the_model(self) -> None:
        """A net for a step that was misread. The formulas are what proves the pattern."""
        total = length.shortest_total(self.frames, 29)
        positions = np.arange(length.value_at(self.frames, total))
        for mask, value in zip(self.masks, self.values(positions[:, None], positions), strict=True):
            if not np.allclose(mask.run(total), value, rtol=1e-5, atol=1e-6):
                raise NoFormula

    def pattern(self) -> Pattern:
        self.check_against_the_model()
        back, ahead = self.reach(is_past=True), self.reach(is_past=False)
        if ahead is None:
            raise _all_future() if self.sees_far(is_past=False) else NoFormula
        if back is None and current().max_total is None and not self.sees_far(is_past=True):
            raise NoFormula
        if back is None or (back > _WIDEST_WINDOW and current().max_total is not None):
            back = _longest_past(self.frames)
        rows = self.rows(back, ahead)
        is_sloped = any(drift(term).pace != 0 for term, _ in self.entries)
        if is_sloped and not _alike(rows, self.rows(back, ahead, later=1)):
            raise NoFormula
        return _pattern(rows, back, self.masks)


def _square(masks: Sequence[PairMask], frames: Length, total: int) -> np.ndarray:
    size = length.value_at(frames, total)
    values = [np.tri(size, dtype=bool) if mask is CAUSAL else mask.at(total) for mask in masks]
    return _scores(values, np.eye(size, dtype=bool))


def _sampled(masks: Sequence[PairMask], frames: Length) -> Pattern:
    builder = current()
    wanted = _SAMPLED_FRAMES if builder.max_total is None else _MOST_SAMPLED_FRAMES
    total = bound_to_sample(length.longest_total(frames, wanted))
    try:
        whole = _square(
            masks, frames, length.shortest_total(frames, length.value_at(frames, total))
        )
        size = whole.shape[-1]
        for shorter in {*range(1, _EVERY_LENGTH_UP_TO), size // 16 + 1, size // 3 + 1, size - 1}:
            if 0 < shorter < size:
                short = _square(masks, frames, length.shortest_total(frames, shorter))
                if not _alike(whole[..., : short.shape[-1], : short.shape[-1]], short):
                    raise not_streamable(
                        "has a mask that changes with the length", "use a fixed window"
                    )
    except (RuntimeError, ValueError, IndexError) as cause:  # as from a table that ends
        raise unsupported(
            f"has a mask that fails for long inputs ({cause})",
            "pass a max_length that the model accepts",
        ) from None

    def repeats(shift: int, rows: slice) -> bool:
        early, late = whole[..., :-shift, :-shift], whole[..., shift:, shift:]
        return _alike(early[..., rows, :], late[..., rows, :])

    middle = slice(size // 2 - 1, size // 2)
    shifts = (n for n in range(1, size // 2 + 1) if repeats(n, middle) and repeats(n, slice(None)))
    if (period := next(shifts, 1 if size == 1 else None)) is None:
        raise unsupported(
            "has a mask that does not repeat along time",
            "use a causal, sliding-window or chunked mask",
        )
    # The first queries show how far ahead each phase sees, and the last ones how far back.
    early = np.arange(period)[:, None]
    late, steps = size - 1 - (size - 1 - early) % period, np.arange(size)
    past = np.where(steps <= late, whole[..., late, (late - steps).clip(0)], -np.inf)
    future = np.where(early + steps < size, whole[..., early, (early + steps) % size], -np.inf)
    if size > 2 * period and (future[..., size * 7 // 8 - period :] > -np.inf).any():
        raise _all_future()
    if (past[..., size * 7 // 8 - period :] > -np.inf).any():
        _longest_past(frames)
    rows = np.concatenate([past[..., :0:-1], future], -1)
    return _pattern(rows, size - 1, masks)


def read_pattern(masks: Sequence[PairMask], frames: Length) -> Pattern:
    """What all of `masks` together let each query see."""
    if not masks:
        raise _all_future()
    if all(mask is CAUSAL for mask in masks):
        return Pattern(np.array([_longest_past(frames)]), np.array([0]))
    try:
        return _Formulas(masks, frames).pattern()
    except (NoFormula, RuntimeError, ValueError, IndexError):  # or a table ends
        return _sampled(masks, frames)


def hides_no_more(masks: Sequence[PairMask], other: PairMask, frames: Length) -> bool:
    return read_pattern([*masks, other], frames).equals(read_pattern(masks, frames))
