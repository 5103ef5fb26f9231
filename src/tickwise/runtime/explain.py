"""What streaming made of each layer."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tickwise.ir import Tensor
from tickwise.runtime.interface import Interface
from tickwise.stream import latency
from tickwise.stream.timing import input_spans


@dataclass(frozen=True)
class Layer:
    name: str
    rate: Fraction  # its frames per input frame
    lookahead: int  # input frames, up to and including this layer
    state_bytes: int
    kernels: tuple[str, ...]


def first_streamed_input(interface: Interface) -> Tensor:
    return next(x for x in interface.model.graph.inputs if x.frames is not None)


def layers(interface: Interface) -> list[Layer]:
    timing, reference = interface.machine.timing, first_streamed_input(interface)
    last = {
        node.source: node.outputs[0]
        for node in interface.model.graph.nodes
        if node.outputs[0].frames is not None
    }
    kernels: dict[str, list[str]] = {name: [] for name in last}
    for kernel in interface.engine.kernels:
        for position, source in enumerate(kernel.sources):
            kernels.get(source, []).append("fused" if position else kernel.description)
    held = collections.Counter[str]()
    for x, source in interface.machine.carries.items():
        held[source] += x.nbytes
    for history in interface.machine.histories:
        held[history.source] += interface.engine.history_bytes(history)
    spans = input_spans(interface.model.graph, timing)

    def reach(y: Tensor) -> int:
        own = np.arange(timing.per_tick(y)) * timing.per_tick(reference) // timing.per_tick(y)
        return max(0, math.ceil((spans[y][1] - own).max()) - 1) if y in spans else 0

    return [
        Layer(
            name,
            Fraction(timing.per_tick(y), timing.per_tick(reference)),
            reach(y),
            held[name],
            tuple(dict.fromkeys(kernels[name])),
        )
        for name, y in last.items()
        if set(kernels[name]) - {"fused"} or name not in ("input", "output")
    ]


def waiting(interface: Interface, sample_rate: float | None, chunk: int | None) -> str:
    """A processor's latency, apart from the frames that the model only drops."""
    machine = interface.machine
    rate, step = machine.input_rates[0], latency.least_step(machine)
    per_unit = Fraction(machine.outputs[0].rows, machine.timing.tick)
    frame_rate = float((sample_rate or 0) * per_unit / rate)

    def frames(count: int) -> str:
        time = f" ({1000 * count / frame_rate:.3g} ms)" if frame_rate else ""
        return f"{count:,} output frame{'s' * (count != 1)}{time}"

    dropped = latency.dropped(machine)
    blocks: dict[str, int | None] = {"for any block": None}
    if chunk and chunk % (step * rate) == 0 and machine.timing.tick > step:
        blocks[f"for blocks of {chunk}"] = chunk // rate
    totals = {name: latency.pace(machine, units).latencies[0] for name, units in blocks.items()}
    if len(set(totals.values())) == 1:
        totals = {"for any block": totals["for any block"]}
    waits = ", ".join(f"{frames(max(0, n - dropped))} {name}" for name, n in totals.items())
    if not dropped:
        return f"latency {waits}"
    return (
        f"latency {waits}\nthe model also drops {frames(dropped)} for lack of padding; a processor "
        f"counts them as latency, unless prime={math.ceil(dropped / per_unit) * rate}"
    )


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[int] = ()
) -> str:
    """Plain aligned text; columns in `right` are flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """Names come from the model, and must not steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
