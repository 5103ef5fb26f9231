"""Recurrences along time or along a static axis: RNN, GRU, LSTM and running totals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tickwise.errors import NotStreamable, Refusal, not_streamable
from tickwise.ir import INDEX, Tensor, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, from_order, known_value, lift, wrap
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.elementwise.activations import clamp, in_train_mode, logaddexp
from tickwise.ops.composites.indexing.shapes import cat, chunk, select, stack
from tickwise.ops.composites.products.linear import linear
from tickwise.ops.composites.sliding.windows import repeated_value
from tickwise.ops.table import aten

Cell = Callable[..., Sequence[Array]]


class FinalState(Refusal):
    """What a recurrence over time holds after the last frame."""

    def __init__(self) -> None:
        super().__init__(
            NotStreamable,
            "returns its final state, which is only known at the end",
            "use its output sequence alone, as in `y, _ = rnn(x)`",
        )


def scan(cell: Cell, x: Array, initial: Sequence[Operand], reverse: bool = False) -> list[Array]:
    """Run `cell(item, *carries) -> carries` along axis 0 of `x[steps, batch, features]`.

    Each initial carry is `[batch, width]`. Returns every carry at every step.
    """
    over_time = x.time_axis == 0
    x = x.isolated(0) if over_time else x
    if x.time_axis == 2:
        raise not_streamable("takes all time as its features", "put time on the sequence axis")
    batch = [axis for axis in x.axes[1] if axis]
    sizes = [size for size in x.factors(1) if isinstance(size, int)]
    steps = [] if over_time else [x.axes[0]]
    sequence = x.arrange([*steps, *([axis] for axis in batch), x.axes[2]])
    carries = [_initial_tensor(lift(value), x, sizes) for value in initial]
    if over_time and any(carry.frames is not None for carry in carries):
        raise not_streamable("starts from a state that depends on all time", "use a fixed input")

    with current().for_body().active() as builder:
        item = Tensor(None, sequence.frame[len(steps) :], sequence.dtype)
        inputs = [item, *(Tensor(None, carry.frame, carry.dtype) for carry in carries)]
        results = cell(*(from_order(tensor, None) for tensor in inputs))
        body = builder.graph(inputs, 2 * [result.in_order() for result in results])

    numbers = iter(range(len(steps) + 1, len(sequence.frame)))
    batch_axes = [next(numbers) if axis else 0 for axis in x.axes[1]]
    axes = [[len(steps)], batch_axes, [len(sequence.frame)]]
    outputs = primitives.scan(body, [sequence], carries, axis=len(steps), reverse=reverse)
    return [wrap(y, axes) for y in outputs]


def _initial_tensor(value: Array, x: Array, sizes: Sequence[int]) -> Tensor:
    width = value.static_size(1, "carries a state")
    if (scalar := repeated_value(value)) is not None:
        return constant(np.full((*sizes, width), scalar, value.dtype))
    return value.split(0, *(n if isinstance(n, int) else -1 for n in x.factors(1))).in_order()


def along_one_axis(x: Array, dim: int, run: Callable[[Array], Array]) -> Array:
    """Applies a function of `[steps, batch, features]`, which treats all features alike."""
    moved = x.move(dim, 0)
    if moved.time_axis:  # time joins the batch
        moved = moved.move(moved.time_axis, 1)
        flat = moved.unsqueeze(2).merge(2, -1)
    else:
        flat = moved.unsqueeze(1).merge(1, -1).unsqueeze(1)
    y = run(flat).reshape(moved.shape)
    if x.time_axis is not None and x.time_axis != x.axis(dim):
        y = y.move(1, x.move(dim, 0).time_axis or 0)
    return y.move(0, dim)


def _running(x: Array, dim: int, start: np.ndarray, combine: Callable[..., Array]) -> Array:
    def cell(item: Array, carry: Array) -> list[Array]:
        return [combine(carry, p.cast(item, start.dtype))]

    def run(flat: Array) -> Array:
        initial = np.broadcast_to(start, (1, flat.static_size(2, "accumulates")))
        return p.cast(scan(cell, flat, [initial])[0], x.dtype)

    return along_one_axis(x, dim, run) if x.rank else x


def _accumulate(x: Array, dim: int, start: int, combine: Callable[..., Array]) -> Array:
    # PyTorch accumulates floats in float64 too.
    x = x if x.dtype.kind == "f" else p.cast(x, INDEX)
    return _running(x, dim, np.array(start, float if x.dtype.kind == "f" else INDEX), combine)


def _extreme(x: Array, dim: int, start: float, combine: Callable[..., Array]) -> list[Array]:
    if x.dtype.kind != "f":
        x, limits = p.cast(x, INDEX), np.iinfo(INDEX)
        start = limits.min if start < 0 else limits.max
    return [_running(x, dim, np.array(start, x.dtype), combine)]


aten("cumsum", takes="self dim", casts=True)(lambda x, dim: _accumulate(x, dim, 0, p.add))
aten("cumprod", takes="self dim", casts=True)(lambda x, dim: _accumulate(x, dim, 1, p.mul))
aten("logcumsumexp", takes="self dim")(
    lambda x, dim: _running(x, dim, np.array(-np.inf), logaddexp)
)
aten("cummax", takes="self dim")(lambda x, dim: _extreme(x, dim, -np.inf, p.maximum))
aten("cummin", takes="self dim")(lambda x, dim: _extreme(x, dim, np.inf, p.minimum))


@aten("prod", takes="self dim? keepdim?", casts=True)
def prod(x: Array, dim: int | None = None, keep: bool = False) -> Array:
    if dim is None or not x.rank:
        return prod(x.merge(0, -1), 0)
    x.static_size(dim, "multiplies")
    y = select(_accumulate(x, dim, 1, p.mul), dim, -1)
    return y.unsqueeze(dim) if keep else y


def _cell(
    kind: str, weight: np.ndarray, bias: np.ndarray | None, projection: Operand | None
) -> Cell:
    """One step, given the input's share of the gates."""

    def plain(gates: Array, hidden: Array) -> list[Array]:
        total = linear(hidden, weight, bias) + gates
        return [p.tanh(total) if kind == "rnn_tanh" else clamp(total, 0)]

    def gru(gates: Array, hidden: Array) -> list[Array]:
        own, given = chunk(linear(hidden, weight, bias), 3, -1), chunk(gates, 3, -1)
        reset, update = (p.sigmoid(given[gate] + own[gate]) for gate in (0, 1))
        new = p.tanh(given[2] + reset * own[2])
        return [new + update * (hidden - new)]

    def gru_reset_first(gates: Array, hidden: Array) -> list[Array]:
        def own(state: Array, start: int, stop: int) -> Array:
            rows = slice(start * width, stop * width)
            return linear(state, weight[rows], None if bias is None else bias[rows])

        width, given = weight.shape[1], chunk(gates, 3, -1)
        opening = chunk(own(hidden, 0, 2), 2, -1)
        reset, update = (p.sigmoid(given[gate] + opening[gate]) for gate in (0, 1))
        new = p.tanh(given[2] + own(reset * hidden, 2, 3))
        return [new + update * (hidden - new)]

    def lstm(gates: Array, hidden: Array, memory: Array) -> list[Array]:
        admit, keep, new, show = chunk(linear(hidden, weight, bias) + gates, 4, -1)
        memory = p.sigmoid(keep) * memory + p.sigmoid(admit) * p.tanh(new)
        hidden = p.sigmoid(show) * p.tanh(memory)
        return [hidden if projection is None else linear(hidden, projection), memory]

    cells: dict[str, Cell] = {"gru": gru, "gru_reset_first": gru_reset_first, "lstm": lstm}
    return cells.get(kind, plain)


