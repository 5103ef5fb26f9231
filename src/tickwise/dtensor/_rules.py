"""For the ATen ops that can run block by block: which axes of the operands belong together."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tickwise.dtensor._mesh import UNSHARDED

# One label for each axis of a tensor, as in einsum. None: the op needs all of that axis. Only axes
# with a negative number, their place from the right, may be broadcast.
Labels: TypeAlias = Sequence[Hashable]
Arguments: TypeAlias = dict[str, Any]  # by their names in the op's schema

SUMMED = "summed"  # starts the label of an axis whose partial results add up
_SUMMABLE = (torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass(frozen=True)
class Plan:
    operands: Sequence[Labels]  # of the tensors among the arguments, in order
    result: Labels  # of every result
    # Stands in for an op whose arguments hold global lengths. Takes a block and the result's shape.
    local: Callable[[Tensor, Sequence[int]], Tensor] | None = None


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    tensors: Sequence[Tensor]
    specs: Sequence[str]  # of the first tensor
    shards: Sequence[int]
    view_shape: Sequence[int] | None  # of the result, if the op only changes the geometry

    @property
    def rank(self) -> int:
        return self.tensors[0].ndim

    def axes(self, name: str = "dim") -> set[int]:
        """The axes that an argument names; all if it names none."""
        given = self.arguments.get(name)
        given = [given] if isinstance(given, int) else given or range(self.rank)
        # One that is out of range stays so, for the op to refuse.
        return {axis + self.rank * (axis < 0) for axis in given}

    def others(self, axes: set[int]) -> list[int | None]:
        return [None if axis in axes else axis for axis in range(self.rank)]


Rule: TypeAlias = Callable[[Call], Plan | None]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(op: Any) -> Rule | None:
    name = op.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in op.tags and name != "equal":  # which gives one bool for all
        return elementwise
    return RULES.get(name)


def _from_right(rank: int) -> range:
    return range(-rank, 0)


@_rule(
    "_to_copy alias clone copy detach empty_like fill full_like ones_like zero zeros_like "
    "_prelu_kernel abs complex elu elu_backward eq floor_divide ge gelu gt hardsigmoid hardswish "
    "hardtanh hardtanh_backward le leaky_relu leaky_relu_backward lt masked_fill mish ne polar"
)
def elementwise(call: Call) -> Plan:
    ranks = [x.ndim for x in call.tensors]
    return Plan([_from_right(rank) for rank in ranks], _from_right(max(ranks)))


def matmul(left: int, right: int) -> Plan:
    """For operands of these ranks."""
    rows, columns = ["rows"] * (left > 1), ["columns"] * (right > 1)
    return Plan(
        [[*_from_right(left - 2), *rows, SUMMED], [*_from_right(right - 2), SUMMED, *columns]],
        [*_from_right(max(left, right) - 2), *rows, *columns],
    )


def _without_sums(labels: Labels) -> Labels:
    return [None if is_summed(label) else label for label in labels]


def is_summed(label: Hashable) -> bool:
    return isinstance(label, str) and label.startswith(SUMMED)


@_rule("mm bmm mv dot addmm baddbmm")
def _product(call: Call) -> Plan | None:
    *bias, left, right = call.tensors
    plan = matmul(left.ndim, right.ndim)
    if left.shape[:-2] != right.shape[:-2]:  # `bmm` does not broadcast
        return None
    if not bias and left.dtype in _SUMMABLE:
        return plan
    added = [plan.result[len(plan.result) - x.ndim :] for x in bias]
    return Plan([*added, *map(_without_sums, plan.operands)], plan.result)


@_rule(
    "all amax amin aminmax any argmax argmin count_nonzero linalg_vector_norm logsumexp max mean "
    "median min nansum prod std std_mean var var_mean"
)
def _reduce(call: Call) -> Plan | None:
    if call.arguments.get("dim") == []:  # all axes to some ops, and none to others
        return None
    labels = call.others(call.axes())
    kept = call.arguments.get("keepdim")
    return Plan([labels], [label for label in labels if kept or label is not None])


@_rule("sum")
def _sum(call: Call) -> Plan | None:
    plan = _reduce(call)
    if plan and (call.arguments.get("dtype") or call.tensors[0].dtype) in _SUMMABLE:
        labels = [f"{SUMMED}{i}" if at is None else at for i, at in enumerate(plan.operands[0])]
        return Plan([labels], plan.result)
    return plan


@_rule(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data cat cumprod cumsum "
    "glu sort split split_with_sizes topk"
)
def _along(call: Call) -> Plan:
    labels = call.others(call.axes())
    return Plan([labels] * len(call.tensors), labels)


@_rule("stack")
def _stack(call: Call) -> Plan:
    labels, axis = call.others(set()), call.arguments["dim"] % (call.rank + 1)
    return Plan([labels] * len(call.tensors), [*labels[:axis], None, *labels[axis:]])


@_rule("slice")
def _slice(call: Call) -> Plan | None:
    if call.view_shape == call.tensors[0].shape:
        return Plan([range(call.rank)], range(call.rank), Tensor.view)
    return _along(call)


@_rule("select unbind")
def _select(call: Call) -> Plan:
    labels = call.others(call.axes())
    return Plan([labels], [label for label in labels if label is not None])


@_rule("permute t transpose")
def _permute(call: Call) -> Plan:
    order = [axis % call.rank for axis in call.arguments.get("dims", range(call.rank))]
    if "dims" not in call.arguments and call.rank > 1:
        a, b = call.arguments.get("dim0", 0), call.arguments.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return Plan([range(call.rank)], order)


@_rule("expand")
def _expand(call: Call) -> Plan:
    assert call.view_shape is not None
    return Plan([_from_right(call.rank)], _from_right(len(call.view_shape)), Tensor.expand)


@_rule("_unsafe_view squeeze unsqueeze view")
def _reshape(call: Call) -> Plan | None:
    """An axis keeps its sharding where an axis of the result starts at the same place."""
    if "dtype" in call.arguments or call.view_shape is None:
        return None
    before, after = call.tensors[0].shape, call.view_shape
    source: list[int | None] = [None] * len(before)
    result: list[int | None] = [None] * len(after)
    for axis, spec in enumerate(call.specs):
        fitting = [
            other
            for other, length in enumerate(after)
            if math.prod(after[:other]) == math.prod(before[:axis])
            and length % call.shards[axis] == 0
            and result[other] is None
        ]
        if spec != UNSHARDED and fitting:
            heir = min(fitting, key=lambda other: (after[other] == 1) != (before[axis] == 1))
            source[axis] = result[heir] = axis
    return Plan([source], result, Tensor.reshape)


def _leading(call: Call, count: int) -> Plan:
    """For an op that treats the first axes of its first operand as a batch."""
    labels = call.others(set(range(count, call.rank)))
    return Plan([labels, *([None] * x.ndim for x in call.tensors[1:])], labels)


@_rule("avg_pool2d avg_pool3d convolution max_pool2d_with_indices max_pool3d_with_indices")
def _batched(call: Call) -> Plan:
    return _leading(call, 1)


@_rule("constant_pad_nd")
def _pad(call: Call) -> Plan:
    return _leading(call, call.rank - len(call.arguments["pad"]) // 2)


@_rule("native_layer_norm")
def _layer_norm(call: Call) -> Plan:
    return _leading(call, call.rank - len(call.arguments["normalized_shape"]))


@_rule("embedding")
def _embedding(call: Call) -> Plan:
    indices = range(call.tensors[1].ndim)
    return Plan([[None, "features"], indices], [*indices, "features"])


def assign_specs(
    plan: Plan, shapes: Sequence[Sequence[int]], specs: Sequence[Sequence[str]]
) -> dict[Hashable, str] | None:
    """The mesh dimension of each sharded label, or None if the shapes do not fit the plan."""
    if [len(labels) for labels in plan.operands] != [len(shape) for shape in shapes]:
        return None
    found: dict[Hashable, str] = {}
    lengths: dict[Hashable, int] = {}
    for operand in zip(plan.operands, shapes, specs, strict=True):
        for label, length, spec in zip(*operand, strict=True):
            if label is not None:
                broadcast = length == 1 and isinstance(label, int) and label < 0
                if not broadcast and lengths.setdefault(label, length) != length:
                    return None
                if spec != UNSHARDED:
                    found.setdefault(label, spec)
    kept = [spec for label, spec in found.items() if not is_summed(label)]
    return {
        label: spec
        for label, spec in found.items()
        if kept.count(spec) == (0 if is_summed(label) else 1)
    }
