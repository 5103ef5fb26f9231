"""A tensor that reads no data, as a function from indices to terms. Importers build these."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tickwise.ir import BOOL, Length, Size, length
from tickwise.ops.positions import algebra
from tickwise.ops.positions.algebra import FALSE, TRUE, at_least_0, choice
from tickwise.ops.positions.facts import bounds
from tickwise.ops.positions.terms import (
    NoFormula,
    Sum,
    Term,
    Variable,
    known,
    number,
    or_no_formula,
)

Index: TypeAlias = tuple[Sum, ...]
_LOGIC = {"and": algebra.both, "or": algebra.either}


class Formula:
    def __init__(self, shape: Sequence[Size], dtype: Any, at: Callable[[Index], Term]) -> None:
        self.shape = tuple(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.at = functools.cache(or_no_formula()(at))
        self.flat = self  # the same entries in row-major order, before any reshape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def moved(self, shape: Sequence[Size], source: Callable[[Index], Sequence[Sum]]) -> Formula:
        return Formula(shape, self.dtype, lambda index: self.at(tuple(source(index))))

    def broadcast_at(self, index: Index) -> Term:
        own = zip(index[len(index) - self.rank :], self.shape, strict=True)
        return self.at(tuple(FALSE if size == 1 else at for at, size in own))

    def expand(self, shape: Sequence[Size]) -> Formula:
        return Formula(shape, self.dtype, self.broadcast_at)

    def permute(self, order: Sequence[int]) -> Formula:
        back = np.argsort([axis % self.rank for axis in order])
        return self.moved([self.shape[a] for a in order], lambda index: [index[a] for a in back])

    def slice(self, axis: int, start: Size, step: int, count: Size) -> Formula:
        axis %= self.rank
        shape = _with(self.shape, axis, count)
        return self.moved(shape, lambda index: _with(index, axis, index[axis] * step + start))

    def tile(self, shape: Sequence[Size]) -> Formula:
        x = self.reshape((1,) * (len(shape) - self.rank) + self.shape)

        def source(index: Index) -> list[Sum]:
            triples = zip(index, x.shape, shape, strict=True)
            return [at if own == size else _divided(at, own)[1] for at, own, size in triples]

        return x.moved(shape, source)

    def reshape(self, shape: Sequence[Size]) -> Formula:
        x = self.flat

        def source(index: Index) -> list[Sum]:
            found = [FALSE] * x.rank
            for old, new in _groups(x.shape, shape):
                flat = FALSE
                for axis in (axis for axis in new if shape[axis] != 1):
                    flat = flat * shape[axis] + index[axis]
                old = [axis for axis in old if x.shape[axis] != 1]
                for axis in old[:0:-1]:
                    flat, found[axis] = _divided(flat, x.shape[axis])
                for axis in old[:1]:
                    found[axis] = flat
            return found

        result = x.moved(shape, source)
        result.flat = x
        return result

    def looked_up(
        self, shape: Sequence[Size], source: Callable[[Index], Sequence[Term]]
    ) -> Formula:
        """At indices that are themselves computed. A negative one counts from the end."""

        def wrapped(at: Term, size: Size) -> Sum:
            if not isinstance(at, Sum):
                raise NoFormula
            return at + (TRUE - at_least_0(at)) * size

        return self.moved(shape, lambda index: [*map(wrapped, source(index), self.shape)])

    def triangle(self, diagonal: Size, upper: bool) -> Formula:
        def at(index: Index) -> Term:
            kept = at_least_0((index[-1] - index[-2] - diagonal) * (1 if upper else -1))
            return choice(kept, lambda: self.at(index), lambda: FALSE)

        return Formula(self.shape, self.dtype, at)

    def along(self, axis: int, index: Index) -> Term:
        """Any entry of a row."""
        anywhere = Variable(f"along {axis} of {id(self)}", self.shape[axis])
        return self.at(_with(index, axis, Sum.of(anywhere)))

    def reduced(self, how: str, axis: int) -> Formula:
        """`sum`, `cumsum`, `all` or `any`, keeping the axis, where one entry tells the result."""
        axis, size = axis % self.rank, self.shape[axis]

        def at(index: Index) -> Term:
            if (value := known(self.along(axis, index))) is not None and value % 1 == 0:
                count = index[axis] + 1 if how == "cumsum" else Sum.of(size)
                return count * int(value) if "sum" in how else Sum.of(int(value != 0))
            deciding = {"all": FALSE, "any": TRUE}.get(how)
            for other, own in zip(index, self.shape, strict=True):  # such as the diagonal
                if own == size and self.at(_with(index, axis, other)) == deciding:
                    return deciding
            raise NoFormula

        shape = self.shape if how == "cumsum" else _with(self.shape, axis, 1)
        is_count = "sum" in how and self.dtype.kind != "f"
        return Formula(shape, np.int64 if is_count else self.dtype if "sum" in how else BOOL, at)


def _with(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _divided(flat: Sum, size: Size) -> tuple[Sum, Sum]:
    whole = algebra.floor(flat, size)
    return whole, flat - whole * size


def _groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries before and after a reshape."""
    far = 3 * 2**40 + 1

    def ends(shape: Sequence[Size]) -> list[tuple[int, ...]]:
        totals = [[length.value_at(n, total) for n in shape] for total in (far, 2 * far, 5 * far)]
        return [
            tuple(math.prod(sizes[:stop]) for sizes in totals) for stop in range(len(shape) + 1)
        ]

    before, after = ends(old), ends(new)
    if before[-1] != after[-1]:
        raise NoFormula
    shared = [count for count in dict.fromkeys(before) if count in after][1:-1]
    cuts = [(0, 0), *((before.index(n), after.index(n)) for n in shared), (len(old), len(new))]
    return [([*range(a, c)], [*range(b, d)]) for (a, b), (c, d) in itertools.pairwise(cuts)]


