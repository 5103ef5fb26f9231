"""Scores of queries against a table of relative positions, as Conformers add them to attention.

Models multiply by the whole table, then pad and reshape so that each key meets the entry for its
distance. Which entry that is, is read off by sending entry numbers through the same steps.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import FLOAT, length
from tickwise.ops.array import Array, static
from tickwise.ops.builder import bound_to_sample
from tickwise.ops.positions.facts import drift
from tickwise.ops.positions.formula import Formula, pair_at
from tickwise.ops.positions.terms import NoFormula, Variable

_MOST_ELEMENTS = 1 << 26
_SAMPLED = 1024  # frames, where no formula proves more


@dataclass(frozen=True)
class RelativeScores:
    query: Array  # [*heads, time, features]
    table: Callable[[int], np.ndarray]  # for a given T: [*heads, features, entries]
    # For a given T and `query @ table`: the scores, [*heads, query, key].
    arranged: Callable[[int, np.ndarray], np.ndarray]
    formula: Callable[[], Formula]  # of those scores
    gain: float = 1

    def scaled(self, factor: float) -> "RelativeScores":
        return dataclasses.replace(self, gain=self.gain * factor)

    def by_distance(self, visible: np.ndarray, back: int) -> np.ndarray:
        """[*heads, phase, features, distance], for `visible[phase, distance]` from `-back` on."""
        period, distances = visible.shape
        enough = distances + 2 * period
        scores = self._read(visible, back, enough)
        if not self._is_proved(visible, back):
            total = bound_to_sample(length.longest_total(self.query.frames, max(enough, _SAMPLED)))
            far = self._read(visible, back, max(length.value_at(self.query.frames, total), enough))
            if not np.allclose(scores, far, rtol=1e-5, atol=1e-5 * np.abs(scores).max()):
                raise _not_by_distance()
        return np.asarray(scores * self.gain, FLOAT)

    def _is_proved(self, visible: np.ndarray, back: int) -> bool:
        """Whether the score of a key that is seen depends on its distance and the phase alone."""
        key = Variable("key", self.query.frames)
        query = Variable("query", self.query.frames, None if visible[:, back + 1 :].any() else key)
        try:
            found = drift(pair_at(self.formula(), query, key)[0])
        except NoFormula:
            return False
        return found.pace == 0 and len(visible) % found.period == 0

    def _read(self, visible: np.ndarray, back: int, wanted: int) -> np.ndarray:
        frames, (period, distances) = self.query.frames, visible.shape
        total = length.shortest_total(frames, wanted)
        size, table = length.value_at(frames, total), self.table(total)
        heads = np.broadcast_shapes(tuple(static(self.query.shape[:-2])), table.shape[:-2])
        shape = (*heads, size, table.shape[-1])
        if np.prod(shape) > _MOST_ELEMENTS:
            raise unsupported(
                f"has relative positions over {distances} frames, too far to check",
                "use a narrower window, or a smaller max_length",
            )
        # Every query, against the keys at each distance that it sees.
        rows, keys = (
            np.arange(size)[:, None],
            np.arange(size)[:, None] + np.arange(distances) - back,
        )
        used = visible[rows[:, 0] % period] & (keys >= 0) & (keys < size)
        numbers = np.arange(1.0, np.prod(shape) + 1).reshape(shape)
        zeros, ones, numbered = (
            self.arranged(total, product)[..., rows, keys.clip(0, size - 1)]
            for product in (numbers * 0, numbers * 0 + 1, numbers)
        )
        with np.errstate(all="ignore"):
            gains = np.where(used, ones - zeros, 0)
            entries = np.rint((numbered - zeros) / gains) - numbers[..., :1]
        entries = np.where(used, entries, 0)
        typical = (np.arange(period) - back) % period + back  # a row of each phase with all keys
        if not (
            ((entries >= 0) & (entries < shape[-1])).all()
            and all(_repeats(x, typical[rows[:, 0] % period], used) for x in (entries, gains))
        ):
            raise _not_by_distance()
        table = np.broadcast_to(table, (*heads, *table.shape[-2:]))[..., None, :, :]
        picked = np.take_along_axis(table, entries[..., typical, None, :].astype(int), -1)
        return np.asarray(picked * gains[..., typical, None, :])


def _repeats(x: np.ndarray, model_rows: np.ndarray, used: np.ndarray) -> bool:
    return bool(np.allclose(np.where(used, x[..., model_rows, :], 0), x, rtol=1e-7))


def _not_by_distance() -> Exception:
    return unsupported(
        "adds scores of positions that do not depend on the distance alone",
        "shift them so that each key meets the entry for its distance, or use rotary positions",
    )
