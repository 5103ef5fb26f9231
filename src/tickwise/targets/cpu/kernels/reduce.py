"""Sums and extremes, also of a product: pooling, depthwise convolution, norms and matmuls."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from tickwise.ir import FLOAT, Node
from tickwise.ops.primitives.base import PRIMITIVES
from tickwise.targets.cpu.kernels.pointwise import Tail
from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Index, Kernel, c_type

_FORMS = {"sum": ("add", "0.0f"), "max": ("max", "-INFINITY"), "min": ("min", "INFINITY")}
_UNROLLED_TAPS = 3


def reduce(k: Kernel, node: Node, factors: Sequence[Place], tail: Tail) -> None:
    """`factors` have the full shape; `tail` has it without the reduced axes."""
    rank = len(factors[0].shape)
    reduced = [axis + 1 for axis in node.op.axes]
    kept = [axis for axis in range(rank) if axis not in reduced]
    # A spare axis of size 1 stands in for the lanes where no real one can.
    factors = [x.picked([*kept, None, *reduced]) for x in factors]
    tail = tail.mapped(lambda place: place.picked([*range(len(kept)), None]))
    spare, shape = len(kept), factors[0].shape
    taps = k.runs(factors, range(spare + 1, rank + 1))

    if node.output.dtype != FLOAT:
        _on_scalars(k, node, factors, tail, taps)
        return
    last = max((axis for axis in range(2, spare) if shape[axis] > 1), default=spare)
    if any(place.wraps(last) for place in (*factors, *tail.places)):
        last = spare
    across = min(shape[last], k.target.lanes) if all(x.is_lanes(last) for x in factors) else 1
    along = [run for run in taps if all(x.is_lanes(run[-1]) for x in factors)]
    longest = max(along, key=lambda run: math.prod(shape[axis] for axis in run), default=[])
    if min(math.prod(shape[axis] for axis in longest), k.target.lanes) > 2 * across:
        _along_lanes(k, node, factors, tail, [run for run in taps if run != longest], longest)
    else:
        _across_lanes(k, node, factors, tail, taps, last)


@contextlib.contextmanager
def _over_taps(k: Kernel, shape: Sequence[int], taps: Sequence[Sequence[int]]) -> Iterator[Index]:
    with contextlib.ExitStack() as loops:
        for number, run in enumerate(taps):
            count = math.prod(shape[axis] for axis in run)
            unroll = number == len(taps) - 1 and count <= _UNROLLED_TAPS
            loops.enter_context(k.loop(f"tap{number}", count, unroll))
        yield [(f"tap{number}", run) for number, run in enumerate(taps)]


def _on_scalars(
    k: Kernel, node: Node, factors: Sequence[Place], tail: Tail, taps: list[list[int]]
) -> None:
    shape, how, dtype = factors[0].shape, node.op.how, node.output.dtype
    row: Index = [("row", range(len(tail.places[0].shape)))]
    form = PRIMITIVES[{"sum": "add", "max": "maximum", "min": "minimum"}[how]].c

    def term(index: Index) -> str:
        return " * ".join(k.load_scalar(x, index) for x in factors)

    k.note = f"{how} on scalars"
    with k.loop("row", k.count(shape, row[0][1])):
        k.line(f"{c_type(dtype)} total = {0 if how == 'sum' else term(row)};")
        with _over_taps(k, shape, taps) as at:
            k.line(f"{c_type(dtype)} term = {term([*row, *at])};")
            k.line(f"total = {form.format('total', 'term')};")
        tail.on_scalars(k, row, "total")


def _across_lanes(
    k: Kernel, node: Node, factors: Sequence[Place], tail: Tail, taps: list[list[int]], axis: int
) -> None:
    """Each lane is one output. Neighbouring rows share the loads that they have in common."""
    shape, lanes = factors[0].shape, k.target.lanes
    combine, identity = _FORMS[node.op.how]
    row_axes = [a for a in range(len(tail.places[0].shape)) if a != axis and shape[a] > 1]
    outer, inner = row_axes[:-1], row_axes[-1:]
    rows = math.prod(shape[a] for a in inner)
    sums = k.target.registers // 2
    vectors = -(-shape[axis] // lanes)
    height = max(h for h in range(1, min(rows, 8) + 1) if rows % h == 0 or (h == 4 and rows > 8))
    panel = max(v for v in range(1, sums // height + 1) if vectors % v == 0 or v <= 2)
    k.note = f"{node.op.how} {height}x{min(panel, vectors)}"

    def compute(tile_rows: int, width: int) -> None:
        count = -(-width // lanes)
        index = [("outer", outer), ("row + r", inner), (f"column + v * {lanes}", [axis])]
        used = f"tw_lanes_in({width}, v)"
        k.line(f"tw_vec sum[{tile_rows}][{count}];")

        @contextlib.contextmanager
        def each_sum() -> Iterator[None]:
            with k.loop("v", count, unroll=True), k.loop("r", tile_rows, unroll=True):
                yield

        with each_sum():
            k.line(f"sum[r][v] = tw_splat({identity});")
        with _over_taps(k, shape, taps) as at, each_sum():
            term = " * ".join(k.load(x, [*index, *at], axis, used) for x in factors)
            k.line(f"sum[r][v] = tw_{combine}(sum[r][v], {term});")
        with each_sum():
            tail.on_lanes(k, index, axis, used, "sum[r][v]")

    def columns(tile_rows: int) -> None:
        k.tiled("column", shape[axis], panel * lanes, lambda width: compute(tile_rows, width))

    with k.loop("outer", k.count(shape, outer)):
        k.tiled("row", k.count(shape, inner), height, columns)


def _along_lanes(
    k: Kernel,
    node: Node,
    factors: Sequence[Place],
    tail: Tail,
    taps: list[list[int]],
    run: list[int],
) -> None:
    """The lanes hold parts of one output, and are folded at the end."""
    shape, lanes = factors[0].shape, k.target.lanes
    combine, identity = _FORMS[node.op.how]
    row_axes = range(len(tail.places[0].shape))
    size = math.prod(shape[axis] for axis in run)
    chains = min(4, -(-size // lanes))
    k.note = f"{node.op.how} along lanes"
    with k.loop("row", k.count(shape, row_axes)):
        k.line(f"tw_vec none = tw_splat({identity}), sum[] = {{{', '.join(['none'] * chains)}}};")
        with _over_taps(k, shape, taps) as at:

            def add(width: int) -> None:
                index = [("row", row_axes), *at, (f"column + v * {lanes}", run)]
                with k.loop("v", -(-width // lanes), unroll=True):
                    k.line(f"size_t used = tw_lanes_in({width}, v);")
                    term = " * ".join(k.load(x, index, run[-1], "used") for x in factors)
                    k.line(f"tw_vec term = {term};")
                    k.line(
                        f"if (used < {lanes}) term = tw_select(tw_first_lanes(used), term, none);"
                    )
                    k.line(f"sum[v] = tw_{combine}(sum[v], term);")

            k.tiled("column", size, chains * lanes, add)
        for chain in range(1, chains):
            k.line(f"sum[0] = tw_{combine}(sum[0], sum[{chain}]);")
        total = f"tw_fold_{combine}(sum[0], {lanes})"
        tail.on_lanes(k, [("row", row_axes)], row_axes[-1], 1, total)
