"""Reads and rewrites the arguments of a call to torch within a loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tickwise.importers.torch.loops.numbers import Number
from tickwise.importers.torch.loops.steps import flat, mapped
from tickwise.torch_private import schema

_IN_PLACE = {
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor".split()
}
_IN_PLACE |= {"__setitem__", "__ilshift__", "__irshift__"}


def as_indexing(input: Tensor, dim: int, *rest: Any, **named: Any) -> tuple[Tensor, Any]:
    first, *size = *rest, *(named[key] for key in ("index", "start", "length") if key in named)
    entry = slice(first, first + size[0]) if size else first
    return input, (*[slice(None)] * (dim % input.ndim), entry)


def written(func: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> list[Tensor]:
    """A count of writes would not do, since there is none in inference mode."""
    found = [options.get("out")]
    if name in _IN_PLACE or options.get("inplace") or (name[-1:] == "_" and name[:2] != "__"):
        found += args[:1] or [*options.values()][:1]
    if (own := schema(func)) is not None:
        found += [x for x, spec in zip(args, own.arguments, strict=False) if spec.is_write]
    return [x for x in flat(found) if isinstance(x, Tensor) and x.layout == torch.strided]


def with_tensors(
    func: Any, name: str, args: Sequence[Any], options: dict[str, Any], operands: Sequence[Any]
) -> Any:
    """Calls it with a tensor for each number of a round, of the dtype that the number would get."""
    if not (numbers := [x for x in operands if isinstance(x, Number)]):
        return func(*args, **options)
    case, like = numbers[0].case, next((x for x in operands if isinstance(x, Tensor)), None)
    if name in (
        "tensor",
        "as_tensor",
        "new_tensor",
        "scalar_tensor",
        "full",
        "full_like",
        "new_full",
    ):
        plain: Any = mapped(
            (tuple(args), options), lambda x: x.kind(1) if isinstance(x, Number) else x
        )
        result = func(*plain[0], **plain[1])
        data = next(x for x in (*args, *options.values()) if Number in map(type, flat(x)))
        values = torch.stack([case.as_tensor(x).to(result.dtype) for x in flat(data)])
        return values.expand(result.shape).clone() if "full" in name else values.view(result.shape)

    def converted(x: Any) -> Any:
        if not isinstance(x, Number):
            return x
        if like is None or (name == "where" and x is args[0]):
            return x.tensor()
        return x.tensor().to(torch.result_type(like, x.kind(1)))

    return func(*mapped(tuple(args), converted), **mapped(options, converted))
