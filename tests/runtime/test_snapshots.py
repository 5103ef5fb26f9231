"""A snapshot resumes anywhere, and only with its own model.

For a long run: `python -m tools.snapshots FIRST STOP`.
"""

import copy
import pickle
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.runtime.resuming import check_network
from tests.support.law import Apply, assert_equal, offline, on_torch
from tests.support.paths import ROOT


class Voice(nn.Module):
    """Has every kind of state: pending input, padded histories, carries and a fixed input."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(2, 4, 5, 3, 2)
        self.mirror = nn.Conv1d(4, 4, 5, padding=4, dilation=2, padding_mode="reflect")
        self.rnn = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x, speaker):
        y = self.mirror(self.down(x) + speaker.tanh()[:, None])
        y = F.max_pool1d(F.pad(y, (2, 0), mode="replicate"), 3, 1, 1)
        return self.rnn(y.mT)[0].mT


def voice(**options):
    torch.manual_seed(0)
    model, x, speaker = Voice().eval(), torch.randn(1, 2, 50), torch.randn(4)
    return model, x, speaker, tw.compile(model, (x, speaker), time_dim=(2, None), **options)


@pytest.fixture(scope="module")
def made():
    return voice(chunk=1)


@pytest.fixture(scope="module")
def others(made):
    return voice(chunk=32)[3], on_torch(made[3])


def test_a_snapshot_at_any_age_resumes_with_any_chunk_and_back_end(made, others):
    model, x, speaker, program = made
    expected, programs = offline(model, x, speaker), (program, *others)
    for source in programs:
        stream, parts = source.stream(speaker), []
        for age in range(x.shape[-1] + 1):
            snapshot = stream.snapshot()
            for target in programs if source is program else [program]:
                resumed = target.resume(snapshot)
                assert resumed.snapshot() == snapshot
                rest = [resumed.push(x[..., age:]), resumed.flush()]
                assert_equal(torch.cat(parts + rest, -1), expected)
            parts.append(stream.push(x[..., age : age + 1]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_a_snapshot_resumes_on_a_cpu_with_other_vectors(made, monkeypatch):
    model, x, speaker, program = made
    monkeypatch.setenv("TICKWISE_CFLAGS", "-march=x86-64")
    stream = program.stream(speaker)
    head = stream.push(x[..., :23])
    stream = pickle.loads(pickle.dumps(program)).resume(stream.snapshot())
    parts = head, stream.push(x[..., 23:]), stream.flush()
    assert_equal(torch.cat(parts, -1), offline(model, x, speaker))


def test_resuming_changes_no_bit_and_keeps_the_fixed_inputs(made):
    model, x, speaker, program = made
    stream = program.stream(speaker)
    stream.push(x[..., :20])
    resumed = program.resume(stream.snapshot())
    assert torch.equal(resumed.push(x[..., 20:]), stream.push(x[..., 20:]))
    assert torch.equal(resumed.flush(), stream.flush())
    assert_equal(torch.cat([resumed.push(x), resumed.flush()], -1), offline(model, x, speaker))


def test_snapshots_move_between_streams_and_pools(made):
    model, x, speaker, program = made
    stream, pool = program.stream(speaker), program.pool()
    parts = [stream.push(x[..., :7])]
    pool.open(-speaker)
    moved = pool.resume(stream.snapshot())
    parts += pool.push([moved], [x[..., 7:29]])
    stream = program.resume(pool.snapshot(moved))
    parts += [stream.push(x[..., 29:]), stream.flush()]
    assert_equal(torch.cat(parts, -1), offline(model, x, speaker))


def test_a_snapshot_shows_nothing_of_the_stream_that_had_the_slot(made):
    _, x, speaker, program = made
    snapshots = []
    for before in (x, -x):
        pool = program.pool()
        pool.push([first := pool.open(speaker)], [before])
        pool.close(first)
        pool.push([second := pool.open(speaker)], [x[..., :4]])
        snapshots.append(pool.snapshot(second))
    assert snapshots[0] == snapshots[1]


def test_a_resumed_stream_flushes_the_kind_of_array_that_it_was_given(made):
    _, x, speaker, program = made
    for chunk in (x, x.numpy()):
        stream, pool = program.stream(speaker), program.pool()
        stream.push(chunk)
        assert type(program.resume(stream.snapshot()).flush()) is type(chunk)
        assert type(pool.close(pool.resume(stream.snapshot()))) is type(chunk)


def test_any_other_model_refuses_a_snapshot(made):
    model, x, speaker, program = made
    nudged = copy.deepcopy(model)
    nudged.down.bias.data[0] += 1e-6
    other = tw.compile(nudged, (x, speaker), time_dim=(2, None), backend="torch")
    pool = other.pool()
    for resume in (other.resume, pool.resume):
        with pytest.raises(tw.BadInput, match="another model"):
            resume(program.stream(speaker).snapshot())
    assert pool.open(speaker) == 0


def test_the_fingerprint_ignores_the_process_the_example_and_names(made):
    model, x, speaker, program = made
    renamed = tw.compile(
        Apply(lambda x, speaker, model: model(x, speaker), model),
        (x[..., :31], speaker),
        time_dim=(2, None),
        backend="torch",
    )
    code = f"import {__name__} as t; print(t.voice(backend='torch')[3]._fingerprint)"
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); {code}"
    elsewhere = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert program._fingerprint == renamed._fingerprint == elsewhere


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("carry.0"), "no array 'carry.0'"),
        (lambda state: state.update(extra=np.zeros(1)), "unknown array 'extra'"),
        (lambda state: state.update(age=np.array(-1)), "age must be from 0"),
        (lambda state: state.update(age=np.array(2**62)), "age must be from 0"),
        (lambda state: state.update({"fixed.0": np.zeros(4)}), "must be float32"),
    ],
)
def test_a_wrong_state_is_refused(made, change, message):
    pool = made[3].pool()
    state = pool._export(pool.open(made[2]))
    change(state)
    with pytest.raises(tw.BadInput, match=message):
        pool._import(state)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_random_networks_resume_after_every_push(seed):
    check_network(seed)
