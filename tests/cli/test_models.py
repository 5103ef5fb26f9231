"""MODEL as a saved program or an ONNX file, and the commands that write those."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
from onnx import helper, numpy_helper

import tickwise as tw
from tests.support.command import in_this_process, offline_result  # noqa: F401
from tests.support.law import assert_equal
from tickwise.targets.cpu import compiler

COMPILE = "compile nets.py:with_example -o net.tick --sample-rate 8000 --chunk 32"


def samples():
    return soundfile.read("in.wav", dtype="float32")[0]


def test_a_saved_program_serves_every_command_without_torch(tickwise):
    assert re.match("net.tick: ratio 1/2, look-ahead 4", tickwise(COMPILE).out)
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        from tickwise.cli import app
        for command in sys.argv[1:]:
            assert not app(command.split(), standalone_mode=False)
    """
    commands = [
        "run net.tick in.wav -o out.npy",
        "explain net.tick",
        "check net.tick",
        "bench net.tick --seconds 0 --profile",
        "compile net.tick -o other.tick --chunk 8",
        "export net.tick -o c",
    ]
    out = subprocess.check_output([sys.executable, "-c", script, *commands], text=True)
    assert re.search(
        r"(?s)\(0.5 ms\).*ok: 8 .*pushes of 32 frames.*faster than real time.*c/net.h", out
    )
    assert_equal(np.load("out.npy"), offline_result("halving", samples()))
    assert_equal(tw.load("other.tick")(samples().T[None]), offline_result("halving", samples()))


def test_a_saved_program_knows_its_rate(tickwise):
    tickwise(COMPILE)
    soundfile.write("fast.wav", np.zeros((1600, 2)), 16000)
    command = "run net.tick fast.wav -o out.wav"
    assert "expected 8000 Hz, got 16000 Hz" in tickwise(command).err
    assert "was saved for 8000 Hz" in tickwise(f"{command} --sample-rate 16000").err
    assert tickwise(f"{command} --resample").status == 0
    assert soundfile.info("out.wav").frames == 400


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("explain absent.tick", 1, "No such file"),
        ("explain cut.tick", 1, "cannot load 'cut.tick'"),
        ("explain net.tick --shape 1,2,9", 2, "does not apply to a .tick file"),
        ("compile net.tick -o net.wav", 2, "ending in .tick"),
        ("compile nets.py:global_norm --shape 1,2,9 -o net.tick", 1, "averages over all time"),
        ("compile net.tick -o nowhere/net.tick", 1, "nowhere/net.tick: No such file"),
        ("export net.tick -o net.c", 2, "expected a folder"),
        ("export net.tick -o c --name ../x", 1, "name"),
        ("export net.tick -o c --cpu z80", 2, "z80"),
        ("export net.tick -o x.onnx --cpu neon", 2, "only applies to C"),
    ],
)
def test_a_refusal_spares_the_saved_program(tickwise, command, status, message):
    tw.compile(torch.nn.ReLU(), torch.zeros(1, 8)).save("net.tick")
    Path("cut.tick").write_bytes((data := Path("net.tick").read_bytes())[:-9])
    result = tickwise(command)
    assert result.status == status and message in result.err
    assert Path("net.tick").read_bytes() == data


def test_exported_c_runs_under_a_name_made_from_any_file_name(tickwise):
    tickwise(COMPILE)
    Path("net.tick").rename(name := "2 nets; *.tick")
    assert tickwise("export -o c --cpu generic", name).out == "c/model_2_nets.h\n"
    command = compiler.find_compiler().command
    cc = command[: command.index("-std=gnu11")]
    subprocess.run([*cc, *Path("c").glob("*.c"), "-o", "main", "-lm"], check=True)
    out = subprocess.check_output(["./main"], input=samples().tobytes())
    assert_equal(np.frombuffer(out, np.float32).copy(), offline_result("halving", samples())[0, 0])


def test_the_exported_step_is_the_librarys(tickwise):
    tickwise(COMPILE)
    assert tickwise("export net.tick -o step.onnx") == (0, "step.onnx\n", "")
    tw.load("net.tick").export_onnx("same.onnx")
    assert Path("step.onnx").read_bytes() == Path("same.onnx").read_bytes()
    assert "it is the model" in tickwise("export step.onnx -o ./step.onnx").err


def test_a_model_with_a_fixed_input(tickwise):
    options = "nets.py:Scaled --shape 1,2,20 --shape 2,1 --time-dim 2,none"
    assert tickwise(f"check {options}").out.startswith("ok")
    assert tickwise(f"compile {options} -o net.tick").status == 0
    assert json.loads(tickwise("bench net.tick --seconds 0 --profile --json").out)["chunk"] == 1
    command = "run net.tick in.wav -o out.wav"
    assert "the model has 1 (gain), and --fixed gives 0" in tickwise(command).err
    np.save("gain.npy", [[0.5], [-1]])
    np.save("flat.npy", [0.5, -1])
    assert "flat.npy: gain: expected shape (2, 1)" in tickwise(f"{command} --fixed flat.npy").err
    for text, gain in (("gain.npy", [0.5, -1]), (".25", 0.25)):
        assert tickwise(f"{command} --fixed {text}").status == 0
        np.testing.assert_array_equal(soundfile.read("out.wav")[0], samples() * gain)


