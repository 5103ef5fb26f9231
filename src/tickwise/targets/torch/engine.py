"""Queues input into whole ticks, and keeps each stream's variables as torch tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tickwise.errors import BadInput
from tickwise.ir import Tensor
from tickwise.plan.fuse import is_view
from tickwise.stream.streamify import StepGraph
from tickwise.targets.engine import Held, KernelInfo, Use
from tickwise.targets.torch.interpreter import Interpreter, Moment
from tickwise.targets.torch.ops import torch_dtype

_ELEMENTS_PER_RUN = 1 << 24


@dataclass(frozen=True)
class _State:
    received: int
    tick: int
    queues: list[torch.Tensor]  # the input from `tick` on
    variables: dict[Tensor, torch.Tensor]


class TorchEngine:
    def __init__(self, program: StepGraph, device: Any) -> None:
        try:
            self.device = torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError, TypeError) as cause:
            raise BadInput(f"cannot use device {device!r}: {str(cause).splitlines()[0]}") from cause
        self.program, self.interpreter = program, Interpreter(self.device)
        tensors = [*program.inputs, *(y for node in program.step.nodes for y in node.outputs)]
        self.ticks_per_run = max(
            1, _ELEMENTS_PER_RUN // max(x.rows * x.frame_size for x in tensors)
        )

    @property
    def state_bytes(self) -> int:
        program = self.program
        held = [*program.variables, *(node.inputs[0] for node in program.histories)]
        queued = sum(x.nbytes for x in program.inputs) * (program.timing.tick > 1)
        return sum(x.nbytes for x in held) + queued

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        nodes = self.program.step.nodes
        return [
            KernelInfo((node.source,), f"torch {node.op}") for node in nodes if not is_view(node)
        ]

    def history_bytes(self, source: str) -> int:
        return sum(
            node.inputs[0].nbytes for node in self.program.histories if node.source == source
        )

    def states(self, use: Use, units: int = 0) -> TorchStates:
        return TorchStates(self)

    def convert(self, array: Any, dtype: np.dtype[Any]) -> torch.Tensor:
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(np.array(array, dtype, order="C"))
        return torch.as_tensor(array.detach().to(self.device, torch_dtype(dtype)))

    def join(self, arrays: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
        return torch.cat(list(arrays), axis)


class TorchStates:
    """Also its own worker: a call keeps nothing but the state of its streams."""

    def __init__(self, engine: TorchEngine) -> None:
        self._engine, self._program = engine, engine.program
        self._states: dict[int, _State] = {}
        self._handles = itertools.count()

    def acquire(self) -> int:
        return next(self._handles)

    def release(self, handle: int) -> None:
        self._states.pop(handle, None)

    def received(self, handle: int) -> int:
        return self._states[handle].received

    def save(self, handle: int) -> _State:
        return self._states[handle]

    def load(self, handle: int, saved: _State) -> None:
        own = self._states[handle].variables
        values = [
            new.to(old) for old, new in zip(own.values(), saved.variables.values(), strict=True)
        ]
        queues = [
            new.to(old) for old, new in zip(self._states[handle].queues, saved.queues, strict=True)
        ]
        self._states[handle] = _State(
            saved.received, saved.tick, queues, dict(zip(own, values, strict=True))
        )

    def read(self, handle: int) -> Held:
        state, program = self._states[handle], self._program
        variables = {x: state.variables[x][0] for x in program.carries}
        variables |= {node.inputs[0]: state.variables[node.inputs[0]] for node in program.histories}
        return Held(
            state.received,
            [queue.numpy(force=True) for queue in state.queues],
            {x: value.numpy(force=True) for x, value in variables.items()},
        )

    def write(self, handle: int, held: Held) -> None:
        fresh, program, convert = self._states[handle], self._program, self._engine.convert
        queues, variables = fresh.queues, dict(fresh.variables)
        if held.received:
            units = (held.received + program.timing.lead) % program.timing.tick
            pairs = zip(held.queues, program.input_rates, strict=True)
            queues = [convert(queue[: units * rate], queue.dtype) for queue, rate in pairs]
        for x, value in held.variables.items():
            variables[x] = convert(value.reshape(x.rows, *x.frame), x.dtype)
        tick = program.next_tick(held.received)
        self._states[handle] = _State(held.received, tick, queues, variables)

    def worker(self, threads: int = 1) -> TorchStates:
        return self

    def shortcut(self, streams: int, units: int) -> None:
        return None

    def start(self, handle: int, fixed: Sequence[torch.Tensor]) -> None:
        program, interpreter = self._program, self._engine.interpreter
        first = interpreter.run(program.setup, [x[None] for x in fixed], Moment())
        variables = dict(zip(program.variables, first, strict=True))
        for past in (node.inputs[0] for node in program.histories):
            variables[past] = interpreter.garbage(past, past.rows)
        timing = program.timing
        empty = timing.lead - timing.first_tick * timing.tick
        queues = [
            interpreter.garbage(x, empty * rate)
            for x, rate in zip(program.inputs, program.input_rates, strict=True)
        ]
        self._states[handle] = _State(0, timing.first_tick, queues, variables)

    def advance(
        self, handles: np.ndarray, inputs: Sequence[torch.Tensor], units: np.ndarray | None
    ) -> tuple[list[torch.Tensor], np.ndarray]:
        results, advanced, done = [], {}, 0
        for index, handle in enumerate(handles.tolist()):
            count = None if units is None else int(units[index])
            rates = self._program.input_rates
            chunks = [
                x[done * rate : (done + (count or 0)) * rate]
                for x, rate in zip(inputs, rates, strict=False)
            ]
            with torch.autocast(self._engine.device.type, enabled=False):
                advanced[handle], outputs = self._advance(self._states[handle], chunks, count)
            results.append(outputs)
            done += count or 0
        self._states.update(advanced)
        frames = np.array([[len(y) for y in outputs] for outputs in results])
        return [torch.cat(parts) for parts in zip(*results, strict=True)], frames

    def _advance(
        self, state: _State, chunks: Sequence[torch.Tensor], units: int | None
    ) -> tuple[_State, list[torch.Tensor]]:
        program, interpreter = self._program, self._engine.interpreter
        received, done = state.received + (units or 0), program.emitted(state.received)
        outputs = list(zip(program.step.outputs, program.output_delays, done, strict=True))
        if units is None:
            counts, end = program.tail(received), received
            last = [
                -(-(first + n + delay) // y.rows)
                for (y, delay, first), n in zip(outputs, counts, strict=True)
                if n
            ]
            stop = max([state.tick, *last])
            chunks = [interpreter.garbage(x, (stop - state.tick) * x.rows) for x in program.inputs]
        else:
            counts = [
                now - before for now, before in zip(program.emitted(received), done, strict=True)
            ]
            end, stop = program.no_end, program.next_tick(received)
        queues = [torch.cat(pair) for pair in zip(state.queues, chunks, strict=True)]
        variables, parts = (
            dict(state.variables),
            [[interpreter.garbage(y, 0) for y, _, _ in outputs]],
        )
        for tick in range(state.tick, stop, self._engine.ticks_per_run):
            ticks = min(self._engine.ticks_per_run, stop - tick)
            clock = torch.arange(tick, tick + ticks, device=self._engine.device)
            taken = [
                queue[: ticks * x.rows] for queue, x in zip(queues, program.inputs, strict=True)
            ]
            queues = [queue[len(part) :] for queue, part in zip(queues, taken, strict=True)]
            moment = Moment(tick, ticks, end, variables)
            parts.append(interpreter.run(program.step, [clock, *taken], moment))
        results = [
            torch.cat(pieces)[first + delay - state.tick * y.rows :][:count]
            for (y, delay, first), count, pieces in zip(
                outputs, counts, zip(*parts, strict=True), strict=True
            )
        ]
        return _State(received, stop, [queue.clone() for queue in queues], variables), results
