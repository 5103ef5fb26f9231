"""Cutting ONNX files, and what is said of those that cannot stream or cannot be read."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tickwise as tw
from tests.importers.onnx.cases import CASES, FRAMES, STEPS, TIME, attention, case, recurrent
from tests.importers.onnx.files import assert_streams_like_runtime, example_for, run_on
from tests.support.manual import blocks
from tests.support.paths import ROOT

X = np.ones((1, 4, 12), np.float32)
BLOCKED = """[stem] a = Conv(x, w) [act] b = Relu(a) [norm] c = InstanceNormalization(b, s, s)
    [middle] d = Conv(c, w) [share] n = Softmax(d) e = Add(d, n)
    [head] f = Conv(e, w) y = Mul(f, g)"""


def blocked():
    return case(BLOCKED, "float[1, 4, T] x, float[4, 1] g", w=(4, 4, 3), s=(4,))


def saved(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


NOT_STREAMABLE = {
    "averages over all time": case("[here] m = ReduceMean(x, last) y = Sub(x, m)"),
    "pools over all time": case("[here] m = GlobalAveragePool(x) y = Mul(x, m)"),
    "softmax over all time": case("[here] y = Softmax(x)"),
    "reverses time": case("[here] y = Slice(x, last, end, last, last)", end=[-(2**62)]),
    "backwards over time": recurrent("GRU", ', direction = "bidirectional"', 2),
    "length as a value": case(f"{TIME} f = Cast<to = 1>(n) [here] y = Div(x, f)"),
    "keeps the last frames": case("[here] y = Slice(x, last, end, last)", end=[2**62]),
    "all of time at once": case("[here] y, i = TopK(x, second)"),
    "attends to all future": attention("masked = Identity(scores)"),
    "depends on the data": case("[here] i = NonZero(x) y = Cast<to = 1>(i)"),
    "picks frames": case(
        f"{TIME} a = Range(zero, n, one) i = Mod(a, three) [here] y = Gather<axis = 2>(x, i)"
    ),
}
FROZEN = {
    "reshapes time": case("[here] y = Reshape(x, fixed)", fixed=[1, 2, 2, 12]),
    "among its operands": case("[here] y = Add(x, table)", table=(4, 12)),
    "keeps only the first 12": case("[here] y = Slice(x, first, stop, last)", stop=[12]),
    "resizes time": case('[here] y = Resize(x, "", "", fixed)', fixed=[1, 4, 24]),
    "among its parts": case("[here] y, z = Split<axis = 2>(x, fixed)", fixed=[10, 2]),
    "indexes time": case("[here] y = Gather<axis = 2>(x, fixed)", fixed=list(range(12))),
    **{
        reason: case(
            f"""{TIME} {condition} [here] y = If(c) <then_branch = a () => (t) {{ t = Relu(x) }},
            else_branch = b () => (e) {{ e = Tanh(x) }}>""",
            **constants,
        )
        for reason, condition, constants in (
            ("another path", "r = Mod(n, two) c = Equal(r, zero)", {}),
            ("for some lengths", "c = Less(n, most)", {"most": 500}),
            ("branches on the data", "c = Less(g, g)", {"inputs": "float[1, 4, T] x, float g"}),
        )
    },
}
UNSUPPORTED = {
    "`LRN`, which tickwise does not have": case("[here] y = LRN<size = 3>(x)"),
    "`local.Fancy`": case("[here] y = local.Fancy(x)"),
    "its own `clip`": recurrent("RNN", ', activations = ["Relu"], clip = 1.0'),
    "`Misspelt`": case("[here] y = Misspelt(x)"),
    "float16": case("[here] h = Cast<to = 10>(x) y = Cast<to = 1>(h)"),
    "quantised": case(
        "q = QuantizeLinear(x, s) [here] y = MatMulInteger(w, q)",
        s=0.1,
        w=np.ones((2, 4), np.uint8),
    ),
    "a scale that depends": case("[here] y = QuantizeLinear(x, g)", "float[T] x, float g"),
    "uint16": case("q = QuantizeLinear(x, s, z) [here] y = Transpose(q)", s=0.1, z=np.uint16(0)),
    "keepdims=2": case("[here] y = ReduceSum<keepdims = 2>(x, second)"),
    "stash_type=10": case("[here] y = LayerNormalization<stash_type = 10>(x, s)", FRAMES, s=(4,)),
    "too large": case("[here] c = ConstantOfShape(huge) y = Add(x, c)", huge=[2**20, 2**20, 1]),
}
DAMAGED = {
    r"kernel of shape \[2, 3, 3\] for an input of \[1, 4, T\]": case(
        "[here] y = Conv(x, w)", w=(2, 3, 3)
    ),
    "`strides` of": case("[here] y = Conv<strides = [0]>(x, w)", w=(2, 4, 3)),
    "names the axes": case("[here] y = Softmax<axis = 3>(x)"),
    "cannot reshape": case("[here] y = Reshape(g, to)", "float[T] x, float[4] g", to=[3]),
    "sizes of 4 and 3": case("[here] y = Add(x, w)", w=(3, 1)),
    "cannot take int64": case("[here] y = Add(x, one)"),
    "wrong attribute": case("[here] y = Relu<alpha = 1.0>(x)"),
    "index outside": case("[here] y = Gather<axis = 1>(x, far)", far=[4]),
    "expands without end": case(
        "[here] y = local.again(x)",
        after="""<domain: "local", opset_import: ["local" : 1]>
        again (i) => (o) { o = local.again(i) }""",
    ),
}
REFUSALS = {
    tw.NotStreamable: NOT_STREAMABLE,
    tw.CaptureError: FROZEN,
    tw.Unsupported: UNSUPPORTED,
    tw.BadInput: DAMAGED,
}


@pytest.mark.parametrize(("kind", "reason"), [(k, r) for k, each in REFUSALS.items() for r in each])
def test_a_refusal_names_its_node_and_a_fix(kind, reason, tmp_path):
    with pytest.raises(kind, match=f"node `(here|y)` .*{reason}.*Fix: "):
        run_on(tw.compile, REFUSALS[kind][reason], tmp_path)


def test_every_blocker_is_listed_and_every_listed_cut_streams(tmp_path):
    with pytest.raises(tw.NotStreamable, match=r"(?s)2 blockers.*`norm`.*`share`") as refusal:
        run_on(tw.compile, blocked(), tmp_path)
    cuts = str(refusal.value).partition("possible cuts:\n")[2].splitlines()
    assert sorted(cuts) == [
        "  - inputs=['c'], outputs=['d'] (1 node, on an input of shape [1, 4, T])",
        "  - inputs=['e', 'g'] (2 nodes, on an input of shape [1, 4, T])",
        "  - outputs=['b'] (2 nodes)",
    ]
    x, g = example_for(blocked())[0]
    for cut in cuts:
        names = {key: ast.literal_eval(text) for key, text in re.findall(r"(\w+)=(\[.*?\])", cut)}
        count = len(names.get("inputs", "x"))
        assert tw.check(
            tmp_path / "model.onnx", (x, g)[:count], time_dim=(2, None)[:count], **names
        )


def test_unknown_ops_are_listed_even_where_no_shape_is_known(tmp_path):
    with pytest.raises(tw.Unsupported, match=r"(?s)2 blockers.*`local.Alpha`.*`local.Beta`"):
        run_on(tw.compile, case("a = local.Alpha(x) b = Relu(a) y = local.Beta(b)"), tmp_path)


def test_a_cut_of_the_outputs_still_takes_an_example_for_every_input(tmp_path):
    assert_streams_like_runtime(blocked(), tmp_path, outputs=["b", "a"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "ee"}, r"no tensor `ee`; similar names: \['e'"),
        ({"inputs": "head"}, r"that node reads \['e', 'w'\] and makes \['f'\]"),
        ({"inputs": "e"}, r"need \['g'\] as well"),
        ({"inputs": ["a", "e"], "outputs": "b"}, r"do not depend on \['e'\]"),
        ({"outputs": ["b", "b"]}, "each once"),
        ({"outputs": 3}, "names of tensors"),
        ({}, r"one example for each of the inputs \['x', 'g'\]"),
    ],
)
def test_a_wrong_cut_is_explained(options, message, tmp_path):
    with pytest.raises(tw.BadInput, match=message):
        tw.compile(saved(blocked(), tmp_path), X, **options)


def test_an_example_is_checked_against_the_file(tmp_path):
    path = saved(case("y = Relu(x)"), tmp_path)
    with pytest.raises(
        tw.BadInput, match=r"has shape \[1, 4, \?\], but its example has \[1, 3, 12"
    ):
        tw.compile(path, X[:, :3])
    with pytest.raises(tw.CaptureError, match=r"axis 1 is fixed.*`time_dim`.*dynamic axis"):
        tw.compile(path, X, time_dim=1)
    with pytest.raises(tw.BadInput, match="takes int64, but its example is float32"):
        tw.compile(saved(CASES["integers"], tmp_path), X)


def test_final_states_are_left_out_unless_they_are_asked_for_or_used(tmp_path):
    gru = "y, last_h = GRU<hidden_size = 5>(x, w, r) h = Squeeze(last_h, first)"
    weights = {"w": (1, 15, 3), "r": (1, 15, 5)}
    model = case(gru, STEPS, "h, y", **weights)
    assert_streams_like_runtime(model, tmp_path)
    assert run_on(tw.compile, model, tmp_path)(np.ones((7, 2, 3), "f")).shape == (7, 1, 2, 5)
    for graph, options in (
        (model, {"outputs": ["y", "h"]}),
        (case(f"{gru} z = Tanh(h)", STEPS, "y, z", **weights), {}),
        (case(gru, STEPS, "h", **weights), {}),
    ):
        with pytest.raises(tw.NotStreamable, match="final state"):
            run_on(tw.compile, graph, tmp_path, **options)


def test_a_branch_for_short_inputs_makes_a_short_stream_an_error(tmp_path):
    model = case(
        f"""{TIME} c = Greater(n, three) y = If(c) <then_branch = a () => (t) {{ t = Relu(x) }},
        else_branch = b () => (e) {{ e = Tanh(x) }}>"""
    )
    with pytest.raises(tw.BadInput, match="Push 1 more"):
        run_on(tw.compile, model, tmp_path)(X[..., :3])


def test_a_file_that_is_no_model_is_bad_input(tmp_path):
    whole, path = CASES["norms"].SerializeToString(), tmp_path / "model.onnx"
    for data in (b"", whole[:100], b"<html>Not found</html>"):
        path.write_bytes(data)
        with pytest.raises(tw.BadInput, match=r"cannot use .*model.onnx.*download or export"):
            tw.compile(path, X)
    for wrong in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(tw.BadInput, match=wrong.name):
            tw.compile(str(wrong), X)
    with pytest.raises(tw.Unsupported, match=r"opset 9.*version_converter"):
        tw.compile(saved(case("y = Relu(x)", opset=9), tmp_path), X)
    with pytest.raises(tw.BadInput, match="depends on its own output"):
        tw.compile(saved(case("a = Add(x, y) y = Relu(a)"), tmp_path), X)


def test_a_program_with_several_outputs_is_saved_and_loaded(tmp_path):
    run_on(tw.compile, CASES["two outputs"], tmp_path).save(tmp_path / "model.tick")
    y, z = tw.load(tmp_path / "model.tick")(-X)
    assert not y.any() and z.shape == (1, 2, 10)


def test_nodes_may_come_in_any_order(tmp_path):
    assert_streams_like_runtime(case("y = Relu(a) a = Neg(x)"), tmp_path, backend="torch")


def test_names_cannot_break_out_of_generated_code(tmp_path):
    model = case("y = Conv(x, w)", w=(2, 4, 3))
    model.graph.node[0].name = "*/\n#error escaped\\"
    assert_streams_like_runtime(model, tmp_path)


@pytest.fixture
def external(tmp_path):
    """A model whose data is in another file, and a function that changes its entry for that."""
    (tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = saved(case("y = Conv(x, w)", w=(2, 4, 3)), tmp_path / "model", **options)
    (tmp_path / "elsewhere").write_bytes((path.parent / "weights").read_bytes())

    def changed(**entries):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.with_name("changed.onnx").write_bytes(model.SerializeToString())
        return path.with_name("changed.onnx")

    return changed


def test_external_data_stays_within_the_folder_and_the_file(external, tmp_path):
    assert tw.check(external(), X, backend="torch")
    (tmp_path / "model/link").symlink_to(tmp_path / "elsewhere")
    for location in ("../elsewhere", tmp_path / "elsewhere", "link"):
        with pytest.raises(tw.BadInput, match="outside the model's folder"):
            tw.compile(external(location=location), X)
    for entries, reason in (
        ({"location": "absent"}, "not in the model's folder"),
        ({"location": "."}, "not in the model's folder"),
        ({"offset": 2**40}, "too short"),
        ({"offset": -4}, "too short"),
        ({"length": 8}, "cannot be read"),
        ({"length": "many"}, "cannot be read"),
    ):
        with pytest.raises(tw.BadInput, match=reason):
            tw.compile(external(**entries), X)


def test_a_cache_may_link_a_model_and_its_data_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(external(location="linked"))
    (tmp_path / "snapshot/linked").symlink_to(tmp_path / "model/weights")
    assert tw.check(tmp_path / "snapshot/model.onnx", X, backend="torch")


def test_checking_a_file_never_imports_torch(tmp_path):
    path = saved(CASES["gru"], tmp_path)
    code = f"""
