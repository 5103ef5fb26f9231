"""`tickwise run`, from its arguments to the files and statuses that it leaves."""

import contextlib
import csv
import gc
import io
import os
import pty
import re
import signal
import stat
import tracemalloc
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
import torch

from tests.support.command import in_this_process, offline_result, pipe_of, read, start  # noqa: F401
from tests.support.law import assert_equal
from tickwise.cli import factories, jobs, outputs, plot
from tickwise.cli.formats import npy, wav
from tickwise.cli.formats.signal import Product
from tickwise.ir import FLOAT
from tickwise.ir.model import Port


@pytest.fixture
def saved(tickwise):
    """A process starts much sooner on these than on PyTorch."""
    for name in ("doubling", "with_example"):
        assert tickwise(f"compile nets.py:{name} -o {name}.tick").status == 0


def samples(name="in.wav"):
    return soundfile.read(name, dtype="float32", always_2d=True)[0]


def test_each_format_in_and_out_gives_the_offline_result(tickwise):
    x = samples()
    expected = offline_result("halving", x)
    np.save("in.npy", x.T[None].astype(float))
    np.savetxt("in.csv", np.c_[np.arange(len(x)), x], delimiter=";", header="t;l;r", comments="")
    x.tofile("in.raw")
    for command in (
        "nets.py:halving in.wav -o out.wav",
        "nets:with_example in.raw --raw f32le -o out.csv --chunk 100",
        "nets.py:halving in.npy -o out.npy --backend torch",
        "nets.py:halving in.csv --columns l,r -o out.raw",
    ):
        assert tickwise(f"run {command}") == (0, "", "")
    assert soundfile.info("out.wav").samplerate == 4000
    assert_equal(samples("out.wav")[:, 0], expected[0, 0])
    assert_equal(np.loadtxt("out.csv", np.float32), expected[0, 0])
    assert_equal(np.load("out.npy"), expected)
    assert_equal(np.fromfile("out.raw", np.float32), expected[0, 0])


def test_a_float64_model_gets_and_gives_every_digit(tickwise):
    Path("steps.py").write_text(
        "import torch\n"
        "model = torch.nn.Conv1d(1, 1, 2, bias=False).double()\n"
        "model.weight.data[:] = torch.tensor([-1, 1])\n"
    )
    times = 1.7e9 + np.random.default_rng(0).uniform(0.5, 1.5, 50).cumsum()
    np.save("in.npy", times[None, None])
    np.savetxt("in.csv", np.c_[times, times], delimiter=",")
    soundfile.write("in.w64", times, 8000, "DOUBLE")
    for arguments in ("in.npy", "in.csv --mono", "in.w64"):
        assert tickwise(f"run steps.py:model {arguments} -o out.csv") == (0, "", "")
        np.testing.assert_array_equal(np.loadtxt("out.csv"), np.diff(times))


def test_an_array_that_may_lie_the_other_way_round_draws_a_warning(tickwise):
    np.save("batch.npy", np.ones((1, 99, 2), np.float32))
    status, _, err = tickwise("run nets.py:doubling batch.npy --mono -o out.npy")
    assert status == 0 and re.search("batch.npy: .*2 frames of 99 channels", err)
    assert "taken for 2 frames" in tickwise("run nets.py:Chatty batch.npy -o out.npy").err


