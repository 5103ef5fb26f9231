"""Runs the `tickwise` command, and its readers, for the tests of both."""

import contextlib
import os
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch

from tests.support.law import offline
from tickwise.cli import factories, inputs, main
from tickwise.cli.formats import npy, table
from tickwise.ir.model import Port

MODELS = """
import torch
from torch import nn

def halving():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 5, 2, 2), nn.Tanh(), nn.Conv1d(4, 1, 3, 1, 1)).eval()

def with_example():
    return halving(), torch.zeros(1, 2, 50)

def doubling():
    model = nn.Conv1d(1, 1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    return model, torch.zeros(1, 1, 50)

class Two(nn.Module):
    def forward(self, x):
        return x.relu(), nn.functional.avg_pool1d(x, 4)

class Chatty(nn.Module):
    def forward(self, x):
        print("forward")
        return -x

class Skip(nn.Module):
    def forward(self, x):
        return x + nn.functional.avg_pool1d(x, 4).repeat_interleave(4, -1)

class Scaled(nn.Module):
    def forward(self, x, gain):
        return x * gain

def tokens():
    torch.manual_seed(0)
    return nn.Embedding(10, 3), torch.zeros(1, 20, dtype=torch.long)

def global_norm():
    return nn.Sequential(nn.GroupNorm(1, 2))

def not_a_model():
    return 3
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(name="tickwise")
def in_this_process(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder with `nets.py` and `in.wav`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(MODELS)
    soundfile.write("in.wav", np.random.default_rng(0).uniform(-1, 1, (3001, 2)), 8000)

    def run(command, *more):
        monkeypatch.setattr(sys, "argv", ["tickwise", *command.split(), *more])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capfd.readouterr())

    yield run
    sys.modules.pop("nets", None)


def start(command, **options):
    """The command as a process of its own, with a pipe on each standard stream."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "tickwise", *command.split()], **pipes | options)


def offline_result(factory, frames):
    """Of a model in `nets.py`, on [frames, channels]."""
    x = torch.tensor(np.asarray(frames, np.float32).T[None])
    return offline(factories.call(f"nets.py:{factory}")[0], x)


@contextlib.contextmanager
def pipe_of(data):
    """The name of a pipe that gives `data`, the first of it in small pieces."""
    reader, writer = os.pipe()

    def feed():
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as file:
            for piece in (data[:1], data[1:7], data[7:101], data[101:]):
                file.write(piece)
                file.flush()

    (feeder := threading.Thread(target=feed)).start()
    try:
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
        feeder.join()


def read(name, size=1000, raw=None, channels=None, **dialect):
    """A file's [frames, channels], and its rate. An array's last axis is taken for time."""
    reading = inputs.Reading(table.Dialect(**dialect), raw, channels)
    with contextlib.ExitStack() as stack:
        signal = inputs.open_input(str(name), reading, stack).content
        if isinstance(signal, npy.Array):
            frame = signal.shape[:-1]
            signal = signal.signal(Port("x", frame, signal.dtype, len(frame)), False)
        signal = inputs.selected(signal, reading)
        return np.concatenate([np.zeros((0, signal.channels)), *signal.blocks(size)]), signal.rate