def save_onnx(nodes, shape, outputs=("y",)):
    """`net.onnx`, with an input `x`, and weights `w` for a convolution of 2 channels to 2."""
    weights = np.random.default_rng(0).standard_normal((2, 2, 3), np.float32)
    graph = helper.make_graph(
        [
            helper.make_node(op, reads, [makes], **attributes)
            for op, reads, makes, attributes in nodes
        ],
        "net",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(weights, "w")],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "net.onnx")


def onnx_runtime(x):
    session = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
    return [torch.from_numpy(y) for y in session.run(None, {"x": np.ascontiguousarray(x)})]


CONV = ("Conv", ["x", "w"], "y", {"pads": [1, 1]})


def test_an_onnx_file_serves_every_command_and_tells_its_shape(tickwise):
    save_onnx([CONV, ("Tanh", ["y"], "../z", {})], ["batch", 2, "n_samples"], ["y", "../z"])
    assert tickwise("run net.onnx in.wav -o out/ --to npy") == (0, "", "")
    y, z = onnx_runtime(samples().T[None])
    assert_equal(np.load("out/in.y.npy"), y)
    assert_equal(np.load("out/in.z.npy"), z)
    assert json.loads(tickwise("explain net.onnx --json").out)["receptive_field"] == 3
    assert tickwise("check net.onnx").out.startswith("ok: 8 streams")
    for command in ("bench net.onnx --seconds 0", "export net.onnx -o step.onnx"):
        assert tickwise(command).status == 0
    assert (
        tickwise("compile net.onnx --inputs y --outputs ../z --shape 1,2,9 -o tanh.tick").status
        == 0
    )
    assert_equal(tw.load("tanh.tick")(y.numpy()), z)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ([None, 2, None], "", (1, 2, "n")),
        ([None, 2], "", ("n", 2)),
        (["T", "B", 2], "", ("n", 1, 2)),
        (["batch_size", "s12", 2], "", (1, "n", 2)),
        ([None, None, 2], "--time-dim 0", ("n", 1, 2)),
        ([None, None, None], "--time-dim 1 --shape 1,9,5", (1, "n", 5)),
        ([None, None, 2], "", "any of the axes [0, 1]; pass --time-dim"),
        (["batch", 2, 100], "", "no axis open for time"),
        (["unk__7", 12, 5], "", "axis 0 may be a batch"),
        (["unk__7", 12], "", "pass --time-dim 0"),
        ([None, 1, 100], "", "axis 0 may be a batch"),
        (["n_samples", "s1", 5], "", "axis 0 may be a batch"),
        (["unk__7", 12, 5], "--time-dim 0", ("n", 12, 5)),
        (["sequence_length", 1, 5], "", ("n", 1, 5)),
        (["s0", "batch", 5], "", ("n", 1, 5)),
        ([None, None, None], "--time-dim 2", "pass --shape"),
        (None, "", "pass --shape"),
        ([None, 2], "--time-dim 0,1", "a --time-dim for each of `x`, got 2"),
        ([None, 2], "--time-dim 5", "no axis"),
        ([None, 2], "--outputs z", "has no tensor `z`"),
    ],
)
def test_time_is_found_among_the_open_axes_or_asked_for(tickwise, shape, options, expected):
    save_onnx([("Relu", ["x"], "y", {})], shape)
    result = tickwise(f"compile net.onnx -o net.tick --backend torch {options}")
    if isinstance(expected, str):
        assert result.status == 1 and expected in result.err
    else:
        program = tw.load("net.tick", backend="torch")
        assert program._interface.model.inputs[0].shape("n") == expected


def test_the_rows_of_a_table_are_taken_for_time_with_a_warning(tickwise):
    save_onnx([("Relu", ["x"], "y", {})], [None, 2])
    status, _, err = tickwise("explain net.onnx --backend torch")
    assert status == 0 and re.search("warning: .*may be a batch.*--time-dim 0", err)
    assert tickwise("explain net.onnx --backend torch --time-dim 0").err == ""


def test_explain_lists_cuts_that_can_be_pasted(tickwise):
    before, after = 'a, "$(b)"', "-after; x"
    nodes = [
        ("Conv", ["x", "w"], before, {}),
        ("Softmax", [before], after, {"axis": 2}),
        ("Conv", [after, "w"], "late", {}),
        ("Relu", ["late"], "y", {}),
    ]
    save_onnx(nodes, [1, 2, "time"])
    status, _, err = tickwise("explain net.onnx")
    cuts = err.partition("possible cuts:\n")[2].splitlines()
    assert status == 1 and len(cuts) == 2
    for cut in cuts:
        assert tickwise("check net.onnx", *shlex.split(cut, comments=True)).out.startswith("ok")
