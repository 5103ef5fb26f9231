"""The spellings that importers look up."""

from collections.abc import Callable
from typing import Any, TypeVar

ATEN: dict[str, Callable[..., Any]] = {}
ONNX: dict[str, Callable[..., Any]] = {}  # the pointwise primitives, by their names in ONNX

_Function = TypeVar("_Function", bound=Callable[..., Any])


def aten(*names: str) -> Callable[[_Function], _Function]:
    """Lower these ATen ops with a function that takes their arguments in schema order.

    A name without an overload stands for every overload that has no entry of its own.
    """

    def register(function: _Function) -> _Function:
        ATEN.update(dict.fromkeys(names, function))
        return function

    return register
