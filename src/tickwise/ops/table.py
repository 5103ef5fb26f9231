"""The op table: primitives that back ends implement, and spellings that importers look up."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar


class Role(enum.Enum):
    """What passes need to know about an op."""

    POINTWISE = enum.auto()
    VIEW = enum.auto()  # the same elements at other indices, within a frame
    JOIN = enum.auto()  # its inputs side by side
    TILED = enum.auto()  # computed in registers, so pointwise ops can follow before the store
    OPAQUE = enum.auto()  # any other function of single frames
    WINDOW = enum.auto()  # reads other frames, or changes their number
    UNFOLD = enum.auto()  # turns one frame into several
    SCAN = enum.auto()  # carries values along an axis
    SOURCE = enum.auto()  # depends on the position alone
    STATE = enum.auto()  # only in step graphs


@dataclass(frozen=True)
class Primitive:
    name: str
    role: Role
    # Pointwise ops are complete with these forms; `{0}` is the first operand.
    torch: str = ""  # a function in `torch`
    c: str = ""  # on scalars of any dtype
    vector: str = ""  # on float32 lanes and masks; without it the op runs on scalars
    onnx: str = ""  # the ONNX op that means the same, if there is one
    takes: str = "numbers"  # or "floats" or "bools"; all operands have one dtype
    gives: Any = None  # the result's dtype, if not theirs
    costly: bool = False  # too large to repeat for each register of a tile
    streams: bool = True  # False: only a `Routine` has it


PRIMITIVES: dict[str, Primitive] = {}
ATEN: dict[str, Callable[..., Any]] = {}
ONNX: dict[str, Callable[..., Any]] = {}  # the pointwise primitives, by their names in ONNX

_Function = TypeVar("_Function", bound=Callable[..., Any])


def primitive(name: str, role: Role, **forms: Any) -> str:
    PRIMITIVES[name] = Primitive(name, role, **forms)
    return name


def role_of(op: str) -> Role:
    return PRIMITIVES[op].role


def aten(*names: str) -> Callable[[_Function], _Function]:
    """Lower these ATen ops with a function that takes their arguments in schema order.

    A name without an overload stands for every overload that has no entry of its own.
    """

    def register(function: _Function) -> _Function:
        ATEN.update(dict.fromkeys(names, function))
        return function

    return register
