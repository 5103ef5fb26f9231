"""Follows sizes that a model computes in tensors, whose values a trace would otherwise not know."""

import contextlib
import math
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from tickwise.importers.torch.answers import Answers
from tickwise.importers.torch.loops.tracing import LoopTrace
from tickwise.torch_private import expression, has_value, is_fake, write_count


@dataclass(frozen=True)
class _Ratio:
    """Exact, where float arithmetic on the length would only be right up to rounding."""

    top: Any  # an int or a SymInt
    bottom: int = 1

    def floor(self) -> "_Ratio":
        return self if self.bottom == 1 else _Ratio(self.top // self.bottom)

    def ceil(self) -> "_Ratio":
        return _Ratio(self.top + self.bottom - 1, self.bottom).floor()

    def trunc(self) -> "_Ratio":
        return self.floor() if self.bottom == 1 or self.top >= 0 else self.ceil()

    def over(self, other: "_Ratio") -> "_Ratio | None":
        if not isinstance(other.top, int) or other.top <= 0:
            return None
        return _Ratio(self.top * other.bottom, self.bottom * other.top)


def _termwise(function: Callable[[Any, Any], Any]) -> Callable[[_Ratio, _Ratio], Any]:
    """An op that only needs its operands over one denominator."""

    def apply(a: _Ratio, b: _Ratio) -> Any:
        bottom = math.lcm(a.bottom, b.bottom)
        top = function(a.top * (bottom // a.bottom), b.top * (bottom // b.bottom))
        return top if isinstance(top, bool | torch.SymBool) else _Ratio(top, bottom)

    return apply


def _divide(a: _Ratio, b: _Ratio, rounding_mode: str | None = None) -> _Ratio | None:
    ratio = a.over(b)
    return getattr(ratio, rounding_mode)() if ratio and rounding_mode else ratio


_LARGER, _SMALLER = _termwise(torch.sym_max), _termwise(torch.sym_min)


def _clamp(x: _Ratio, min: _Ratio | None = None, max: _Ratio | None = None) -> _Ratio:
    x = x if min is None else _LARGER(x, min)
    return x if max is None else _SMALLER(x, max)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _termwise(getattr(operator, name)) for name in "add sub lt le gt ge eq ne".split()},
    **{name: getattr(_Ratio, name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(["mod", "remainder"], _termwise(operator.mod)),
    **dict.fromkeys(["div", "truediv", "true_divide"], _divide),
    **dict.fromkeys(["floordiv", "floor_divide"], lambda a, b: _divide(a, b, "floor")),
    **dict.fromkeys(["max", "maximum", "clamp_min"], _LARGER),
    **dict.fromkeys(["min", "minimum", "clamp_max"], _SMALLER),
    "mul": lambda a, b: _Ratio(a.top * b.top, a.bottom * b.bottom),
    "neg": lambda a: _Ratio(-a.top, a.bottom),
    "clamp": _clamp,
}
_CONVERSIONS = """tensor as_tensor scalar_tensor to type long int float double clone detach cpu
    squeeze""".split()
_IN_PYTHON = ("item", "tolist", "__int__", "__index__", "__bool__")
# Where a tensor among the later arguments can only be meant as a size.
_TAKE_SIZES = """pad __getitem__ __setitem__ narrow view reshape expand repeat unflatten split
    new_zeros new_ones interpolate istft""".split()
_MAKE_FROM_SIZES = ("zeros", "ones", "empty", "arange")


@contextlib.contextmanager
def following_scalars(
    model: torch.nn.Module, answers: Answers, state: Container[str], loops: LoopTrace
) -> Iterator[None]:
    """The mode starts within the tracer's own, which would turn such sizes into unknowns first.

    The tensors named in `state` differ from call to call, so their values are not known.
    """
    mode = _KnownScalars(answers, loops)
    stored = [
        (module, name, value.item())
        for path, module in model.named_modules()
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items())
        if isinstance(value, Tensor) and _is_scalar(value) and not value.is_meta
        if f"{path}.{name}".lstrip(".") not in state
    ]
    with contextlib.ExitStack() as call:

        def enter(*_: Any) -> None:
            for module, name, value in stored:  # by now the modules hold copies without values
                mode.note(getattr(module, name), mode.number(value))
            call.enter_context(mode)

        with (
            model.register_forward_pre_hook(enter),
            model.register_forward_hook(lambda *_: call.close(), always_call=True),
        ):
            yield


class _KnownScalars(TorchFunctionMode):
    """Computes the value beside each traced op on known numbers, in case it becomes a size."""

    def __init__(self, answers: Answers, loops: LoopTrace) -> None:
        super().__init__()
        self.known: dict[int, tuple[Tensor, int, Any]] = {}
        self.answers, self.loops = answers, loops

    def note(self, x: Tensor, number: Any) -> None:
        self.known[id(x)] = x, write_count(x), number

    def number(self, x: Any) -> Any:
        """A `_Ratio` or a truth value, or None if it is not known."""
        if isinstance(x, Tensor):
            _, version, number = self.known.get(id(x), (x, 0, None))
            return number if number is None or write_count(x) == version else None
        if isinstance(x, float):
            # A fraction such as 0.1 is rounded, so that its products are not what they seem.
            exact = Fraction(x) if math.isfinite(x) else None
            if exact is None or exact.denominator > 1024:
                return None
            return _Ratio(*exact.as_integer_ratio())
        if isinstance(x, torch.SymFloat):
            return _quotient(x)
        return _Ratio(x) if isinstance(x, int | torch.SymInt) else None

    def as_size(self, x: Any) -> Any:
        number = self.number(x) if isinstance(x, Tensor) and x.ndim == 0 else None
        return number.top if isinstance(number, _Ratio) and not x.is_floating_point() else x

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), kwargs or {}
        if name in _IN_PYTHON and (number := self.in_python(name, args[0])) is not None:
            return number
        if name in ("__bool__", "__format__") and is_fake(args[0]) and not has_value(args[0]):
            if name == "__format__":
                return "tensor"
            return self.answers.next() if self.loops.case is None else func(*args)
        if name in _TAKE_SIZES or name in _MAKE_FROM_SIZES:
            data = args[: int(name in _TAKE_SIZES)]
            sizes: Any = map_aggregate((tuple(args[len(data) :]), options), self.as_size)
            return func(*data, *sizes[0], **sizes[1])
        if func is torch.as_tensor and args and isinstance(args[0], torch.SymInt | torch.SymFloat):
            func = torch.tensor  # which the tracer can keep symbolic
        number = self.evaluate(name, args, options)
        result = func(*args, **options)
        if number is not None and isinstance(result, Tensor) and _is_scalar(result):
            if isinstance(number, _Ratio) and not result.is_floating_point():
                number = number.trunc()
            if isinstance(number, _Ratio) != (result.dtype == torch.bool):
                self.note(result, number)
        return result

    def in_python(self, name: str, x: Tensor) -> Any:
        number = self.number(x)
        if number is None or (name == "tolist" and x.ndim):
            return None
        if not isinstance(number, _Ratio):
            return bool(number) if name in ("item", "__bool__") else None
        if name == "__bool__":
            return bool(number.top != 0)
        if name in ("__int__", "__index__"):
            return int(number.trunc().top)
        return number.top / number.bottom if x.is_floating_point() else number.top

    def evaluate(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if name in _CONVERSIONS and args:
            only = args[0][0] if type(args[0]) is list and len(args[0]) == 1 else args[0]
            return self.number(only)
        name = name.strip("_")
        if name not in _ARITHMETIC and name[1:] in _ARITHMETIC and name[0] in "ri":
            name, args = name[1:], args[:: -1 if name[0] == "r" else 1]
        if name not in _ARITHMETIC or (name in ("max", "min") and not torch.is_tensor(args[-1])):
            return None
        operands = [self.number(x) for x in args]
        named = {key: x if isinstance(x, str) else self.number(x) for key, x in options.items()}
        if not all(isinstance(x, _Ratio | str) for x in (*operands, *named.values())):
            return None
        # A rounded quotient is safe until it is scaled, or meets another.
        rounded = [x for x in operands if x.bottom.bit_count() > 1]
        if len(rounded) > 1 or (rounded and ("mul" in name or "div" in name)):
            return None
        try:
            return _ARITHMETIC[name](*operands, **named)
        except (TypeError, ZeroDivisionError):  # a form that is not followed
            return None


def _quotient(x: Any) -> _Ratio | None:
    """A symbolic `a / b` of integers, with its numerator found again."""
    expr = expression(x)
    if type(expr).__name__ != "IntTrueDiv" or not expr.args[1].is_Integer or expr.args[1] <= 0:
        return None
    return _Ratio(math.floor(x * float(expr.args[1]) + 0.5), int(expr.args[1]))


def _is_scalar(x: Tensor) -> bool:
    wide = x.dtype in (torch.int64, torch.int32, torch.float32, torch.float64, torch.bool)
    return wide and all(isinstance(size, int) and size == 1 for size in x.shape)