def unknown(shape: Sequence[Size], dtype: Any) -> Formula:
    def at(_index: Index) -> Term:
        raise NoFormula

    return Formula(shape, dtype, at)


class _Table:
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @functools.cached_property
    def range(self) -> tuple[float, float]:
        return float(self.values.min()), float(self.values.max())

    def __call__(self, *index: np.ndarray) -> Any:
        if any(np.min(at) < 0 for at in index):
            raise IndexError("before the start of a table")
        return self.values[tuple(at.astype(np.int64) for at in index)]


def stored(values: np.ndarray) -> Formula:
    if values.dtype.kind not in "biuf" or not values.size:
        return unknown(values.shape, values.dtype)
    table, is_whole = _Table(values), values.dtype.kind != "f"
    return Formula(
        values.shape, values.dtype, lambda i: algebra.applied("lookup", table, i, is_whole)
    )


def full(shape: Sequence[Size], value: Any, dtype: Any) -> Formula:
    term = number(value if isinstance(value, Length) else np.array(value).astype(dtype).item())
    return Formula(shape, dtype, lambda _: term)


def count_up(start: Size | float, step: float, count: Size, dtype: Any) -> Formula:
    def at(index: Index) -> Term:
        steps = algebra.exact("mul", [index[0], number(step)])
        found = None if steps is None else algebra.exact("add", [steps, number(start)])
        if found is None or np.dtype(dtype).itemsize < 4:
            raise NoFormula
        return found

    return Formula([count], dtype, at)


def joined(parts: Sequence[Formula], axis: int) -> Formula:
    first, *rest = [part for part in parts if 0 not in part.shape]
    if not rest:
        return first
    axis, others = axis % first.rank, joined(rest, axis)
    size = first.shape[axis]

    def at(index: Index) -> Term:
        def later(at: Sum) -> Term:
            return others.at(_with(index, axis, at - size))

        is_time = isinstance(others.shape[axis], Length) and size == 1
        if is_time and first.at(_with(index, axis, FALSE)) == later(FALSE):
            return later(index[axis])  # the same line goes on
        is_later = at_least_0(index[axis] - size)
        own = _with(index, axis, FALSE) if size == 1 else index
        return choice(is_later, lambda: later(index[axis]), lambda: first.at(own))

    dtype = np.result_type(first.dtype, others.dtype)
    return Formula(_with(first.shape, axis, size + others.shape[axis]), dtype, at)


def padded(x: Formula, axis: int, before: Size, after: Size, value: Any) -> Formula:
    def at(index: Index) -> Term:
        own = index[axis] - before
        inside = algebra.both(at_least_0(own), at_least_0(Sum.of(x.shape[axis] - 1) - own))
        fill = full((), value, x.dtype).at(())
        return choice(inside, lambda: x.at(_with(index, axis, own)), lambda: fill)

    axis %= x.rank
    return Formula(_with(x.shape, axis, before + x.shape[axis] + after), x.dtype, at)


def broadcast_shape(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]


