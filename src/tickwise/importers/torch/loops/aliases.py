"""The entries of a collected list are copies, where offline they may be other tensors, or views."""

from collections.abc import Iterable
from typing import Any

from tickwise.errors import Blocker, Refusal, unsupported


def also_kept() -> Refusal:
    return unsupported(
        "writes in place, in or after a loop, to something that it also keeps elsewhere",
        "keep a `clone()` or a copy of it, or write `h = h + x` for `h += x`",
    )


class Aliases:
    """Tensors are known by their memory."""

    def __init__(self) -> None:
        self._sources: dict[Any, set[Any]] = {}  # of each copy
        self.read_only: set[Any] = set()  # the copies whose sources would miss a write
        self.stale: set[Any] = set()  # those that have missed one
        self._lent: list[tuple[Any, list[Any], Blocker]] = []

    def link(self, copy: Any, sources: Iterable[Any], is_shared: bool) -> None:
        self._sources[copy] = {x for own in sources for x in (own, *self._sources.get(own, ()))}
        self.read_only |= {copy} if is_shared else set()

    def may_write(self, place: Any) -> bool:
        self.stale |= {copy for copy, sources in self._sources.items() if place in sources}
        return place not in self.read_only

    def lend(self, entry: Any, blocker: Blocker) -> None:
        """Its lists and dicts were made for one look at it, so a change to them would be lost."""
        self._lent += [(x, contents(x), blocker) for x in containers(entry)]

    def lost_changes(self) -> list[Blocker]:
        return [blocker for x, before, blocker in self._lent if not holds(x, before)]


def containers(tree: Any) -> list[Any]:
    """The lists and dicts in it."""
    if type(tree) not in (dict, list) and not isinstance(tree, tuple):
        return []
    inner = [x for item in contents(tree) for x in containers(item)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


def contents(x: Any) -> list[Any]:
    return [*x, *x.values()] if isinstance(x, dict) else [*x]


def holds(x: Any, before: list[Any]) -> bool:
    return [*map(id, contents(x))] == [*map(id, before)]
