"""Mutates an ONNX file, and checks what comes of compiling it."""

import contextlib
import math
import random
import tracemalloc

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tickwise as tw
from tests.importers.onnx.cases import CASES
from tests.importers.onnx.files import example_for
from tickwise import checking
from tickwise.importers.onnx.oracle import offline
from tickwise.ir.model import leaves

OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
NUMBERS = [*range(-3, 9), *(sign * 2**k for k in (10, 20, 24, 31, 40, 62) for sign in (1, -1))]
FLOATS = [0.0, -1.0, 0.3, 1.5, 2.0, 1e-30, 1e9, np.inf, np.nan]
MOST_BYTES = 1 << 30
MOST_CHECKED_FRAMES = 3000


def change_list(values, choices, new):
    at = choices.randint(0, len(values))
    if at < len(values) and choices.random() < 0.8:
        del values[at]
    if choices.random() < 0.8:
        values.insert(at, new)


def change_constant(tensor, choices):
    value = onnx.numpy_helper.to_array(tensor).copy()
    match choices.randrange(6):
        case 0:
            change_list(tensor.dims, choices, choices.choice(NUMBERS))
        case 1:
            tensor.data_type = choices.randrange(30)
        case 2:
            shape = list(value.shape)
            change_list(shape, choices, choices.randrange(6))
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.resize(value, shape), tensor.name))
        case _:
            new = np.array(choices.choice(FLOATS if value.dtype.kind == "f" else NUMBERS))
            value.flat[choices.randrange(value.size)] = new.astype(value.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))


def change_attribute(node, choices):
    """One that the op has, with an odd value."""
    name, declared = choices.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
    attribute = next((a for a in node.attribute if a.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=int(declared.type))
    attribute.i, attribute.f = choices.choice(NUMBERS), choices.choice(FLOATS)
    change_list(attribute.ints, choices, choices.choice(NUMBERS))
    for field, kind in (("i", attribute.INT), ("f", attribute.FLOAT), ("ints", attribute.INTS)):
        if attribute.type != kind:
            attribute.ClearField(field)


def change_graph(model, choices):
    graph, node = model.graph, choices.choice(model.graph.node)
    names = ["", "x", *(x.name for x in graph.initializer), *(n.output[0] for n in graph.node)]
    match choices.randrange(12):
        case 0 | 1:
            node.op_type = choices.choice([choices.choice(OPS), choices.choice(graph.node).op_type])
        case 2 | 3:
            change_list(node.input, choices, choices.choice(names))
        case 4:
            change_list(node.output, choices, choices.choice(["", "new", *names]))
        case 5:
            model.opset_import[0].version = choices.randrange(10, 31)
        case 6 | 7 | 8:
            change_attribute(node, choices)
        case _:
            change_constant(choices.choice(graph.initializer), choices)


def mutated(original, choices):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    if choices.random() < 0.2:
        data = bytearray(model.SerializeToString())
        for _ in range(choices.randint(1, 3)):
            change_list(data, choices, choices.randrange(256))
        return bytes(data)
    for _ in range(choices.choice([1, 1, 2, 3])):
        try:
            change_graph(model, choices)
        except (IndexError, KeyError, TypeError, ValueError, onnx.defs.SchemaError):
            continue  # it has no such part, or an earlier change broke it
    return model.SerializeToString()


def outcome(seed, path):
    choices = random.Random(seed)
    original = CASES[choices.choice(sorted(CASES))]
    path.write_bytes(mutated(original, choices))
    example, time_dims = example_for(original)
    options = {"time_dim": time_dims, "max_length": 40}
    tracemalloc.start()
    try:
        program = tw.compile(path, example, **options, backend="torch" if seed % 8 else "native")
    except tw.Error as error:
        assert "please report it" not in str(error), error
        return type(error).__name__
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MOST_BYTES
    frames = program.lookahead + (program.receptive_field or 0) + 1 / program.ratio + program.ratio
    widths = [math.prod(port.frame) for port in program._interface.model.outputs]
    if frames > MOST_CHECKED_FRAMES or max(program.state_bytes, *widths) > 1 << 20:
        return "too large to check"
    weights = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    with contextlib.suppress(Exception):  # a tensor that is not used may be unreadable
        if not all(np.abs(w).max() < 1e4 for w in weights if w.size > 8):
            return "too large to check"  # ONNX Runtime clamps these, and hides NaN
    try:
        report = checking.compare(program, *offline(path, example, options))
    except tw.BadInput:  # there is no right answer, but it still has to run
        try:
            program(*example)
        except tw.BadInput:
            return "refused when run"
        return "only ONNX Runtime refuses"
    if not report.ok:  # ONNX Runtime has faults too, so ONNX's own evaluator has the last word
        feeds = {x.name: value for x, value in zip(original.graph.input, example, strict=True)}
        expected = ReferenceEvaluator(str(path)).run(None, feeds)
        for found, y in zip(leaves(program(*example)), expected, strict=True):
            assert checking.relative_error(found, y) < checking.TOLERANCE, report
        return "ONNX Runtime is wrong"
    return "right"
