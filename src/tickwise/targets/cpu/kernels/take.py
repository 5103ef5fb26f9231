"""Table look-ups. Indices come from data, so each is checked."""

from tickwise.ir import FLOAT
from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Kernel, literal


def take(k: Kernel, table: Place, index: Place, out: Place) -> None:
    """`table[item, row, entry, *rest]` at `index[item, row, *picks]`."""
    picks, rest = range(len(index.shape)), range(3, len(table.shape))
    out_rest = range(len(index.shape), len(out.shape))
    dtype = out.buffer.dtype
    missing = literal(float("nan") if dtype.kind == "f" else 0, dtype)
    per_row = k.count(index.shape, picks[2:])
    k.note = "take"
    with k.loop("pick", k.count(index.shape, picks)):
        k.line(f"size_t entry = (size_t){k.load_scalar(index, [('pick', picks)])};")
        k.line(f"int found = entry < {table.shape[2]};")
        source = [(f"pick / {per_row}", [0, 1]), ("found ? entry : 0", [2]), ("at", rest)]
        destination = [("pick", picks), ("at", out_rest)]
        size = k.count(table.shape, rest)
        runs = k.runs([table], rest), k.runs([out], out_rest)
        lane, out_lane = (own[0][-1] if len(own) == 1 else 0 for own in runs)
        if dtype == FLOAT and lane and out_lane and table.is_lanes(lane) and out.is_lanes(out_lane):

            def copy(width: int) -> None:
                value = f"found ? {k.load(table, source, lane, width)} : tw_splat({missing})"
                k.store(out, destination, out_lane, width, value)

            k.tiled("at", size, k.target.lanes, copy)
        else:
            with k.loop("at", size):
                value = f"found ? {k.load_scalar(table, source)} : {missing}"
                k.line(f"*({k.address(out, destination)}) = {value};")
