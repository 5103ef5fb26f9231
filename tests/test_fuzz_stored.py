"""A damaged or forged file gives a clear error or a working program, never a crash.

For a long run: `python tests/test_fuzz_stored.py SECONDS [FIRST_SEED]`. To let it find stray
accesses too, run it in the environment that `test_sanitizers.py` describes.
"""

import collections
import contextlib
import copy
import faulthandler
import hashlib
import itertools
import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from invented import Inventor

import tickwise as tw
from tickwise.ops.table import PRIMITIVES
from tickwise.runtime import container, saved, snapshots
from tickwise.runtime.build import Options
from tickwise.runtime.serial import DTYPES
from tickwise.targets.cpu import compiler
from tickwise.targets.cpu.target import multiply_adds

FIXTURE = Path(__file__).parent / f"fixtures/program{saved.VERSION}_snapshot{snapshots.VERSION}"
PROGRAM, SNAPSHOT = ((FIXTURE / name).read_bytes() for name in ("model.tick", "stream.snapshot"))
INJECTED = "*/ injected(); /*\n#include <injected>\x1b[2J\\"
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 0.5, 1e308, "", INJECTED, "\ud800", [], {}, [[]], [0, 0]),
    *(2**k + d for k in (16, 20, 24, 31, 32, 62, 63, 64) for d in (-1, 0)),
    *(-(2**k) for k in (20, 31, 63)),
    *({"float": text} for text in ("nan", "-inf", "1e300", "0.0", INJECTED)),
    *("reflect", "replicate", "sum", "max", "min", "object", "float16", "complex64"),
]


def damaged(data, choices):
    """Changed bytes, under the checksum that the file had."""
    data, at = bytearray(data), choices.randrange(choices.choice([8, 200, len(data), len(data)]))
    match choices.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data.insert(at, choices.randrange(256))
        case 2:
            del data[at : at + choices.randint(1, 9)]
        case 3:
            data += choices.randbytes(choices.randint(1, 9))
        case _:
            data[at] ^= 1 << choices.randrange(8)
    return bytes(data)


def with_checksum(data):
    """The recipe from the manual, apart from the library's own."""
    if not (found := re.search(b"[0-9a-f]{64}", data)):
        return data
    before, after = data[: found.start()], data[found.end() :]
    return before + hashlib.sha256(before + b"0" * 64 + after).hexdigest().encode() + after


def slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def change_json(content, choices):
    # Attributes and lengths are few, but a change to them most often gets as far as running.
    parts = [value[key] for value, key in slots(content) if key in ("attrs", "lengths")]
    likely = [slot for part in parts for slot in slots(part) if type(slot[0][slot[1]]) is int]
    everywhere = list(slots(content))
    parent, key = choices.choice(likely if likely and choices.random() < 0.3 else everywhere)
    value, way = parent[key], choices.randrange(8)
    if way < 5 and type(value) is int:
        parent[key] = choices.choice([value + 1, value - 1, 2 * value, -value, value + 7])
    elif way < 5 and key in ("op", "dtype"):
        parent[key] = choices.choice(sorted(PRIMITIVES if key == "op" else DTYPES))
    elif way < 3 and type(value) is str:
        parent[key] = INJECTED
    elif way < 3 and type(value) is list and value:
        value.insert(choices.randrange(len(value)), copy.deepcopy(choices.choice(value)))
    elif way == 5:
        del parent[key]
    elif way == 6:
        other, at = choices.choice(everywhere)
        parent[key] = copy.deepcopy(other[at])
    else:
        parent[key] = copy.deepcopy(choices.choice(ODD_VALUES))


def change_array(arrays, choices):
    name = choices.choice(sorted(arrays))
    x = arrays[name]
    noise = np.frombuffer(choices.randbytes(x.nbytes), x.dtype).reshape(x.shape)
    reshaped = [x.ravel()[1:], x.ravel()[:0], x[None], x.T, np.tile(x, 2)]
    retyped = np.zeros(x.shape, choices.choice([*DTYPES, "float16", "uint64"]))
    arrays[name] = choices.choice([noise, noise, noise, x * 0, retyped, choices.choice(reshaped)])
    if choices.random() < 0.1:
        arrays[name + "1"] = arrays.pop(name)


