"""Attention over a window of keys, which usually lie in a ring."""

from tickwise.ir import FLOAT
from tickwise.ops.primitives.products import Attend
from tickwise.plan.kernel import Split
from tickwise.plan.places import Place, Space
from tickwise.plan.schedule import Call
from tickwise.plan.target import Target
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.syntax import initialiser
from tickwise.targets.cpu.writer import Index, Writer


def _entries(c: Writer, x: Place, index: Index) -> str:
    if x.buffer.space is not Space.RING:
        return initialiser(base=c.address(x, index), step=x.strides[2], capacity="SIZE_MAX")
    base, start, capacity = c.ring_parts(x, index)
    return initialiser(base=base, start=start, step=x.strides[2], capacity=capacity)


class Attention(CpuKernel):
    """One query at a time. Its workspace holds that query's scores."""

    name, header = "attention", "attention.h"
    operand_names = ("query", "keys", "values", "first", "stop")
    primitive = Attend

    @classmethod
    def misfits(cls, call: Call) -> list[Place]:
        return [x for x in (*call.operands[:3], call.result) if not x.has_contiguous_rows]

    def workspace(self, call: Call, target: Target) -> tuple[Place, ...]:
        return (Place.scratch(FLOAT, (1, 1, call.operands[1].shape[2] + target.lanes)),)

    def split(self, call: Call, target: Target) -> Split | None:
        return Split.longest(call, range(4))

    def describe(self, call: Call) -> str:
        return f"attention over {call.operands[1].shape[2]} frames"

    def render(self, c: Writer, call: Call) -> None:
        (query, keys, values, first, stop), out = call.operands, call.result
        window, heads, key_size = keys.shape[2:]
        with (
            c.loop("row", c.count(out, [0, 1])) as row,
            c.loop("head", heads) as head,
            c.loop("sharing", out.shape[3]) as sharing,
        ):
            frame: Index = [(row, [0, 1])]
            own = [*frame, (head, [2]), (sharing, [3])]
            for name, x in (("key", keys), ("value", values)):
                c.line(f"const tw_entries each_{name} = {_entries(c, x, [*frame, (head, [3])])};")
            c.line(
                f"tw_attend({c.address(out, own)}, {c.address(query, own)}, each_key, each_value, "
                f"{key_size}, {values.shape[4]}, {c.element(first, frame)}, "
                f"{c.element(stop, frame)}, {window}, {c.address(call.workspace[0])});"
            )
