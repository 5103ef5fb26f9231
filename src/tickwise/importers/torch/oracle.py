"""The user's module, run offline as it is and in float64, and left as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tickwise.importers.oracle import InFloat64, Offline
from tickwise.importers.torch.example import Example
from tickwise.importers.torch.rehearsal import rehearsal
from tickwise.ir.model import leaves

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class _Widening(TorchFunctionMode):
    """Every op gets and gives float64. Unlike `model.double()`, this changes no module, and it
    reaches the tensors that `forward` makes or finds elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # so that writes last

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        func = torch.Tensor.double if func is torch.Tensor.float else func
        options = {name: self._widened(value) for name, value in (kwargs or {}).items()}
        result = func(*self._widened(args), **options)
        if isinstance(result, torch.Tensor) and result.dtype in _WIDER:
            return result.to(_WIDER[result.dtype])
        return result

    def _widened(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, torch.Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]


def _own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    plain = (x for each in module.modules() for x in vars(each).values() if torch.is_tensor(x))
    found = [*module.parameters(), *module.buffers(), *plain]
    return [x for x in found if x.layout == torch.strided and not torch.nn.parameter.is_lazy(x)]


def offline(
    model: Any, example: Any, options: Mapping[str, Any]
) -> tuple[Example, Offline, InFloat64]:
    """The checked example, and two functions of such inputs. `options` are those of `compile`."""
    module = model if isinstance(model, torch.nn.Module) else model.module()
    given = Example.of(model, example, options.get("time_dim", -1))
    saved = [(x, x.detach().clone()) for x in _own_tensors(module)]

    @contextlib.contextmanager
    def tracelessly(inputs: Sequence[Any]) -> Iterator[None]:
        is_short = any(x.numel() < y.numel() for x, y in zip(inputs, given.tensors, strict=True))
        with torch.no_grad(), torch.random.fork_rng(devices=[]), rehearsal(module, is_short):
            try:
                yield
            finally:
                for x, before in saved:
                    if x.shape != before.shape:
                        x.data = before.clone()
                    elif not torch.equal(x, before):
                        x.data.copy_(before)

    def run(inputs: Sequence[Any]) -> list[Any]:
        with tracelessly(inputs):
            # Copies, since an output may be a buffer that is about to be put back.
            return [y.clone() for y in leaves(module(*(x.clone() for x in inputs)))]

    def in_float64(inputs: Sequence[Any], at_any_cost: bool) -> list[Any] | None:
        with (
            contextlib.suppress(Exception),
            tracelessly(inputs),
            _Widening(),
        ):  # user code may object
            return leaves(module(*(x.clone() for x in inputs)))
        return None

    return given, run, in_float64
