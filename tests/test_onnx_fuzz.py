"""A mutated ONNX file gives a clear error or ONNX Runtime's result, quickly and in little memory.

For a long run: `python tests/test_onnx_fuzz.py SECONDS [FIRST_SEED]`.
"""

import collections
import contextlib
import faulthandler
import itertools
import math
import random
import resource
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_cases import CASES, TIME, case
from onnx_files import example_for, run_on

import tickwise as tw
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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_files_give_a_clear_error_or_a_right_result(tmp_path):
    outcomes = collections.Counter(outcome(seed, tmp_path / "m.onnx") for seed in range(200))
    assert outcomes["right"] > 10 and outcomes["BadInput"] > 50


def test_an_empty_operand_of_concat_must_fit_too(tmp_path):
    body = "none = Slice(x, second, second, second) y = Concat <axis = 0> (x, none, x)"
    with pytest.raises(tw.BadInput, match="its inputs"):
        run_on(tw.compile, case(body), tmp_path)


def test_a_mask_with_a_huge_period_is_not_probed(tmp_path):
    body = f"{TIME} at = Range(zero, n, far) real = Less(at, n) y = Where(real, x, x)"
    with pytest.raises(tw.NotStreamable, match="length as a value"):
        run_on(tw.compile, case(body, far=2**31), tmp_path)


def main(seconds, first=0):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (4 * MOST_BYTES, 4 * MOST_BYTES))
    counts, stop = collections.Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(lambda _: time.monotonic() < stop, itertools.count(first)):
            faulthandler.dump_traceback_later(60, exit=True)
            print(seed, end="\r", file=sys.stderr)
            try:
                counts[outcome(seed, Path(folder) / "m.onnx")] += 1
            except Exception as error:
                counts["failed"] += 1
                print(f"seed {seed}: {error!r:.400}", flush=True)
    print(counts.total(), "files:", dict(counts))
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