def test_mono_and_resample_are_the_ways_out(tickwise):
    def tone(rate):
        return 0.2 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)

    soundfile.write("cd.flac", np.c_[0.5 * tone(44100), 1.5 * tone(44100)], 44100)
    command = "run nets.py:doubling cd.flac -o out.wav --sample-rate 16000"
    assert "cd.flac: expected 1 channel, got 2; --mono" in tickwise(command).err
    assert "expected 16000 Hz, got 44100 Hz; --resample" in tickwise(f"{command} --mono").err
    assert tickwise(f"{command} --mono --resample") == (0, "", "")
    found, rate = soundfile.read("out.wav")
    assert (rate, len(found)) == (16000, 32000)
    np.testing.assert_allclose(found[200:-200], 2 * tone(16000)[200:-200], atol=2e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("halving missing.wav -o out.wav", "missing.wav: No such file"),
        ("halving . -o out.wav", r"\.: Is a directory"),
        ("halving nets.py -o out.wav", "nets.py: "),
        ("halving in.wav -o out.mp4", r"ending in \.wav"),
        ("halving in.wav -o out.wav --to csv", "does not fit"),
        ("halving in.wav mono.wav -o out.wav", "need a folder"),
        ("halving in.wav ./IN.flac -o all/", "would have one name"),
        ("halving in.wav -o out.wav --input-rate 100", "it says 8000 Hz"),
        ("halving mono.wav -o out.wav", "no usual layout of its 1 channel"),
        ("with_example in.wav -o nowhere/out.wav", "cannot write nowhere/out.wav: No such"),
        ("with_example in.wav -o .", "in.wav: it is an input"),
        ("with_example in.wav -o /dev/full --to raw", "No space left"),
        ("with_example in.wav -o out.wav --resample", "needs --sample-rate"),
        ("with_example mono.wav -o out.wav", "expected 2 channels, got 1"),
        ("with_example empty.wav -o out.wav", "holds no frames"),
        ("with_example late.csv -o out.wav", "rate is unknown"),
        ("with_example late.csv -o out.wav --sample-rate 25", "12.5 Hz"),
        ("with_example late.csv -o out.wav --sample-rate 50", "line 40001, column 2: '1e'"),
        ("with_example huge.csv -o out.wav --sample-rate 50", "too large for float32"),
        ("with_example rows.npy -o out.wav", r"expected shape \(1, 2, n\), got \(9, 2\)"),
        ("with_example pcm.npy -o out.wav --sample-rate 50", "got int16; scale"),
        ("doubling rows.npy -o out.wav --mono", r"\(9, 2\) is 2 frames of 9 channels; transpose"),
        ("doubling rows.npy -o out.wav --columns 1", "2 frames of 9 channels"),
        ("Two in.wav -o out.wav", "2 outputs need a folder"),
    ],
)
def test_a_failure_is_one_line_and_spares_the_output(tickwise, tmp_path, arguments, message):
    if "/dev/full" in arguments and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    soundfile.write("mono.wav", np.zeros(100), 8000)
    soundfile.write("empty.wav", np.zeros((0, 2)), 8000)
    Path("late.csv").write_text("0.5,0.5\n" * 40000 + "0.5,1e\n")
    Path("huge.csv").write_text("0.5,1e39\n")
    np.save("rows.npy", np.zeros((9, 2)))
    np.save("pcm.npy", np.zeros((2, 9), np.int16))
    Path("out.wav").write_text("precious")
    status, out, err = tickwise(f"run nets.py:{arguments}")
    assert (status, out) == (1, "") and re.fullmatch(f"tickwise: .*{message}.*\n", err)
    assert Path("out.wav").read_text() == "precious" and not list(tmp_path.glob(".tickwise-*"))


@pytest.mark.parametrize(
    "options",
    [
        "--raw s13",
        "--channels 2",
        "--sample-rate nan",
        "--columns a,,b",
        "--shape 1,2,T",
        "--time-dim last",
        "--outputs y",
    ],
)
def test_wrong_usage_has_status_2(tickwise, options):
    assert tickwise(f"run nets.py:halving in.wav -o out.wav {options}").status == 2


def test_several_inputs_share_a_pool_and_one_failure_spares_the_rest(tickwise, monkeypatch):
    monkeypatch.setattr(jobs, "_MOST_OPEN_INPUTS", 3)
    monkeypatch.setattr(jobs, "_BLOCK_ELEMENTS", 512)
    lengths = {"a.wav": 2000, "b.flac": 1, "c.wav": 777, "d.wav": 3001, "e.flac": 300}
    for name, frames in lengths.items():
        soundfile.write(name, samples()[-frames:], 8000)
    Path("late.csv").write_text("0.5,0.5\n" * 600 + "0.5\n")
    names = " ".join(lengths)
    status, _, err = tickwise(
        f"run nets.py:with_example late.csv no.wav {names} -o all --threads 2"
    )
    assert status == 1 and re.findall(r"tickwise: (\S+):", err) == ["no.wav", "late.csv"]
    assert sorted(os.listdir("all")) == [f"{name[0]}.wav" for name in lengths]
    for name in lengths:
        expected = offline_result("halving", samples(name))
        assert_equal(samples(f"all/{name[0]}.wav").T[None], expected)


