"""Chooses the register tile of a matrix product from its shape and the CPU, by a cost model."""

import functools
from dataclasses import dataclass, replace

from tickwise.plan.target import Target

_SUMS_IN_FLIGHT = 8  # two FMA units with a latency of four cycles
_MOST_ROWS = 8  # each needs a general register for its address
_MOST_VECTORS = 8
_UNROLLED_FMAS = 128
_USUAL_STEPS = 4


@dataclass(frozen=True)
class Product:
    rows: int
    exact: bool  # whether `rows` is known; if not, spare rows go one by one
    outputs: int
    taps: int
    depth: int  # inputs per tap
    contiguous: bool
    usual_rows: int  # fewer than `rows`, if the batch has room for longer pushes


@dataclass(frozen=True)
class Tile:
    """See `tw_tile` in dense.h."""

    rows: int
    vectors: int
    fold: int

    def chains(self, steps: int) -> int:
        return max(1, min(_SUMS_IN_FLIGHT // (self.rows * self.vectors), steps // 4))

    def unroll(self, steps: int) -> int:
        chains = self.chains(steps)
        if steps * self.rows * self.vectors <= _UNROLLED_FMAS:
            return steps // chains * chains
        is_large = self.rows * self.vectors > 12
        wanted = 8 if self.vectors == 1 < self.rows else 2 if is_large else 4
        return max(1, min(wanted, steps) // chains) * chains


def _cycles(target: Target, product: Product, tile: Tile, reused: bool) -> float:
    """For one tile: each step takes the slowest of FMAs, loads, latency and the cache."""
    rows, vectors, steps = tile.rows, tile.vectors, product.depth // tile.fold
    nbytes = vectors * target.lanes * 4
    in_l1 = reused and product.taps * steps * nbytes <= target.l1_bytes
    fetch = 0 if in_l1 else nbytes / target.l2_bytes_per_cycle
    busiest = max(
        rows * vectors / 2, (rows + vectors) * target.load_cycles, 4 / tile.chains(steps), fetch
    )
    step = busiest + 0.1 * (rows + vectors) + 0.2 * fetch + 0.3
    additions = max(vectors - 1, tile.fold.bit_length() - 1) if tile.fold > 1 else 0
    return product.taps * (steps * step + rows) + rows * additions * target.shuffle_cycles


def cost(target: Target, product: Product, tile: Tile) -> float:
    panels, rest = divmod(-(-product.outputs * tile.fold // target.lanes), tile.vectors)
    full, spare = divmod(product.rows, tile.rows)
    last = (spare, 1) if product.exact else (1, spare)
    return sum(
        across * down * _cycles(target, product, Tile(rows, vectors, tile.fold), full > 1)
        for vectors, across in ((tile.vectors, panels), (rest, 1))
        for rows, down in ((tile.rows, full), last)
        if rows and vectors
    )


def general_vectors(target: Target) -> int:
    """The width of panels that suit any number of rows."""
    return target.registers // 8


def _weighed(target: Target, product: Product, tile: Tile) -> float:
    """Per row, in a usual step and in a full one. The usual one counts for more."""
    usual = replace(product, rows=product.usual_rows)
    return _USUAL_STEPS * cost(target, usual, tile) / usual.rows + (
        cost(target, product, tile) / product.rows
    )


def choose(target: Target, product: Product, is_general: bool = False) -> Tile:
    def vectors_for(fold: int) -> int:
        return -(-product.outputs * fold // target.lanes)

    shapes = [(vectors, 1) for vectors in range(min(vectors_for(1), _MOST_VECTORS), 0, -1)]
    for fold in (2, 4, 8, 16) if product.contiguous else ():  # a folded tile spans all outputs
        fits = fold <= target.lanes and vectors_for(fold) <= _MOST_VECTORS
        if fits and product.depth % fold == 0:
            shapes.append((vectors_for(fold), fold))
    candidates = [
        Tile(rows, vectors, fold)
        for rows in range(min(product.rows, _MOST_ROWS), 0, -1)
        for vectors, fold in ([(general_vectors(target), 1)] if is_general else shapes)
        # Beside the sums: one broadcast input, the weights if several rows use them, and a spare.
        if rows * vectors + 1 + (vectors if rows > 1 else 0) < target.registers
    ]
    return min(candidates, key=functools.partial(_weighed, target, product))