@aten(
    "recurrent",
    takes="kind x initial parameters has_biases layers dropout train bidirectional batch_first",
)
def recurrent(
    kind: str,
    x: Array,
    initial: Sequence[Operand],
    parameters: Sequence[Operand],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Array | Refusal]:
    """The output sequence, then each final state."""
    x = x.move(1, 0) if batch_first else x
    if train and dropout > 0 and layers > 1:
        raise in_train_mode("dropout makes the result random")
    if bidirectional and x.time_axis == 0:
        raise not_streamable("runs backwards over time", "use `bidirectional=False`")
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    finals: list[list[Array]] = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own = [
                known_value(w, "a weight") for w in parameters[index * each : (index + 1) * each]
            ]
            biases = own[2:4] if has_biases else [None, None]
            cell = _cell(kind, own[1], biases[1], own[-1] if each % 2 else None)
            starts = [_layer_state(lift(state), index, x) for state in initial]
            states = scan(cell, linear(x, own[0], biases[0]), starts, reverse=direction == 1)
            outputs.append(states[0])
            if x.time_axis != 0:
                finals.append([select(state, 0, direction - 1) for state in states])
        x = cat(outputs, 2)
    last: list[Array | Refusal] = [stack(states, 0) for states in zip(*finals, strict=True)]
    return [x.move(0, 1) if batch_first else x, *(last or [FinalState()] * len(initial))]


def _layer_state(states: Array, index: int, x: Array) -> Operand:
    if (scalar := repeated_value(states)) is not None:
        return np.full((1, states.static_size(2, "carries a state")), scalar, x.dtype)
    return p.cast(select(states, 0, index), x.dtype)


def _one_step(kind: str, x: Array, state: Any, *parameters: Operand | None) -> Array | list[Array]:
    """As `nn.GRUCell` and its like take it."""
    known = [None if w is None else known_value(w, "a weight") for w in parameters]
    inner, own, inner_bias, own_bias = known
    assert inner is not None and own is not None
    states = map(lift, state if kind == "lstm" else [state])
    results = _cell(kind, own, own_bias, None)(linear(x, inner, inner_bias), *states)
    return [*results] if kind == "lstm" else results[0]


for _kind in ("gru", "lstm", "rnn_tanh", "rnn_relu"):
    aten(f"{_kind}_cell", takes="self hx w_ih w_hh b_ih b_hh")(partial(_one_step, _kind))

_LAYERS = "self hx params has_biases num_layers dropout train bidirectional batch_first"
for _kind in ("gru", "rnn_tanh", "rnn_relu"):
    aten(f"{_kind}.input", takes=_LAYERS)(
        lambda x, h, *rest, kind=_kind: recurrent(kind, x, [h], *rest)
    )
aten("lstm.input", takes=_LAYERS)(partial(recurrent, "lstm"))
