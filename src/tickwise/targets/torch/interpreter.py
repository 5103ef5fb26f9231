"""Runs a graph for some ticks of one stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tickwise.ir import Graph, Node, Tensor, length
from tickwise.ops import primitives
from tickwise.stream.streamify import Edges
from tickwise.targets.torch.history import with_edges
from tickwise.targets.torch.ops import form_of, same_rows, torch_dtype, windows


@dataclass
class Moment:
    """The ticks to run, and the stream's variables. Those are replaced, never written to."""

    tick: int = 0
    ticks: int = 1
    end: int = 0
    variables: dict[Tensor, torch.Tensor] = field(default_factory=dict)


class Interpreter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.constants: dict[Tensor, torch.Tensor] = {}

    def constant(self, x: Tensor) -> torch.Tensor:
        if x not in self.constants:
            with torch.inference_mode(False):
                data = np.array(x.value, order="C")
                # A huge Python int becomes `ulonglong`, which torch knows only as `uint64`.
                self.constants[x] = torch.from_numpy(data.view(data.dtype.name)).to(self.device)
        return self.constants[x]

    def garbage(self, x: Tensor, frames: int) -> torch.Tensor:
        """Frames from outside the signal. NaN makes any use of them show."""
        value = torch.nan if x.dtype.kind == "f" else 0
        return torch.full((frames, *x.frame), value, dtype=torch_dtype(x.dtype), device=self.device)

    def run(
        self, graph: Graph, inputs: Sequence[torch.Tensor], moment: Moment
    ) -> list[torch.Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {x: node for node in graph.nodes for x in node.inputs}

        def value(x: Tensor) -> torch.Tensor:
            if x.value is not None:
                return self.constant(x)
            return values[x] if x in values else moment.variables[x]

        for node in graph.nodes:
            operands = [value(x) for x in node.inputs]
            values.update(zip(node.outputs, self.evaluate(node, operands, moment), strict=True))
            for x in node.inputs:
                if last_reader[x] is node and x not in graph.outputs:
                    values.pop(x, None)
        return [value(y) for y in graph.outputs]

    def evaluate(
        self, node: Node, operands: list[torch.Tensor], moment: Moment
    ) -> list[torch.Tensor]:
        if node.op == primitives.SCAN:
            return self.scan(node, operands, moment)
        y = node.output
        if node.op == primitives.REMEMBER:
            history = _with_edges(torch.cat(operands), node, moment)
            moment.variables[node.inputs[0]] = history[len(operands[1]) :].clone()
            return [history]
        if node.op == primitives.TAPS:
            taps = windows(operands[0], 0, node.attrs["window"], y.rows * moment.ticks)
            return [taps.reshape(-1, *y.frame)]
        result = form_of(node)(*operands)
        if node.op == primitives.EXPAND and y.frames is not None:
            result = result.expand(y.rows * moment.ticks, *y.frame)
        return [result]

    def scan(self, node: Node, operands: list[torch.Tensor], moment: Moment) -> list[torch.Tensor]:
        count, over_time = len(operands) - len(node.outputs), node.attrs["axis"] == 0
        operands = operands if over_time else same_rows(operands)
        sequences, carries = operands[:count], operands[count:]
        items = zip(*(x.split(1) if over_time else x.unbind(1) for x in sequences), strict=True)
        direction, steps = -1 if node.attrs["reverse"] else 1, []
        for item in list(items)[::direction]:
            carries = self.run(node.attrs["body"], [*item, *carries], Moment())
            carries = same_rows([item[0], *carries])[1:]  # a constant has one row
            steps.append(carries)
        if over_time:
            moment.variables.update(zip(node.inputs[count:], carries, strict=True))
            return [torch.cat(carry) for carry in zip(*steps, strict=True)]
        return [torch.stack(carry, 1) for carry in zip(*steps[::direction], strict=True)]


def _with_edges(history: torch.Tensor, node: Node, moment: Moment) -> torch.Tensor:
    edges: Edges = node.attrs["edges"]
    past, x = node.inputs
    oldest = moment.tick * x.rows - edges.delay - past.rows
    return with_edges(history, 0, oldest, length.value_at(edges.frames, moment.end), edges.fill)
