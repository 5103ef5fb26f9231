"""The passes of the planner, in their order."""

from collections.abc import Callable

from tickwise.plan import printing
from tickwise.plan.fuse import fuse
from tickwise.plan.in_place import drop_copies
from tickwise.plan.layout import lay_out
from tickwise.plan.memory import allocate
from tickwise.plan.schedule import Schedule
from tickwise.plan.select import select_kernels
from tickwise.plan.target import Target
from tickwise.stream.machine import Machine

# Gets the name of a pass, and a function that prints its result.
Watcher = Callable[[str, Callable[[], str]], None]


def plan(machine: Machine, target: Target, watch: Watcher = lambda name, text: None) -> Schedule:
    step, setup, adjust = map(
        fuse, (machine.step, *map(machine.setup_of, (machine.others, machine.settings)))
    )
    watch("fused", lambda: printing.groups(step, setup, adjust))
    placed = lay_out(machine, step, setup, adjust, target)
    watch("placed", lambda: printing.schedule(placed))
    in_place = drop_copies(placed)
    watch("in-place", lambda: printing.schedule(in_place))
    schedule = allocate(select_kernels(in_place))
    watch("schedule", lambda: printing.schedule(schedule))
    return schedule
