"""Models that take one block of a fixed length, and are called again for each hop."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from tickwise.errors import BadInput
from tickwise.importers.assembly import Assembly
from tickwise.importers.example import Example, TimeDims
from tickwise.importers.overlap import Overlap, Shared
from tickwise.ir import TIME, Graph, Tensor, constant
from tickwise.ir.model import Model
from tickwise.ops import primitives
from tickwise.ops.array import from_order
from tickwise.ops.builder import Builder, current
from tickwise.ops.composites import noise
from tickwise.ops.composites.staging import Stages

_Example = TypeVar("_Example", bound=Example)
_CHECKED_HOPS = 6


@dataclass(frozen=True)
class Blocks:
    """These options of `tw.compile`, which has checked `hop`."""

    hop: int | None
    state: Mapping[Any, Any]
    out_time_dim: int | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self | None:
        hop, state, dim = map(options.get, ("hop", "state", "out_time_dim"))
        if hop is None and state is None:
            if dim is not None:
                raise BadInput("`out_time_dim` is for a model that takes blocks; pass `hop` too")
            return None
        if not isinstance(state, Mapping | None):
            raise BadInput(f"state: expected a dict from inputs to outputs, got {state!r}")
        if not isinstance(dim, numbers.Integral | None):
            raise BadInput(f"out_time_dim: expected an axis, got {dim!r}")
        hop, dim = (None if each is None else int(each) for each in (hop, dim))
        return cls(hop, state or {}, dim)

    def time_dims(self, time_dim: TimeDims, example: Any, names: Sequence[str]) -> TimeDims:
        """One axis for all inputs leaves out the state, and single numbers."""
        given = example if isinstance(example, tuple | list) else (example,)
        if isinstance(time_dim, Sequence):
            return time_dim
        kept = _positions(self.state, names, len(given), "input")
        is_fixed = [at in kept or getattr(x, "ndim", 1) == 0 for at, x in enumerate(given)]
        return [None if each else time_dim for each in is_fixed]

    def calls(self, example: Example, inputs: Sequence[str], outputs: Sequence[str]) -> "Calls":
        """A module's inputs and outputs have no names, so each is an empty string."""
        sources = _positions(self.state.values(), outputs, len(outputs), "output")
        fed = dict(zip(_positions(self.state, inputs, len(inputs), "input"), sources, strict=True))
        if len(fed) < len(self.state):
            raise BadInput("state: it names an input twice")
        if timed := [inputs[at] or at for at in fed if example.time_axes[at] is not None]:
            raise BadInput(f"state: the time_dim of input {timed[0]!r} must be None")
        if len(set(sources)) == len(outputs):
            raise BadInput("state: it takes every output, so a stream would return nothing")
        hop, rest = divmod(self.hop or example.total * example.rates[0], example.rates[0])
        if rest:
            raise BadInput(
                f"hop: expected a multiple of {example.rates[0]}, so that every input moves on by "
                f"whole frames, got {self.hop}"
            )
        return Calls(example, hop, fed, self.out_time_dim)


def _positions(keys: Any, names: Sequence[str], count: int, kind: str) -> list[int]:
    found = []
    for key in keys:
        if isinstance(key, numbers.Integral) and -count <= int(key) < count:
            found.append(int(key) % count)
        elif isinstance(key, str) and key and key in names:
            found.append(names.index(key))
        else:
            known = [*names] if any(names) else f"numbered 0 to {count - 1}"
            raise BadInput(f"state: there is no {kind} {key!r}; the {kind}s are {known}")
    return found


def _scanned(
    body: Graph, sequences: list[Tensor], firsts: list[Tensor], captured: list[Tensor]
) -> list[Tensor]:
    """One scan, unless a cache that the body only shifts can be a history."""
    items, carries = body.inputs[: len(sequences)], body.inputs[len(sequences) :][: len(firsts)]
    outer = dict(zip(body.inputs[len(items) + len(carries) :], captured, strict=True))
    nodes = body.substituted(outer).nodes
    outputs = [outer.get(y, y) for y in body.outputs]
    pairs = (items, sequences), (carries, firsts), (carries, outputs[: len(carries)])
    stages = Stages(nodes, *(dict(zip(*pair, strict=True)) for pair in pairs))
    if not stages.rings:
        return primitives.scan(body, sequences, firsts, captured, axis=0)
    current().nodes += [node for node in nodes if node.outputs[0] not in stages.varying]
    return stages.results(outputs[len(carries) :])


def one_block(example: _Example) -> _Example:
    """For importing a single call, in which no axis is time."""
    return dataclasses.replace(example, time_axes=(None,) * len(example.tensors))


