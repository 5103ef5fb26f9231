"""The `tickwise` command."""

import json
import re
import sys

import numpy as np
import pytest
import soundfile
import torch
from law import assert_equal, offline

from tickwise.cli import main, models

MODELS = """
import torch
from torch import nn

def halving():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 5, 2, 2), nn.Tanh(), nn.Conv1d(4, 1, 3, 1, 1)).eval()

def with_example():
    return halving(), torch.zeros(1, 2, 50)

def global_norm():
    return nn.Sequential(nn.GroupNorm(1, 2))

def not_a_model():
    return 3
"""


@pytest.fixture
def tickwise(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with `nets.py` and `in.wav`; gives the status and the text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(MODELS)
    soundfile.write("in.wav", np.random.default_rng(0).uniform(-1, 1, (3001, 2)), 8000)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["tickwise", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        status = stop.value.code
        return (1, status) if isinstance(status, str) else (status, capsys.readouterr().out)

    yield run
    sys.modules.pop("nets", None)


def test_run_gives_the_offline_result_in_each_format(tickwise):
    x = torch.tensor(soundfile.read("in.wav", dtype="float32")[0].T[None])
    expected = offline(models.load("nets.py:halving", None, None).model, x)
    np.save("in.npy", x.double().numpy())
    assert tickwise("run nets.py:halving in.wav -o out.wav")[0] == 0
    assert tickwise("run nets:with_example in.wav -o out.csv --chunk 100")[0] == 0
    assert tickwise("run nets.py:halving in.npy -o out.npy --backend torch")[0] == 0
    audio, rate = soundfile.read("out.wav", dtype="float32")
    assert rate == 4000
    assert_equal(audio, expected[0, 0])
    assert_equal(np.loadtxt("out.csv", np.float32), expected[0, 0])
    assert_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nets.py:halving missing.wav -o out.wav", "missing.wav: no such file"),
        ("run nets.py:halving nets.py -o out.wav", "cannot read nets.py"),
        ("run nets.py:halving in.wav -o out.mp4", r"ending in \.wav"),
        ("run nets.py:halving in.wav -o nowhere/out.wav", "cannot write nowhere"),
        (
            "run nets.py:halving in.wav -o out.wav --sample-rate 16000",
            "expected 16000 Hz, got 8000",
        ),
        ("run nets.py:with_example mono.wav -o out.wav", "expected 2 channels, got 1"),
        ("run nets.py:halving mono.wav -o out.wav", "1-channel audio"),
        ("explain nets.py:halving", "--shape"),
        ("explain nets.py:halving --shape 1,2,T", "positive sizes"),
        ("explain nets.py", "file.py:factory"),
        ("explain nets.py:absent", "no attribute 'absent'"),
        ("explain nets.py:not_a_model", "returned int"),
        ("check nets.py:global_norm --shape 1,2,9", "0 averages over all time"),
    ],
)
def test_a_failure_is_a_message_and_spares_the_output(tickwise, tmp_path, command, message):
    soundfile.write("mono.wav", np.zeros(100), 8000)
    (tmp_path / "out.wav").write_text("precious")
    status, text = tickwise(command)
    assert status == 1 and re.search(message, text)
    assert (tmp_path / "out.wav").read_text() == "precious" and not list(tmp_path.glob(".*partial"))


def test_explain_as_text_and_json(tickwise):
    assert "look-ahead 4 (0.5 ms)" in tickwise("explain nets.py:with_example --sample-rate 8000")[1]
    summary = json.loads(tickwise("explain nets.py:halving --shape 1,2,20 --json")[1])
    assert (summary["ratio"], summary["lookahead"], summary["receptive_field"]) == ("1/2", 4, 9)
    assert [(layer["name"], layer["lookahead"]) for layer in summary["layers"]] == [
        ("0", 2),
        ("1", 2),
        ("2", 4),
    ]
    assert 0 < sum(layer["state_bytes"] for layer in summary["layers"]) <= summary["state_bytes"]


def test_check(tickwise):
    status, text = tickwise("check nets.py:with_example --chunk 16")
    assert status == 0 and text.startswith("ok: 8 streams")


def test_bench_reports_its_figures_and_a_profile(tickwise):
    command = "bench nets.py:with_example --seconds 0.01 --chunk 64 --sample-rate 8000 --profile"
    result = json.loads(tickwise(f"{command} --json")[1])
    assert 0 < result["median_us"] <= result["p99_us"] <= result["worst_us"]
    assert result["chunk"] == 64 and result["real_time_factor"] > 0
    assert sum(row["share"] for row in result["profile"]) == pytest.approx(1)
    assert re.search(r"(?s)median.*p99.*worst.*real-time factor.*dense", tickwise(command)[1])


def test_the_demo_finds_the_three_sentences_of_its_clip(tickwise):
    status, text = tickwise("demo")
    assert status == 0
    assert [round(float(start)) for start in re.findall(r"speech +([\d.]+) s", text)] == [1, 5, 8]
    assert float(re.search(r"tickwise +\d+ us +(\S+)", text)[1]) < 1e-4


def test_the_demo_takes_any_rate_and_channel_count(tickwise):
    soundfile.write("silence.wav", np.zeros((44100, 2)), 44100)
    status, text = tickwise("demo silence.wav")
    assert status == 0 and "32 chunks" in text and "no speech" in text
