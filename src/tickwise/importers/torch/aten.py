"""Calls the op table with an ATen node's arguments, and explains the ops that it lacks."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tickwise.errors import Refusal, not_streamable, unsupported
from tickwise.ir import Size
from tickwise.ir.dtypes import BOOL, FLOAT, MODEL_DTYPES
from tickwise.ops.array import Array, lift
from tickwise.ops.composites.elementwise.complex import (
    Complex,
    complex_port,
    converted,
    is_complex,
    on_complex,
)
from tickwise.ops.composites.indexing.shapes import expand
from tickwise.ops.composites.sliding.windows import filled
from tickwise.ops.table import ATEN, SIGNATURES
from tickwise.torch_private import schema

HALVES = (torch.float16, torch.bfloat16)  # halves.py says where float32 cannot stand for them
_DTYPES = {getattr(torch, name): dtype for name, dtype in MODEL_DTYPES.items()}
_DTYPES |= dict.fromkeys(HALVES, FLOAT)
# Along time, these need the whole sequence. The value is the axis used when none is given.
_GLOBAL: dict[str, int | None] = {
    **dict.fromkeys(["kthvalue", "mode", "msort"], -1),
    **dict.fromkeys(["nanmedian", "quantile", "nansum", "nanmean", "trace", "dot"], None),
    **dict.fromkeys(["aminmax", "count_nonzero", "unique", "_unique2"], None),
    **dict.fromkeys(["nonzero", "masked_select", "item", "_local_scalar_dense"], None),
}
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype.is_complex:
        raise complex_port()
    if dtype not in _DTYPES:
        raise unsupported(f"computes in {dtype}", "use float32, as with `model.float()`")
    return _DTYPES[dtype]


def as_array(x: torch.Tensor) -> np.ndarray:
    """It may share memory with `x`."""
    return (x.float() if x.dtype in HALVES else x).numpy(force=True)


def op_name(target: Any) -> str:
    """`aten.add.Tensor` gives `add`. Another library's `add` may mean anything, and says whose."""
    if (found := schema(target)) is not None:
        return str(found.name).removeprefix("aten::").removeprefix("tickwise::")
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
    result = _result(target, arguments, dtype)
    is_truth = dtype == torch.bool and isinstance(result, Complex)
    return converted(result, BOOL) if is_truth else result


def _result(target: Any, arguments: dict[str, Any], dtype: torch.dtype | None) -> Any:
    name = op_name(target)
    if (kind := fill_kind(name)) is not None and dtype is not None:
        value = arguments.get("fill_value", arguments.get("value", _FILLS[kind]))
        shape = arguments["size"] if "size" in arguments else arguments["self"].shape
        return _full(shape, value, numpy_dtype(dtype.to_real()))
    if (entry := table_entry(target)) is None:
        raise missing(target, arguments)
    signature = SIGNATURES[entry]
    first, *rest = signature.bind(target.__name__, arguments, defaults(target))
    if signature.casts and arguments.get("dtype") is not None:
        first = converted(first, numpy_dtype(arguments["dtype"].to_real()))
    if is_complex([first, *rest]):
        return on_complex(name, ATEN[entry], first, *rest)
    return ATEN[entry](lift(first) if isinstance(first, np.ndarray) else first, *rest)


def _full(shape: Sequence[Size], value: Any, dtype: np.dtype[Any]) -> Any:
    if is_complex(value):
        return Complex(_full(shape, value.real, dtype), _full(shape, value.imag, dtype))
    is_constant = isinstance(value, int | float | np.ndarray)
    return filled(shape, value, dtype) if is_constant else expand(value, shape)


def table_entry(target: Any) -> str | None:
    name, overload = op_name(target), schema(target).overload_name or "default"
    return next((entry for entry in (f"{name}.{overload}", name) if entry in ATEN), None)


def defaults(target: Any) -> dict[str, Any]:
    specs = schema(target).arguments
    return {spec.name: spec.default_value for spec in specs if spec.has_default_value()}


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def missing(target: Any, arguments: Mapping[str, Any]) -> Refusal:
    name, x = op_name(target), next(iter(arguments.values()), None)
    if is_random(target):
        return unsupported(
            f"draws random numbers with `{name}`", "make them from `torch.rand` or `torch.randn`"
        )
    if name in _GLOBAL and isinstance(x, Array) and x.time_axis is not None:
        dims = arguments.get("dim", _GLOBAL[name])
        if dims is None or x.time_axis in map(x.axis, np.atleast_1d(dims).tolist()):
            return not_streamable(
                "needs all of time at once", "apply it per frame, or to windows from `unfold`"
            )
    known = {entry.split(".")[0] for entry in ATEN}
    if name in known:
        return unsupported(
            f"uses `{target.__name__}`, a form of `{name}` that tickwise does not have",
            "write this step another way",
        )
    similar = difflib.get_close_matches(name, known, n=2)
    hint = f" (similar: {', '.join(similar)})" if similar else ""
    return unsupported(
        f"uses `{name}`, which tickwise does not have",
        f"write it with the ops in docs/ops.md{hint}",
    )
