"""Damages checkpoints and the strings of meshes and layouts, and checks what is read."""

import functools
import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch

import tickwise as tw
from tests.dtensor.cases import assert_same, whole
from tests.dtensor.programs import random_layout
from tests.support.paths import FIXTURES
from tickwise import dtensor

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
