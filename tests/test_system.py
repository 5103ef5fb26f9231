"""The package runs without the calls that Windows lacks."""

import subprocess
import sys

import numpy as np
import soundfile
import torch
from torch import nn

import tickwise as tw
from tests.support.law import assert_equal, offline

WITHOUT_POSIX = """
import mmap, os, signal, sys
import filelock, soundfile
del os.geteuid, os.sysconf, os.pread, signal.SIGHUP, signal.SIGPIPE, mmap.MAP_PRIVATE
vars(mmap).pop("MADV_HUGEPAGE", None)
sys.modules["fcntl"] = sys.modules["torch"] = None
from tickwise.cli import main
main()
"""


def test_a_saved_program_runs_from_the_command_line(tmp_path):
    model, x = nn.Conv1d(1, 2, 3), torch.randint(-99, 99, (1, 50)) / 128
    tw.compile(model, x, backend="torch").save(tmp_path / "net.tick")
    soundfile.write(tmp_path / "in.flac", x[0].numpy(), 8000)
    command = [sys.executable, "-c", WITHOUT_POSIX, *"run net.tick in.flac -o out.npy".split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_equal(np.load(tmp_path / "out.npy"), offline(model, x))
