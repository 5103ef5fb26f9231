"""Lists with an entry for each round of a loop over time. Their length is not known."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.importers.torch import blame
from tickwise.importers.torch.loops import ops
from tickwise.importers.torch.loops.aliases import also_kept
from tickwise.importers.torch.loops.numbers import Number, kind_of
from tickwise.importers.torch.loops.sizes import form
from tickwise.importers.torch.loops.state import memory
from tickwise.importers.torch.loops.strips import Strip, sized_by_the_round
from tickwise.importers.torch.reach import Opaque
from tickwise.torch_private import is_known

if TYPE_CHECKING:
    from tickwise.importers.torch.loops.tracing import LoopTrace

_OTHER_USES = """__contains__ __delitem__ __eq__ __imul__ __mul__ __rmul__ __setitem__ clear count
    index insert pop remove sort""".split()


@dataclass(frozen=True, eq=False)
class Column:
    """Entry `t` is the number `start + t * step`, or what `x` has there."""

    start: Any = 0
    step: int = 1
    x: Tensor | None = None
    dim: int = 0
    size: int | None = None  # of a block; None for one frame without its axis
    is_number: bool = False  # though it is kept in `x`

    def at(self, t: Any) -> Any:
        place = t if (self.start, self.step) == (0, 1) else t * self.step + self.start
        if self.x is None:
            return place
        entry = place if self.size is None else slice(place, place + self.size)
        found = self.x[(*[slice(None)] * self.dim, entry)]
        return found.item() if self.is_number else found

    def stacked(self, count: Any, device: torch.device) -> Tensor:
        if self.x is None:
            return torch.arange(count, device=device).mul(self.step).add(self.start)
        y: Tensor = ops.blocks_of(self.x, self.dim, self.start, self.step, self.size or 1, count)
        return y if self.size else y.squeeze(self.dim + 1)


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {key: mapped(value, function) for key, value in tree.items()}
    if type(tree) is list or isinstance(tree, tuple):
        items = [mapped(item, function) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def flat(tree: Any) -> list[Any]:
    if type(tree) in (dict, list) or isinstance(tree, tuple):
        return [x for item in (tree.values() if type(tree) is dict else tree) for x in flat(item)]
    return [tree]


def outline(tree: Any) -> str:
    """What must be the same in all the entries of a list."""
    return repr(mapped(tree, lambda x: form(x) if isinstance(x, Tensor) else kind_of(x) or x))


def misuse() -> Refusal:
    return unsupported(
        "does more with a list that has an entry for each frame than to loop over it or join it",
        "make a tensor of it first, with `torch.stack`",
    )


def backwards() -> Refusal:
    return not_streamable("runs backwards over time", "remove the backward pass")


class Rest(Opaque):
    """In a plain list, it stands for all the entries of some steps."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Only here so that torch takes it as a tensor. The loop's mode then replaces it."""
        return NotImplemented

    def _refuse(self, *_: Any) -> Any:
        raise self.steps.trace.stop(misuse())

    def __getattr__(self, name: str) -> Any:
        is_users = blame.is_users(sys._getframe(1).f_code.co_filename) and hasattr(Tensor, name)
        if name == "item":
            raise self.steps.trace.stop(
                unsupported("turns all of time into a list", "loop over the tensor itself")
            )
        return self._refuse() if is_users else object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return "..."


for _name in "add sub mul truediv matmul pow".split():
    setattr(Rest, f"__{_name}__", Rest._refuse)
    setattr(Rest, f"__r{_name}__", Rest._refuse)


