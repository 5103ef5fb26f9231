"""The order of each row's values."""

from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Kernel


def argsort(k: Kernel, keys: Place, order: Place, descending: bool) -> None:
    """Along the last axis, which is contiguous in `order`."""
    *rows, last = range(len(keys.shape))
    k.note = "argsort"
    with k.loop("row", k.count(keys.shape, rows)):
        k.line(f"int64_t *order = {k.address(order, [('row', rows)])};")
        k.line(f"#define TW_KEY(at) {k.load_scalar(keys, [('row', rows), ('(at)', [last])])}")
        k.line(f"TW_ARGSORT(order, {keys.shape[last]}, TW_KEY, {int(descending)});")
        k.line("#undef TW_KEY")