def forged(kind, data, choices):
    """Changed content, with a checksum to match."""
    if choices.random() < 0.15:
        return with_checksum(damaged(data, choices))
    content, arrays = container.unseal(kind, 99, data)
    for _ in range(choices.choice([1, 1, 1, 2, 3])):
        if arrays and choices.random() < (0.15 if kind == "program" else 0.7):
            with np.errstate(all="ignore"):
                change_array(arrays, choices)
        elif content:
            change_json(content, choices)
    return container.seal(kind, 1, content, arrays)


def exercise(program, stream=None):
    """Every call works, or refuses with one of our errors."""
    model, step = program._interface.model, program._interface.program
    work = multiply_adds(step.step) * (max(map(abs, step.timing.delays.values())) + 50)
    if work > 10**9 or program.state_bytes > 10**8:
        return
    assert program.explain().replace("\n", "").isprintable()
    fixed = [np.ones(p.frame, p.dtype) for p in model.inputs if p.time_axis is None]
    streamed = [port for port in model.inputs if port.time_axis is not None]
    with contextlib.suppress(tw.BadInput):
        stream = stream or program.stream(*fixed)
        for units in (0, 1, 2, 19):
            sizes = zip(streamed, step.input_rates, strict=True)
            stream.push(*(np.ones(port.shape(units * rate), port.dtype) for port, rate in sizes))
            stream = program.resume(stream.snapshot())
        stream.flush()


def assert_clear(error):
    text = str(error)
    assert len(text) < 1000 and text.replace("\n", "").isprintable(), repr(text)


def try_program(data, folder):
    (path := folder / "model.tick").write_bytes(data)
    try:
        program = tw.load(path)
    except tw.BadInput as error:
        assert_clear(error)
        assert "cannot be streamed" not in str(error), error  # the verifier should have said why
        return "refused"
    exercise(program)
    return "ran"


def try_snapshot(data, program):
    try:
        stream = program.resume(data)
    except tw.BadInput as error:
        assert_clear(error)
        return "refused"
    exercise(program, stream)
    return "ran"


def check_invented(seed, folder, compare=True):
    choices = random.Random(seed)
    defined, chunk = choices.random() < 0.6, choices.choice([None, 1, 3])
    model = Inventor(choices, defined).model()
    assert try_program(saved.write(model, Options(chunk)), folder) == "ran"
    values = np.random.default_rng(seed)
    x, fixed = (values.normal(size=port.shape(31)).astype(np.float32) for port in model.inputs)
    program = tw.load(folder / "model.tick")
    pool = program.pool()
    ids = [pool.open(fixed) for _ in range(3)]
    parts = [pool.push(ids, [part] * 3)[1] for part in np.split(x, [1, 9])]
    results = program(x, fixed), np.concatenate([*parts, pool.close(ids[1])])
    if defined and compare:
        expected = tw.load(folder / "model.tick", backend="torch")(x, fixed)
        scale = np.abs(np.nan_to_num(expected)).max(initial=1)
        for found in results:
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * scale)


def check(seed, folder, program, samples=(PROGRAM,)):
    choices = random.Random(seed)
    sample = choices.choice(samples)
    assert try_program(damaged(sample, choices), folder) == "refused"
    assert try_snapshot(damaged(SNAPSHOT, choices), program) == "refused"
    return [
        f"forged programs {try_program(forged('program', sample, choices), folder)}",
        f"forged snapshots {try_snapshot(forged('snapshot', SNAPSHOT, choices), program)}",
    ]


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


def main(seconds, first=0):
    """Programs in the current folder join the fixture as material."""
    faulthandler.enable()
    program, counts = tw.load(FIXTURE / "model.tick"), collections.Counter()
    samples = [PROGRAM, *(path.read_bytes() for path in sorted(Path().glob("*.tick")))]
    stop = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(lambda _: time.monotonic() < stop, itertools.count(first)):
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                counts.update(["rounds", *check(seed, Path(folder), program, samples)])
                if seed % 10 == 0:  # torch cannot run under the sanitizers
                    check_invented(seed, Path(folder), "LD_PRELOAD" not in os.environ)
                    counts["invented graphs"] += 1
            except Exception as error:
                counts["failed"] += 1
                print(f"seed {seed}: {error!r:.300}", flush=True)
    print(json.dumps(counts, indent=1))
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
