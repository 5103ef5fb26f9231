"""Checkpoints and the strings of meshes and layouts: a right result or a clear error.

For a long run: `python -m tools.fuzz_dtensor SECONDS`.
"""

import errno
import random
import shutil
from pathlib import Path

import pytest
import torch

import tickwise as tw
from tests.dtensor.fuzz import (
    INDEX,
    MESH,
    VALUES,
    assert_restores,
    fuzz_checkpoint,
    fuzz_string,
    placed,
    rewrite_index,
)
from tests.support.paths import FIXTURES
from tickwise import dtensor
from tickwise.dtensor import UNSHARDED, DVariable, Layout, Mesh


@pytest.mark.parametrize(("fuzz", "count"), [(fuzz_string, 3000), (fuzz_checkpoint, 300)])
def test_damaged_input_is_refused_or_read_rightly(fuzz, count):
    assert len({fuzz(random.Random(seed)) for seed in range(count)}) == 2


def test_an_empty_tensor_in_countless_parts_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "copy")
    rewrite_index(folder / INDEX, lambda c: c["tensors"]["empty"].update(parts=[10**12, 1]))
    with pytest.raises(tw.BadInput, match="do not add up"):
        assert_restores(folder, random.Random(0))


def test_strings_as_people_type_them():
    layout = Layout(["x", UNSHARDED], dtensor.create_mesh({"x": 2}))
    typed = " sharding_specs: x, unsharded  mesh: | x = 2 | 0, 1 | 0, 1 | cpu:0, /CPU:1\r\n"
    assert Layout.from_string(typed) == layout
    assert Mesh.from_string("|x=2|0,1||").is_remote()
    text = "|x=2|0,1|1|/job:a/task:1/CPU:0|/job:a/task:0/CPU:0,/job:a/task:1/CPU:0"
    assert Mesh.from_string(text).local_device_locations() == [{"x": 1}]


def test_a_version_1_checkpoint_opens():
    assert_restores(FIXTURES / "checkpoint-1", random.Random(0))


def test_restoring_assigns_variables_only_if_all_fit():
    layout, folder = Layout(["x", "y"], MESH), FIXTURES / "checkpoint-1"
    grid, step = DVariable(torch.ones(2, 4), layout=layout), layout.delete([0, 1])
    for name, message in ("step", "is torch.int16 of .* torch.int64"), ("stop", "has no tensor"):
        with pytest.raises(tw.BadInput, match=message):
            like = {"grid": grid, name: dtensor.relayout(0, step)}
            dtensor.name_based_restore(MESH, folder, like)
    assert grid.sum().item() == 8
    dtensor.name_based_restore(MESH, folder, {"grid": grid})
    assert grid.tolist() == VALUES["grid"].tolist()


@pytest.mark.parametrize("failing", ["write_bytes", "replace"])
def test_a_full_disk_keeps_the_checkpoint_and_other_files(failing, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    choices = random.Random(0)
    (tmp_path / "notes.json").write_text("mine")
    dtensor.name_based_save(MESH, tmp_path, placed(choices))
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(Path, failing, fail)
    with pytest.raises(OSError, match="No space"):
        dtensor.name_based_save(MESH, tmp_path, placed(choices, blank=True))
    assert_restores(tmp_path, choices)
    assert set(tmp_path.iterdir()) == before
