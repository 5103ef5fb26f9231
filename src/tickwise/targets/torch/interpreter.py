"""Runs a machine node by node, with each primitive's reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tickwise.ir import Graph, Node, Tensor
from tickwise.ir.storage import Values
from tickwise.ops.primitives.base import primitive_of, torch_dtype
from tickwise.stream.machine import Machine
from tickwise.targets.torch import unsigned


class Interpreter:
    def __init__(self, machine: Machine, device: torch.device) -> None:
        self.machine, self.device = machine, device
        self._adjust = machine.setup_of(machine.settings)
        self._constants: dict[Values, torch.Tensor] = {}

    def constant(self, x: Tensor) -> torch.Tensor:
        if x.held not in self._constants:
            with torch.inference_mode(False):
                data = np.array(x.value, order="C")
                # A huge Python int becomes `ulonglong`, which torch knows only as `uint64`.
                self._constants[x.held] = torch.from_numpy(data.view(data.dtype.name)).to(
                    self.device
                )
        return self._constants[x.held]

    def garbage(self, x: Tensor, frames: int) -> torch.Tensor:
        """Frames from outside the signal. NaN makes any use of them show."""
        value = torch.nan if x.dtype.kind == "f" else 0
        return torch.full((frames, *x.frame), value, dtype=torch_dtype(x.dtype), device=self.device)

    def start(self, fixed: Sequence[torch.Tensor]) -> dict[Tensor, torch.Tensor]:
        """The variables of a fresh stream."""
        machine = self.machine
        first = _Run(self)(machine.setup, [x[None].clone() for x in fixed])
        pasts = {each.past: self.garbage(each.past, each.past.rows) for each in machine.histories}
        return dict(zip(machine.variables, first, strict=True)) | pasts

    def settings(self, fixed: Sequence[torch.Tensor]) -> dict[Tensor, torch.Tensor]:
        values = _Run(self)(self._adjust, [x[None].clone() for x in fixed])
        return dict(zip(self.machine.settings, values, strict=True))

    def step(
        self,
        variables: dict[Tensor, torch.Tensor],
        inputs: Sequence[torch.Tensor] = (),
        ticks: range = range(1),
        end: int = 0,
    ) -> list[torch.Tensor]:
        """The outputs of these ticks. It puts new values into `variables`."""
        machine = self.machine
        run = _Run(self, ticks.start, len(ticks), end, machine.replicas, variables)
        clock = torch.arange(ticks.start, ticks.stop, device=self.device)
        results = run(machine.step, [clock, *inputs])
        variables.update(zip(machine.updated, results[len(machine.outputs) :], strict=True))
        return results[: len(machine.outputs)]


@dataclass
class _Run:
    """See `Run` in `ops.primitives.base`."""

    interpreter: Interpreter
    tick: int = 0
    ticks: int = 1
    end: int = 0
    replicas: int = 1
    variables: dict[Tensor, torch.Tensor] = field(default_factory=dict)

    def __call__(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {x: node for node in graph.nodes for x in node.inputs}

        def value(x: Tensor) -> torch.Tensor:
            if x.values is not None:
                return self.interpreter.constant(x)
            return values[x] if x in values else self.variables[x]

        for node in graph.nodes:
            results = self.evaluate(node, [value(x) for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            for x in node.inputs:
                if last_reader[x] is node and x not in graph.outputs:
                    values.pop(x, None)
        return [value(y) for y in graph.outputs]

    def evaluate(self, node: Node, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        if unsigned.needs_detour(node, operands):
            return [unsigned.by_int64(node, operands, self.evaluate)]
        return primitive_of(node).evaluate(node, operands, self)
