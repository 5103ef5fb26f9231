"""Attention between sequences of different rates, which may lie one after another on their axes.

Time is cut into blocks that hold a whole number of frames of each. The masks' formulas prove that
every block of queries sees the same keys around it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tickwise.errors import Refusal, unsupported
from tickwise.ir import FLOAT, TIME, Length, Size, Window, length
from tickwise.ops.array import Array
from tickwise.ops.builder import current
from tickwise.ops.composites.attention.masks import CAUSAL, PairMask, hides
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.sequences import Joined, parts_of
from tickwise.ops.composites.indexing.shapes import cat, narrow
from tickwise.ops.composites.products.linear import matmul
from tickwise.ops.composites.products.reductions import softmax
from tickwise.ops.composites.sliding.windows import filled, shifted, windows
from tickwise.ops.positions.algebra import substituted
from tickwise.ops.positions.facts import bounds, drift
from tickwise.ops.positions.terms import NoFormula, Sum, Term, Variable, evaluate, or_no_formula

_GAPS = [1 << power for power in range(11)]  # in blocks, at which a window may have ended


def _unproved() -> Refusal:
    return unsupported(
        "attends across sequences of different rates, with a mask that is no repeating window",
        "build the mask from positions alone, and let each query see a bounded stretch of keys",
    )


@dataclass(frozen=True)
class _Part:
    start: Size  # on the axis that it shares
    frames: Length
    block: int  # its frames in one block

    def variable(self, name: str) -> Variable:
        return Variable(name, self.frames, pace=self.block)


def _parts(x: Any, block: Fraction) -> list[_Part]:
    sizes = [part.shape[-2] for part in parts_of(x)]
    starts = x.starts if isinstance(x, Joined) else [0]
    pairs = zip(map(_unclamped, starts), map(_unclamped, sizes), strict=False)
    return [_Part(start, size, int(size.rate * block)) for start, size in pairs]


def _unclamped(size: Size) -> Any:
    """So that it cancels against the sizes in the mask."""
    current().require_equal(size, eventual := length.eventual(size), "a longer input")
    return eventual


class _Pair:
    """What the queries of one part see of the keys of one part."""

    def __init__(self, masks: Sequence[PairMask], query: _Part, key: _Part) -> None:
        self.masks, self.query, self.key = masks, query, key
        self._q, self._k = query.variable("query"), key.variable("key")
        self._terms = [self._term(mask) for mask in masks]
        drifts = [drift(term) for term in self._terms]
        if any(each.pace != 0 for each in drifts):
            raise NoFormula
        self.period = math.lcm(*(each.period for each in drifts))

    def _term(self, mask: PairMask) -> Term:
        x = mask.formula()
        if mask is CAUSAL or mask.relative or any(size != 1 for size in x.shape[:-2]):
            raise NoFormula
        pair = Sum.of(self._q) + self.query.start, Sum.of(self._k) + self.key.start
        return x.broadcast_at((*[Sum.of(0)] * (x.rank - 2), *pair))

    def _added(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What each mask adds to the scores."""
        found = [
            m.then(x.astype(m.formula().dtype)) for m, x in zip(self.masks, values, strict=True)
        ]
        return [
            np.where(x, 0, -np.inf) if x.dtype == bool else np.where(hides(x), -np.inf, x)
            for x in found
        ]

    def reach(self, is_past: bool) -> int:
        """In blocks."""
        for gap in _GAPS:
            early = Variable("early", TIME)
            blocks = [Variable("late", TIME, early, gap), early][:: 1 if is_past else -1]
            places = {
                own: Sum.of(block) * own.pace + Sum.of(Variable(f"in {own.name}", own.pace))
                for own, block in zip((self._q, self._k), blocks, strict=True)
            }
            ends = [np.array([bounds(substituted(term, places))]) for term in self._terms]
            if np.isfinite(ends).all() and any(np.isneginf(x).all() for x in self._added(ends)):
                return gap - 1
        raise NoFormula

    def table(self, back: int, ahead: int) -> np.ndarray:
        """[query in its block, key from `back` blocks before that one on]."""
        queries = back * self.query.block + np.arange(self.query.block)[:, None]
        keys = np.arange((back + 1 + ahead) * self.key.block)
        values = [evaluate(term, {self._q: queries, self._k: keys}) for term in self._terms]
        shape = len(queries), len(keys)
        return np.asarray(sum(self._added([np.broadcast_to(x, shape) for x in values])), FLOAT)