import sys, numpy, tickwise
assert tickwise.check({str(path)!r}, numpy.ones((9, 2, 3)), time_dim=0)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_silero_streams_from_its_own_file():
    spec = importlib.util.find_spec("silero_vad") or pytest.skip("needs silero-vad")
    path = Path(spec.origin).parent / "data/silero_vad_16k_sequence.onnx"
    random = np.random.default_rng(0)
    example = tuple(random.normal(0, 0.1, s) for s in ((20, 576), (1, 1, 128), (1, 1, 128)))
    assert tw.check(path, example, time_dim=(0, None, None))
    assert "speech from" in run_example("silero_onnx.py")


@pytest.mark.download
def test_pipers_decoder_is_found_in_its_voice_and_streams(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    text = np.ones((1, 20), np.int64), np.array([20]), np.ones(3, np.float32)
    with pytest.raises(tw.NotStreamable, match=r"inputs=\['/Mul_7_output_0'\] .*\[1, 192, T\]"):
        tw.compile(path, text, time_dim=(1, None, None))
    latents = np.random.default_rng(0).normal(size=(1, 192, 12))
    assert tw.check(path, latents, inputs="/Mul_7_output_0", chunk=8)
    assert "first audio" in run_example("piper.py", tmp_path / "speech.wav")


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/onnx.md", "python")), {})
    assert re.search(r"(?s)1 blocker.*inputs=.*\[1, 8, T\].*outputs=", capsys.readouterr().out)