def test_tables_with_their_columns_in_another_order_draw_a_warning(tickwise):
    Path("a.csv").write_text("l,r\n0.5,1\n")
    Path("b.csv").write_text("r,l\n1,0.5\n")
    command = "run nets.py:with_example a.csv b.csv -o all"
    assert "b.csv: its columns are in another order; pass --columns l,r" in tickwise(command).err
    assert tickwise(f"{command} --columns l,r") == (0, "", "")
    assert Path("all/a.csv").read_text() == Path("all/b.csv").read_text()


def test_several_outputs_go_to_a_folder_at_their_own_rates(tickwise):
    assert tickwise("run nets.py:Two in.wav -o both/ --plot both.png") == (0, "", "")
    for index, expected in enumerate(offline_result("Two", samples())):
        name = f"both/in.output_{index}.wav"
        assert soundfile.info(name).samplerate == 8000 // 4**index
        assert_equal(samples(name).T[None], expected)
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")


def test_stdout_holds_only_the_result(tickwise):
    Path("in.csv").write_text("0.5,1\n2,3\n")
    status, out, err = tickwise("run nets.py:Chatty in.csv -o - --to csv")
    assert (status, out) == (0, "-0.5,-1\n-2,-3\n") and "forward" in err


def test_pad_reaches_a_length_that_the_model_takes(tickwise):
    command = "run nets.py:Skip in.wav -o out.npy"
    assert re.search("it has 3,001 frames.*--pad adds 3 ", tickwise(command).err)
    assert tickwise(f"{command} --pad").status == 0
    assert_equal(np.load("out.npy"), offline_result("Skip", np.pad(samples(), ((0, 3), (0, 0)))))


def test_a_model_of_tokens_takes_whole_numbers_in_its_range(tickwise):
    table = factories.call("nets.py:tokens")[0].weight.detach()
    for name, text in {"good": "3\n9\n0\n", "half": "3\n0.5\n", "high": "3\n10\n"}.items():
        Path(f"{name}.csv").write_text(text)
    err = tickwise("run nets.py:tokens good.csv half.csv high.csv -o out --to npy").err
    assert re.search("half.csv: .*got 0.5\n.*high.csv: .*from 0 to 9, got 10", err)
    Path("long.csv").write_text(f"{2**53 + 1}\n")
    assert "to be read exactly" in tickwise("run nets.py:tokens long.csv -o out.npy").err
    assert_equal(np.load("out/good.npy"), table[torch.tensor([[3, 9, 0]])])


@pytest.mark.parametrize(
    ("encoding", "bits"), [("s16le", 16), ("s24le", 24), ("s32le", 32), ("f32le", None)]
)
def test_loud_output_is_clipped_with_a_warning(tickwise, encoding, bits):
    np.save("in.npy", x := np.float32([0.25, -0.1, 0.75, -3, np.nan]))
    command = f"run nets.py:doubling in.npy -o out.wav --sample-rate 8000 --encoding {encoding}"
    status, _, err = tickwise(command)
    assert status == 0 and re.search(r"2 samples.*peak 6.*\n.*1 samples are NaN", err)
    expected = np.nan_to_num(2 * x).clip(-1, 1) if bits else 2 * x
    np.testing.assert_allclose(samples("out.wav")[:, 0], expected, atol=2.0 ** (1 - (bits or 32)))


def test_a_replaced_output_keeps_its_links_and_permissions(tickwise):
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    assert tickwise("run nets.py:with_example in.wav -o link.csv").status == 0
    assert Path("link.csv").is_symlink() and len(np.loadtxt("private.csv")) == 1501
    assert stat.S_IMODE(os.stat("private.csv").st_mode) == 0o600


