"""What the stages hand on: dumps, weights with names and formats, and C that can be read."""

import re

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.support.everything import everything
from tests.support.law import Apply, assert_streams
from tickwise.ops.primitives import views
from tickwise.targets.cpu import compiler

STAGES = ["model", "machine", "fused", "placed", "in-place", "schedule", "code"]


def dumps(folder):
    return {path.stem[3:]: path.read_text() for path in sorted(folder.iterdir())}


def test_each_stage_is_dumped_in_order_and_nothing_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("TICKWISE_DUMP", str(tmp_path / "new"))
    model = nn.Sequential(nn.Conv1d(2, 30, 3), nn.Tanh())
    tw.compile(model, torch.randn(1, 2, 9))
    first = dumps(tmp_path / "new")
    assert list(first) == STAGES
    assert "holds 0.weight: float32[30, 3, 2]" in first["model"]
    assert "kernel" not in first["in-place"] and "kernel DenseTiles" in first["schedule"]
    tw.compile(model, torch.randn(1, 2, 9))
    assert len(list((tmp_path / "new").iterdir())) == 2 * len(STAGES)
    assert dumps(tmp_path / "new") == first


def test_a_dump_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TICKWISE_DUMP", str(tmp_path / "file"))
    with pytest.raises(tw.BadInput, match=r"cannot write the dump to .*file.: File exists"):
        tw.compile(nn.ReLU(), torch.randn(9))


def test_weights_keep_their_names():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    parts = nn.Conv1d(2, 8, 3), normed, nn.GRU(8, 4), nn.Parameter(torch.randn(4))
    model = Apply(lambda x, a, b, gru, gain: gru(b(a(x)).permute(2, 0, 1))[0] * gain, *parts)
    report = tw.compile(model, torch.randn(1, 2, 9)).memory_report()
    names = {x.name for x in report.tensors if x.kind == "constant"}
    assert {"part0.weight", "part2.weight_ih_l0", "part2.weight_hh_l0", "part3"} <= names
    assert any(name.startswith("part1.parametrizations.weight") for name in names)


def test_weights_are_held_in_fewer_bits_only_where_that_changes_none():
    model, x = nn.Linear(300, 500).bfloat16().float(), torch.randn(9, 300)
    narrow = assert_streams(model, x, time_dim=0, chunk=1)
    with torch.no_grad():
        model.weight[-1, -1] += 1e-6
    wide = assert_streams(model, x, time_dim=0, chunk=1)
    assert "bfloat16" in narrow.explain() and "bfloat16" not in wide.explain()
    assert narrow.memory_report().constant_bytes < 0.51 * wide.memory_report().constant_bytes
    assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])


def test_an_unsound_graph_from_torch_is_refused(monkeypatch):
    def misread(self, node, x):
        raise tw.BadInput("its order is no permutation")

    monkeypatch.setattr(views.Transpose, "check", misread)
    with pytest.raises(tw.Unsupported, match=r"unsound graph.*'transpose' in .*no permutation"):
        tw.compile(Apply(lambda x: x.transpose(1, 2).flatten(1)), torch.randn(9, 2, 3), time_dim=0)


@pytest.mark.parametrize("chunk", [1, 5])
def test_generated_c_reads_as_if_written_by_hand(chunk, monkeypatch):
    sources, build = [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda cc, text: sources.append(text) or build(cc, text))
    model, example = everything()
    program = tw.compile(model, example, time_dim=(2, 1, None), chunk=chunk)
    program.pool().open(example[2])
    assert len(sources) == 2
    for source in sources:
        body = source[source.index("/* The model.") : source.index("tw_output_length")]
        assert not re.search(r"= 0; \w+ < 1;|= 0; (\w+) < (\d+); \1 \+= \2\)", body)  # one trip
        assert not re.search(r"\b(?!layer)[a-z]{1,5}[0-9]+\b", re.sub(r"/\*.*?\*/", "", body))
        assert not re.search(r"(scratch|weights\)) \+ \d", body)
        assert not re.search(r"(tw_tile|tw_history|tw_entries) \w+ = \{[^.]", body)
        step = body[body.index("void tw_step(") :]
        assert all(name in step for name, _ in model.named_children())
