"""Random numbers that depend on a stream's seed and their place alone, not on its chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.ir import FLOAT, INDEX, Graph, Length, Size, Tensor, constant
from tickwise.ops import primitives
from tickwise.ops.array import Array, Operand, from_order, static
from tickwise.ops.broadcast import two_time_axes
from tickwise.ops.builder import current
from tickwise.ops.composites.elementwise import pointwise as p
from tickwise.ops.composites.indexing.gather import positions
from tickwise.ops.composites.indexing.shapes import select, stack
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.noise import Draw
from tickwise.ops.primitives.time import Repeat
from tickwise.ops.primitives.views import Contiguous
from tickwise.ops.table import aten

_MOST_DRAWS = 1 << 16  # in one model

# What `check` puts in place of every number drawn, both in the stream and offline.
FROZEN_UNIFORM = 0.375
FROZEN_NORMAL = math.sqrt(-2 * math.log(1 - FROZEN_UNIFORM)) * math.cos(math.tau * FROZEN_UNIFORM)


def _drawn(count: int, place: Operand, dtype: np.dtype[Any]) -> Tensor:
    builder = current()
    builder.draws += 1
    if builder.draws >= _MOST_DRAWS:
        raise unsupported("draws noise too often", "draw it for all layers at once")
    seed = from_order(builder.seed, None)
    if (rounds := builder.rounds) is not None:
        with rounds.left():
            seeds = new_seeds(rounds.frames)
        seed = rounds.item(seeds)
    word = p.cast(place, INDEX) * _MOST_DRAWS + builder.draws
    key = stack([seed.with_rank(word.rank), word], -1).in_order()
    return primitives.framewise(Draw(), [key], [count], dtype)


def new_seeds(frames: Any = None) -> Array:
    """For a part that draws noise of its own: one seed, or one for each frame."""
    place = np.zeros((), INDEX) if frames is None else positions(frames)
    halves = from_order(_drawn(2, place, INDEX), None if frames is None else 0)
    seeds: Array = select(halves, -1, 0) * 2**31 + select(halves, -1, 1)
    return seeds


def uniform(shape: Sequence[Size]) -> Array:
    timed = [axis for axis, size in enumerate(shape) if isinstance(size, Length)]
    if len(timed) > 1:
        raise two_time_axes()
    frame = static([size for axis, size in enumerate(shape) if axis not in timed])
    place = positions(shape[timed[0]]) if timed else np.zeros((), INDEX)  # type: ignore[arg-type]
    drawn = primitives.reshape(_drawn(math.prod(frame), place, FLOAT), frame)
    return from_order(drawn, timed[0] if timed else None)


def normal(shape: Sequence[Size]) -> Array:
    """By the Box-Muller transform."""
    radius = p.sqrt(p.log(1 - uniform(shape)) * -2)
    y: Array = radius * p.cos(uniform(shape) * math.tau)
    return y


def frozen(graph: Graph) -> Graph:
    """With `FROZEN_UNIFORM` for every float that it draws."""
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Draw) and (y := node.output).dtype == FLOAT:
            value = constant(np.full(y.frame, FROZEN_UNIFORM, FLOAT))
            node = replace(node, op=Contiguous() if y.frames is None else Repeat(), inputs=(value,))
        elif isinstance(node.op, Scan):
            node = replace(node, op=replace(node.op, body=frozen(node.op.body)))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)).pruned()


def _shape(*operands: Any) -> list[Size]:
    shapes = [getattr(x, "shape", ()) for x in operands]
    rank = max(map(len, shapes))
    sizes = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return [next((size for size in axis if size != 1), 1) for axis in sizes]


def _real(draw: Callable[[Sequence[Size]], Array]) -> Callable[..., Array]:
    def lowering(like: Any, dtype: Any) -> Array:
        if getattr(dtype, "is_complex", False):
            raise unsupported("draws complex noise", "draw its two parts one by one")
        return draw(getattr(like, "shape", like))

    return lowering


def _normal(like: Any, mean: Any, std: Any, size: Any) -> Array:
    shape = size or _shape(like, mean, std)
    y: Array = normal(shape) * (1.0 if std is None else std) + (mean if mean is not None else 0.0)
    return y


def _bernoulli(x: Array, chance: Any = None) -> Array:
    y: Array = uniform(x.shape) < (x if chance is None else chance)
    return y


aten("rand", "rand_like", takes="size|self dtype")(_real(uniform))
aten("randn", "randn_like", takes="size|self dtype")(_real(normal))
aten("normal", "normal_functional", takes="self? mean std size?", ignores="dtype")(
    lambda like, mean, std, size=None: _normal(like, mean, std, size)
)
aten("uniform", takes="self from to")(lambda x, low, high: uniform(x.shape) * (high - low) + low)
aten("bernoulli", takes="self p?")(_bernoulli)
