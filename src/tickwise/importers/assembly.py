"""What every importer does around its walk: inputs, blockers, outputs and the finished model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tickwise.errors import Blocker, Refusal, not_streamable, refuse, unsupported
from tickwise.importers.example import Example
from tickwise.ir import TIME, Length, Size, Tensor
from tickwise.ir.model import Model, Port
from tickwise.ops.array import Array, from_order, lift
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import Builder
from tickwise.ops.composites.attention.masks import PairMask
from tickwise.ops.composites.attention.scores import Scores
from tickwise.ops.composites.elementwise.complex import complex_port, is_complex
from tickwise.ops.composites.indexing.sequences import Joined
from tickwise.ops.composites.spectral.convolution import Spectrum, over_all_time


class Unknown:
    """The result of a node that is already reported, where not even its shape makes sense."""


def stand_in(sizes: Sequence[Size], dtype: np.dtype[Any]) -> Array | Unknown:
    """A value of the right shape, so that the nodes after a blocker are still judged."""
    timed = [axis for axis, size in enumerate(sizes) if isinstance(size, Length)]
    frame = tuple(size for size in sizes if isinstance(size, int))
    if len(timed) > 1 or 0 in frame:
        return Unknown()
    tensor = Tensor(sizes[timed[0]] if timed else None, frame, dtype)
    return from_order(tensor, timed[0] if timed else None)


def unexpected(op: object, cause: Exception) -> Refusal:
    return unsupported(
        f"uses {op} in a form that tickwise cannot lower: {cause!r}",
        "write this step another way, and please report it",
    )


def _no_time(reason: str) -> Refusal:
    return not_streamable(reason, "return only tensors that have a frame for each point in time")


@dataclass
class Assembly:
    """A model under construction. Its methods need `builder` to be active."""

    name: str
    builder: Builder
    blockers: list[Blocker] = field(default_factory=list)
    _inputs: list[tuple[str, Tensor, int | None]] = field(default_factory=list)
    _outputs: list[tuple[str, Tensor, int | None]] = field(default_factory=list)

    def add_inputs(
        self, names: Sequence[str], example: Example, dtype_of: Callable[[Any], np.dtype[Any]]
    ) -> list[Array]:
        self.builder.source = "input"
        rates = iter(example.rates)
        for name, x, axis in zip(names, example.tensors, example.time_axes, strict=True):
            try:
                dtype = dtype_of(x.dtype)
            except Refusal as refusal:
                raise refuse([Blocker(self.name, f"input {name}", refusal)]) from None
            frame = tuple(size for index, size in enumerate(x.shape) if index != axis)
            tensor = Tensor(None if axis is None else TIME * next(rates), frame, dtype)
            self._inputs.append((name, tensor, axis))
        return [from_order(tensor, axis) for _, tensor, axis in self._inputs]

    @property
    def inputs(self) -> list[Tensor]:
        return [x for _, x, _ in self._inputs]

    def add_output(self, y: Any, name: str = "") -> None:
        """Raises the refusal of a value that cannot be an output."""
        self.builder.source = "output"
        if isinstance(y, Scores | PairMask):
            raise two_time_axes()
        if isinstance(y, Joined):
            raise y.refusal
        if isinstance(y, Spectrum):
            raise over_all_time()
        if is_complex(y):
            raise complex_port()
        is_one_block = all(x.frames is None for x in self.inputs)
        y = lift(y) if is_one_block and isinstance(y, np.ndarray) else y
        if isinstance(y, Array) and (
            is_one_block or (y.time_axis is not None and y.frames.rate > 0)
        ):
            name = name or f"output {len(self._outputs)}"
            self._outputs.append((name, y.in_order(), y.time_axis))
        elif not self.blockers:
            raise _no_time("gives an output that has no time axis")

    def model(self, pack: Any) -> Model:
        """Raises one error for all the blockers, if there are any."""
        if self.blockers:
            raise refuse(self.blockers)
        if not self._outputs:
            raise refuse([Blocker(self.name, "its result", _no_time("returns no tensor"))])
        builder, ranges = self.builder, self.builder.index_ranges
        graph = builder.graph(self.inputs, [y for _, y, _ in self._outputs])
        if builder.seed in graph.readers():
            graph = replace(graph, inputs=(*graph.inputs, builder.seed))
        return Model(
            graph,
            tuple(Port(n, x.frame, x.dtype, axis, ranges.get(x)) for n, x, axis in self._inputs),
            tuple(Port(n, y.frame, y.dtype, axis) for n, y, axis in self._outputs),
            tuple(builder.requirements.values()),
            builder.limit,
            builder.remembers_all,
            pack,
        )
