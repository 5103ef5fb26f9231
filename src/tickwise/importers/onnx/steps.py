"""Files that compute one step: how to recognise them, and the inputs that pick their branches."""

import contextlib

from tickwise.errors import Error
from tickwise.importers.example import Example
from tickwise.importers.onnx.file import names_read
from tickwise.importers.onnx.ops import READ_ONLY_SHAPES
from tickwise.importers.onnx.part import Declared, Part


def deciders(part: Part) -> list[set[str]]:
    """For each `If`, the inputs whose values decide it."""
    makers = {name: node for node in part.nodes for name in node.output if name not in part.inputs}
    found = []
    for node in (node for node in part.nodes if node.op_type == "If"):
        waiting, seen = [*node.input[:1]], set()
        while waiting:
            name = waiting.pop()
            if name not in seen and name in makers and makers[name].op_type not in READ_ONLY_SHAPES:
                waiting += names_read(makers[name])
            seen.add(name)
        found.append(seen.intersection(part.inputs))
    return found


def switches(part: Part, example: Example, fixed: set[str]) -> dict[str, int]:
    """The fixed integers that alone decide an `If`, with the example's values."""
    pairs = zip(part.inputs, example.tensors, strict=True)
    able = {name: x for name, x in pairs if name in fixed and x.dtype.kind in "iu" and x.size == 1}
    names = (name for each in deciders(part) if each <= able.keys() for name in each)
    return {name: int(able[name].item()) for name in names}


def _could_feed(y: Declared, x: Declared) -> bool:
    if x.dtype != y.dtype or not x.shape or y.shape is None or len(x.shape) != len(y.shape):
        return False
    return all(a == b or None in (a, b) for a, b in zip(x.shape, y.shape, strict=True))


def likely_state(part: Part) -> dict[str, str]:
    """Pairs the inputs and outputs after the first, which are taken for the signal."""
    pairs = {}
    with contextlib.suppress(Error):  # a type that we cannot read
        left = [part.declared(name) for name in part.outputs[1:]]
        for x in map(part.declared, part.inputs[1:]):
            if (y := next((y for y in left if _could_feed(y, x)), None)) is not None:
                pairs[x.name] = y.name
                left.remove(y)
    return pairs
