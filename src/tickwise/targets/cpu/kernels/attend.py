"""Attention over a window of keys, which usually lie in a ring."""

import contextlib
from collections.abc import Iterator

from tickwise.ir import FLOAT
from tickwise.ops.primitives.products import Attend
from tickwise.plan.kernel import Split
from tickwise.plan.places import LARGE_BYTES, Place, Space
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


def _visible(c: Writer, call: Call, frame: Index) -> str:
    ends = ", ".join(c.element(x, frame) for x in call.operands[3:])
    return f"tw_visible({ends}, {call.operands[1].shape[2]})"


class Attention(CpuKernel):
    """One query at a time. Its workspace holds that query's scores."""

    name, header = "attention", "attention.h"
    operand_names = ("query", "keys", "values", "first", "stop")
    primitive = Attend

    @classmethod
    def misfits(cls, call: Call) -> list[Place]:
        return [x for x in (*call.operands[:3], call.result) if not x.has_contiguous_rows]

    def cost(self, call: Call, target: Target) -> float:
        keys, values = call.operands[1:3]
        per_key = (keys.shape[4] + values.shape[4]) / target.lanes + 2
        return call.result.size(range(4)) * keys.shape[2] * per_key

    def workspace(self, call: Call, target: Target) -> tuple[Place, ...]:
        window, heads = call.operands[1].shape[2:4]
        return (
            Place.scratch(FLOAT, (1, 1, heads if target.threads else 1, window + target.lanes)),
        )

    def split(self, call: Call, target: Target) -> Split | None:
        return Split((2,)) if call.result.shape[2] > 1 else None

    def describe(self, call: Call) -> str:
        return f"attention over {call.operands[1].shape[2]} frames"

    def render(self, c: Writer, call: Call) -> None:
        (query, keys, values, *_), out = call.operands, call.result
        heads, key_size = keys.shape[3:]
        with (
            c.loop("head", heads, over=[2]) as head,
            c.loop("row", c.count(out, [0, 1])) as row,
            c.loop("sharing", out.shape[3]) as sharing,
        ):
            frame: Index = [(row, [0, 1])]
            own = [*frame, (head, [2]), (sharing, [3])]
            for name, x in (("key", keys), ("value", values)):
                c.line(f"const tw_entries each_{name} = {_entries(c, x, [*frame, (head, [3])])};")
            scores = c.address(call.workspace[0], [(head if call.split else 0, [2])])
            c.line(
                f"tw_attend({c.address(out, own)}, {c.address(query, own)}, each_key, each_value, "
                f"{key_size}, {values.shape[4]}, {_visible(c, call, frame)}, {scores});"
            )


class AttentionByFrames(Attention):
    """All heads take a few frames before any goes on, since memory is slow to read in strides."""

    name = "attention by frames"

    @classmethod
    def applies(cls, call: Call) -> bool:
        if not super().applies(call) or call.result.shape[2] == 1:
            return False
        return all(x.strides[3] == x.shape[4] for x in call.operands[1:3])

    def cost(self, call: Call, target: Target) -> float:
        is_far = 4 * call.operands[1].size(range(2, 5)) >= LARGE_BYTES // 2
        return super().cost(call, target) * (0.8 if is_far else 1.2)

    def workspace(self, call: Call, target: Target) -> tuple[Place, ...]:
        """For each query its scale, in a vector of its own, and then its scores."""
        room = (2 + call.operands[1].shape[2] // target.lanes) * target.lanes
        return (Place.scratch(FLOAT, (1, 1, *call.result.shape[2:4], room)),)

    def render(self, c: Writer, call: Call) -> None:
        (query, keys, values, *_), out, (scores,) = call.operands, call.result, call.workspace
        heads, (first, stop) = out.shape[2], c.ends(out.shape[2], 1, [2])

        @contextlib.contextmanager
        def each_query(x: Place | None = None) -> Iterator[Index]:
            with c.loop("head", heads, over=[2]) as head:
                if x is not None:
                    c.line(f"const tw_entries ahead = {_entries(c, x, [*frame, (first, [3])])};")
                    c.line(f"const tw_entries each = {_entries(c, x, [*frame, (head, [3])])};")
                    part = f"{head} - {first}" if call.split else head
                    c.line(
                        f"tw_fetch_entries(ahead, at + {c.lanes}, seen.stop, {part}, "
                        f"heads, heads * {x.shape[4]});"
                    )
                with c.loop("sharing", out.shape[3]) as sharing:
                    c.line(f"float *scale = {c.address(scores, [(head, [2]), (sharing, [3])])};")
                    c.line(f"float *weights = scale + {c.lanes}{' + (at - seen.first)' * bool(x)};")
                    yield [*frame, (head, [2]), (sharing, [3])]

        frames = f"for (size_t at = seen.first; at < seen.stop; at += {c.lanes})"
        c.line(f"const size_t heads = {f'{stop} - {first}' if call.split else heads};")
        with c.loop("row", c.count(out, [0, 1])) as row:
            frame: Index = [(row, [0, 1])]
            c.line(f"const tw_range seen = {_visible(c, call, frame)};")
            with c.block(frames), each_query(keys) as own:
                found = f"tw_scores({c.address(query, own)}, each, {keys.shape[4]}, at, seen.stop)"
                c.line(f"tw_store(weights, {found}, {c.lanes});")
            with each_query():
                c.line("*scale = tw_softmax(weights, seen.stop - seen.first);")
            with c.block(frames), each_query(values) as own:
                c.line(
                    f"const size_t count = seen.stop - at < {c.lanes} ? seen.stop - at : {c.lanes};"
                )
                c.line(
                    f"tw_mix({c.address(out, own)}, each, {values.shape[4]}, at, count, weights, "
                    "*scale, at > seen.first);"
                )
