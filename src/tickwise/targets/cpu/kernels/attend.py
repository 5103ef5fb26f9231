"""Attention over a window of keys, which usually lie in a ring."""

from collections.abc import Sequence

from tickwise.ir import FLOAT
from tickwise.targets.cpu.places import Buffer, Place, Space
from tickwise.targets.cpu.writer import Index, Kernel


def _entries(k: Kernel, x: Place, index: Index) -> str:
    step = x.strides[2]
    if x.buffer.space is not Space.RING:
        return f"(tw_entries){{{k.address(x, index)}, 0, {step}, SIZE_MAX}}"
    base, start, capacity = k.ring_parts(x, index)
    return f"(tw_entries){{{base}, {start}, {step}, {capacity}}}"


def attend(k: Kernel, operands: Sequence[Place], out: Place) -> None:
    """Every operand is contiguous along its features."""
    query, keys, values, first, stop = operands
    window, heads, key_size = keys.shape[2:]
    scores = k.pointer(Buffer(Space.SCRATCH, FLOAT, window + k.target.lanes))
    row = [("row", [0, 1])]
    head, own = [*row, ("head", [3])], [*row, ("head", [2]), ("sharing", [3])]
    k.note = f"attention over {window} frames"
    with (
        k.loop("row", k.count(out.shape, [0, 1])),
        k.loop("head", heads),
        k.loop("sharing", out.shape[3]),
    ):
        k.line(f"tw_entries keys = {_entries(k, keys, head)};")
        k.line(f"tw_entries values = {_entries(k, values, head)};")
        k.line(
            f"tw_attend({k.address(out, own)}, {k.address(query, own)}, keys, values, {key_size}, "
            f"{values.shape[4]}, {k.load_scalar(first, row)}, {k.load_scalar(stop, row)}, "
            f"{window}, {scores});"
        )
