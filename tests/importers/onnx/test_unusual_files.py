"""Valid files of the kinds that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tickwise as tw
from tests.importers.onnx.cases import CASES, IMAGE, case
from tests.importers.onnx.files import assert_streams_like_runtime, example_for, run_on
from tickwise.importers.onnx.call import LOWERINGS
from tickwise.importers.onnx.oracle import offline

WEIGHTS = np.arange(-12, 12).reshape(2, 4, 3)


def kernel_from(body, opset=21, **constants):
    """A convolution needs the value of its kernel `w`, which `body` computes from constants."""
    return case(f"{body} y = Conv(x, w)", opset=opset, **constants)


FOLDED = {
    **{
        f"batch norm at {opset}": kernel_from(
            "w = BatchNormalization(c, s, b, b, v)",
            opset,
            c=(2, 4, 3),
            s=(4,),
            b=(4,),
            v=[0.5, 1, 2, 3],
        )
        for opset in (11, 13, 15)
    },
    **{
        f"{op} at {opset}": kernel_from(f"w = {op}(c)", opset, c=(2, 4, 3))
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for opset in (11, 13)
    },
    **{
        f"group norm at {opset}": kernel_from(
            "w = GroupNormalization<num_groups = 2>(c, s, b)", opset, c=(2, 4, 3), s=(n,), b=(n,)
        )
        for opset, n in ((18, 2), (21, 4))
    },
    **{
        f"quantised at {opset}": kernel_from(
            "w = DequantizeLinear(q, s, z)", opset, q=WEIGHTS.astype("i1"), s=0.1, z=np.int8(-120)
        )
        for opset in (11, 13, 18, 19)
    },
    "batch norm in training": kernel_from(
        "w, m, n, o, p = BatchNormalization(c, s, s, u, v)",
        13,
        c=(2, 4, 3),
        s=(4,),
        u=(4,),
        v=[1.0] * 4,
    ),
    "quantised by channel": kernel_from(
        "w = DequantizeLinear<axis = 0>(q, s)", 13, q=WEIGHTS.astype("i1"), s=[0.1, 0.3]
    ),
    "quantised in blocks": kernel_from(
        "w = DequantizeLinear<block_size = 3>(q, s)", q=WEIGHTS.astype("i1"), s=(2, 2, 3)
    ),
    "saturated": kernel_from(
        "q = QuantizeLinear(c, s) w = DequantizeLinear(q, s)", 11, c=WEIGHTS * 1e9, s=0.1
    ),
    "axes in any order": kernel_from(
        "u = Unsqueeze<axes = [4, 0, 3]>(c) w = Squeeze<axes = [4, 0]>(u)",
        11,
        c=(2, 4),
    ),
    "backwards from before the start": kernel_from(
        "w = Slice(c, far, end, last, last)", c=(2, 4, 3), far=[-9], end=[-99]
    ),
    "inserted at the end": kernel_from(
        """s = SequenceConstruct(a) t = SequenceInsert(s, b, one)
        w = ConcatFromSequence<axis = 2>(t)""",
        a=(2, 4, 1),
        b=(2, 4, 2),
    ),
    "an axis as a vector": case("w = CumSum(c, first) y = Add(x, w)", c=(4, 1)),
    "fractions as indices": kernel_from(
        "w = OneHot(c, depth, marks)", c=np.full((2, 4), 1.5), depth=3.0, marks=[-1.0, 2.0]
    ),
}
LENIENT = {
    "no auto_pad": case('y = Conv<auto_pad = "">(x, w)', w=(2, 4, 3)),
    "an axis twice": case("y = ReduceSum(x, twice)", twice=[1, -2]),
    "batch norm of a vector": case(
        "y = BatchNormalization(x, s, s, s, v)", "float[T] x", s=(1,), v=[2.0]
    ),
    "a note": case('y = Relu<__note = "of a tool">(x)'),
    "attributes without effect": case(
        """a = Reshape<allowzero = 1>(x, to) b = Dropout<seed = 3>(a)
        c = ReduceSum<noop_with_empty_axes = 1>(b, second)
        y = Gemm<beta = 0.5>(c, w)""",
        "float[T, 4] x",
        to=[-1, 2],
        w=(1, 3),
    ),
}
REFUSED = {
    "no copies": case("y = Tile(x, times)", times=[1, 0, 1]),
    "resized to nothing": case('y = Resize(x, "", scales)', scales=[1, 0.1, 1]),
    "a pool beyond its axis": case("y = MaxPool<kernel_shape = [1, 7]>(x)", IMAGE),
    "a sum that broadcasts": case('y = Einsum<equation = "bct,oc->bot">(x, w)', w=(3, 1)),
    "a dilated pool with auto_pad": case(
        'y = MaxPool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER">(x)'
    ),
    "a flag of 2": case("y = ReduceSum<keepdims = 2>(x, second)"),
    "many pieces": case("s = SplitToSequence(x) y = SequenceAt(s, zero)", "float[5000, T] x"),
    "random dropout of a constant": case(
        "w = Dropout(c, ratio, on) y = Add(x, w)", c=(4, 1), ratio=0.5, on=True
    ),
}


@pytest.mark.parametrize("name", [*FOLDED, *LENIENT])
def test_an_unusual_file_streams_like_onnx_runtime(name, tmp_path):
    assert_streams_like_runtime({**FOLDED, **LENIENT}[name], tmp_path, backend="torch")


@pytest.mark.parametrize("name", CASES)
def test_a_graph_of_constants_gives_what_onnx_runtime_does(name, tmp_path):
    model = onnx.ModelProto.FromString(CASES[name].SerializeToString())
    graph, names = model.graph, [x.name for x in model.graph.input]
    graph.initializer.extend(map(numpy_helper.from_array, example_for(model)[0], names))
    del graph.input[:], graph.output[:]
    repeat = "result = Reshape(y, upright) repeated = Where(clock, result, result)"
    graph.MergeFrom(case(repeat, "bool[T] clock", "repeated", upright=[-1, 1]).graph)
    assert_streams_like_runtime(model, tmp_path, backend="torch")


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_onnx_runtime_runs_is_not_blamed(name, tmp_path):
    with pytest.raises((tw.Unsupported, tw.NotStreamable), match="Fix: "):
        run_on(tw.compile, REFUSED[name], tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    session.run(None, {"x": example_for(REFUSED[name])[0][0]})


@pytest.mark.parametrize("index", [[1, 3], [[1, 0], [3, 0]]])
def test_sparse_tensors_are_read(index, tmp_path):
    values, index = numpy_helper.from_array(np.float32([2, -3]), "k"), np.array(index)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(index), [4, 1])
    stored, held = case("y = Add(x, k)"), case("y = Add(x, k)")
    stored.graph.sparse_initializer.append(sparse)
    held.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    for model in (stored, held):
        assert_streams_like_runtime(model, tmp_path, backend="torch")


def results(model, x, folder, **options):
    """The program's, and ONNX Runtime's."""
    onnx.save(model, folder / "model.onnx")
    found = tw.compile(folder / "model.onnx", x, **options)(x)
    return found, offline(folder / "model.onnx", x, {})[1]([x])[0]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_means_are_exact(dtype, tmp_path):
    x = np.random.default_rng(0).integers(-(2**25), 2**25, (1, 41, 50)).astype(dtype)
    x[..., :3] = [1, -1, 2**24 + 1]
    body = """a = ReduceMean(x, second) b = ReduceL1(x, second) c = ReduceMean(k, second)
        d = Add(a, c) y = Concat<axis = 1>(a, b, d)"""
    model = case(body, f"{dtype}[1, 41, T] x", k=x[..., 4:5])
    np.testing.assert_array_equal(*results(model, x, tmp_path), strict=True)


@pytest.mark.parametrize(
    ("opset", "domain", "scale", "zero"),
    [
        (11, "", 0.1, np.uint8(128)),
        (13, "", [0.1, 0.5, 0.03, 2], np.int8([0, -128, 5, 127])),
        (21, "", 0.001, np.uint16(30000)),
        (21, "", 0.5, np.array(-1, helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))),
        (17, "com.microsoft.", 0.001, np.int16(7)),
    ],
)
def test_quantised_pairs_give_the_very_same_numbers(opset, domain, scale, zero, tmp_path):
    x = np.random.default_rng(0).normal(0, 9, (1, 4, 400)).astype(np.float32)
    x[..., :100] = (np.arange(-50, 50) + 0.5) * np.reshape(scale, (-1, 1))  # ties
    x[..., -2:] = [1e6, -1e6]
    body = f"q = {domain}QuantizeLinear(x, s, z) y = {domain}DequantizeLinear(q, s, z)"
    model = case(body, opset=opset, s=scale, z=zero)
    model.opset_import.add(domain="com.microsoft", version=1)
    np.testing.assert_array_equal(*results(model, x, tmp_path), strict=True)


def test_codes_may_be_moved_between_a_pair(tmp_path):
    body = """q = QuantizeLinear(x, s, z) t = Transpose(q) p = Transpose(t)
        d = DequantizeLinear(p, s, z) y = Conv(d, w)"""
    model = case(body, outputs="y, t", opset=13, s=0.01, z=np.int8(3), w=(2, 4, 3))
    assert_streams_like_runtime(model, tmp_path)


def test_an_attribute_that_a_lowering_never_reads_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "LeakyRelu", lambda call: call.array())
    run_on(tw.compile, case("y = LeakyRelu<alpha = 0.01>(x)"), tmp_path, backend="torch")
    with pytest.raises(tw.Unsupported, match="`alpha`, which tickwise does not handle"):
        run_on(tw.compile, case("y = LeakyRelu<alpha = 0.5>(x)"), tmp_path)
