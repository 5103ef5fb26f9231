"""Runs ONNX's own node tests, which the onnx package generates, in every form that tickwise reads.

A *sample* is one node at one opset, with its inputs and the right outputs. A *form* says which of
those inputs are constants, which are fixed for a stream, and which stream along which axis.
"""

import collections
import dataclasses
import functools
import re
import warnings
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tickwise as tw
from tickwise import checking
from tickwise.importers.onnx.file import OLDEST_OPSET
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.ir.model import leaves

FIXED = "fixed"
INEXACT_IN_RUNTIME = ("Pow", "Shrink")  # it takes their integers through floats
# It drops the epsilon of the op's definition, and ignores a reduction that older opsets lack.
BEYOND_RUNTIME = "test_mvn_zero_variance|test_scatter.*_mean"
CLOCK = np.ones(2, bool)


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    node: onnx.NodeProto
    opset: int
    inputs: dict  # by name; a sequence is a list
    outputs: list


@functools.cache
def node_tests():
    """Those of one standard node. The others are the same ops, spelled out by their definitions."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    samples = []
    for test in sorted(found, key=lambda test: test.name):
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        if len(graph.node) == 1 and not graph.node[0].domain and "_expanded" not in test.name:
            (opset,) = (each.version for each in test.model.opset_import if not each.domain)
            named = {x.name: _as_array(value) for x, value in zip(graph.input, inputs, strict=True)}
            samples.append(Sample(test.name, graph.node[0], opset, named, _as_array(list(outputs))))
    return samples


def _as_array(value):
    if isinstance(value, list):
        return list(map(_as_array, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


@functools.cache
def _definitions():
    """For each op, the opsets at which it was defined anew."""
    opsets = collections.defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            opsets[schema.name].add(max(schema.since_version, OLDEST_OPSET))
    return opsets


def _default(schema, name):
    default = schema.attributes[name].default_value
    return helper.get_attribute_value(default) if default.type else None


def _at_opset(sample, opset):
    """With its operands moved between inputs and attributes, or None if the opset lacks one."""
    node, inputs = sample.node, dict(sample.inputs)
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (sample.opset, opset))
    attributes = {each.name: each for each in node.attribute}
    names, formals = list(node.input), [formal.name for formal in new.inputs]
    for index, formal in enumerate(old.inputs[: len(names)]):
        if formal.name in new.attributes and names[index]:
            value, kind = inputs.pop(names[index]).tolist(), int(new.attributes[formal.name].type)
            if value != []:
                attributes[formal.name] = helper.make_attribute(formal.name, value, attr_type=kind)
            names[index] = ""
    for name in attributes.keys() - new.attributes.keys():
        attribute = attributes.pop(name)
        value = helper.get_attribute_value(attribute)
        if name in formals:
            names += [""] * (len(formals) - len(names))
            names[formals.index(name)] = name
            inputs[name] = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        elif name != "num_outputs" and value != _default(old, name):
            return None
    while names and not names[-1]:
        names.pop()
    moved = helper.make_node(node.op_type, names, node.output)
    moved.attribute.extend(attributes.values())
    return dataclasses.replace(sample, node=moved, opset=opset, inputs=inputs)


def _redrawn(sample, kind):
    """The tests' own numbers are often small and positive, which hides faults."""
    random = np.random.default_rng(zlib.crc32(sample.name.encode()))
    inputs, first = dict(sample.inputs), next(iter(sample.inputs.values()), None)
    if getattr(first, "dtype", None) != np.float32:
        return None
    for name, x in inputs.items():
        if kind == "signed" and x is first:
            inputs[name] = np.asarray(random.normal(0, 3, x.shape), np.float32)
        elif kind == "integers" and getattr(x, "dtype", None) == np.float32:
            inputs[name] = np.array(random.choice([-3, -2, -1, 1, 2, 5], x.shape))
            if x is first and x.size > 1 and sample.node.op_type not in INEXACT_IN_RUNTIME:
                inputs[name].flat[0] = 2**24 + 1  # which no float32 holds
    return dataclasses.replace(sample, name=f"{sample.name} with {kind}", inputs=inputs)


