"""Arithmetic on the wide unsigned dtypes, which torch only stores and converts."""

from collections.abc import Callable

import numpy as np
import torch

from tickwise.ir import Node
from tickwise.ops.primitives.base import torch_dtype
from tickwise.ops.primitives.pointwise import Cast

_WIDE = (torch.uint16, torch.uint32, torch.uint64)
_BY_ORDER = {"lt", "le", "gt", "ge", "maximum", "minimum", "at_least", "at_most", "argsort"}
_DIVISIONS = {"floor_divide": np.floor_divide, "fmod": np.fmod}
_SIGN_BIT = -(2**63)


def needs_detour(node: Node, operands: list[torch.Tensor]) -> bool:
    computes = not isinstance(node.op, Cast) and not node.op.bodies
    return computes and any(x.dtype in _WIDE for x in operands)


def by_int64(
    node: Node, operands: list[torch.Tensor], evaluate: Callable[..., list[torch.Tensor]]
) -> torch.Tensor:
    """In int64, flipping the sign bit keeps the order."""
    op = node.op
    if op.name in _DIVISIONS:
        with np.errstate(divide="ignore"):
            return torch.from_numpy(_DIVISIONS[op.name](*(x.numpy() for x in operands)))
    flip = _SIGN_BIT * (op.name in _BY_ORDER or op.attributes.get("how") in ("max", "min"))
    signed = [x.long() ^ flip if x.dtype in _WIDE else x for x in operands]
    (y,), dtype = evaluate(node, signed), torch_dtype(node.output.dtype)
    return (y ^ flip if flip and dtype in _WIDE else y).to(dtype)
