"""The few ops that graphs are made of. Each is one class; `base.Primitive` says what it holds.

Beside each class stands the function that adds it to the current graph. These work on IR tensors,
whose axis 0 is time, and axis numbers count that axis.
"""

from tickwise.ops.primitives.loops import loop, scan
from tickwise.ops.primitives.products import Reduction, attend, dense, reduce
from tickwise.ops.primitives.tables import take
from tickwise.ops.primitives.time import framewise, position, repeat, window, window_behind
from tickwise.ops.primitives.views import (
    concat,
    contiguous,
    expand,
    reshape,
    slide,
    transpose,
    unfold,
    unreshaped,
)

__all__ = [
    "Reduction",
    "attend",
    "concat",
    "contiguous",
    "dense",
    "expand",
    "framewise",
    "loop",
    "position",
    "reduce",
    "repeat",
    "reshape",
    "scan",
    "slide",
    "take",
    "transpose",
    "unfold",
    "unreshaped",
    "window",
    "window_behind",
]
