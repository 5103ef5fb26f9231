"""The primitives that tell replicas apart. Their machine has no time, and axis 0 counts them."""

from __future__ import annotations

from tickwise.ir import Node, Role
from tickwise.ops.primitives.base import Primitive, Run, torch


class Replicas(Primitive):
    """Every replica's value, on a new axis 1."""

    name, role, stored = "replicas", Role.VIEW, False

    def evaluate(self, node: Node, operands: list[torch.Tensor], run: Run) -> list[torch.Tensor]:
        return [operands[0].expand(run.replicas, *node.inputs[0].frame)[None]]


class ReplicaIndex(Primitive):
    name, stored = "replica_index", False

    def evaluate(self, node: Node, operands: list[torch.Tensor], run: Run) -> list[torch.Tensor]:
        return [torch.arange(run.replicas)]
