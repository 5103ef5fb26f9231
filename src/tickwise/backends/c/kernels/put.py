"""Writes into a table, in place. Indices come from data, so each is checked."""

from tickwise.backends.c.places import Place
from tickwise.backends.c.writer import Kernel, c_type
from tickwise.ir import FLOAT
from tickwise.ops.table import PRIMITIVES

_OPS = {"sum": "add", "max": "maximum", "min": "minimum"}


def put(k: Kernel, how: str, table: Place, index: Place, values: Place) -> None:
    """`values[item, row, *picks, *rest]` into `table[item, row, entry, *rest]`."""
    picks, rest = range(len(index.shape)), range(3, len(table.shape))
    value_rest = range(len(index.shape), len(values.shape))
    op = PRIMITIVES[_OPS[how]] if how in _OPS else None
    k.note = "put"
    with k.loop("pick", k.count(index.shape, picks)):
        k.line(f"size_t entry = (size_t){k.load_scalar(index, [('pick', picks)])};")
        k.line(f"if (entry >= {table.shape[2]}) continue;")
        per_row = k.count(index.shape, picks[2:])
        slot = [(f"pick / {per_row}", [0, 1]), ("entry", [2]), ("at", rest)]
        source = [("pick", picks), ("at", value_rest)]
        runs = [k.runs([table], rest), k.runs([values], value_rest)]
        if table.buffer.dtype == FLOAT and len(runs[0]) == len(runs[1]) == 1:
            axis, value_axis = (run[0][-1] for run in runs)

            def combine(width: int) -> None:
                k.line(f"tw_vec value = {k.load(values, source, value_axis, width)};")
                if op is not None:
                    k.line(f"tw_vec old = {k.load(table, slot, axis, width)};")
                k.store(
                    table, slot, axis, width, op.vector.format("old", "value") if op else "value"
                )

            k.tiled("at", k.count(table.shape, rest), k.target.lanes, combine)
        else:
            with k.loop("at", k.count(table.shape, rest)):
                kind = c_type(table.buffer.dtype)
                k.line(f"{kind} value = {k.load_scalar(values, source)};")
                k.line(f"{kind} *old = {k.address(table, slot)};")
                k.line(f"*old = {op.c.format('*old', 'value') if op else 'value'};")