@dataclass(frozen=True)
class Calls:
    """How a stream calls the model."""

    example: Example  # of one call
    hop: int  # in units of T
    fed: Mapping[int, int]  # the inputs that are state, each with the output that feeds it
    out_time_dim: int | None

    @property
    def given(self) -> list[int]:
        """The inputs that a stream takes."""
        return [at for at in range(len(self.example.tensors)) if at not in self.fed]

    def stream_example(self) -> Any:
        own = self.example
        tensors, axes = (tuple(x[at] for at in self.given) for x in (own.tensors, own.time_axes))
        short = dataclasses.replace(own, tensors=tensors, time_axes=axes)
        return short.resized(own.total + _CHECKED_HOPS * self.hop)

    def offline(
        self, call: Callable[[list[Any]], Sequence[Any]], inputs: Sequence[Any], library: Any
    ) -> list[Any]:
        """What a stream has to return. `library` is NumPy or torch."""
        own, values = self.example, list(self.example.tensors)
        whole = dict(zip(self.given, inputs, strict=True))
        timed = [(at, axis) for at, axis in enumerate(own.time_axes) if axis is not None]
        total = whole[timed[0][0]].shape[timed[0][1]] // own.rates[0]
        values, results = [whole.get(at, x) for at, x in enumerate(values)], []
        for start in range(0, total - own.total + 1, self.hop):
            for (at, axis), rate in zip(timed, own.rates, strict=True):
                block = slice(start * rate, (start + own.total) * rate)
                values[at] = whole[at][(slice(None),) * axis + (block,)]
            outputs = call(values)
            values = [outputs[self.fed[at]] if at in self.fed else x for at, x in enumerate(values)]
            results.append([y for at, y in enumerate(outputs) if at not in self.fed.values()])
        if not results:
            raise ValueError("the input is shorter than one block")
        join = library.stack if self.out_time_dim is None else library.concatenate
        return [join(each, self.out_time_dim or 0) for each in zip(*results, strict=True)]

    def streamed(self, name: str, block: Model, starts: Mapping[int, np.ndarray]) -> Model:
        """The model of one call, as a scan over the blocks. `starts` has the first state."""
        self._check_state(block)
        own, graph, ports = self.example, block.graph, block.inputs
        kept = [at for at in range(len(block.outputs)) if at not in self.fed.values()]
        timed = [at for at in self.given if own.time_axes[at] is not None]
        fixed = [at for at in self.given if at not in timed]
        shapes = [
            np.broadcast_to(np.zeros((), ports[at].dtype), ports[at].frame) for at in self.given
        ]
        example = Example(tuple(shapes), tuple(own.time_axes[at] for at in self.given))
        with Builder().active() as builder:
            assembly = Assembly(name, builder)
            added = assembly.add_inputs([ports[at].name for at in self.given], example, np.dtype)
            arrays, builder.source = dict(zip(self.given, added, strict=True)), name
            for at, x in zip(self.given, assembly.inputs, strict=True):
                if (valid := ports[at].index_range) is not None:
                    builder.index_ranges[x] = valid
            count = (TIME - own.total) // self.hop + 1
            builder.require(count - 1, "one whole block", too_short=True)
            pairs = zip(timed, own.rates, strict=True)
            streams = {graph.inputs[at]: Shared(arrays[at], self.hop * rate) for at, rate in pairs}
            rest, shared = Overlap(own.total, self.hop).cut(graph, streams)
            builder.source = name
            sequences = [each.blocks(x.frame[each.axis], count) for x, each in shared.items()]
            items = [*shared]
            if not shared.keys() & streams.keys():  # a call waits for its last frame, read or not
                last = streams[graph.inputs[timed[0]]].blocks(
                    1, count, own.total * own.rates[0] - 1
                )
                sequences.append(last)
                items.append(Tensor(None, last.frame, last.dtype))
            if block.draws_noise:
                sequences.append(noise.new_seeds(count).in_order())
                items.append(graph.inputs[-1])
            body = Graph(
                (*items, *(graph.inputs[at] for at in (*self.fed, *fixed))),
                rest.nodes,
                tuple(graph.outputs[at] for at in (*self.fed.values(), *kept)),
            )
            firsts = [constant(np.array(starts[at], ports[at].dtype)) for at in self.fed]
            captured = [arrays[at].in_order() for at in fixed]
            results = _scanned(body, sequences, firsts, captured)
            for at, result in zip(kept, results, strict=True):
                y, port = from_order(result, 0), block.outputs[at]
                if (dim := self.out_time_dim) is not None:
                    if not -len(port.frame) <= dim < len(port.frame):
                        raise BadInput(
                            f"out_time_dim={dim} is no axis of `{port.name}`, whose shape is "
                            f"{list(port.frame)}"
                        )
                    dim %= len(port.frame)
                    y = y.move(0, dim).merge(dim, dim + 1)
                assembly.add_output(y, port.name)
            return assembly.model(block.pack)

    def _check_state(self, block: Model) -> None:
        for x, y in ((block.inputs[a], block.outputs[b]) for a, b in self.fed.items()):
            if (x.frame, x.dtype) != (y.frame, y.dtype):
                raise BadInput(
                    f"state: `{y.name}` is {y.dtype}{list(y.frame)}, so it cannot be the next "
                    f"`{x.name}`, which is {x.dtype}{list(x.frame)}. Fix: pair each input with the "
                    "output that replaces it, and give a cache that grows its full size."
                )
