"""Finds the parts that do stream, in a file that cannot stream as a whole."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tickwise.errors import Error
from tickwise.importers.example import Example
from tickwise.importers.onnx.file import is_standard, names_read
from tickwise.importers.onnx.part import Part
from tickwise.importers.onnx.walk import Walk
from tickwise.ir import FLOAT, Length
from tickwise.ops.array import Array

_TRIED_STARTS = 6
_TRIED_RUNS = 3
_TRIAL_FRAMES = 256
_LAYERS = {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}


@dataclass(frozen=True)
class Cut:
    """Arguments with which a part compiles. Empty names mean the file's own."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    shape: tuple[int | None, ...]  # of the first of `inputs`, with None for time
    nodes: int

    def __str__(self) -> str:
        chosen = (("inputs", self.inputs), ("outputs", self.outputs))
        options = ", ".join(f"{option}={list(names)}" for option, names in chosen if names)
        sizes = ", ".join("T" if size is None else str(size) for size in self.shape)
        fed = f", on an input of shape [{sizes}]" * bool(self.inputs)
        return f"{options} ({self.nodes} node{'s' * (self.nodes != 1)}{fed})"


def _gates(walk: Walk) -> list[str]:
    """The tensors through which all the streamed data passes on its way out, in order."""
    part, slots = walk.part, walk.slots
    pairs = zip(part.inputs, walk.example.time_axes, strict=True)
    names = [name for name, axis in pairs if axis is not None]
    passed = {name: 1 << bit for bit, name in enumerate(names)}  # each a set of `names`, as bits
    for node in part.nodes:
        routes = [passed[name] for name in names_read(node) if name in passed]
        for name in node.output:
            if routes and name and slots[name].reads_data:
                passed[name] = _shared(routes) | 1 << len(names)
                names.append(name)
    common = _shared([passed[name] for name in walk.outputs if name in passed] or [0])
    return [name for bit, name in enumerate(names) if common >> bit & 1]


def _shared(routes: Sequence[int]) -> int:
    common = routes[0]
    for route in routes:
        common &= route
    return common


def _has_layers(part: Part) -> bool:
    """Whether it is worth streaming by itself."""
    return any(node.op_type in _LAYERS or not is_standard(node.domain) for node in part.nodes)


def _streams(walk: Walk, name: str) -> bool:
    slot = walk.slots[name]
    y = slot.value
    return not slot.blockers and isinstance(y, Array) and y.time_axis is not None


def _guesses(walk: Walk, name: str) -> Iterator[tuple[np.ndarray, int]]:
    """Examples that may suit a tensor, each with its time axis."""
    y, declared = walk.slots[name].value, walk.part.declared(name)
    if isinstance(y, Array) and y.time_axis is not None:
        shape: Sequence[int | None] = [None if isinstance(n, Length) else n for n in y.shape]
        dtype = y.dtype
    else:
        shape, dtype = declared.shape or (), declared.dtype or FLOAT
    for axis in reversed([axis for axis, size in enumerate(shape) if size is None]):
        sizes = [_TRIAL_FRAMES if index == axis else n or 1 for index, n in enumerate(shape)]
        if np.prod(sizes, dtype=float) < 2**40:
            yield np.broadcast_to(np.zeros((), dtype), sizes), axis


def _tried(walk: Walk, start: str, outputs: Sequence[str]) -> Cut | None:
    """The cut, if it lowers. Inputs that are fixed for a stream stay if it needs them."""
    part, example, builder = walk.part, walk.example, walk.assembly.builder
    triples = zip(part.inputs, example.tensors, example.time_axes, strict=True)
    fixed = {name: x for name, x, axis in triples if axis is None}
    try:
        trial = Part.of(part.file, [start, *fixed], outputs)
        read = {name for node in trial.nodes for name in names_read(node)}
        fixed = {name: x for name, x in fixed.items() if name in read}
        trial = Part.of(part.file, [start, *fixed], outputs)
    except Error:
        return None
    for x, axis in _guesses(walk, start) if _has_layers(trial) else ():
        try:
            given = Example((x, *fixed.values()), (axis, *[None] * len(fixed)))
            Walk(trial, given, builder.max_total).model()
        except Error:
            continue
        shape = tuple(None if index == axis else size for index, size in enumerate(x.shape))
        own = () if tuple(outputs) == tuple(walk.outputs) and not part.chose_outputs else outputs
        return Cut(trial.inputs, tuple(own), shape, len(trial.nodes))
    return None


def possible_cuts(walk: Walk) -> list[Cut]:
    """The start of the graph, and the longest stretches after a blocker that were seen to lower."""
    part, slots, gates = walk.part, walk.slots, _gates(walk)
    position = {name: index for index, node in enumerate(part.nodes) for name in node.output}
    cuts = []
    early = [name for name in walk.outputs if _streams(walk, name)]
    early = early or [name for name in gates if name in position and _streams(walk, name)][-1:]
    if early:
        inputs = None if set(part.file.inputs).issuperset(part.inputs) else part.inputs
        with contextlib.suppress(Error):
            if _has_layers(head := Part.of(part.file, inputs, early)):
                cuts.append(Cut((), tuple(early), (), len(head.nodes)))

    blocked = [name for name in gates if slots[name].blockers and not slots[name].pending]
    runs = [list(run) for _, run in itertools.groupby(blocked, lambda n: len(slots[n].blockers))]
    everything = len(walk.assembly.blockers)
    stretches = [
        (run, walk.outputs if len(slots[run[0]].blockers) >= everything else run[-1:])
        for run in runs
    ]
    stretches.sort(key=lambda s: position[s[0][0]] - max(position.get(y, 0) for y in s[1]))
    for run, outputs in stretches[:_TRIED_RUNS]:
        starts = [name for name in run if name not in outputs and any(_guesses(walk, name))]
        trials = (_tried(walk, start, outputs) for start in starts[:_TRIED_STARTS])
        cuts += itertools.islice(filter(None, trials), 1)
    return sorted(cuts, key=lambda cut: -cut.nodes)
