"""Stand-ins for the builtins that would pin a traced length, by making a plain number of it."""

import contextlib
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tickwise.importers.torch.watching import LoopOverTime, grows
from tickwise.torch_private import expression

PINNING_CALL = re.compile(r"\b(int|float|len|range)\(")


def _keeping_symbols(kind: type, convert: Callable[[Any], Any]) -> type:
    """A class that makes the same numbers as `kind`, and passes the same `isinstance` checks."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            x = args[0].item() if args and isinstance(args[0], torch.Tensor) else [*args, 0][0]
            is_symbol = isinstance(x, torch.SymInt | torch.SymFloat)
            return convert(x) if is_symbol else kind(*args, **kwargs)

    return Like(kind.__name__, (kind,), {})


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


class _RangeType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, range)

    def __call__(cls, *args: Any) -> range:
        """A loop over long blocks, which only bounds memory, has one round for short inputs."""
        match args:
            case (int(start), torch.SymInt() as stop, int(step)) if start < stop <= start + step:
                return range(start, start + 1, step)
        rounds = args[1] - args[0] if len(args) > 1 else args[0]
        if isinstance(rounds, torch.SymInt) and grows(abs(expression(rounds))):
            raise LoopOverTime(traceback.extract_stack(limit=2)[0])
        return range(*args)


_STAND_INS = {
    "int": _keeping_symbols(int, torch.sym_int),
    "float": _keeping_symbols(float, torch.sym_float),
    "len": _len,
    "range": _RangeType("range", (), {}),
}


@contextlib.contextmanager
def symbolic_builtins(model: torch.nn.Module, files: set[str]) -> Iterator[None]:
    """Shadows the builtins in the code of these files."""
    if not files:
        yield
        return
    namespaces = [
        (vars(module).get("__file__"), vars(module))
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    ]
    for module in model.modules():  # code in a notebook, or run from a path, is in no such module
        for function in (type(module).forward, *vars(module).values()):
            if isinstance(function, types.FunctionType):
                namespaces.append((function.__code__.co_filename, function.__globals__))
    with contextlib.ExitStack() as restore:
        for names in (names for filename, names in namespaces if filename in files):
            for name in _STAND_INS.keys() - names.keys():
                names[name] = _STAND_INS[name]
                restore.callback(names.pop, name)
        yield
