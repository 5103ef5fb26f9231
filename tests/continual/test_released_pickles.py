"""What a release pickled still loads, wherever its classes have moved since."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "fixtures" / "pickles-1"


def run_fresh(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["layers", "padded", "upsampling"])
def test_a_stepped_network_goes_on_from_its_state(name):
    net, rest, expected = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    first = net.forward_step(rest[..., 0]).unsqueeze(2)
    others = net.forward_steps(rest[..., 1:], pad_end=True)
    torch.testing.assert_close(torch.cat([first, others], 2), expected)


def test_a_program_gives_the_offline_result():
    program, x, expected = pickle.loads((FOLDER / "program.pickle").read_bytes())
    torch.testing.assert_close(program(x), expected)


def test_an_old_path_may_be_the_first_import():
    run_fresh("from tickwise.backends.torch.history import Slide")


def test_the_old_paths_do_not_load_torch():
    run_fresh("import sys, tickwise; assert 'torch' not in sys.modules")


def test_other_paths_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tickwise.backends.torch.hist")
