"""Calls the op table with an ATen node's arguments, and explains the ops that it lacks."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise.complex import complex_port, is_complex, on_complex
from tickwise.ops.composites.elementwise.pointwise import cast
from tickwise.ops.composites.sliding.windows import filled
from tickwise.ops.table import ATEN
from tickwise.torch_private import schema

_DTYPES = {getattr(torch, name): dtype for name, dtype in MODEL_DTYPES.items()}
# Along time, these need the whole sequence. The value is the axis used when none is given.
_GLOBAL: dict[str, int | None] = {
    **dict.fromkeys(["sort", "argsort", "kthvalue", "mode", "msort"], -1),
    **dict.fromkeys(["median", "nanmedian", "quantile", "prod", "nansum", "nanmean"], None),
    **dict.fromkeys(
        ["var_mean", "std_mean", "aminmax", "count_nonzero", "unique", "_unique2"], None
    ),
    **dict.fromkeys(["trace", "dot"], None),
    **dict.fromkeys(["nonzero", "masked_select", "item", "_local_scalar_dense"], None),
}
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype.is_complex:
        raise complex_port()
    if dtype not in _DTYPES:
        raise unsupported(f"computes in {dtype}", "use float32, as with `model.float()`")
    return _DTYPES[dtype]


def op_name(target: Any) -> str:
    """`aten.add.Tensor` gives `add`."""
    return str(getattr(target, "__name__", target)).split(".")[0]


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument in schema order, with defaults filled in."""
    return {
        spec.name: args[index] if index < len(args) else kwargs.get(spec.name, spec.default_value)
        for index, spec in enumerate(schema(target).arguments)
    }


def fill_kind(name: str) -> str | None:
    """`zeros` for `zeros`, `new_zeros` and `zeros_like`, and so on: ops that read no data."""
    kind = name.removeprefix("new_").removesuffix("_like")
    return kind if kind in _FILLS else {"fill": "full", "zero": "zeros"}.get(name)


def call(target: Any, arguments: dict[str, Any], dtype: torch.dtype | None) -> Any:
    name = op_name(target)
    if (kind := fill_kind(name)) is not None and dtype is not None:
        value = arguments.get("fill_value", arguments.get("value", _FILLS[kind]))
        if isinstance(value, int | float | np.ndarray):
            shape = arguments["size"] if "size" in arguments else arguments["self"].shape
            return filled(shape, value, numpy_dtype(dtype.to_real()))
    lowering = ATEN.get(target.__name__, ATEN.get(name))
    if lowering is None:
        raise missing(target, arguments)
    first, *rest = arguments.values()
    if is_complex([first, *rest]):
        return on_complex(name, lowering, first, *rest)
    if isinstance(first, np.ndarray):
        first = lift(first)
    if isinstance(first, Array) and arguments.get("dtype") is not None:
        first = cast(first, numpy_dtype(arguments["dtype"].to_real()))
    return lowering(first, *rest)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def missing(target: Any, arguments: Mapping[str, Any]) -> Refusal:
    name, x = op_name(target), next(iter(arguments.values()), None)
    if is_random(target):
        return not_streamable("draws random numbers", "pass the noise in as another input")
    if name in _GLOBAL and isinstance(x, Array) and x.time_axis is not None:
        dims = arguments.get("dim", _GLOBAL[name])
        if dims is None or x.time_axis in map(x.axis, np.atleast_1d(dims).tolist()):
            return not_streamable(
                "needs all of time at once", "apply it per frame, or to windows from `unfold`"
            )
    similar = difflib.get_close_matches(name, {known.split(".")[0] for known in ATEN}, n=2)
    hint = f" (similar: {', '.join(similar)})" if similar else ""
    return unsupported(
        f"uses `{name}`, which tickwise does not have",
        f"write it with the ops in docs/ops.md{hint}",
    )
