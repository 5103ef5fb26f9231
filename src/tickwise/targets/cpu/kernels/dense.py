"""Products with constant weights: convolutions and linear layers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

from tickwise.ir import FLOAT, Node
from tickwise.ir.storage import FLOAT32, Storage
from tickwise.ops.primitives.products import Dense
from tickwise.plan.kernel import Split
from tickwise.plan.packing import Panels
from tickwise.plan.places import Buffer, Place, Space, runs
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu import tails
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.kernels import tiles
from tickwise.targets.cpu.syntax import Expr, Number, initialiser
from tickwise.targets.cpu.writer import Writer

_PREFETCHED_BYTES = 512
_FAR_BYTES = 256 << 10  # weights of this size seldom stay in a core's own cache


def _node(call: Call) -> tuple[Node, int]:
    """And its groups."""
    assert call.head is not None and isinstance(call.head.op, Dense)
    return call.head, call.head.op.groups


def _summed_axes(call: Call) -> range:
    return range(len(call.result.shape) - 1, len(call.operands[0].shape))


def _inner_axes(call: Call) -> tuple[int, ...]:
    """The innermost summed axes, which a tile walks without computing addresses."""
    x = call.operands[0]
    found = runs([x], _summed_axes(call))
    if not found or x.wraps(found[-1][-1]):
        return ()
    return found[-1] if _node(call)[1] == 1 else (len(x.shape) - 1,)


@dataclass(frozen=True)
class DenseTiles(CpuKernel):
    """Broadcasts each input, and adds it into a tile of registers whose lanes are outputs."""

    product: tiles.Product
    tile: tiles.Tile
    panels: Panels
    tap_axes: tuple[int, ...]
    stride: int  # between the inputs of one tap
    columns_outside: bool  # the outer loop walks the larger operand, so that the other stays cached
    prefetch_bytes: int
    name, header, operand_names = "dense", "dense.h", ("input", "weights")
    primitive = Dense

    @classmethod
    def misfits(cls, call: Call) -> list[Place]:
        """Gathering the taps first beats computing an address for nearly every input."""
        x, (node, groups) = call.operands[0], _node(call)
        if groups > 1:
            is_scattered = x.wraps(len(x.shape) - 1)
        else:
            is_scattered = x.size(_inner_axes(call)) < min(4, math.prod(node.inputs[1].frame[1:]))
        return [x] if is_scattered or x.literal is not None else []

    @classmethod
    def _storage(cls, call: Call) -> Storage:
        return FLOAT32

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        x, (node, groups), inner = call.operands[0], _node(call), _inner_axes(call)
        _, weight, bias = node.inputs
        tap_axes = tuple(axis for axis in _summed_axes(call) if axis not in inner)
        stride = x.strides[inner[-1]] if inner else 1
        rows, depth = x.size(range(_summed_axes(call)[0])), x.size(inner) // groups
        outputs, taps = weight.frame[0] // groups, x.size(tap_axes)
        product = tiles.Product(rows, x.shape[0] == 1, outputs, taps, depth, stride == 1)
        tile = tiles.choose(target, product)
        width = tile.vectors * target.lanes // tile.fold
        panels = Panels(weight, bias, groups, width, tile.fold, target.lanes, cls._storage(call))
        columns_outside = groups * panels.group_size * 4 > max(target.l1_bytes, rows * depth * 4)
        # Each stream's history is far from the last one's, and seldom in the cache.
        is_far = x.buffer.space is Space.RING and x.buffer.pooled
        ahead = min(depth * 4, _PREFETCHED_BYTES) * is_far
        return cls(product, tile, panels, tap_axes, stride, columns_outside, ahead)

    def cost(self, call: Call, target: Target) -> float:
        return self.panels.groups * tiles.cost(target, self.product, self.tile)

    def packed(self, call: Call, target: Target) -> tuple[Place, ...]:
        panels = self.panels
        size = panels.groups * panels.group_size
        buffer = Buffer(Space.WEIGHTS, FLOAT, size, panels.weight, panels)
        return call.operands[0], Place.dense(buffer, (1, 1, size))

    def split(self, call: Call, target: Target) -> Split | None:
        columns, panels = len(call.result.shape) - 1, self.panels
        if self.columns_outside and call.result.shape[columns] > panels.width:
            return Split(columns, panels.width if panels.groups == 1 else self.product.outputs)
        return Split.longest(call, range(columns))

    def describe(self, call: Call) -> str:
        tile = self.tile
        return f"dense {tile.rows}x{tile.vectors}" + f" folded by {tile.fold}" * (tile.fold > 1)

    def function_name(self, call: Call) -> str:
        return f"dense_{self.product.taps * self.product.depth}_to_{self.product.outputs}"

    def render(self, c: Writer, call: Call) -> None:
        x, row_axes = call.operands[0], range(len(call.result.shape) - 1)
        total, unit = c.count(x, row_axes), x.size(row_axes[1:])
        rows = partial(c.tiles, "row", total, self.tile.rows, unit)
        columns = partial(c.tiles, "column", self.product.outputs, self.panels.width)
        with c.loop("group", self.panels.groups) as group:
            if self.columns_outside:
                pieces = ((down, across) for across in columns() for down in rows())
            else:
                pieces = ((down, across) for down in rows() for across in columns())
            for down, across in pieces:
                self._render_tile(c, call, group, *down, *across)

    def _render_tile(
        self,
        c: Writer,
        call: Call,
        group: Number,
        row: Number,
        height: int,
        column: Number,
        width: int,
    ) -> None:
        x, weights = call.operands
        product, panels, fold = self.product, self.panels, self.tile.fold
        row_axes, vectors = range(len(call.result.shape) - 1), -(-width * fold // c.lanes)
        own, steps = tiles.Tile(height, vectors, fold), product.depth // fold
        chains, unroll = own.chains(steps), own.unroll(steps)
        shape = {"rows": height, "vectors": vectors, "chains": chains, "fold": fold}
        storage = f"TW_{panels.storage.name.upper()}"
        start = (
            column * (panels.panel_size(panels.width) // panels.width) + group * panels.group_size
        )
        c.line(f"const tw_tile tile = {initialiser(**shape, unroll=unroll, storage=storage)};")
        c.line(f"tw_vec sums[{chains * height * vectors}];")
        c.line(f"const char *next = tw_tile_start(tile, sums, {c.address(weights) + start});")
        with c.loop("tap", product.taps, "TW_ROLLED") as tap:

            def source(at: Number) -> Expr:
                within = (group * product.depth, [len(x.shape) - 1])
                return c.address(x, [(at, row_axes), (tap, self.tap_axes), within])

            c.line(f"const float *rows[{height}];")
            with c.unrolled("r", height) as r:
                c.line(f"rows[{r}] = {source(row + r)};")
            if self.prefetch_bytes and height > 1:
                has_next = f"if ({row + 2 * height} <= {c.count(x, row_axes)})"
                with c.block(has_next), c.unrolled("r", height) as r:
                    c.line(f"tw_prefetch({source(row + height + r)}, {self.prefetch_bytes});")
            sizes = f"{product.depth}, {self.stride}"
            c.line(f"{'next = ' * (tap != 0)}tw_tile_add(tile, sums, rows, {sizes}, next);")
        with c.unrolled("r", height) as r, c.unrolled("v", -(-width // c.lanes)) as v:
            at, axis = group * product.outputs + column + v * c.lanes, len(row_axes)
            head = _node(call)[0].output, f"tw_tile_result(tile, sums, {r}, {v})"
            index = [(row + r, row_axes), (at, [axis])]
            tails.on_lanes(c, call.tail, index, axis, c.lanes_in(width, v), head)


class NarrowDenseTiles(DenseTiles):
    """The same tile and the same sums, on weights that lose nothing in fewer bits."""

    name = "dense on narrow weights"

    @classmethod
    def applies(cls, call: Call) -> bool:
        return super().applies(call) and cls._storage(call) is not FLOAT32

    @classmethod
    def _storage(cls, call: Call) -> Storage:
        return _node(call)[0].inputs[1].storage

    def cost(self, call: Call, target: Target) -> float:
        """Widening takes time, and only pays where the tile would wait for memory."""
        waits = self.product.rows <= 2 and self.panels.weight.nbytes >= _FAR_BYTES
        return super().cost(call, target) * (self.panels.storage.bits / 32 if waits else 1.1)

    def describe(self, call: Call) -> str:
        return f"{super().describe(call)} on {self.panels.storage.name}"
