"""The spellings that importers look up, and which of their arguments each one takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tickwise.errors import unsupported

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Where and how a tensor lies in memory changes none of its values.
_PLACEMENT = "device layout memory_format non_blocking pin_memory".split()


@dataclass(frozen=True)
class Signature:
    """How the arguments of an ATen op reach a function. The fields are those of `aten`."""

    takes: tuple[str, ...]
    ignores: tuple[str, ...]
    casts: bool

    def bind(self, op: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Any]:
        """The function's arguments, picked by name. It refuses rather than drop one."""
        left = {"self" if name == "input" else name: value for name, value in given.items()}
        bound: dict[int, Any] = {}
        for position, entry in enumerate(self.takes):
            names = [name for name in entry.removesuffix("?").split("|") if name in left]
            if names:
                bound[position] = left.pop(names[0])
            elif not entry.endswith("?"):
                raise unsupported(
                    f"uses `{op}`, a form without `{entry}` that tickwise does not have",
                    "write this step another way",
                )
        harmless = {*_PLACEMENT, *self.ignores, *["dtype"] * self.casts}
        for name, value in left.items():
            if name not in harmless and not (name in defaults and _same(value, defaults[name])):
                raise unsupported(
                    f"passes `{name}` to `{op}`, which tickwise does not handle",
                    "leave that argument out, or write this step another way",
                )
        return [bound.get(position) for position in range(max(bound) + 1)]


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


ATEN: dict[str, Callable[..., Any]] = {}
SIGNATURES: dict[str, Signature] = {}
ONNX: dict[str, Callable[..., Any]] = {}  # the pointwise primitives, by their names in ONNX


def aten(
    *names: str, takes: str = "self", ignores: str = "", casts: bool = False
) -> Callable[[_Function], _Function]:
    """Lower these ATen ops with a function. An argument that is not named here is a refusal.

    Args:
        names: a name without an overload stands for every overload that has no entry of its own.
        takes: ATen's name for each parameter of the function, where `self` also means `input`.
            `a|b` is either. `a?` may be missing: it is then left out if last, and else None.
        ignores: the arguments that cannot change the result.
        casts: whether a `dtype` argument converts the first operand before the op.
    """
    signature = Signature(tuple(takes.split()), tuple(ignores.split()), casts)

    def register(function: _Function) -> _Function:
        ATEN.update(dict.fromkeys(names, function))
        SIGNATURES.update(dict.fromkeys(names, signature))
        return function

    return register


def aten_table(entries: Mapping[str, Callable[..., Any]]) -> None:
    """Short functions at once. A key is `"names"`, or `"names: takes"`."""
    for key, function in entries.items():
        names, _, takes = key.partition(":")
        aten(*names.split(), takes=takes or "self")(function)