def each(
    name: str, function: Callable[..., Any] | None, operands: Sequence[Formula], dtype: Any
) -> Formula:
    """A pointwise op. `function` is the model's own, on arrays of the operands' dtypes."""
    dtype, dtypes = np.dtype(dtype), [x.dtype for x in operands]
    is_narrow = any(each.itemsize < 4 and each != BOOL for each in (dtype, *dtypes))

    def typed(*values: np.ndarray, on_bounds: bool = False) -> Any:
        assert function is not None
        if on_bounds and dtype.kind in "iu":
            return np.trunc(*values)  # the only rule for integers is the cast
        if on_bounds:  # an integer's far bound must stay far, also in a sum
            values = tuple(
                x if own.kind == "f" else x.clip(-(2.0**31) + 1, 2.0**31 - 1)
                for x, own in zip(values, dtypes, strict=True)
            )
        given = np.broadcast_arrays(*values)
        result = function(
            *(np.atleast_1d(x).astype(own) for x, own in zip(given, dtypes, strict=True))
        )
        return np.asarray(result).astype(dtype).reshape(given[0].shape)

    def at(index: Index) -> Term:
        if name == "where":
            condition, yes, no = (functools.partial(x.broadcast_at, index) for x in operands)
            truth = condition()
            assert isinstance(truth, Sum)
            return choice(truth, yes, no)
        terms = [x.broadcast_at(index) for x in operands]
        found = None if is_narrow else _simplified(name, terms, dtypes, dtype)
        if found is not None:
            return found
        is_exact = not is_narrow and (dtype.kind == "f" or dtype == BOOL or name == "cast")
        is_exact &= name != "cast" or dtype != BOOL
        own = (
            name if is_exact and (dtype == BOOL) == (name in _TRUTHS) else "truth" * (dtype == BOOL)
        )
        return algebra.applied(own, function and typed, terms, dtype.kind != "f")

    return Formula(broadcast_shape([x.shape for x in operands]), dtype, at)


_TRUTHS = ("ge", "gt", "le", "lt")


def _simplified(name: str, terms: list[Term], dtypes: list[Any], dtype: Any) -> Term | None:
    if all(own == BOOL for own in (dtype, *dtypes)):
        truths = [term for term in terms if isinstance(term, Sum)]
        name = {"mul": "and", "min": "and", "add": "or", "max": "or"}.get(name, name)
        if name in _LOGIC:
            return _LOGIC[name](*truths)
        if name == "not":
            return TRUE - truths[0]
    if name != "cast":
        return algebra.exact(name, terms)
    if dtype == BOOL:
        return terms[0] if dtypes[0] == BOOL else algebra.exact("ne", [terms[0], FALSE])
    if dtype.kind != "f":
        return algebra.exact("trunc", terms)
    return terms[0] if dtype == dtypes[0] or isinstance(terms[0], Sum) else None


def pair_at(x: Formula, query: Variable, key: Variable) -> tuple[Term, list[Variable]]:
    """The entry for a query and a key on its last two axes, and a variable for each other axis."""
    heads = [Variable(f"axis {axis}", size) for axis, size in enumerate(x.shape[:-2])]
    if any(isinstance(head.size, Length) for head in heads):
        raise NoFormula
    return x.broadcast_at(tuple(map(Sum.of, (*heads, query, key)))), heads


def any_entry(x: Formula) -> Term:
    return x.broadcast_at(tuple(Sum.of(Variable(str(a), n)) for a, n in enumerate(x.shape)))


def only_value(x: Formula) -> float | None:
    """The one value of every entry at every length, else None."""
    low, high = bounds(any_entry(x))
    return low if low == high else None


def is_never_negative(x: Formula) -> bool:
    return bounds(any_entry(x))[0] >= 0


def is_truth(x: Formula) -> bool:
    term = any_entry(x)
    return isinstance(term, Sum) and 0 <= bounds(term)[0] <= bounds(term)[1] <= 1


def clamped(x: Any, low: Formula | None = None, high: Formula | None = None) -> Formula:
    y: Formula = x if low is None else each("max", np.maximum, [x, low], x.dtype)
    return y if high is None else each("min", np.minimum, [y, high], x.dtype)


def product(a: Formula, b: Formula) -> Formula:
    """Of matrices. Unless it is an outer one, only what each entry depends on is known."""
    if a.shape[-1] == 1:
        return each("mul", np.multiply, [a, b], a.dtype)
    if isinstance(a.shape[-1], Length):
        raise NoFormula
    inner = Sum.of(Variable(f"inner of {id(a)}", a.shape[-1]))

    def at(index: Index) -> Term:
        factors = (
            a.broadcast_at((*index[:-1], inner)),
            b.broadcast_at(_with(index, len(index) - 2, inner)),
        )
        return algebra.applied("", None, factors, False)

    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return Formula([*batch, a.shape[-2], b.shape[-1]], a.dtype, at)


def queries(shape: Sequence[Size], dtype: Any) -> Formula:
    """Stands for `[..., time, features]` of data. Only which frame an entry is of is known."""
    return Formula(shape, dtype, lambda index: algebra.applied("query", None, [index[-2]], False))