def test_a_wav_header_turns_to_rf64_past_four_gigabytes(tmp_path):
    product = Product(Port("y", (2,), FLOAT, 0), Fraction(8000), "s16le", False, print)
    with (path := tmp_path / "sparse.wav").open("wb") as file, wav.writing(file, product):
        file.truncate(file.seek(5 << 30, io.SEEK_CUR))
    info = soundfile.info(path)
    path.unlink()
    assert (info.format, info.frames, info.channels) == ("RF64", (5 << 30) // 4, 2)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("order", "CF")
def test_npy_is_read_and_written_along_any_axis(tmp_path, monkeypatch, axis, order):
    monkeypatch.setattr(npy, "_SLAB_BYTES", 500)
    port = Port("y", (2, 3, 4), FLOAT, axis)
    x = np.random.default_rng(0).standard_normal(port.shape(23), np.float32)
    np.save(tmp_path / "in.npy", x.astype(">f4", order=order))
    product, out = Product(port, None, "f32le", False, print), str(tmp_path / "out.npy")
    with (tmp_path / "in.npy").open("rb") as file, outputs.writing(out, "npy", product) as write:
        for block in npy.read(file).signal(port, False).blocks(4):
            write(block)
    np.testing.assert_array_equal(np.load(out), x, strict=True)


def test_names_stay_text_in_file_names_and_cells(tmp_path):
    names = ["../../up", "/up", "UP", '=cmd|"x",\n\x1b[2J', "--"]
    ports = [Port(name, (), FLOAT, 0) for name in names]
    paths = outputs.Destination.of(f"{tmp_path}/", None, 1).paths("a/in.wav", ports, "csv")
    assert paths == [f"{tmp_path}/in.{n}.csv" for n in ("1_up", "2_up", "3_UP", "4_cmd_x_2J", "5")]
    with outputs.writing(paths[3], "csv", Product(ports[3], None, "f32le", True, print)) as write:
        write(np.float32([[-1]]))
    rows = list(csv.reader(Path(paths[3]).read_text().splitlines()))
    assert rows == [['\'=cmd|"x",\\n\\x1b[2J'], ["-1"]]


def test_names_stay_text_in_plots_and_messages(tickwise):
    Path(name := "$^$\x1b[2J\n.csv").write_text("$\\frac$,<b>\x1b[31m\n1.5,2\n3,4\n")
    assert tickwise("run nets.py:with_example -o out.npy --plot out.svg", name) == (0, "", "")
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")
    assert "$\\frac$" in Path("out.svg").read_text()
    err = tickwise("run nets.py:doubling -o out.npy", name).err
    assert "\x1b" not in err and err.count("\n") == 1 and "($\\frac$, <b>\\x1b[31m)" in err


def test_a_plots_outline_holds_the_extremes_of_each_stretch():
    x = np.random.default_rng(0).standard_normal((10_000, 2), np.float32)
    outline = plot.Outline("x", "ab", 1)
    for block in np.split(x, [0, 1, 700, 700, 2049, 9001]):
        outline.add(block)
    np.testing.assert_array_equal(outline.low, x.reshape(-1, 8, 2).min(axis=1))
    np.testing.assert_array_equal(outline.high, x.reshape(-1, 8, 2).max(axis=1))


@pytest.mark.parametrize(("source", "target"), [("wav", "npy"), ("npy", "wav"), ("csv", "csv")])
def test_a_longer_input_needs_no_more_memory(tickwise, monkeypatch, source, target):
    # Few blocks, since each leaves some hundred bytes in Python's free lists until those are full.
    block = 2048 if source == "csv" else 16384
    monkeypatch.setattr(jobs, "_BLOCK_ELEMENTS", 2 * block)
    monkeypatch.setattr(npy, "_SLAB_BYTES", 8192)
    run_all, peaks = jobs.run_all, []

    def traced(*arguments):
        gc.collect()
        tracemalloc.start()
        failures = run_all(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return failures

    monkeypatch.setattr(jobs, "run_all", traced)
    for frames in (10 * block, 40 * block):
        x = np.full((frames, 2), 0.125)
        soundfile.write("x.wav", x, 8000)
        np.save("x.npy", x.T)
        Path("x.csv").write_text("0.125,0.125\n" * frames)
        command = f"run nets.py:with_example x.{source} -o y.{target} --sample-rate 8000"
        assert tickwise(command).status == 0
    extra_output_bytes = 30 * block // 2 * 4
    assert peaks[1] - peaks[0] < extra_output_bytes / 2, peaks


def test_raw_samples_come_out_as_they_go_in_until_the_reader_leaves(saved):
    with start("run doubling.tick - --raw s16le -o -", bufsize=0) as process:
        for data, expected in ((b"\1\0\2", b"\2\0"), (b"\0", b"\4\0")):
            process.stdin.write(data)
            assert process.stdout.read(2) == expected
        process.stdout.close()
        process.stdin.write(b"\3\0")
        assert (process.wait(60), process.stderr.read()) == (-signal.SIGPIPE, b"")


def test_wav_goes_through_pipes_at_both_ends(saved):
    process = start("run with_example.tick - -o - --to wav")
    out, err = process.communicate(Path("in.wav").read_bytes())
    assert (process.returncode, err) == (0, b"")
    expected = offline_result("halving", samples())
    with pipe_of(out) as pipe:
        assert_equal(read(pipe)[0].astype(np.float32).T[None], expected)
    assert_equal(samples(io.BytesIO(out)).T[None], expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_job_with_progress_spares_the_output(saved, tmp_path, number):
    Path("out.npy").write_text("precious")
    Path("[bold]x").symlink_to("/dev/stdin")
    screen, terminal = pty.openpty()
    options = {"stderr": terminal, "bufsize": 0, "env": os.environ | {"TERM": "xterm"}}
    # A job that a script starts in the background inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with start("run doubling.tick [bold]x --raw s16le -o out.npy", **options) as process:
        os.close(terminal)
        process.stdin.write(bytes(2000))
        seen = b""
        while b"[bold]x: 1,000 frames" not in seen:
            seen += os.read(screen, 4096)
        assert list(tmp_path.glob(".tickwise-*"))
        process.send_signal(number)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 4096):
                seen += more
        assert process.wait(60) == -number and b"Traceback" not in seen
    os.close(screen)
    assert Path("out.npy").read_text() == "precious" and not list(tmp_path.glob(".tickwise-*"))


ECHO = """
import torch

class Echo(torch.nn.Module):
    def forward(self, mic, far):
        return mic - far.repeat_interleave(2, -1)

def make():
    return Echo(), (torch.zeros(1, 1, 40), torch.zeros(1, 1, 20))
"""


def test_each_streamed_input_takes_its_own_file(tickwise):
    Path("echo.py").write_text(ECHO)
    mic, far = np.random.default_rng(0).uniform(-1, 1, (2, 150_000)).astype(np.float32)
    for name, x, rate in ("mic", mic, 8000), ("far", far[:75_000], 4000), ("cut", far[:9], 4000):
        soundfile.write(f"{name}.wav", x, rate, "FLOAT")
    for given in "mic.wav --input far=far.wav", "--input far=far.wav --input mic=mic.wav":
        assert tickwise(f"run echo.py:make {given} -o out.wav").status == 0
        y, rate = soundfile.read("out.wav", dtype="float32")
        assert rate == 8000 and np.array_equal(y, mic - far[:75_000].repeat(2))
    for given, message in {
        "mic.wav": "has 2 (mic, far), but got 1",
        "mic.wav --input near=far.wav": "expected NAME=FILE",
        "mic.wav --input far=mic.wav": "expected 4000 Hz",
        "mic.wav --input far=cut.wav": "cut.wav: it ends after 9 frames",
    }.items():
        result = tickwise(f"run echo.py:make {given} -o other.wav")
        assert result.status and message in result.err and not Path("other.wav").exists()
    assert tickwise("run echo.py:make mic.wav --input far=cut.wav -o out.wav --pad").status == 0
    assert np.array_equal(soundfile.read("out.wav", dtype="float32")[0][18:], mic[18:])