class Steps(Opaque, list[Any]):
    """`columns` is one entry, with a `Column` for each of its parts that varies."""

    def __init__(self, trace: LoopTrace, length: Any, columns: Any) -> None:
        self.trace, self.length, self.columns = trace, length, columns
        super().__init__([Rest(self)])

    def at(self, t: Any) -> Any:
        self._held()
        return self.trace.lent(mapped(self.columns, lambda x: x.at(t) if type(x) is Column else x))

    def _held(self) -> set[Any]:
        """The memory of its entries, which must be up to date."""
        found = {memory(x.x) for x in flat(self.columns) if type(x) is Column and x.x is not None}
        if found & self.trace.aliases.stale:
            raise self.trace.stop(also_kept())
        return found

    def stacked(self) -> Tensor:
        column = self.columns
        if not isinstance(column, Column):
            raise self.trace.stop(misuse())
        self._held()
        return column.stacked(self.length, self.trace.device)

    def joined(self, dim: int) -> Any:
        if isinstance(strip := self.columns, Strip):
            mask = strip.of_all_rounds(self.length, self.trace.device) if dim in (0, -2) else None
            if mask is None:
                raise self.trace.stop(sized_by_the_round())
            return mask
        column, y = self.columns, self.stacked()
        dim %= y.ndim - 1
        if column.size and column.size > 1:  # the last block may be short
            end = column.x.shape[column.dim] - column.start
            if (column.dim, column.size) != (dim, column.step):
                raise self.trace.stop(misuse())
            return column.x.narrow(dim, column.start, torch.sym_min(end, self.length * column.step))
        return y.movedim(0, dim).flatten(dim, dim + 1)

    def beside_others(self, y: Tensor) -> Tensor:
        """Its frames, on their way to be joined to others."""
        return ops.with_rounds(y, self.length)  # type: ignore[no-any-return]

    def after(self, entries: Sequence[Any]) -> Steps | None:
        """With these entries before its own; None if they are of another form."""
        if not entries:
            return self
        like, count, device = flat(self.columns), len(entries), self.trace.device
        if any(len(flat(entry)) != len(like) for entry in entries):
            return None
        found, held, self.trace.has_loops = [], self._held(), True
        length = count + self.length
        for column, *firsts in zip(like, *map(flat, entries), strict=True):
            if not isinstance(column, Column) or column.size:
                return None
            y = self.beside_others(column.stacked(self.length, device))
            y = ops.blocks_of(y, 0, -count, 1, 1, length).squeeze(1)
            is_number = column.is_number or column.x is None
            for at, first in enumerate(firsts):
                if is_number and kind_of(first) and not isinstance(first, Number):
                    first = y.new_full((), first)
                if not isinstance(first, Tensor) or form(first) != (form(y)[0][1:], y.dtype):
                    return None
                y = y.select_scatter(first, 0, at)
            found.append(Column(x=y, is_number=is_number))
            sources = {*held, *(memory(x) for x in firsts if isinstance(x, Tensor))}
            self.trace.aliases.link(memory(y), sources, bool(held & self.trace.aliases.read_only))
        parts = iter(found)
        return Steps(self.trace, length, mapped(self.columns, lambda _: next(parts)))

    def __iter__(self) -> Iterator[Any]:
        return self.trace.iterate(self, sys._getframe(1))

    def __reversed__(self) -> Iterator[Any]:
        raise self.trace.stop(backwards())

    def __len__(self) -> int:
        raise self.trace.no_length()

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.at(index + self.length if index < 0 else index)
        start, step = index.start or 0, index.step or 1
        if step < 0:
            raise self.trace.stop(backwards())
        stop = self.length if index.stop is None else index.stop
        stop = stop + self.length if isinstance(stop, int) and stop < 0 else stop
        if not (isinstance(start, int) and start >= 0 and isinstance(stop, torch.SymInt)):
            raise self.trace.stop(misuse())
        stop = stop if is_known(stop <= self.length) else torch.sym_min(stop, self.length)

        def moved(x: Any) -> Any:
            if isinstance(x, Strip):
                raise self.trace.stop(sized_by_the_round())
            is_own = isinstance(x, Column)
            return replace(x, start=x.start + start * x.step, step=x.step * step) if is_own else x

        return Steps(self.trace, (stop - start + step - 1) // step, mapped(self.columns, moved))

    def __add__(self, other: Any) -> Any:
        return self.trace.unseen([Rest(self.copy()), *other])

    def __radd__(self, other: Any) -> Any:
        return self.trace.unseen([*other, Rest(self.copy())])

    def append(self, entry: Any) -> None:
        """It is then a plain list in all but its type, and can only be joined."""
        if self.trace.case is not None:
            raise self.trace.stop(
                unsupported(
                    "appends in a loop over time to a list that an earlier one has filled",
                    "give each loop a list of its own",
                )
            )
        list.__init__(self, [Rest(self.copy()), entry])
        self.__class__ = Extended  # type: ignore[assignment]

    def insert(self, index: Any, entry: Any) -> None:
        self._become(self.after([entry]) if index == 0 else None)

    def pop(self, index: Any = -1) -> Any:
        entry = self[index]
        self._become(self[1:] if index == 0 else self[:-1] if index == -1 else None)
        return entry

    def _become(self, other: Steps | None) -> None:
        if other is None or self.trace.case is not None:
            raise self.trace.stop(misuse())
        self.length, self.columns = other.length, other.columns

    def copy(self) -> Steps:
        return Steps(self.trace, self.length, self.columns)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise self.trace.stop(misuse())

    def __repr__(self) -> str:
        return "[...]"


for _name in {*_OTHER_USES, "extend", "__iadd__"} - {"insert", "pop"}:
    setattr(Steps, _name, Steps._refuse)
Steps.reverse = Steps.__reversed__  # type: ignore[assignment]


class Extended(Opaque, list[Any]):
    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise list.__getitem__(self, 0).steps.trace.stop(misuse())

    def __iter__(self) -> Iterator[Any]:
        is_users = blame.is_users(sys._getframe(1).f_code.co_filename)
        return self._refuse() if is_users else list.__iter__(self)


for _name in (*_OTHER_USES, "__len__", "__getitem__", "__reversed__", "reverse", "copy", "__add__"):
    setattr(Extended, _name, Extended._refuse)


def zipped(steps: Iterable[Steps]) -> Steps:
    first, *rest = steps = [*steps]
    length = first.length
    for other in rest:
        length = length if is_known(length <= other.length) else torch.sym_min(length, other.length)
    return Steps(first.trace, length, tuple(each.columns for each in steps))