def _pairs(query: Any, key: Any, masks: Sequence[PairMask]) -> list[list[_Pair]]:
    """For each part of the keys, one for each part of the queries."""
    rates = [length.rate(x.shape[-2]) for x in (*parts_of(query), *parts_of(key))]
    block = Fraction(math.lcm(*(rate.denominator for rate in rates)))
    for _ in range(2):
        pairs = [[_Pair(masks, q, k) for q in _parts(query, block)] for k in _parts(key, block)]
        if (period := math.lcm(*(pair.period for row in pairs for pair in row))) == 1:
            return pairs
        block *= period
    raise NoFormula


def _seen(pairs: Sequence[_Pair]) -> tuple[int, np.ndarray]:
    """The first key that any query sees, counted from its block's own, and the table from there."""
    back, ahead = (max(pair.reach(is_past) for pair in pairs) for is_past in (True, False))
    table = np.concatenate([pair.table(back, ahead) for pair in pairs])
    used = np.flatnonzero((table > -np.inf).any(0))
    first, stop = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 0)
    return first - back * pairs[0].key.block, table[:, first:stop]


def _require_a_key(pairs: Sequence[Sequence[_Pair]], seen: Sequence[Any], count: Size) -> None:
    """A query whose keys are all hidden attends to every one of them offline."""
    sure = np.zeros(len(seen[0][1]), bool)
    for (pair, *_), (first, table) in zip(pairs, seen, strict=True):
        slack = pair.key.frames - 1 - (count - 1) * pair.key.block
        offsets = first + np.arange(table.shape[1])
        exists = (offsets >= 0) & (offsets <= length.late_values(slack).min())
        if (table[~sure][:, exists] > -np.inf).any():
            current().require(slack - int(offsets[exists].max()), "a longer input")
            sure |= (table[:, exists] > -np.inf).any(1)
    if not sure.all():
        raise _unproved()


def attend_in_parts(query: Any, key: Any, value: Any, masks: Sequence[PairMask]) -> Any:
    """Operands are [..., time, features]; the query is already scaled."""
    keys, values = parts_of(key), parts_of(value)
    if not masks or [x.shape[-2] for x in keys] != [x.shape[-2] for x in values]:
        raise _unproved()
    try:
        with or_no_formula():
            pairs = _pairs(query, key, masks)
            seen = [*map(_seen, pairs)]
    except NoFormula as cause:
        raise _unproved() from cause
    own = [pair.query for pair in pairs[0]]
    count: Size = 0
    for part in own:
        count = length.maximum(count, (part.frames + part.block - 1) // part.block)
    _require_a_key(pairs, seen, count)
    taken = [
        (at, Window(table.shape[1], row[0].key.block, start=first, fill=0.0))
        for at, (row, (first, table)) in enumerate(zip(pairs, seen, strict=True))
        if table.size
    ]

    def side_by_side(parts: Sequence[Array], each: Sequence[tuple[int, Window]]) -> Array:
        """[..., block, features, frames]"""
        return cat([windows(parts[at], parts[at].rank - 2, w, count) for at, w in each], -1)

    whole = [(at, Window(x.block, x.block, fill=0.0)) for at, x in enumerate(own)]
    exists = [filled([x.shape[-2], 1], 1, FLOAT) for x in keys]
    scores = matmul(side_by_side(parts_of(query), whole).move(-1, -2), side_by_side(keys, taken))
    scores = scores + np.concatenate([table for _, table in seen], 1)
    weights = softmax(p.where(side_by_side(exists, taken) > 0, scores, -math.inf), -1)
    y, results, done = matmul(weights, side_by_side(values, taken).move(-1, -2)), [], 0
    for part, x in zip(own, parts_of(query), strict=True):
        frames = narrow(y, -2, done, part.block).merge(-3, -2)
        results.append(shifted(frames, frames.rank - 2, 0, x.shape[-2]))
        done += part.block
    return Joined(tuple(results), query.refusal) if isinstance(query, Joined) else results[0]
