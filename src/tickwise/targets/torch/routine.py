"""Runs a routine with PyTorch ops: the reference for the native back end."""

from collections.abc import Callable

import numpy as np
import torch

from tickwise.ir import FLOAT, Node
from tickwise.ir.routine import Routine
from tickwise.ops import primitives, routines
from tickwise.ops.composites.elementwise.pointwise import CAST
from tickwise.targets.torch.interpreter import Interpreter, Moment
from tickwise.targets.torch.ops import same_rows, torch_dtype

_NO_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)  # torch only stores and converts these
_BY_ORDER = {"lt", "le", "gt", "ge", "maximum", "minimum", "at_least", "at_most", routines.ARGSORT}
_UNSIGNED_DIVISIONS = {"floor_divide": np.floor_divide, "fmod": np.fmod}
_SIGN_BIT = -(2**63)


def _put(node: Node, *operands: torch.Tensor) -> torch.Tensor:
    table, index, values = same_rows(operands)
    rows, entries = table.shape[:2]
    # Indices out of range go to a spare entry.
    index = torch.where((index >= 0) & (index < entries), index, entries).reshape(rows, -1, 1)
    values = values.reshape(rows, index.shape[1], -1)
    padded = torch.cat([table, table[:, :1]], 1).reshape(rows, entries + 1, -1)
    how, index = node.attrs["how"], index.expand_as(values)
    if how in ("set", "sum"):
        padded = (padded.scatter if how == "set" else padded.scatter_add)(1, index, values)
    else:
        padded = padded.scatter_reduce(1, index, values, f"a{how}")
    return padded[:, :entries].reshape(table.shape)


def _mix(z: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * np.uint64(factor)
    return np.asarray(z ^ z >> 31)


def _noise(node: Node, seed: torch.Tensor) -> torch.Tensor:
    words = seed.numpy().astype(np.uint64)
    positions = np.arange(1, node.output.frame[0] + 1, dtype=np.uint64)
    key = _mix(words[:, :1] << 32 | words[:, 1:])
    bits = _mix(key + positions * np.uint64(0x9E3779B97F4A7C15)) >> 32
    y = (bits >> 8) * 2.0**-24 if node.output.dtype == FLOAT else bits
    return torch.from_numpy(y.astype(node.output.dtype))


def _sum_of_products(node: Node, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Without holding every product at once."""
    axes = list(range(a.ndim))
    return torch.einsum(a, axes, b, axes, [n for n in axes if n not in node.attrs["axes"]])


_FORMS: dict[str, Callable[..., torch.Tensor]] = {
    routines.PUT: _put,
    routines.ARGSORT: lambda node, x: x.argsort(
        stable=True, dim=-1, descending=node.attrs["descending"]
    ),
    routines.NOISE: _noise,
    routines.CONTIGUOUS: lambda node, x: x,
    routines.ROUND_TO_HALF: lambda node, x: x.half().float(),
}


class TorchRoutine(Interpreter):
    """Axis 0 of a value has one row for each replica, or one that they all share."""

    def __init__(self, routine: Routine) -> None:
        super().__init__(torch.device("cpu"))
        self.routine = routine
        self.variables = {
            x: np.zeros((routine.replicas, *x.frame), x.dtype) for x in routine.graph.inputs
        }

    def __call__(self) -> None:
        inputs = [torch.from_numpy(value) for value in self.variables.values()]
        results = [y.numpy().copy() for y in self.run(self.routine.graph, inputs, Moment())]
        for variable, result in zip(self.routine.updated, results, strict=True):
            self.variables[variable][...] = result

    def evaluate(
        self, node: Node, operands: list[torch.Tensor], moment: Moment
    ) -> list[torch.Tensor]:
        replicas = self.routine.replicas
        if node.op == routines.LOOP:
            count, *values = operands
            for _ in range(int(count[0])):
                values[: len(node.outputs)] = self.run(node.attrs["body"], values, moment)
            return values[: len(node.outputs)]
        if node.op == routines.REPLICAS:
            return [operands[0].expand(replicas, *node.inputs[0].frame)[None]]
        if node.op == routines.REPLICA_INDEX:
            return [torch.arange(replicas)]
        if node.op not in (CAST, primitives.SCAN) and any(
            x.dtype in _NO_ARITHMETIC for x in operands
        ):
            return [self.on_unsigned(node, operands, moment)]
        if node.op == primitives.REDUCE and len(operands) == 2 and operands[0].is_floating_point():
            return [_sum_of_products(node, *operands)]
        if node.op in _FORMS:
            return [_FORMS[node.op](node, *operands)]
        return super().evaluate(node, operands, moment)

    def on_unsigned(self, node: Node, operands: list[torch.Tensor], moment: Moment) -> torch.Tensor:
        """By way of int64, where flipping the sign bit keeps the order."""
        if node.op in _UNSIGNED_DIVISIONS:
            with np.errstate(divide="ignore"):
                return torch.from_numpy(
                    _UNSIGNED_DIVISIONS[node.op](*(x.numpy() for x in operands))
                )
        flip = _SIGN_BIT * (node.op in _BY_ORDER or node.attrs.get("how") in ("max", "min"))
        signed = [x.long() ^ flip if x.dtype in _NO_ARITHMETIC else x for x in operands]
        (y,), dtype = self.evaluate(node, signed, moment), torch_dtype(node.output.dtype)
        return (y ^ flip if flip and dtype in _NO_ARITHMETIC else y).to(dtype)