def _model(sample, form, outputs):
    """The node alone. A name that is not in `form` is a constant."""
    graph = helper.make_graph([], "test", [], [onnx.ValueInfoProto(name=y) for y in outputs])
    for name, x in sample.inputs.items():
        if name in form:
            shape = [n if axis != form[name] else "T" for axis, n in enumerate(x.shape)]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
        elif isinstance(x, list):
            parts = [f"{name} {index}" for index in range(len(x))]
            graph.initializer.extend(map(numpy_helper.from_array, x, parts))
            op = "SequenceConstruct" if x else "SequenceEmpty"
            graph.node.append(helper.make_node(op, parts, [name]))
        else:
            graph.initializer.append(numpy_helper.from_array(x, name))
    graph.node.append(sample.node)
    opsets = [helper.make_opsetid("", sample.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def by_onnx_runtime(sample):
    """The sample with ONNX Runtime's outputs, or None if that does not run it."""
    if sample is None or re.match(BEYOND_RUNTIME, sample.name):
        return None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = _model(sample, {}, filter(None, sample.node.output)).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, settings, enable_fallback=False)
        if any(kind in y.type for y in session.get_outputs() for kind in ("float8", "int4")):
            return None  # NumPy gets their bits
        return dataclasses.replace(sample, outputs=session.run(None, {}))
    except Exception:  # its errors share no base class
        return None


def samples(test):
    """The test as it is, and what ONNX Runtime makes of it at other opsets and on other data."""
    if any(x is None for x in (*test.inputs.values(), *test.outputs)):
        return  # an optional that holds nothing is no tensor
    op = test.node.op_type
    for opset in sorted(_definitions()[op]):
        moved = _at_opset(test, opset)
        if moved is not None:
            versions = {onnx.defs.get_schema(op, n).since_version for n in (opset, test.opset)}
            found = [moved if len(versions) == 1 else by_onnx_runtime(moved)]
            found += [by_onnx_runtime(_redrawn(moved, kind)) for kind in ("signed", "integers")]
            yield from filter(None, found)


def forms(sample):
    """Each maps the inputs that are not constants to their time axis, or to `FIXED`."""
    yield {}
    tensors = {name: x for name, x in sample.inputs.items() if isinstance(x, np.ndarray)}
    if not tensors or not next(iter(tensors.values())).size:  # an example cannot be empty
        return
    tensors = {name: x for name, x in tensors.items() if x.size}
    first, x = next(iter(tensors.items()))
    alike = [name for name, other in tensors.items() if other.dtype == x.dtype]
    for names in dict.fromkeys([(first,), tuple(alike), tuple(tensors)]):
        yield dict.fromkeys(names, FIXED)
    for axis, size in enumerate(x.shape):
        along = [n for n in alike if tensors[n].ndim == x.ndim and tensors[n].shape[axis] == size]
        for names in dict.fromkeys([(first,), tuple(along)]):
            yield dict.fromkeys(names, axis)


def _observed(sample, form):
    """A model whose outputs can all stream, and what they have to be.

    Where no input streams, each result is repeated for the frames of a clock.
    """
    model, expected = _model(sample, form, []), []
    graph, is_timed = model.graph, set(form.values()) - {FIXED}

    def node(op, *inputs, **attributes):
        graph.node.append(helper.make_node(op, inputs, [f"_{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    def number(value):
        return node("Constant", value=numpy_helper.from_array(np.array(value)))

    def observe(name, y):
        if isinstance(y, list):
            for index, part in enumerate(y):
                observe(node("SequenceAt", name, number(index)), part)
            return None if is_timed else observe(node("SequenceLength", name), np.array(len(y)))
        if y.dtype.kind in "OU":
            return None
        if not is_timed:
            if not y.size:
                name, y = node("Shape", name), np.array(y.shape)
            if y.dtype.name not in MODEL_DTYPES:
                wide = np.dtype(np.int64 if "int" in y.dtype.name else np.float32)
                name = node("Cast", name, to=helper.np_dtype_to_tensor_dtype(wide))
                y = y.astype(wide)
            clock = node("Reshape", "clock", number([-1, *[1] * y.ndim]))
            name, y = node("Where", clock, name, name), np.stack([y] * len(CLOCK))
        graph.output.add(name=name)
        return expected.append(y)

    for name, y in zip(filter(None, sample.node.output), sample.outputs, strict=True):
        observe(name, y)
        if is_timed:
            break  # further outputs, such as final states, seldom have a time axis
    if not is_timed:
        graph.input.append(helper.make_tensor_value_info("clock", onnx.TensorProto.BOOL, ["T"]))
    return model, expected


def _streamed(program, inputs, axes):
    """In two chunks."""
    stream = program.stream(*(x for x, axis in zip(inputs, axes, strict=True) if axis is None))
    pairs = [(x, axis) for x, axis in zip(inputs, axes, strict=True) if axis is not None]
    chunks = zip(*(np.array_split(x, 2, axis) for x, axis in pairs), strict=True)
    parts = [*(leaves(stream.push(*chunk)) for chunk in chunks), leaves(stream.flush())]
    ports = program._interface.model.outputs
    joined = zip(ports, zip(*parts, strict=True), strict=True)
    return [np.concatenate(ys, port.time_axis) for port, ys in joined]


def _assert_equal(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        b = b.astype(np.float32) if b.dtype == np.float16 else b  # as results are
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{a.shape} {a.dtype}, not {b.shape}"
        is_near = b.dtype.kind == "f" and checking.relative_error(a, b) <= tolerance
        assert is_near or np.array_equal(a, b), f"{a[a != b][:6]}, not {b[a != b][:6]}"


def _longer(sample, form):
    inputs = dict(sample.inputs)
    for name, axis in form.items():
        size = inputs[name].shape[axis]
        inputs[name] = inputs[name].take(np.random.default_rng(0).integers(0, size, 3 * size), axis)
    return by_onnx_runtime(dataclasses.replace(sample, inputs=inputs))


def outcome(sample, form, path, backend="torch"):
    """Whether it is "right" or "refused"; None if it gives no numbers. Raises if it is wrong."""
    model, expected = _observed(sample, form)
    if not expected:
        return None
    path.write_bytes(model.SerializeToString())
    names = [x.name for x in model.graph.input]
    axes = [None if form.get(name) == FIXED else form.get(name, 0) for name in names]
    inputs = tuple(sample.inputs.get(name, CLOCK) for name in names)
    try:
        program = tw.compile(path, inputs, time_dim=axes, backend=backend, max_length=1000)
    except (tw.NotStreamable, tw.Unsupported, tw.CaptureError) as refusal:
        assert "please report it" not in str(refusal), refusal
        return "refused"
    if program._interface.model.draws_noise:  # the test holds one draw of many
        return None
    is_half = any(y.dtype.name.endswith("float16") for y in sample.outputs if hasattr(y, "dtype"))
    tolerance = 1e-2 if is_half else checking.TOLERANCE
    found = _streamed(program, inputs, axes)
    try:
        _assert_equal(found, expected, tolerance)
    except AssertionError:  # a few tests expect rounded numbers, or more than float32 can give
        if (second_opinion := by_onnx_runtime(sample)) is None:
            raise
        _assert_equal(found, _observed(second_opinion, form)[1], tolerance)
    if "clock" not in names and (longer := _longer(sample, form)):
        found = _streamed(program, [longer.inputs[name] for name in names], axes)
        _assert_equal(found, _observed(longer, form)[1], tolerance)
    return "right"


def kind_of(form):
    return "constant" if not form else FIXED if FIXED in form.values() else "streamed"
