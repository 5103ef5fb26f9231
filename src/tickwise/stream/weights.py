"""Decides the format of each large weight, and has equal ones share their values."""

from collections.abc import Iterator
from dataclasses import replace

from tickwise.ir import FLOAT, Graph, Kind, Tensor
from tickwise.ir.model import Model
from tickwise.ir.storage import FLOAT32, Storage, Values, narrowest, rounded
from tickwise.ops.primitives.products import FOURIER_BASIS, Dense
from tickwise.ops.primitives.tables import Take

_FEWEST_ELEMENTS = 1024  # fewer would save nothing
_FEWEST_PER_SCALE = 8


def stored(model: Model, storage: Storage | None = None) -> Model:
    """With a `storage`, the weights of products are rounded to it. Else no value changes."""
    uses = [*_uses(model.graph)]
    multiplied = {x for x, is_product in uses if is_product}
    replacements: dict[Tensor, Tensor] = {}
    for tied in _equal_ones([*dict.fromkeys(x for x, _ in uses)]):
        values = _narrow(tied[0], storage, not multiplied.isdisjoint(tied))
        replacements |= {x: replace(x, values=values) for x in tied if x.values is not values}
    return replace(model, graph=model.graph.substituted(replacements))


def _uses(graph: Graph) -> Iterator[tuple[Tensor, bool]]:
    """Each weight and table, and whether a product reads it."""
    for node in graph.walk():
        if isinstance(node.op, Dense | Take):
            x = node.inputs[is_product := isinstance(node.op, Dense)]
            is_large = x.frame_size >= _FEWEST_ELEMENTS and len(x.frame) > 1
            if x.kind is Kind.CONSTANT and x.dtype == FLOAT and is_large and x.scalar is None:
                yield x, is_product


def _equal_ones(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    alike: dict[object, list[list[Tensor]]] = {}
    for x in weights:
        groups = alike.setdefault((x.frame, x.storage, x.held.words[-1].tobytes()), [])
        if group := next((g for g in groups if g[0].held.equals(x.held)), None):
            group.append(x)
        else:
            groups.append([x])
    return (group for groups in alike.values() for group in groups)


def _narrow(x: Tensor, storage: Storage | None, is_multiplied: bool) -> Values:
    if x.storage is not FLOAT32:
        return x.held
    weight = x.held.read()
    may_scale = is_multiplied and x.frame_size >= _FEWEST_PER_SCALE * x.frame[0]
    exact = narrowest(weight, may_scale)
    if storage is None or not is_multiplied or x.name == FOURIER_BASIS:
        return exact or x.held
    is_small_enough = exact and exact.storage.dtype.itemsize <= storage.dtype.itemsize
    if is_small_enough or (storage.is_scaled and not may_scale):
        return exact or x.held
    return rounded(weight, storage) or exact or x.held
