"""A stream's state as named arrays, the same for any CPU, back end, `chunk` and ring position.

`age` counts the input in units of T, and `fixed.i` are the fixed inputs. `pending.i` is the input
that waits for its tick to fill, `history.i` the recent frames of a tensor, oldest first, and
`carry.i` what a scan carries. Whatever lies outside the signal is zero, so nothing shows of the
stream that had the memory before. Arrays without elements are left out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.ir import INDEX, Fill
from tickwise.ir.model import Model
from tickwise.runtime import ports
from tickwise.stream.machine import History, Machine
from tickwise.targets.engine import Held


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class StateForm:
    def __init__(self, model: Model, machine: Machine) -> None:
        self._machine = machine
        self._oldest = min(
            model.limit.total if model.limit else machine.no_end, machine.no_end // 2
        )
        self._fixed = _numbered("fixed", [p for p in model.all_inputs if p.time_axis is None])
        self._pending = _numbered("pending", machine.inputs)
        self._histories = _numbered("history", machine.histories)
        self._carries = _numbered("carry", [*machine.carries])
        self._all = {"age": Field((), INDEX)}
        for name, x in (*self._fixed.items(), *self._carries.items()):
            self._all[name] = Field(x.frame, x.dtype)
        for name, x in self._pending.items():
            self._all[name] = Field((x.rows - x.rows // machine.timing.tick, *x.frame), x.dtype)
        for name, history in self._histories.items():
            past = history.past
            self._all[name] = Field((past.rows, *past.frame), past.dtype)
        self.fields = {name: field for name, field in self._all.items() if all(field.shape)}

    @property
    def timing(self) -> list[int]:
        """What gives the arrays their meaning, beside the model."""
        timing = self._machine.timing
        delays = (history.op.lag for history in self._histories.values())
        return [int(n) for n in (timing.tick, timing.lead, *self._machine.output_delays, *delays)]

    def _first_frame(self, history: History, age: int) -> int:
        newest = self._machine.next_tick(age) * history.new.rows - history.op.lag
        return newest - history.past.rows

    def arrays(self, held: Held, fixed: Sequence[Any]) -> dict[str, np.ndarray]:
        timing, age = self._machine.timing, held.received
        state = {name: np.zeros(field.shape, field.dtype) for name, field in self._all.items()}
        state["age"][...] = age
        for name, x in zip(self._fixed, fixed, strict=True):
            state[name][...] = ports.as_flavour(x, None).reshape(state[name].shape)
        for name, x in self._carries.items():
            state[name][...] = held.variables[x]
        stop = (age + timing.lead) % timing.tick
        for name, queue, rate in zip(
            self._pending, held.queues, self._machine.input_rates, strict=True
        ):
            waiting = slice(max(0, stop - age) * rate, stop * rate)
            state[name][waiting] = queue[waiting]
        for name, history in self._histories.items():
            inside = slice(max(0, -self._first_frame(history, age)), None)
            state[name][inside] = held.variables[history.past][inside]
        return {name: state[name] for name in self.fields}

    def restored(self, given: Mapping[str, np.ndarray]) -> tuple[Held, list[np.ndarray]]:
        """The state for a back end, and the fixed inputs."""
        self.check(given)
        state = {
            name: given[name] if name in given else np.zeros(field.shape, field.dtype)
            for name, field in self._all.items()
        }
        age = int(state["age"])
        variables = {x: state[name] for name, x in self._carries.items()}
        for name, history in self._histories.items():
            first = self._first_frame(history, age)
            variables[history.past] = _padded(state[name], first, history.op.fill)
        queues = [state[name] for name in self._pending]
        return Held(age, queues, variables), [state[name] for name in self._fixed]

    def check(self, state: Mapping[str, np.ndarray]) -> None:
        if odd := sorted(state.keys() ^ self.fields.keys()):
            which = "no" if odd[0] in self.fields else "an unknown"
            raise BadInput(f"the state has {which} array {odd[0]!r:.40}")
        for name, field in self.fields.items():
            x = state[name]
            if not isinstance(x, np.ndarray) or Field(x.shape, x.dtype) != field:
                got = f"{x.dtype} {x.shape}" if ports.is_array(x) else type(x).__name__
                raise BadInput(f"the state's {name} must be {field.dtype} {field.shape}, not {got}")
        if not 0 <= int(state["age"]) <= self._oldest:
            raise BadInput(f"the state's age must be from 0 to {self._oldest}, not {state['age']}")


def _numbered(prefix: str, items: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}.{index}": item for index, item in enumerate(items)}


def _padded(history: np.ndarray, first: int, fill: Fill) -> np.ndarray:
    """A history that starts at frame `first`, with its padding before frame 0."""
    if first >= 0 or fill is None:
        return history
    history = history.copy()
    if isinstance(fill, float):
        history[:-first] = fill
    else:
        outside = np.arange(first, min(0, first + len(history)))
        sources = (-outside if fill == "reflect" else 0 * outside) - first
        arrived = sources < len(history)
        history[(outside - first)[arrived]] = history[sources[arrived]]
    return history
