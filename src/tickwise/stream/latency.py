"""How far a caller who takes a steady number of frames must stay behind a stream."""

import math
from dataclasses import dataclass
from fractions import Fraction

from tickwise.ir import TIME, length
from tickwise.stream.machine import Machine


@dataclass(frozen=True)
class Pace:
    """For calls of a multiple of `step` units, each of which returns frames in proportion."""

    step: int
    per_step: tuple[int, ...]  # the frames of each output
    latencies: tuple[int, ...]  # the zeros that come before each output


def least_step(machine: Machine) -> int:
    """The fewest units that stand for a whole number of frames of every output."""
    return math.lcm(*(Fraction(y.rows, machine.timing.tick).denominator for y in machine.outputs))


def pace(machine: Machine, step: int | None = None, prime: int = 0) -> Pace:
    """`prime` units have been pushed before. Several outputs lag by the same time."""
    least, tick = least_step(machine), machine.timing.tick
    step = step or least
    per_step = [step * y.rows // tick for y in machine.outputs]
    # Once every output flows, the shortfall repeats; until then it only grows.
    pairs = zip(machine.output_delays, machine.outputs, strict=True)
    flowing = max(0, *(delay * tick // y.rows + tick for delay, y in pairs)) // step + 1
    before, latencies = machine.emitted(prime), [0] * len(per_step)
    for calls in range(flowing, flowing + tick // math.gcd(tick, step)):
        counts = zip(
            latencies, per_step, machine.emitted(prime + calls * step), before, strict=True
        )
        latencies = [max(most, calls * n - (now - then)) for most, n, now, then in counts]
    if len(per_step) > 1:
        smallest = [n * least // step for n in per_step]
        steps = max(-(-frames // n) for frames, n in zip(latencies, smallest, strict=True))
        latencies = [steps * n for n in smallest]
    return Pace(step, tuple(per_step), tuple(latencies))


def lag(machine: Machine, zeros: int, prime: int) -> int:
    """The frames by which the first output then follows the input that it belongs to."""
    skipped = -(-prime * machine.outputs[0].rows // machine.timing.tick) - machine.emitted(prime)[0]
    return max(0, zeros + skipped - dropped(machine))


def dropped(machine: Machine) -> int:
    """The frames by which the first output always falls short of its input, for lack of padding."""
    rows, tick = machine.outputs[0].rows, machine.timing.tick
    shortfall = length.every_value(TIME * rows // tick - machine.output_lengths[0])
    return max(0, int(shortfall.min()))
