"""Writes into a table, in place. Indices come from data, so each is checked."""

import contextlib

from tickwise.ir import FLOAT
from tickwise.ops.primitives.base import PRIMITIVES
from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Kernel, c_type

_OPS = {"sum": "add", "max": "maximum", "min": "minimum"}


def put(k: Kernel, how: str, table: Place, index: Place, values: Place) -> None:
    """`values[item, row, *picks, *rest]` into a dense `table[item, row, entry, *rest]`."""
    picks, op = range(len(index.shape)), PRIMITIVES[_OPS[how]] if how in _OPS else None
    runs = k.runs([values], range(len(picks), len(values.shape)))
    on_lanes = bool(runs) and table.buffer.dtype == FLOAT and values.is_lanes(runs[-1][-1])
    source = [("pick", [*picks]), *((f"i{number}", run) for number, run in enumerate(runs))]
    slot = [(f"pick / {k.count(index.shape, picks[2:])}", [0, 1]), ("entry", [2])]
    slot += [(counter, [axis + 3 - len(picks) for axis in run]) for counter, run in source[1:]]

    def combine(width: int) -> None:
        axis = slot[-1][1][-1]
        k.line(f"tw_vec value = {k.load(values, source, runs[-1][-1], width)};")
        if op is not None:
            k.line(f"tw_vec old = {k.load(table, slot, axis, width)};")
        k.store(table, slot, axis, width, op.vector.format("old", "value") if op else "value")

    k.note = "put"
    with k.loop("pick", k.count(index.shape, picks)), contextlib.ExitStack() as loops:
        k.line(f"size_t entry = (size_t){k.load_scalar(index, source[:1])};")
        k.line(f"if (entry >= {table.shape[2]}) continue;")
        for counter, run in source[1 : len(source) - on_lanes]:
            loops.enter_context(k.loop(counter, k.count(values.shape, run)))
        if on_lanes:
            k.tiled(source[-1][0], k.count(values.shape, runs[-1]), k.target.lanes, combine)
        else:
            kind = c_type(table.buffer.dtype)
            k.line(f"{kind} value = {k.load_scalar(values, source)};")
            k.line(f"{kind} *old = {k.address(table, slot)};")
            k.line(f"*old = {op.c.format('*old', 'value') if op else 'value'};")
