"""Past each limit, and past the memory there is, the refusal is clear."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.everything import everything, flat
from tests.support.law import Apply, assert_equal, offline
from tickwise.ir import FLOAT, TIME, Graph, Node, Tensor
from tickwise.ops.primitives.base import PRIMITIVES
from tickwise.stream import limits
from tickwise.targets.cpu import render

X = torch.zeros(1, 9, 512)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize(
    ("frames", "message"),
    [(3 << 20, "bytes for a frame"), (10**12, "bytes for a frame|frames of padding")],
)
def test_too_much_state_names_the_layer_and_the_way_out(frames, message, backend):
    model = nn.Sequential(nn.Identity(), Apply(attention))
    with pytest.raises(tw.Unsupported, match=rf"^1 needs [\d,]+ ({message}).*the limit is.*Fix"):
        tw.compile(model, X, time_dim=1, max_length=frames, backend=backend)


def test_state_is_counted_over_all_layers():
    model = Apply(lambda x: attention(attention(attention(x))))
    with pytest.raises(tw.Unsupported, match=r"bytes of state per stream.*`max_length`"):
        tw.compile(model, X, time_dim=1, max_length=1 << 20)


def test_strides_with_a_huge_common_multiple_are_refused():
    model = Apply(lambda x: (x[:, ::1009], x[:, ::1013], x[:, ::1019]))
    with pytest.raises(tw.Unsupported, match="input frames per tick"):
        tw.compile(model, torch.zeros(1, 5000))


def test_too_many_ops_or_too_deep_a_length_are_refused():
    x = Tensor(TIME, (), FLOAT)
    node = Node(PRIMITIVES["neg"](), (x,), (x,), "")
    with pytest.raises(tw.Unsupported, match="primitive ops; the limit is"):
        limits.check_graph(Graph((x,), (node,) * (limits.MOST_NODES + 1), (x,)))
    frames = TIME
    for _ in range(limits.MOST_NESTING + 1):
        frames = (frames * 3 + 1) // 5
    with pytest.raises(tw.Unsupported, match="levels of nesting"):
        limits.check_graph(Graph((x,), (), (dataclasses.replace(x, frames=frames),)))


def test_a_long_step_is_split_into_functions(monkeypatch):
    monkeypatch.setattr(render, "_STATEMENTS_PER_FUNCTION", 2)
    model, (x, words, speaker) = everything()
    program = tw.compile(model, (x, words, speaker), time_dim=(2, 1, None), chunk=4)
    pool = program.pool()
    ids = [pool.open(speaker), pool.open(speaker)]
    head, tail = pool.push(ids, [-x, x], [words, words])[1], pool.close(ids[1])
    results = offline(model, x, words, speaker), program(x, words, speaker), head, tail
    for expected, whole, *parts in zip(*map(flat, results), strict=True):
        assert_equal(whole, expected)
        assert_equal(torch.cat(parts, -1), expected)


def test_a_result_that_could_not_be_loaded_is_not_saved(tmp_path):
    def nested(x):
        for _ in range(limits.MOST_NESTING + 1):
            x = [x]
        return x

    with pytest.raises(tw.Unsupported, match="nests more than"):
        tw.compile(Apply(nested), X, backend="torch").save(tmp_path / "m.tick")


def test_a_full_pool_refuses_another_stream_until_one_closes(monkeypatch):
    monkeypatch.setattr(limits, "MOST_STREAMS", 2)
    program = tw.compile(nn.ReLU(), X, backend="torch")
    pool = program.pool()
    first, _ = pool.open(), pool.open()
    with pytest.raises(tw.BadInput, match="at most 2 streams"):
        pool.open()
    pool.close(first)
    assert pool.open() == 2
    with pytest.raises(tw.BadInput, match="up to 1024"):
        program.pool(threads=10**6)


CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import numpy as np, tickwise as tw
pool, ids = tw.load("large.tick").pool(), []
for fill in (lambda: [ids.append(pool.open()) for _ in range(100)], tw.load("huge.tick").stream):
    try:
        fill()
    except tw.Error as error:
        print(error)
pool.close(ids.pop())
print(pool.push([pool.open()], np.ones((1, 1, 512), np.float32)).sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_capped_process_gets_an_error_and_goes_on(tmp_path):
    for name, frames in (("large", 100_000), ("huge", 1_500_000)):
        program = tw.compile(Apply(attention), X, time_dim=1, max_length=frames, backend="torch")
        program.save(tmp_path / f"{name}.tick")
    command = [sys.executable, "-c", CAPPED]
    full, huge, result = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert full.startswith("no memory for the state of stream") and "stream 1," not in full
    assert huge.startswith("no memory for the state of stream 1,") and result == "512.0"
