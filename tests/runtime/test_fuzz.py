"""A damaged or forged file gives a clear error or a working program, never a crash.

For a long run: `python -m tools.fuzz_stored SECONDS`.
"""

import re

import numpy as np
import pytest
import safetensors.numpy

import tickwise as tw
from tests.runtime.fuzz import (
    FIXTURE,
    INJECTED,
    PROGRAM,
    SNAPSHOT,
    check,
    check_invented,
    slots,
    try_program,
    try_snapshot,
    with_checksum,
)
from tests.runtime.invented import ScanInventor
from tickwise.runtime import container
from tickwise.targets.cpu import compiler


@pytest.fixture(scope="module")
def program():
    return tw.load(FIXTURE / "model.tick")


def test_a_sample_of_damaged_and_forged_files(program, tmp_path):
    outcomes = {outcome for seed in range(120) for outcome in check(seed, tmp_path, program)}
    assert len(outcomes) == 4


# 25: a scan that returns a constant; 1390: attention to constants; 1510: rows that end in size 1
@pytest.mark.parametrize("seed", [0, 1, 2, 25, 1390, 1510])
def test_any_graph_that_is_accepted_runs(seed, tmp_path):
    check_invented(seed, tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_any_nest_of_scans_runs(seed, tmp_path):
    check_invented(seed, tmp_path, inventor=ScanInventor)


def test_every_flipped_byte_and_every_cut_of_a_snapshot_is_refused(program):
    for at in range(len(SNAPSHOT)):
        flipped = SNAPSHOT[:at] + bytes([SNAPSHOT[at] ^ 1 << at % 8]) + SNAPSHOT[at + 1 :]
        assert try_snapshot(flipped, program) == try_snapshot(SNAPSHOT[:at], program) == "refused"


def resealed(data, kind, version):
    return container.seal(kind, version, *container.unseal(kind, 99, data))


@pytest.mark.parametrize("kind", ["program", "snapshot"])
def test_each_refusal_names_its_cause(kind, program, tmp_path):
    own, other = (PROGRAM, SNAPSHOT) if kind == "program" else (SNAPSHOT, PROGRAM)
    assert with_checksum(own) == own
    cases = {
        b"": "it is empty",
        own[:100]: "damaged or cut short",
        own[:-1]: "damaged or cut short",
        resealed(own, kind, 99): "format version 99.*upgrade tickwise",
        other: f"it is a tickwise '.*', not a {kind}",
        b"RIFF" + bytes(99): f"not a tickwise {kind}",
        safetensors.numpy.save({"w": np.ones(3)}): f"not a tickwise {kind}",
        (9000).to_bytes(8, "little") + b'{"a":' * 1800: f"not a tickwise {kind}",
    }
    for data, message in cases.items():
        (tmp_path / "m.tick").write_bytes(data)
        with pytest.raises(tw.BadInput, match=message):
            tw.load(tmp_path / "m.tick") if kind == "program" else program.resume(data)
    for path, message in ((tmp_path / "none", "No such file"), (tmp_path, "directory")):
        with pytest.raises(tw.BadInput, match=message):
            tw.load(path)


def test_no_string_in_a_file_becomes_code(monkeypatch, tmp_path):
    content, arrays = container.unseal("program", 99, PROGRAM)
    sources, build, names = [], compiler.load, []
    monkeypatch.setattr(compiler, "load", lambda cc, text: sources.append(text) or build(cc, text))
    # One of each kind of value; then all the names at once, which have to be accepted.
    kinds = {(key, len(parent), type(parent[key])): (parent, key) for parent, key in slots(content)}
    for parent, key in kinds.values():
        kept, parent[key] = parent[key], INJECTED
        if key != "source" and not isinstance(kept, dict | list):
            try_program(container.seal("program", 1, content, arrays), tmp_path)
        parent[key] = kept
    for parent, key in slots(content):
        if key in ("source", "name", "cause"):
            names.append(key)
            parent[key] = INJECTED
    assert try_program(container.seal("program", 1, content, arrays), tmp_path) == "ran"
    tw.load(tmp_path / "model.tick").export_c(tmp_path, "m")
    sources += [path.read_text() for path in tmp_path.glob("m*.[ch]")]
    assert "injected" in sources[-1] + sources[-2] + sources[-3]
    assert not any("injected" in re.sub(r"/\*.*?\*/", "", text, flags=re.S) for text in sources)


def nodes(content, op):
    return [node for node in content["graph"]["nodes"] if node["op"] == op]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("slide", lambda n: n["attrs"]["window"]["window"].__setitem__(3, 50), "reads past"),
        ("window", lambda n: n["attrs"]["window"]["window"].__setitem__(1, 5), "stride"),
        ("window", lambda n: n["attrs"]["window"]["window"].__setitem__(2, 2**40), "the limit is"),
        ("dense", lambda n: n["attrs"].update(groups=2), "weights do not fit"),
        ("dense", lambda n: n["attrs"].update(more=2), "wrong operands or attributes"),
        ("dense", lambda n: n.update(op="remember"), "no such op"),
        ("dense", lambda n: n["inputs"].__setitem__(0, n["outputs"][0]), "before it is written"),
        ("scan", lambda n: n["attrs"].update(reverse=True), "against time"),
    ],
)
def test_a_graph_that_would_read_astray_never_reaches_c(op, change, message, monkeypatch, tmp_path):
    content, arrays = container.unseal("program", 99, PROGRAM)
    change(nodes(content, op)[0])
    (tmp_path / "m.tick").write_bytes(container.seal("program", 1, content, arrays))
    monkeypatch.delattr(compiler, "find_compiler")
    with pytest.raises(tw.BadInput, match=message):
        tw.load(tmp_path / "m.tick")
