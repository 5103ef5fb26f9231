"""Stand-ins for the builtins that would pin a traced length, by making a plain number of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from tickwise.importers.torch.loops.numbers import Number
from tickwise.importers.torch.loops.sizes import is_timed
from tickwise.importers.torch.loops.tracing import LoopTrace
from tickwise.importers.torch.watching import Watch
from tickwise.torch_private import expression

MOST_ROUNDS = 3  # of a loop over blocks: a first, a typical and a last one


def _keeping_symbols(kind: type, convert: Callable[[Any], Any]) -> type:
    """A class that makes the same numbers as `kind`, and passes the same `isinstance` checks."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value.kind() if isinstance(value, Number) else value, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            x = args[0].item() if args and isinstance(args[0], torch.Tensor) else [*args, 0][0]
            if isinstance(x, Number):
                return x.apply("trunc" if kind is int else "float", x)
            is_symbol = isinstance(x, torch.SymInt | torch.SymFloat)
            return convert(x) if is_symbol else kind(*args, **kwargs)

    return Like(kind.__name__, (kind,), {})


class Builtins:
    """A loop over long blocks, which only bounds memory, is traced with a few rounds."""

    def __init__(self, watch: Watch, loops: LoopTrace, most_rounds: int) -> None:
        """With no rounds at all, such a loop is a scan like any other."""
        self.watch, self.loops, self.most_rounds = watch, loops, most_rounds
        self.rounds: dict[int, int] = {}  # of each such loop, by its step

    def _len(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.ndim:
            return x.shape[0]
        return len(x) if (length := self.loops.length(x)) is None else length

    def _range(self, *args: Any) -> Sequence[Any]:
        match args:
            case (int(start), torch.SymInt() as stop, int(step)) if (
                self.most_rounds and step > 1 and start < stop
            ):
                for rounds in range(1, self.most_rounds + 1):
                    if stop <= start + rounds * step:
                        self.rounds[step] = min(self.rounds.get(step, rounds), rounds)
                        return range(start, start + rounds * step, step)
                self.rounds.setdefault(step, 0)
                raise self.watch.stop(step / int(expression(stop).subs(self.watch.sizes)))
        given = ([0, *args, 1] if len(args) == 1 else [*args, 1])[:3]
        if isinstance(span := given[1] - given[0], Number) or is_timed(span):
            return self.loops.range(*given)
        return range(*args)

    def stand_ins(self) -> dict[str, Any]:
        class Range(type):
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, range)

            __call__ = staticmethod(self._range)

        return {
            "int": _keeping_symbols(int, torch.sym_int),
            "float": _keeping_symbols(float, torch.sym_float),
            "len": self._len,
            **self.loops.stand_ins(),
            "range": Range("range", (), {}),
        }


@contextlib.contextmanager
def shadowing(namespaces: Iterable[dict[str, Any]], stand_ins: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for names in namespaces:
            for name in stand_ins.keys() - names.keys():
                names[name] = stand_ins[name]
                restore.callback(names.pop, name)
        yield
