"""How large a model may be. Each limit is checked before any work that grows with it."""

import math
from collections.abc import Iterator

from tickwise.errors import Unsupported
from tickwise.ir import Graph, Length, Node, Size, Window, length
from tickwise.ir.length import Floor, Max
from tickwise.stream.machine import Machine
from tickwise.stream.timing import smallest_tick

MOST_NODES = 100_000
MOST_AXES = 24
MOST_PERIOD = 1 << 20  # units of T after which every stride is back in phase
MOST_FRAMES = 1 << 24  # of a window, a pad or a delay, and of one tensor in a tick
MOST_BYTES = 4 << 30  # of a stream's state, and of one tensor in a tick
MOST_NESTING = 60  # of floors and maxima in a length, and of a result's structure
MOST_TERMS = 1000  # of a length
MOST_STREAMS = 1 << 22  # open at once in a pool
MOST_THREADS = 1024
_SHORTER = "use shorter windows, or a smaller `max_length`"
_SIMPLER = "pad the input once, to a multiple of the total stride"


def _at_most(found: int, most: int, what: str, fix: str, node: Node | None = None) -> None:
    if found > most:
        place = "the model" if node is None else ascii(node.source[:80])[1:-1]
        raise Unsupported(f"{place} needs {found:,} {what}; the limit is {most:,}. Fix: {fix}.")


def _parts(size: Size | None, depth: int = 0) -> Iterator[Length]:
    """A length and those within it, innermost first."""
    if isinstance(size, Length):
        _at_most(depth, MOST_NESTING, "levels of nesting in a length", _SIMPLER)
        for atom, _ in size.terms:
            match atom:
                case Floor(numerator):
                    yield from _parts(numerator, depth + 1)
                case Max(faster, slower):
                    yield from (*_parts(faster, depth + 1), *_parts(slower, depth + 1))
        yield size


class _Lengths:
    """Questions about lengths are settled over their joint period, so that must stay short."""

    def __init__(self) -> None:
        self.period = 1
        self.seen: set[Size | None] = set()

    def check(self, size: Size | None, node: Node | None) -> None:
        if size in self.seen:
            return
        self.seen.add(size)
        parts = list(_parts(size))
        terms = sum(len(part.terms) for part in parts)
        _at_most(terms, MOST_TERMS, "terms in a length", _SIMPLER, node)
        for part in parts:
            for atom, _ in part.terms:
                if isinstance(atom, Max) and atom.faster.rate < length.rate(atom.slower):
                    raise Unsupported("the model has a length whose terms are out of order")
            self.period = math.lcm(self.period, part.period)
            fix = "use strides with a smaller common multiple"
            _at_most(self.period, MOST_PERIOD, "input frames per tick", fix, node)
            frames = max(part.settled, abs(length.value_at(part, 0)), math.ceil(abs(part.rate)))
            _at_most(frames, MOST_FRAMES, "frames of padding or cropping", "use less", node)


def check_graph(graph: Graph) -> None:
    nodes, lengths = list(graph.walk()), _Lengths()
    _at_most(len(nodes), MOST_NODES, "primitive ops", "compile it in parts, and chain the streams")
    for node in (None, *nodes):
        for x in (*graph.inputs, *graph.outputs) if node is None else (*node.inputs, *node.outputs):
            _at_most(len(x.frame), MOST_AXES, "axes", "merge some", node)
            frame_bytes = x.frame_size * x.dtype.itemsize
            _at_most(frame_bytes, MOST_BYTES, "bytes for a frame", _SHORTER, node)
            lengths.check(x.frames, node)
        for window in () if node is None else node.op.attributes.values():
            if isinstance(window, Window):
                reach = max(window.span, window.stride, window.dilation, abs(window.start))
                _at_most(reach, MOST_FRAMES, "frames in a window", _SHORTER, node)
    tick = smallest_tick(graph)
    for node in nodes:
        for y in node.outputs:
            rows = int(length.rate(y.frames or 0) * tick)
            _at_most(rows, MOST_FRAMES, "frames per tick", "use smaller strides", node)
            nbytes = rows * y.frame_size * y.dtype.itemsize
            _at_most(nbytes, MOST_BYTES, "bytes per tick", "use smaller strides", node)


def check_machine(machine: Machine) -> None:
    delay = max(map(abs, machine.timing.delays.values()))
    _at_most(delay, MOST_FRAMES, "frames of delay", "use less look-ahead")
    histories = (x for history in machine.histories for x in (history.past, history.new))
    held = [*machine.variables, *machine.inputs, *histories]
    _at_most(sum(x.nbytes for x in held), MOST_BYTES, "bytes of state per stream", _SHORTER)
    sizes = {x.frames for x in machine.timing.delays}
    largest = max(abs(length.value_at(p, machine.no_end)) for size in sizes for p in _parts(size))
    _at_most(largest.bit_length(), 62, "bits to count its frames", "use smaller strides")
