"""Queues input into whole ticks, and keeps each stream's variables as torch tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tickwise.errors import BadInput
from tickwise.ir import Role, Tensor
from tickwise.ops.primitives.base import torch_dtype
from tickwise.plan import batches
from tickwise.stream.machine import History, Machine
from tickwise.targets.engine import Held, KernelInfo, Use, ticks_to_end
from tickwise.targets.torch.interpreter import Interpreter

# Ctrl-C waits for the op that is running, so none may be long.
_ELEMENTS_PER_RUN = 1 << 22
_MULTIPLY_ADDS_PER_RUN = 1 << 30
_PASSES_PER_RUN = 1 << 12  # of a scan over time


@dataclass(frozen=True)
class _State:
    received: int
    tick: int
    queues: list[torch.Tensor]  # the input from `tick` on
    variables: dict[Tensor, torch.Tensor]


class TorchEngine:
    def __init__(self, machine: Machine, device: Any) -> None:
        try:
            self.device = torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError, TypeError) as cause:
            raise BadInput(f"cannot use device {device!r}: {str(cause).splitlines()[0]}") from cause
        self.machine, self.interpreter = machine, Interpreter(machine, self.device)
        tensors = [*machine.inputs, *(y for node in machine.step.nodes for y in node.outputs)]
        limits = [
            _ELEMENTS_PER_RUN // max(x.rows * x.frame_size for x in tensors),
            _MULTIPLY_ADDS_PER_RUN // max(1, batches.multiply_adds(machine.step)),
        ]
        if machine.is_recurrent:
            limits.append(_PASSES_PER_RUN // max(x.rows for x in tensors))
        self.ticks_per_run = max(1, min(limits))

    @property
    def state_bytes(self) -> int:
        machine = self.machine
        held = [*machine.variables, *(history.past for history in machine.histories)]
        queued = sum(x.nbytes for x in machine.inputs) * (machine.timing.tick > 1)
        return sum(x.nbytes for x in held) + queued

    @property
    def weight_bytes(self) -> int:
        """It widens narrow weights once, and keeps them so."""
        nodes = (*self.machine.step.walk(), *self.machine.setup.walk())
        return sum({x.values: x.nbytes for node in nodes for x in node.inputs if x.values}.values())

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        nodes = self.machine.step.nodes
        return [
            KernelInfo((node.source,), f"torch {node.op.name}")
            for node in nodes
            if node.op.role is not Role.VIEW
        ]

    def history_bytes(self, history: History) -> int:
        return history.past.nbytes

    def states(self, use: Use, units: int = 0) -> TorchStates:
        return TorchStates(self)

    def convert(self, array: Any, dtype: np.dtype[Any]) -> torch.Tensor:
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(np.array(array, dtype, order="C"))
        return torch.as_tensor(array.detach().to(self.device, torch_dtype(dtype)))

    def join(self, arrays: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
        return torch.cat(list(arrays), axis)

    def own_copy(self, array: Any, dtype: np.dtype[Any]) -> torch.Tensor:
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            return self.convert(array, dtype).clone()


class TorchStates:
    """Also its own worker: a call keeps nothing but the state of its streams."""

    starts_slowly = False

    def __init__(self, engine: TorchEngine) -> None:
        self._engine, self._machine = engine, engine.machine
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

    def copy(self, handle: int, to: TorchStates, other: int) -> None:
        to._states[other] = self._states[handle]

    def read(self, handle: int) -> Held:
        state, machine = self._states[handle], self._machine
        variables = {x: state.variables[x][0] for x in machine.carries}
        variables |= {each.past: state.variables[each.past] for each in machine.histories}
        return Held(
            state.received,
            [queue.numpy(force=True) for queue in state.queues],
            {x: value.numpy(force=True) for x, value in variables.items()},
        )

    def write(self, handle: int, held: Held) -> None:
        fresh, machine, convert = self._states[handle], self._machine, self._engine.convert
        queues, variables = fresh.queues, dict(fresh.variables)
        if held.received:
            units = (held.received + machine.timing.lead) % machine.timing.tick
            pairs = zip(held.queues, machine.input_rates, strict=True)
            queues = [convert(queue[: units * rate], queue.dtype) for queue, rate in pairs]
        for x, value in held.variables.items():
            variables[x] = convert(value.reshape(x.rows, *x.frame), x.dtype)
        tick = machine.next_tick(held.received)
        self._states[handle] = _State(held.received, tick, queues, variables)

    def worker(self, threads: int = 1, use: Use = "stream") -> TorchStates:
        return self

    def shortcut(self, streams: int, units: int) -> None:
        return None

    def is_long(self, handles: Sequence[int] | np.ndarray, units: int | None) -> bool:
        return True  # any call can be stopped, and costs nothing to undo

    def checkpoint(self, handles: np.ndarray, units: np.ndarray | None) -> Callable[[], object]:
        before = {handle: self._states[handle] for handle in handles.tolist()}
        return functools.partial(self._states.update, before)

    def start(self, handle: int, fixed: Sequence[torch.Tensor]) -> None:
        machine, interpreter = self._machine, self._engine.interpreter
        variables, timing = interpreter.start(fixed), machine.timing
        empty = timing.lead - timing.first_tick * timing.tick
        queues = [
            interpreter.garbage(x, empty * rate)
            for x, rate in zip(machine.inputs, machine.input_rates, strict=True)
        ]
        self._states[handle] = _State(0, timing.first_tick, queues, variables)

    def adjuster(self, handle: int, fixed: Sequence[torch.Tensor]) -> Callable[[], object]:
        return functools.partial(self._adjust, handle, fixed)

    def _adjust(self, handle: int, fixed: Sequence[torch.Tensor]) -> None:
        if not (state := self._states[handle]).received:
            self.start(handle, fixed)
            return
        variables = state.variables | self._engine.interpreter.settings(fixed)
        self._states[handle] = replace(state, variables=variables)

    def touch(self, handle: int) -> None:
        """Its steps allocate in any case."""

    def advance(
        self,
        handles: np.ndarray,
        inputs: Sequence[torch.Tensor],
        units: np.ndarray | None,
        stoppable: bool = False,
    ) -> tuple[list[torch.Tensor], np.ndarray]:
        results, advanced, done = [], {}, 0
        for index, handle in enumerate(handles.tolist()):
            count = None if units is None else int(units[index])
            rates = self._machine.input_rates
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
        machine, interpreter = self._machine, self._engine.interpreter
        received, done = state.received + (units or 0), machine.emitted(state.received)
        outputs = list(zip(machine.outputs, machine.output_delays, done, strict=True))
        if units is None:
            counts, end = machine.tail(received), received
            stop = state.tick + ticks_to_end(machine, received)
            chunks = [interpreter.garbage(x, (stop - state.tick) * x.rows) for x in machine.inputs]
        else:
            counts = [
                now - before for now, before in zip(machine.emitted(received), done, strict=True)
            ]
            end, stop = machine.no_end, machine.next_tick(received)
        queues = [torch.cat(pair) for pair in zip(state.queues, chunks, strict=True)]
        variables, parts = (
            dict(state.variables),
            [[interpreter.garbage(y, 0) for y, _, _ in outputs]],
        )
        for tick in range(state.tick, stop, self._engine.ticks_per_run):
            ticks = min(self._engine.ticks_per_run, stop - tick)
            taken = [
                queue[: ticks * x.rows] for queue, x in zip(queues, machine.inputs, strict=True)
            ]
            queues = [queue[len(part) :] for queue, part in zip(queues, taken, strict=True)]
            parts.append(interpreter.step(variables, taken, range(tick, tick + ticks), end))
        results = [
            torch.cat(pieces)[first + delay - state.tick * y.rows :][:count]
            for (y, delay, first), count, pieces in zip(
                outputs, counts, zip(*parts, strict=True), strict=True
            )
        ]
        return _State(received, stop, [queue.clone() for queue in queues], variables), results
