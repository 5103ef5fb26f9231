"""Controls that move, and forks: both equal the offline model given the control as a signal."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline, on_torch
from tests.support.live import Pedal
from tickwise import dtensor


@pytest.fixture(scope="module")
def pedal():
    torch.manual_seed(0)
    model = Pedal().eval()
    native = tw.compile(model, (torch.randn(1, 1, 30), torch.randn(1, 2)), time_dim=(2, None))
    return model, {"native": native, "torch": on_torch(native)}


class InPool:
    def __init__(self, pool, id):
        self.pool, self.id = pool, id

    def push(self, x):
        return self.pool.push([self.id], [x])[0]

    def fork(self):
        return InPool(self.pool, self.pool.fork(self.id))

    def __getattr__(self, name):
        return lambda *arguments: getattr(self.pool, name)(self.id, *arguments)


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["push", "push", "push", "set", "set", "fork", "drop", "reset", "resume"]),
        st.integers(0, 70),
        st.booleans(),
    ),
    min_size=8,
    max_size=30,
)


@pytest.mark.parametrize("kind", ["stream", "pool", "processor"])
@settings(max_examples=20)
@given(actions=ACTIONS)
def test_any_sequence_of_calls_equals_the_offline_model(pedal, backend, kind, actions):
    model, program, knobs = pedal[0], pedal[1][backend], torch.randn(1, 2)
    pool = program.pool() if kind == "pool" else None
    first = InPool(pool, pool.open(knobs)) if pool else getattr(program, kind)(knobs)
    live = [(first, knobs, torch.zeros(1, 3, 0))]  # with the input and the knobs so far
    for action, number, as_array in actions:
        stream, knobs, past = live[at := number % len(live)]
        if action == "push":
            x = torch.randn(1, 1, number % 9 if as_array else number)
            push = stream.process if kind == "processor" else stream.push
            found = push(x.numpy() if as_array else x)
            past = torch.cat(
                [past, torch.cat([x, knobs[..., None].expand(1, 2, x.shape[2])], 1)], 2
            )
            if x.numel():
                expected = offline(model, past[:, :1], past[:, 1:])[..., -x.shape[2] :]
                torch.testing.assert_close(torch.as_tensor(found), expected, rtol=0, atol=1e-5)
        elif action == "set":
            knobs = torch.randn(1, 2)
            stream.set(scratch := knobs.numpy().copy() if as_array else knobs.double())
            scratch *= 9
        elif action == "reset":
            stream.reset()
            past = past[..., :0]
        elif action == "fork" and kind != "processor":
            live.append((stream.fork(), knobs, past))
        elif action == "resume" and kind != "processor":
            snapshot = stream.snapshot()
            stream = InPool(pool, pool.resume(snapshot)) if pool else program.resume(snapshot)
        live[at] = stream, knobs, past
        if action == "drop" and len(live) > 1:
            del live[at]


def test_a_fork_in_the_seat_of_a_dropped_one_shows_nothing_of_it(pedal, backend):
    model, program = pedal[0], pedal[1][backend]
    x, knobs = torch.randn(1, 1, 20), torch.randn(1, 2)
    stream = program.stream(knobs)
    stream.push(x[..., :10])
    for _ in range(3):
        branch = stream.fork()
        assert_equal(branch.push(x[..., 10:].numpy()), offline(model, x, knobs)[..., 10:])
        branch.set(knobs + 1)
        del branch


@pytest.mark.parametrize("bad", [(), (np.zeros(2, "f"),), (np.zeros((1, 2), int),), ([1, 2],)])
def test_a_bad_value_changes_nothing(pedal, backend, bad):
    model, program = pedal[0], pedal[1][backend]
    x, knobs, pool = torch.randn(1, 1, 9), torch.randn(1, 2), program.pool()
    for stream in (program.stream(knobs), InPool(pool, pool.open(knobs))):
        with pytest.raises(tw.BadInput, match="knobs"):
            stream.set(*bad)
        assert_equal(stream.push(x), offline(model, x, knobs))


def test_flush_keeps_the_values_and_a_bad_index_keeps_the_others(backend):
    table = nn.Embedding(3, 1)
    model = Apply(lambda x, gain, who, table: x * gain + table(who), table)
    x, who = torch.randn(1, 6), torch.tensor([1])
    program = tw.compile(model, (x, torch.ones(1), who), time_dim=(1, None, None), backend=backend)
    stream = program.stream(torch.ones(1), who)
    stream.push(x)
    stream.set(torch.tensor([2.0]), who + 1)
    with pytest.raises(tw.BadInput, match="from 0 to 2, got 3"):
        stream.set(torch.tensor([5.0]), who + 2)
    stream.flush()
    assert_equal(stream.push(x), offline(model, x, torch.tensor([2.0]), who + 1))


def test_each_layer_takes_a_change_with_the_next_frame_that_it_computes(backend):
    conv = nn.Conv1d(1, 1, 5, 2, 2)
    model = Apply(lambda x, gain, conv: conv(x * gain[..., :1]) * gain[..., 1:], conv)
    x, old, new = torch.randn(1, 1, 20), torch.ones(1, 1, 2), torch.tensor([[[2.0, 3.0]]])
    stream = tw.compile(model, (x, old), time_dim=(2, None), backend=backend).stream(old)
    parts = [stream.push(x[..., :10])]
    stream.set(new)
    parts += [stream.push(x[..., 10:]), stream.flush()]
    # Frame 9 was still waiting for its stride to fill.
    expected = offline(conv, torch.cat([x[..., :9], 2 * x[..., 9:]], 2))
    expected[..., parts[0].shape[2] :] *= 3
    assert_equal(torch.cat(parts, 2), expected)


def test_set_and_fork_keep_the_noise(backend):
    model = Apply(lambda x, gain: x * gain + torch.randn_like(x))
    x, gain = torch.zeros(1, 8), torch.ones(1)
    program = tw.compile(model, (x, gain), time_dim=(1, None), backend=backend)
    stream = program.stream(gain, seed=5)
    stream.push(x[:, :3])
    stream.set(2 * gain)
    assert_equal(stream.fork().push(x[:, 3:]), program(x, gain, seed=5)[:, 3:])


def test_a_fleet_sets_each_stream(pedal):
    model, program = pedal[0], pedal[1]["native"]
    x, knobs = torch.randn(4, 1, 12), torch.randn(2, 4, 2)
    fleet = program.shard(dtensor.create_mesh({"x": 2}), "x", 4, knobs[0])
    fleet.push(x[..., :5])
    fleet.set(knobs[1])
    with pytest.raises(tw.BadInput, match="4 streams"):
        fleet.set(knobs[0, :3])
    signal = torch.stack([knobs[0]] * 5 + [knobs[1]] * 7, 2)
    found = torch.cat(dtensor.unpack(fleet.push(x[..., 5:])))[:, 0]
    assert_equal(found, offline(model, x, signal)[..., 5:])


@pytest.mark.parametrize("kind", ["stream", "processor"])
def test_repeated_calls_with_two_inputs(kind):
    a, b = np.random.default_rng(0).random((2, 12), np.float32)
    made = getattr(tw.compile(Apply(torch.sub), (torch.zeros(8), torch.zeros(8))), kind)()
    call, out = made.push if kind == "stream" else made.process, np.empty(3, np.float32)
    for x, y in zip(np.split(a, 4), np.split(b, 4), strict=True):
        assert call(x, y, out=out) is out and (out == x - y).all()
        with pytest.raises(tw.BadInput):
            call(x, y[:1])


def test_repeated_pushes_of_several_inputs_and_outputs():
    model = Apply(lambda a, b, conv: (conv(a) + b[..., ::2], a > 0), nn.Conv1d(1, 1, 3, padding=1))
    a, b = torch.randn(1, 1, 12), torch.randn(1, 1, 24)
    stream = tw.compile(model, (a, b)).stream()
    parts = []
    for index, chunks in enumerate(zip(a.split(2, 2), b.split(4, 2), strict=True)):
        with pytest.raises(tw.BadInput):
            stream.push(chunks[0].numpy(), chunks[0].numpy())
        parts.append(stream.push(*(x.numpy() if index < 4 else x for x in chunks)))
    for found, y in zip(
        zip(*parts, stream.flush(), strict=True), offline(model, a, b), strict=True
    ):
        assert_equal(torch.cat([torch.as_tensor(part) for part in found], 2), y)
