"""Products with constant weights: convolutions and linear layers."""

import math
from collections.abc import Callable

import numpy as np

from tickwise.ir import FLOAT, Node
from tickwise.targets.cpu.kernels import tiles
from tickwise.targets.cpu.kernels.pointwise import Tail
from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.writer import Index, Kernel


def _pack(weight: np.ndarray, bias: np.ndarray, lanes: int, fold: int, panel: int) -> np.ndarray:
    """`weight[groups, outputs, depth]` in reading order: per panel its bias, then each input."""
    groups, outputs, depth = weight.shape
    parts = []
    for start in range(0, outputs, panel):
        width = min(panel, outputs - start)
        padded = -(-width * fold // lanes) * lanes // fold
        block = np.zeros((groups, 1 + depth // fold, padded, fold), FLOAT)
        block[:, 0, :width, 0] = bias[:, start : start + width]
        folded = weight[:, start : start + width].reshape(groups, width, -1, fold)
        block[:, 1:, :width] = folded.swapaxes(1, 2)
        parts.append(block.reshape(groups, -1))
    return np.concatenate(parts, axis=1)


def _depth_axes(node: Node, x: Place) -> range:
    return range(len(x.shape) - len(node.inputs[1].frame) + 1, len(x.shape))


def _contiguous_depth(k: Kernel, node: Node, x: Place) -> list[int]:
    """The innermost contracted axes, which the tile walks without computing addresses."""
    runs = k.runs([x], _depth_axes(node, x))
    if not runs or x.wraps(runs[-1][-1]):
        return []
    return runs[-1] if node.op.groups == 1 else [len(x.shape) - 1]


def wants_copy(k: Kernel, node: Node, x: Place) -> bool:
    """Whether to gather the taps first, rather than compute an address for nearly every input."""
    if node.op.groups > 1:
        return x.wraps(len(x.shape) - 1)
    depth = math.prod(x.shape[axis] for axis in _contiguous_depth(k, node, x))
    return depth < min(4, math.prod(node.inputs[1].frame[1:]))


def dense(k: Kernel, node: Node, x: Place, tail: Tail) -> None:
    _, weight, bias = node.inputs
    assert weight.value is not None and bias.value is not None
    groups, lanes = node.op.groups, k.target.lanes
    outputs, channel = weight.frame[0] // groups, len(x.shape) - 1
    inner = _contiguous_depth(k, node, x)
    tap_axes = [axis for axis in _depth_axes(node, x) if axis not in inner]
    depth = math.prod(x.shape[axis] for axis in inner) // groups
    stride = x.strides[inner[-1]] if inner else 1
    taps = math.prod(x.shape[axis] for axis in tap_axes)
    row_axes = range(_depth_axes(node, x)[0])

    rows = math.prod(x.shape[axis] for axis in row_axes)
    tile = tiles.choose(
        k.target, tiles.Product(rows, k.items == 1, outputs, taps, depth, stride == 1)
    )
    fold, steps, panel = tile.fold, depth // tile.fold, tile.vectors * lanes // tile.fold
    packed = _pack(
        weight.value.reshape(groups, outputs, -1),
        bias.value.reshape(groups, -1),
        lanes,
        fold,
        panel,
    )
    weights = k.pointer(Buffer(Space.WEIGHTS, FLOAT, packed.size, packed))
    total_rows = k.count(x.shape, row_axes)
    k.note = f"dense {tile.rows}x{tile.vectors}" + f" folded by {fold}" * (fold > 1)

    def source(row: str) -> str:
        index: Index = [(row, row_axes), ("tap", tap_axes)]
        return k.address(x, [*index, (f"group * {depth}", [channel])] if groups > 1 else index)

    def compute(height: int, width: int) -> None:
        vectors = -(-width * fold // lanes)
        own = tiles.Tile(height, vectors, fold)
        chains, unroll = own.chains(steps), own.unroll(steps)
        k.line(f"const tw_tile tile = {{{height}, {vectors}, {chains}, {fold}, {unroll}}};")
        start = f"{weights} + column * {(taps * steps + 1) * fold}"
        start += f" + group * {packed.shape[1]}" * (groups > 1)
        k.line(f"const tw_vec *w = (const tw_vec *)({start});")
        k.line(f"tw_vec sum[{chains * height * vectors}];")
        k.line("tw_tile_start(tile, sum, w);")
        k.line(f"w += {vectors};")
        with k.block(f'_Pragma("GCC unroll 1") for (size_t tap = 0; tap < {taps}; tap++)'):
            k.line(f"const float *x[{height}];")
            with k.loop("r", height, unroll=True):
                k.line(f"x[r] = {source('row + r')};")
            if x.buffer.space is Space.RING and k.batch.pooled and height > 1:
                # Each stream's history is far from the last one's, and seldom in the cache.
                with (
                    k.block(f"if (row + {2 * height} <= {total_rows})"),
                    k.loop("r", height, unroll=True),
                ):
                    k.line(f"tw_prefetch({source(f'row + {height} + r')}, {min(depth * 4, 512)});")
            k.line(f"w = tw_tile_add(tile, sum, x, {depth}, {stride}, w);")
        with k.loop("r", height, unroll=True), k.loop("v", -(-width // lanes), unroll=True):
            column = f"group * {outputs} + " * (groups > 1) + f"column + v * {lanes}"
            index = [("row + r", row_axes), (column, [len(row_axes)])]
            count = f"tw_lanes_in({width}, v)"
            tail.on_lanes(k, index, len(row_axes), count, "tw_tile_result(tile, sum, r, v)")

    def over_rows(body: Callable[[int], None]) -> None:
        k.tiled("row", total_rows, tile.rows, body, unit=rows // k.items)

    # The outer loop walks whichever is larger, so that the other stays in the cache.
    with k.loop("group", groups):
        if packed.nbytes > max(tiles.L1_BYTES, rows * depth * 4):
            k.tiled("column", outputs, panel, lambda w: over_rows(lambda h: compute(h, w)))
        else:
            over_rows(lambda h: k.tiled("column", outputs, panel, lambda w: compute(h, w)))
