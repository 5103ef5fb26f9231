"""Checkpoints and the strings of meshes and layouts: a right result or a clear error.

`python tests/test_dtensor_readers.py SECONDS` fuzzes for that long.
"""

import collections
import errno
import functools
import hashlib
import itertools
import json
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from dtensor_cases import assert_same, whole
from dtensor_programs import random_layout

import tickwise as tw
from tickwise import dtensor
from tickwise.dtensor import UNSHARDED, DVariable, Layout, Mesh

FIXTURES = Path(__file__).parent / "fixtures"
INDEX = "tickwise-checkpoint.json"
MESH = dtensor.create_mesh({"x": 2, "y": 2})
# In the fixture, which four clients saved.
VALUES = {
    "grid": torch.arange(8.0).reshape(2, 4),
    "flags": torch.tensor([True, False, False, True]),
    "step": torch.tensor(7, dtype=torch.int16),
    "empty": torch.zeros(0, 2),
}
SNIPPETS = [
    *",|=: \t\n\0-+_/01xé²٣\ud800",
    " mesh:",
    "match",
    "GPU",
    "9" * 30,
    "9" * 5000,
    "x=1," * 70,
]
ODD_JSON = [None, True, -1, 0, 1, 2, 10**30, 1.5, "", "../x", [], {}, [0], [-2, -2], [10**12, 1]]


def mutated(choices, data, snippets):
    for _ in range(choices.choice([1, 1, 2, 5])):
        start = choices.randint(0, len(data))
        stop = choices.choice([start, start + 1, start + 1, choices.randint(start, len(data))])
        filler = choices.choice([data[:0], data[start:stop] * 2, *choices.choices(snippets, k=2)])
        data = data[:start] + filler + data[stop:]
    return data


def fuzz_string(choices):
    names = choices.sample(["x", "y", "batch", "mesh:", "é", "0"], choices.randint(1, 3))
    dims = {name: choices.randint(1, 2) for name in names}
    mesh = dtensor.create_mesh(dims, choices.choice(["", "a b", "a mesh:b", "x=1,"]))
    value = choices.choice([mesh, random_layout(choices, mesh, [2] * choices.randint(0, 3))])
    assert type(value).from_string(value.to_string()) == value
    text = mutated(choices, value.to_string(), SNIPPETS)
    try:
        parsed = type(value).from_string(text)
    except tw.BadInput:
        return "strings refused"
    assert type(value).from_string(parsed.to_string()) == parsed
    # Up to the device names, which have short forms, the result says just what the text did.
    said, read = (
        [re.sub(r"\s|\b0+\B", "", field).replace(",mesh:", "mesh:").rstrip(",") for field in fields]
        for fields in (text.split("|")[:4], parsed.to_string().split("|")[:4])
    )
    assert said == read, text
    return "strings read"


def placed(choices, blank=False):
    return {
        name: dtensor.relayout(x * (not blank), random_layout(choices, MESH, x.shape))
        for name, x in VALUES.items()
    }


def assert_restores(folder, choices):
    restored = dtensor.name_based_restore(MESH, folder, placed(choices, blank=True))
    assert_same({name: whole(x) for name, x in restored.items()}, VALUES)


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from places_in(item)


def change_any_item(choices, contents):
    owner, key = choices.choice(list(places_in(contents)))
    owner[key] = choices.choice(ODD_JSON)


def rewrite_index(file, change):
    """With a right checksum, as a faulty writer would."""
    index = json.loads(file.read_text())
    change(index["contents"])
    text = json.dumps(index["contents"], sort_keys=True)
    file.write_text(json.dumps({**index, "sha256": hashlib.sha256(text.encode()).hexdigest()}))


def fuzz_checkpoint(choices):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURES / "checkpoint-1", Path(scratch, "copy")))
        file, other = choices.sample(sorted(folder.iterdir()), 2)
        data, damage = bytearray(file.read_bytes()), choices.randrange(6)
        if damage == 0:
            choices.choice([file.unlink, functools.partial(shutil.copy, other, file)])()
        elif damage == 1:
            rewrite_index(folder / INDEX, functools.partial(change_any_item, choices))
        elif damage < 4:
            data[choices.randrange(len(data))] ^= 1 << choices.randrange(8)
            file.write_bytes(data)
        else:
            snippets = [b"\xff" * 8, b"\0", b"9", b"-", b'"', b"[" * 5000, b"1e999"]
            file.write_bytes(mutated(choices, bytes(data), snippets))
        try:
            assert_restores(folder, choices)
        except tw.BadInput:
            return "checkpoints refused"
    return "checkpoints read"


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes, end = collections.Counter(), time.monotonic() + float(sys.argv[1])
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        try:
            outcomes[(fuzz_string if seed % 10 else fuzz_checkpoint)(random.Random(seed))] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print(dict(outcomes))
    sys.exit("FAILED" in outcomes)
