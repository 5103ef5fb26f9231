"""Reads, writes and sorts tables. Indices come from data, so each is checked."""

import math
from dataclasses import dataclass
from typing import Self

from tickwise.ir import FLOAT
from tickwise.ops.primitives.pointwise import COMBINING
from tickwise.ops.primitives.tables import Argsort, Put, Take
from tickwise.plan.places import Place, Runs, runs
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.syntax import Expr, c_type, literal
from tickwise.targets.cpu.writer import Index, Writer


@dataclass(frozen=True)
class TakeRows(CpuKernel):
    """`table[item, row, entry, *rest]` at `index[item, row, *picks]`."""

    lane_axes: tuple[int, int] | None  # of the table and of the result, if it copies vectors
    name, operand_names = "take", ("table", "indices")
    primitive = Take

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        (table, index), out = call.operands, call.result
        source = runs([table], range(3, len(table.shape)))
        to = runs([out], range(len(index.shape), len(out.shape)))
        if out.buffer.dtype != FLOAT or not len(source) == len(to) == 1:
            return cls(None)
        axes = source[0][-1], to[0][-1]
        return cls(axes if table.is_lanes(axes[0]) and out.is_lanes(axes[1]) else None)

    def render(self, c: Writer, call: Call) -> None:
        (table, index), out = call.operands, call.result
        picks, rest, dtype = range(len(index.shape)), range(3, len(table.shape)), out.buffer.dtype
        missing = literal(math.nan if dtype.kind == "f" else 0, dtype)
        with c.loop("pick", c.count(index, picks)) as pick:
            c.line(f"const size_t entry = (size_t){c.element(index, [(pick, picks)])};")
            c.line(f"const int found = entry < {table.shape[2]};")
            row: Index = [
                (pick // index.size(picks[2:]), [0, 1]),
                (Expr("(found ? entry : 0)"), [2]),
            ]
            for at, width in c.tiles("at", table.size(rest), c.lanes if self.lane_axes else 1):
                source = [*row, (at, rest)]
                to = [(pick, picks), (at, range(len(picks), len(out.shape)))]
                if self.lane_axes is None:
                    value = c.element(table, source)
                    c.line(f"{c.element(out, to)} = found ? {value} : {missing};")
                else:
                    value = c.load(table, source, self.lane_axes[0], width)
                    c.store(
                        out, to, self.lane_axes[1], width, f"found ? {value} : tw_splat({missing})"
                    )


@dataclass(frozen=True)
class PutRows(CpuKernel):
    """`values[item, row, *picks, *rest]` into a row-major `table[item, row, entry, *rest]`."""

    loops: Runs  # over the rest, as axes of the values
    on_lanes: bool  # whether the last of them goes a vector at a time
    name, operand_names = "put", ("table", "indices", "values")
    primitive = Put

    @classmethod
    def choose(cls, call: Call, target: Target) -> Self:
        table, index, values = call.operands
        found = runs([values], range(len(index.shape), len(values.shape)))
        return cls(
            found, bool(found) and table.buffer.dtype == FLOAT and values.is_lanes(found[-1][-1])
        )

    def render(self, c: Writer, call: Call) -> None:
        assert call.head is not None and isinstance(call.head.op, Put)
        (table, index, values), op = call.operands, COMBINING.get(call.head.op.how)
        picks, shift = range(len(index.shape)), 3 - len(index.shape)
        with c.loop("pick", c.count(index, picks)) as pick:
            c.line(f"const size_t entry = (size_t){c.element(index, [(pick, picks)])};")

            def both(rest: Index) -> tuple[Index, Index]:
                """An element's index in the values, and in the table."""
                row: Index = [(pick // index.size(picks[2:]), [0, 1]), (Expr("entry"), [2])]
                moved = ((at, [axis + shift for axis in run]) for at, run in rest)
                return [(pick, picks), *rest], [*row, *moved]

            outer = self.loops[: len(self.loops) - self.on_lanes]
            with c.block(f"if (entry < {table.shape[2]})"), c.loops(values, outer) as rest:
                if not self.on_lanes:
                    source, slot = both(rest)
                    c.line(
                        f"const {c_type(table.buffer.dtype)} value = {c.element(values, source)};"
                    )
                    old = c.element(table, slot)
                    c.line(f"{old} = {op.c.format(old, 'value') if op else 'value'};")
                    return
                run = self.loops[-1]
                for at, width in c.tiles("at", values.size(run), c.lanes):
                    (source, slot), axis = both([*rest, (at, run)]), run[-1] + shift
                    value = c.load(values, source, run[-1], width)
                    if op is not None:
                        value = op.vector.format(c.load(table, slot, axis, width), value)
                    c.store(table, slot, axis, width, value)


class Heapsort(CpuKernel):
    name, header, operand_names = "argsort", "argsort.h", ("keys",)
    primitive = Argsort

    @classmethod
    def misfits(cls, call: Call) -> list[Place]:
        return [] if call.result.has_contiguous_rows else [call.result]

    def render(self, c: Writer, call: Call) -> None:
        assert call.head is not None and isinstance(call.head.op, Argsort)
        (keys,), descending = call.operands, int(call.head.op.descending)
        *rows, last = range(len(keys.shape))
        with c.loop("row", c.count(keys, rows)) as row:
            c.line(f"int64_t *order = {c.address(call.result, [(row, rows)])};")
            c.line(f"#define KEY(at) {c.element(keys, [(row, rows), (Expr('(at)'), [last])])}")
            c.line(f"TW_ARGSORT(order, {keys.shape[last]}, KEY, {descending});")
            c.line("#undef KEY")
