"""The `tickwise` command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.command import in_this_process  # noqa: F401
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain nets.py:halving", "--shape"),
        ("explain nets.py", "file.py:factory"),
        ("explain nets.py:absent", "no attribute 'absent'"),
        ("explain nets.py:not_a_model", "returned int"),
        ("check nets.py:global_norm --shape 1,2,9", "0 averages over all time"),
    ],
)
def test_a_model_that_cannot_be_used_is_a_message(tickwise, command, message):
    status, out, err = tickwise(command)
    assert (status, out) == (1, "") and re.search(message, err)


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


def test_the_manuals_example_runs(tickwise):
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    example = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "docs/cli.md").read_text())[1]
    for line in example.splitlines():
        assert tickwise(line.removeprefix("tickwise")).status == 0
    assert Path("tcn/tcn.h").exists()


def test_closed_standard_streams_do_no_harm():
    command = '"$0" -m tickwise cache info <&- >&- 2>&-'
    assert subprocess.run(["sh", "-c", command, sys.executable]).returncode == 0


def test_check(tickwise):
    status, text, _ = tickwise("check nets.py:with_example --chunk 16")
    assert status == 0 and text.startswith("ok: 8 streams")
    assert "to 3000 frames" in tickwise("check nets.py:with_example --frames 3000")[1]


def test_bench_reports_its_figures_and_a_profile(tickwise):
    command = "bench nets.py:with_example --seconds 0.01 --chunk 64 --sample-rate 8000 --profile"
    result = json.loads(tickwise(f"{command} --json")[1])
    assert 0 < result["median_us"] <= result["p99_us"] <= result["worst_us"]
    assert result["chunk"] == 64 and result["real_time_factor"] > 0
    assert sum(row["share"] for row in result["profile"]) == pytest.approx(1)
    assert re.search(r"(?s)median.*p99.*worst.*real-time factor.*dense", tickwise(command)[1])


def test_the_demo_finds_the_three_sentences_of_its_clip(tickwise):
    status, text, _ = tickwise("demo")
    assert status == 0
    assert [round(float(start)) for start in re.findall(r"speech +([\d.]+) s", text)] == [1, 5, 8]
    assert float(re.search(r"tickwise +\d+ us +(\S+)", text)[1]) < 1e-4


def test_the_demo_takes_any_rate_and_channel_count(tickwise):
    soundfile.write("silence.wav", np.zeros((44100, 2)), 44100)
    status, text, _ = tickwise("demo silence.wav")
    assert status == 0 and "32 chunks" in text and "no speech" in text
