"""Programs in files and in pickles."""

import collections
import copy
import dataclasses
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from workloads import WORKLOADS

import tickwise as tw
from tests.support.everything import SNAPSHOT_AGE, everything, flat
from tests.support.law import Apply, assert_equal, offline
from tests.support.paths import FIXTURES, ROOT
from tickwise.ops.primitives.base import PRIMITIVES, Primitive
from tickwise.runtime import saved, snapshots

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Halves:
    low: torch.Tensor
    high: torch.Tensor


torch.export.register_dataclass(Halves)


@pytest.fixture(scope="module")
def small():
    model, x = nn.Conv1d(2, 3, 3, padding=1), torch.randn(1, 2, 9)
    return model, x, tw.compile(model, x, chunk=2, sample_rate=16000)


def test_every_offline_primitive_has_a_rule():
    own_rule = {name for name, op in PRIMITIVES.items() if op.check is not Primitive.check}
    in_models = {name for name, op in PRIMITIVES.items() if op.stored}
    assert own_rule == {*in_models, "round_to_half"}  # which has the rule of all pointwise ops


def test_the_current_formats_have_a_fixture():
    assert (FIXTURES / f"program{saved.VERSION}_snapshot{snapshots.VERSION}").is_dir()


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("program*")), ids=lambda path: path.name)
def test_stored_programs_and_snapshots_still_open(folder, backend):
    x, words, speaker, *expected = map(torch.from_numpy, np.load(folder / "offline.npz").values())
    program = tw.load(folder / "model.tick", backend=backend)
    stream = program.resume((folder / "stream.snapshot").read_bytes())
    start = program.stream(speaker).push(x[..., :SNAPSHOT_AGE], words[..., :SNAPSHOT_AGE])
    parts = start, stream.push(x[..., SNAPSHOT_AGE:], words[..., SNAPSHOT_AGE:]), stream.flush()
    for y, *pieces in zip(expected, *map(flat, parts), strict=True):
        assert_equal(torch.cat(pieces, -1), y)


def test_a_loaded_program_is_the_one_that_was_saved(tmp_path):
    model, (x, words, speaker) = everything()
    options = {"time_dim": (2, 1, None), "chunk": 3, "sample_rate": 441.5}
    program = tw.compile(model, (x, words, speaker), **options)
    program.save(tmp_path / "a.tick")
    loaded = tw.load(tmp_path / "a.tick")
    loaded.save(tmp_path / "b.tick")
    assert (tmp_path / "a.tick").read_bytes() == (tmp_path / "b.tick").read_bytes()
    assert (loaded.explain(), loaded._fingerprint) == (program.explain(), program._fingerprint)
    result = loaded(x, words, speaker)
    assert result["extra"][2] is None
    for pair in zip(flat(result), flat(offline(model, x, words, speaker)), strict=True):
        assert_equal(*pair)
    with pytest.raises(tw.BadInput, match="words: expected values from 0 to 4"):
        loaded(x, words + 1, speaker)
    with pytest.raises(tw.BadInput, match="it can take 198"):
        loaded(x.repeat(1, 1, 9), words.repeat(1, 9), speaker)


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "sympy"]))  # importing one now fails
import numpy as np, tickwise as tw
for name in sys.argv[1:]:
    program = tw.load(f"{name}.tick")
    stream = program.stream()
    head = stream.push(np.load(f"{name}.npy"))
    np.savez(f"{name}.npz", head, program.resume(stream.snapshot()).flush())
"""


def test_every_workload_runs_from_its_file_without_torch(tmp_path):
    expected = {}
    for name, work in WORKLOADS.items():
        if work.step_shape[0] == 1:
            model, x = work.model(), work.signal(20 * work.chunk)
            options = {"time_dim": work.time_dim, "chunk": work.chunk, "backend": "torch"}
            tw.compile(model, x, **options).save(tmp_path / f"{name}.tick")
            np.save(tmp_path / f"{name}.npy", x)
            expected[name] = offline(model, x)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *expected], cwd=tmp_path, check=True)
    for name, y in expected.items():
        parts = list(np.load(tmp_path / f"{name}.npz").values())
        assert_equal(np.concatenate(parts, WORKLOADS[name].time_dim), y)


def test_the_structure_of_results_survives(tmp_path):
    def model(x):
        return [Pair(x, x + 1), Halves(x * 2, x * 3), {"n": 3, 5: (-x,), "gain": 0.5}]

    x = torch.randn(1, 4)
    tw.compile(Apply(model), x, backend="torch").save(tmp_path / "m.tick")
    result = tw.load(tmp_path / "m.tick", backend="torch")(x)
    pair, halves, rest = pickle.loads(pickle.dumps(result))
    assert type(result) is list and type(pair).__name__ == "Pair" and type(rest[5]) is tuple
    assert (rest["n"], rest["gain"]) == (3, 0.5)
    found = [pair[0], pair.high, halves.low, halves["high"], rest[5][0]]
    assert_equal(torch.cat(found), torch.cat([x, x + 1, x * 2, x * 3, -x]))


def test_a_pickled_program_keeps_its_options(small):
    model, x, program = small
    twin = pickle.loads(pickle.dumps(program))
    assert_equal(twin(x), offline(model, x))
    assert twin.explain() == program.explain()
    assert torch.is_tensor(twin.stream().flush())
    assert copy.deepcopy(program) is program
    on_torch = pickle.loads(pickle.dumps(tw.compile(model, x, backend="torch")))
    assert "torch dense" in on_torch.explain()


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    page = (ROOT / "docs/deployment.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert (tmp_path / "exported/filter.h").exists()


def test_a_file_is_plain_safetensors(small, tmp_path):
    small[2].save(tmp_path / "m.tick")
    arrays = safetensors.numpy.load_file(tmp_path / "m.tick").values()
    assert any(np.array_equal(x, small[0].bias.detach()) for x in arrays)


def test_a_failed_save_leaves_the_old_file(small, tmp_path, monkeypatch):
    def fail(_file):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "m.tick").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*m\.tick"):
        small[2].save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_saving_keeps_a_link_and_the_permissions(small, tmp_path):
    (real := tmp_path / "real.tick").touch(0o600)
    (link := tmp_path / "link.tick").symlink_to(real)
    small[2].save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert tw.load(real).lookahead == 1
