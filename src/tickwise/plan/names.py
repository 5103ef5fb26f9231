"""Says whose each buffer is, so that reports, dumps and generated code agree."""

from collections import Counter
from dataclasses import dataclass

from tickwise.plan.places import Buffer, Space
from tickwise.plan.schedule import Schedule, buffers_of, calls_of

_ROLES = {Space.WEIGHTS: "weights", Space.STATE: "variable", Space.RING: "history"}


class Names:
    """Hands out identifiers, and numbers those that were handed out before."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def fresh(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"


@dataclass(frozen=True)
class Label:
    identifier: str  # made of our own words, never of the user's
    owner: str  # the name of its weight or variable, else the layer that first needs it


def labels(schedule: Schedule) -> dict[Buffer, Label]:
    names, found, numbers = Names(), dict[Buffer, Label](), dict[str, int]()
    step, state = schedule.step, schedule.state
    ends = {"input": step.inputs[1:], "output": step.outputs, "fixed": schedule.setup.inputs}
    ends["control"] = schedule.adjust.inputs
    for role, buffers in {**ends, "queue": state.queues}.items():
        found |= {buffer: Label(f"{role}_{at}", "input") for at, buffer in enumerate(buffers)}
    found[step.inputs[0]] = Label("tick_numbers", "input")
    unclaimed = set(step.outputs)

    def claim(buffer: Buffer, layer: str, role: str) -> None:
        own = "" if buffer.tensor is None else buffer.tensor.name
        if buffer not in found:
            number = numbers.setdefault(layer, len(numbers) + 1)
            found[buffer] = Label(names.fresh(f"layer{number}_{role}"), own or layer or "model")
        elif buffer in unclaimed:
            unclaimed.remove(buffer)
            found[buffer] = Label(found[buffer].identifier, layer or "model")

    for call in calls_of(schedule.statements):
        for layer in call.layers:
            numbers.setdefault(layer, len(numbers) + 1)
        for buffer in buffers_of(call):
            if buffer in state.rings:
                claim(buffer, state.rings[buffer].source, "history")
                if buffer.cursor is not None:
                    claim(buffer.cursor, state.rings[buffer].source, "rings")
            elif buffer not in found or buffer in unclaimed:
                users = (n for n in call.nodes if buffer.tensor in (*n.outputs, *n.inputs))
                role = _ROLES.get(buffer.space, "copy" if call.is_copy else "out")
                claim(buffer, next(users, call.nodes[0]).source, role)
    for buffer in state.variables.values():
        claim(buffer, "", "variable")
    return found
