"""One call of a stream as an ONNX model: fixed shapes, and explicit state that starts as zeros."""

import functools
import json
from collections.abc import Iterator

import numpy as np
from onnx import helper

from tickwise.errors import Unsupported
from tickwise.ir import INDEX, Tensor
from tickwise.ir.model import Model
from tickwise.stream.machine import Machine
from tickwise.targets.onnx.step import Step
from tickwise.targets.onnx.writer import Value, Writer

VERSION = 1  # of the names and the meaning of the inputs and outputs
_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**24  # a protobuf holds less than 2 GiB


def serialised(
    model: Model, machine: Machine, chunk_units: int | None, sample_rate: float | None
) -> bytes:
    """The machine must be timed in blocks."""
    call = _Call(model, machine, -(-(chunk_units or 1) // machine.timing.tick))
    inputs, outputs = call.build()
    if sum(len(array.raw_data) for array in call.w.initializers) > _MOST_BYTES:
        raise Unsupported("an ONNX file holds 2 GiB, and the weights are more. Fix: use `save`.")
    ports = zip((*call.inputs, *outputs), (*model.inputs, *model.outputs), strict=False)
    about = {x: ascii(port.name)[1:-1] for x, port in ports}
    takes, gives = ([x.info(about.get(x, "")) for x in values] for values in (inputs, outputs))
    made = helper.make_model(
        helper.make_graph(call.w.nodes, "step", takes, gives, call.w.initializers),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="tickwise",
    )
    facts = {
        "version": VERSION,
        "block": call.block,
        "input_time_axes": [port.time_axis for port in model.inputs],
        "output_time_axes": [port.time_axis for port in model.outputs],
        "output_delays": machine.output_delays,
        "sample_rate": sample_rate,
    }
    helper.set_model_props(made, {"tickwise": json.dumps(facts)})
    return bytes(made.SerializeToString())


class _Call:
    def __init__(self, model: Model, machine: Machine, ticks: int) -> None:
        self.model, self.machine, self.ticks, self.w = model, machine, ticks, Writer(ticks)
        self.units, self.rate = ticks * machine.timing.tick, machine.input_rates[0]
        self.block = self.units * self.rate
        rates = iter(machine.input_rates)
        self.inputs = [
            Value(f"input{i}", p.shape(p.time_axis is None or self.units * next(rates)), p.dtype)
            for i, p in enumerate(model.inputs)
        ]
        self.frames = Value("frames", (), INDEX)
        self.tick, self.received = Value("state0", (), INDEX), Value("state1", (), INDEX)
        held = [*machine.carries, *(history.past for history in machine.histories)]
        self.states = {
            x: Value(f"state{i}", (x.rows, *x.frame), x.dtype)
            for i, x in enumerate((x for x in held if x.rows), 2)
        }

    def build(self) -> tuple[list[Value], list[Value]]:
        w, machine = self.w, self.machine
        total = w.each("Add", self.received, w.each("Div", self.frames, self.rate))
        next_tick = w.each("Add", self.tick, self.ticks)
        ended = w.each("Less", total, w.each("Mul", next_tick, machine.timing.tick))
        step = Step(w, self.tick, w.each("Where", ended, total, machine.no_end))
        results = self.compute(step)
        w.source = "output"
        refused = functools.reduce(functools.partial(w.each, "Or"), self.faults(step, total, ended))
        live, done = w.each("And", w.each("Not", refused), w.each("Greater", total, 0)), ended
        outputs, masks = [], []
        for i, (y, port) in enumerate(zip(results, self.model.outputs, strict=True)):
            outputs.append(w.named(w.move_axis(y, 0, port.time_axis or 0), f"output{i}"))
            index = step.frames(y.shape[0] // self.ticks, -machine.output_delays[i], y.shape[0])
            count = w.each("Where", live, step.length(machine.output_lengths[i]), 0)
            valid = w.each("And", w.each("GreaterOrEqual", index, 0), w.each("Less", index, count))
            masks.append(w.named(valid, f"valid{i}"))
            last = w.reshape(w.slice(index, 0, y.shape[0] - 1, 1), ())
            done = w.each("And", done, w.each("GreaterOrEqual", w.each("Add", last, 1), count))
        states = {self.tick: next_tick, self.received: total}
        states |= {state: step.values[x] for x, state in self.states.items()}
        return [*self.inputs, self.frames, *states], [
            *outputs,
            *masks,
            w.named(w.each("Or", done, refused), "done"),
            w.named(refused, "refused"),
            *(w.named(value, f"next_{state.name}") for state, value in states.items()),
        ]

    def compute(self, step: Step) -> list[Value]:
        w, machine = self.w, self.machine
        pairs = [
            (x, port.time_axis) for x, port in zip(self.inputs, self.model.inputs, strict=True)
        ]
        fixed = [w.reshape(x, (1, *x.shape)) for x, axis in pairs if axis is None]
        step.values.update(zip(machine.variables, step.run(machine.setup, fixed), strict=True))
        for x in machine.carries:
            is_fresh = w.each("Equal", self.tick, 0)
            step.values[x] = w.each("Where", is_fresh, step.values[x], self.states[x])
        for history in machine.histories:
            step.values[history.past] = self.past(history.past)
        streamed = [w.move_axis(x, axis, 0) for x, axis in pairs if axis is not None]
        return step.run(machine.step, [step.frames(1, 0, self.ticks), *streamed])

    def past(self, x: Tensor) -> Value:
        return self.states.get(x) or Value("", (0, *x.frame), x.dtype)

    def faults(self, step: Step, total: Value, ended: Value) -> Iterator[Value]:
        """Each case in which a stream raises `BadInput` for the length of its input."""
        w, frames, limit = self.w, self.frames, self.model.limit
        has_ended = w.each(
            "Less", self.received, w.each("Mul", self.tick, self.machine.timing.tick)
        )
        room = w.each("Where", has_ended, w.constant(np.int64(0)), self.block)
        yield w.each("Or", w.each("Less", frames, 0), w.each("Greater", frames, room))
        yield w.each("Greater", w.each("Mod", frames, self.rate), 0)
        if limit is not None:
            yield w.each("Greater", total, limit.total)
        ends_here = w.each("And", ended, w.each("Greater", total, 0))
        for need in self.model.requirements:
            yield w.each("And", ends_here, w.each("Less", step.length(need.slack), 0))
