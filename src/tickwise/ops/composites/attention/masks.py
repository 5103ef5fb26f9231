"""Values computed from the length alone, such as a causal mask."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import BOOL, FLOAT, Length, length
from tickwise.ops.builder import bound_to_sample
from tickwise.ops.composites.attention.relative import RelativeScores
from tickwise.ops.positions import formula
from tickwise.ops.positions.facts import largest_constant
from tickwise.ops.positions.formula import Formula
from tickwise.ops.positions.terms import NoFormula

_HIDES = -1e4  # an additive mask this low leaves no weight in float32
_TRIED_TOTALS = 4096


@dataclass(frozen=True)
class PairMask:
    """A tensor with two time axes that does not depend on the data.

    In attention, a bool one is true where a key is visible, and a float one adds to the scores.
    """

    run: Callable[[int], np.ndarray]  # the model's own steps, for a given T
    formula: Callable[[], Formula]  # of those steps; it may raise `NoFormula`
    relative: RelativeScores | None = None  # what the queries add to that value
    # What became of it later. It is monotone, and leaves the last two axes in place.
    then: Callable[[np.ndarray], np.ndarray] = np.asarray

    def at(self, total: int) -> np.ndarray:
        return self.then(self.run(total))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "PairMask":
        if self.relative is not None:
            raise unsupported("reshapes scores of relative positions late", "keep their shape")
        return dataclasses.replace(self, then=lambda value: function(self.then(value)))

    def added(self, factor: float = 1) -> "PairMask":
        """As a term of the scores. What it hides stays hidden, however small the factor."""

        def then(value: np.ndarray) -> np.ndarray:
            value = self.then(value).astype(FLOAT, copy=False)
            return value if factor == 1 else np.where(hides(value), -np.inf, value) * factor

        relative = self.relative and self.relative.scaled(factor)
        return dataclasses.replace(self, relative=relative, then=then)

    def hiding(self, hidden: bool) -> "PairMask":
        """As a term of the scores that hides the keys where it has this value."""
        return self.mapped(lambda m: np.where(m == hidden, -FLOAT.type(np.inf), FLOAT.type(0)))

    def total_to_try(self, frames: Length, least: int, most: int) -> int:
        """A T that shows the whole pattern of an index. Without a formula, a stream ends there."""
        try:
            reach = largest_constant(formula.any_entry(self.formula()))
            if 4 * reach < most:
                return length.shortest_total(frames, max(least, 4 * reach))
        except NoFormula:
            pass
        return bound_to_sample(length.longest_total(frames, most))


# Stands for `is_causal=True`.
CAUSAL = PairMask(lambda _: np.ones((1, 1), bool), lambda: formula.full((1, 1), True, BOOL))


def hides(value: Any) -> Any:
    return value <= _HIDES


def uniform_value(mask: PairMask, frames: Length) -> Any:
    """The one value that a mask has at every length, else None."""
    try:
        return formula.only_value(mask.formula())
    except NoFormula:
        if frames.settled + frames.period > _TRIED_TOTALS:
            return None
    seen: set[Any] = set()
    for total in range(length.shortest_total(frames, 1), _TRIED_TOTALS + 1):
        try:
            seen.update(np.unique(mask.at(total)).tolist())
        except Exception:  # it runs the model's own ops
            return None
        if len(seen) > 1:
            return None
    bound_to_sample(_TRIED_TOTALS)
    return seen.pop() if seen else None
