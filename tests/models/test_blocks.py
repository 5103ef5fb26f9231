"""Models that take one block: `hop`, `state` and `out_time_dim`, against calling them in a loop."""

import importlib.util
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import torch
from torch import nn

import tickwise as tw
from tests.importers.onnx.files import parsed
from tests.support.command import in_this_process  # noqa: F401
from tests.support.law import Apply, assert_equal, random_cuts, streamed
from tickwise.cli import silero
from tickwise.plan.batches import multiply_adds

SILERO = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"


def assert_blocks_stream(program, x, expected, out_dim=0, fixed=()):
    frames = x.shape[-1]
    for cuts in ([frames], [1] * frames, [5, 0, frames - 5]):
        assert_equal(streamed(program.stream(*fixed), x, cuts, -1, out_dim), expected.detach())


@pytest.mark.parametrize("hop", [None, 1, 3, 11])
def test_a_window_slides_by_the_hop(hop, backend):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.InstanceNorm1d(4), nn.Flatten(), nn.Linear(24, 5))
    options = {"hop": hop, "state": {} if hop is None else None, "backend": backend}
    program, x = tw.compile(model.eval(), torch.zeros(1, 2, 8), **options), torch.randn(1, 2, 37)
    expected = torch.stack([model(block) for block in x.unfold(2, 8, hop or 8).unbind(2)])
    assert_blocks_stream(program, x, expected)
    assert program(x[..., :7]).shape == (0, 1, 5) and program.receptive_field == 8


def random_window_model(choices):
    """Layers that windows can share, and others, in any order; and the length that it takes."""
    layers, frames = [], choices.randint(12, 30)
    for _ in range(choices.randint(1, 5)):
        size, stride, gap = (choices.choice(each) for each in ([1, 2, 3], [1, 1, 2, 3], [1, 2]))
        layer = choices.choice(
            [
                nn.Conv2d(2, 2, (size, 3), (stride, 1), (0, 1), (gap, 1)),
                nn.Conv2d(2, 2, (size, 1), groups=2),
                nn.Conv2d(2, 2, 3, padding=1),
                nn.MaxPool2d((size, 1), (stride, 1)),
                nn.LayerNorm(3),
                nn.Softmax(choices.choice([1, 2])),
                Apply(lambda x: x[:, :, 1:] * x[:, :, :-1].tanh()),
                Apply(lambda x: x + 0.02 * torch.arange(x.shape[2])[:, None]),
                Apply(lambda x: x[:, :, :-2] - x[:, :, 1:2]),
            ]
        )
        if nn.Sequential(*layers)(torch.zeros(1, 2, frames, 3)).shape[2] >= 5:
            layers.append(layer)
    return nn.Sequential(*layers).eval(), frames


@pytest.mark.parametrize("seed", range(16))
def test_overlapping_windows(seed):
    (model, frames), hop = random_window_model(choices := random.Random(seed)), seed % 6 + 1
    x = torch.randn(1, 2, frames + choices.randint(0, 25), 3)
    backend = "torch" if seed % 4 else "native"
    stream = tw.compile(model, x[:, :, :frames], time_dim=2, hop=hop, backend=backend).stream()
    starts = range(0, x.shape[2] - frames + 1, hop)
    expected = torch.stack([model(x[:, :, at : at + frames]) for at in starts]).detach()
    for cuts in ([1] * x.shape[2], random_cuts(choices, x.shape[2])):
        assert_equal(streamed(stream, x, cuts, 2, 0), expected)
    assert not len(streamed(stream, x, [frames - 1], 2, 0))


def test_overlapping_windows_compute_each_frame_once():
    model = nn.Sequential(
        nn.Conv1d(8, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3, 2), nn.InstanceNorm1d(8)
    )
    programs = (tw.compile(model.eval(), torch.zeros(1, 8, 200), hop=hop) for hop in (2, 200))
    overlapping, apart = (multiply_adds(each._interface.machine.step) for each in programs)
    assert overlapping < apart / 3


def cached_step(x, gain, cache, hidden, conv, cell):
    past = torch.cat([cache, x], 2)
    y = conv(past)
    hidden = cell(y.mean(2), hidden)
    return past[..., -2:], gain * y * hidden[..., None], hidden


@pytest.fixture
def step():
    model = Apply(cached_step, nn.Conv1d(2, 3, 3), nn.GRUCell(3, 3)).eval()
    example = torch.randn(1, 2, 4), torch.randn(3, 1), torch.randn(1, 2, 2), torch.randn(1, 3)
    options = {"time_dim": (2, None, None, None), "state": {2: 0, 3: 2}, "out_time_dim": -1}
    x, (_, gain, cache, hidden), parts = torch.randn(1, 2, 42), example, []
    for block in x[..., :40].split(4, 2):
        cache, y, hidden = model(block, gain, cache, hidden)
        parts.append(y.detach())
    return model, example, options, x, torch.cat(parts, 2)


def test_state_goes_from_call_to_call(step, backend):
    model, example, options, x, expected = step
    program = tw.compile(model, example, backend=backend, **options)
    assert_blocks_stream(program, x, expected, 2, [example[1]])
    assert tw.check(model, example, backend=backend, **options).ok


def test_state_in_files_snapshots_and_pools(step, tmp_path):
    model, example, options, x, expected = step
    tw.compile(model, example, **options).save(tmp_path / "step.tick")
    stream = (program := tw.load(tmp_path / "step.tick")).stream(example[1])
    first, pool = stream.push(x[..., :13]), program.pool()
    ids = [pool.open(example[1]), pool.resume(stream.snapshot())]
    whole, rest = pool.push(ids, [x, x[..., 13:]])
    assert_equal(whole, expected)
    assert_equal(torch.cat([first, rest], 2), expected)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.RNNCell])
def test_a_cell_is_a_step(kind):
    cell, x = kind(3, 5, bias=kind is nn.LSTMCell), torch.randn(1, 3, 1)
    starts = [torch.randn(1, 5) for _ in range(1 + (kind is nn.LSTMCell))]

    def forward(x, *rest):
        new = rest[-1](x[..., 0], rest[:2] if kind is nn.LSTMCell else rest[0])
        return new[0], new

    state = {at: at for at in range(1, len(starts) + 1)}
    assert tw.check(Apply(forward, cell), (x, *starts), state=state).ok


def test_inputs_of_different_rates():
    model = Apply(lambda audio, pitch: audio.mean(1) + pitch.amax(1))
    example = torch.randn(1, 12), torch.randn(1, 3)
    assert tw.check(model, example, hop=8).ok
    with pytest.raises(tw.BadInput, match="multiple of 4"):
        tw.compile(model, example, hop=6)


class Remembering(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store, self.notes, self.plain = store, [torch.ones(1, 2)], torch.ones(1, 2)
        self.register_buffer("past", torch.ones(1, 2))
        self.conv = nn.utils.weight_norm(nn.Conv1d(1, 1, 3))

    def forward(self, x):
        y = self.conv(torch.cat([self.past * self.plain * self.notes[0], x], 1))
        self.store(self, x[:, -2:])
        return y


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "store",
    [
        lambda m, x: m.past.copy_(x),
        lambda m, x: setattr(m, "past", x),
        lambda m, x: setattr(m, "past", x + 0.5 * m.past),
    ],
)
def test_buffers_that_a_module_writes_are_state(store):
    model, x = Remembering(store).eval(), torch.randn(1, 20)
    program = tw.compile(model, x[:, :4], hop=4, out_time_dim=1)
    assert tw.check(model, x[:, :4], hop=4).ok and (model.past == 1).all()
    assert_blocks_stream(program, x, torch.cat([model(block) for block in x.split(4, 1)], 1), 1)


class Slotted:
    __slots__ = ("past",)


def in_a_closure():
    past = None

    def store(_, x):
        nonlocal past
        past = x

    return store


def in_a_global(_, x):
    global LATEST
    LATEST = x


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("plain", lambda m, x: setattr(m, "plain", x)),
        ("plain", lambda m, x: m.plain.mul_(1)),
        ("notes", lambda m, x: m.notes.insert(0, x)),
        ("notes", lambda m, x: m.notes[0].copy_(x)),
        ("past", lambda m, x: setattr(m.past, "data", x)),
        ("calls", lambda m, x: setattr(m, "calls", 1)),
        ("nested", lambda m, x: m.nested[0].add(1)),
        ("nested", lambda m, x: m.nested[1].fill(2)),
        ("nested.past", lambda m, x: setattr(m.nested[2], "past", x)),
        ("nested", lambda m, x: next(m.nested[3])),
        ("past", in_a_closure()),
        ("LATEST", in_a_global),
    ],
)
def test_any_other_memory_is_refused_and_left_as_it_was(name, store):
    model = Remembering(store).eval()
    model.nested = set(), np.ones(1), Slotted(), iter(range(9))
    with pytest.raises(tw.Unsupported, match=f"cannot carry: `{name}`"):
        tw.compile(model, torch.randn(1, 4), hop=4)
    assert len(model.notes) == 1 and not hasattr(model, "calls") and "LATEST" not in globals()
    assert not model.nested[0] and not hasattr(model.nested[2], "past")
    assert all((x == 1).all() for x in (model.past, model.plain, *model.notes, model.nested[1]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_written_buffer_with_a_second_name_is_refused():
    model = Remembering(lambda m, x: m.past.copy_(x)).eval()
    model.plain = model.past[:]
    with pytest.raises(tw.Unsupported, match="shares its memory"):
        tw.compile(model, torch.randn(1, 4), hop=4)


class Counting(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        y = self.use(x, self.count)
        self.count += 1
        return y


def test_a_counter_is_never_taken_for_a_constant():
    assert tw.check(Counting(lambda x, n: x * (n % 3)), torch.randn(1, 3), hop=3).ok
    for use in (lambda x, n: x * int(n), lambda x, n: x[:, n % 3], lambda x, n: x if n else -x):
        with pytest.raises(tw.Error):
            tw.compile(Counting(use), torch.randn(1, 3), hop=3)


def test_a_branch_on_a_blocks_values_is_refused():
    with pytest.raises(tw.CaptureError, match=r"torch\.where"):
        tw.compile(Apply(lambda x: x if x.sum() > 0 else -x), torch.randn(1, 4), hop=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {2: 2, 3: 0}}, "cannot be the next"),
        ({"state": {2: 0, 7: 2}}, "no input 7"),
        ({"state": {0: 1}}, "must be None"),
        ({"state": [2, 0]}, "expected a dict"),
        ({"state": {1: 1, 2: 0, 3: 2}}, "every output"),
        ({"hop": 0}, "positive"),
        ({"out_time_dim": 3}, "no axis"),
        ({"state": None}, "pass `hop`"),
    ],
)
def test_wrong_options(step, options, message):
    with pytest.raises(tw.BadInput, match=message):
        tw.compile(step[0], step[1], **step[2] | options)


def test_sileros_step_file_gives_its_makers_results():
    example = np.zeros((1, 576), np.float32), np.zeros((2, 1, 128), np.float32), np.array(16000)
    with pytest.raises(tw.Error, match=r"state=\{'state': 'stateN'\}"):
        tw.compile(SILERO, example, time_dim=(1, None, None))
    program = tw.compile(SILERO, example, hop=512, state={"state": "stateN"})
    clip = soundfile.read(Path(silero.__file__).with_name("speech.flac"), dtype="float32")[0]
    blocks, makers = np.split(clip[None, : 40 * 512], 40, 1), silero.MakersStream(1)
    expected = np.concatenate([makers.push(block) for block in blocks], 1)
    found = program.stream(example[2]).push(np.pad(clip[None, : 40 * 512], [(0, 0), (64, 0)]))
    assert_equal(found[..., 0].T, torch.from_numpy(expected))
    with pytest.raises(tw.BadInput, match="only value"):
        program.stream(np.array(8000))


def test_a_step_file_on_the_command_line(tickwise):
    body = """is_twice = Equal(mode, two)
    fed = If(is_twice) <then_branch = a () => (float[1, 1] p) { p = Add(x, x) },
                        else_branch = b () => (float[1, 1] q) { q = Neg(x) }>
    y = Add(fed, total)  sum = Identity(y)"""
    inputs, outputs = "float[1, 1] x, float[1, 1] total, int64 mode", "y, float[1, 1] sum"
    onnx.save(parsed(body, inputs, outputs, two=np.int64(2)), "step.onnx")
    np.save("x.npy", x := np.float32([[1, 2, 4]]))
    assert (
        "--state total:sum" in tickwise("explain step.onnx --time-dim 1,none,none --fixed 0,2").err
    )
    assert "with --fixed" in tickwise("explain step.onnx --state total:sum").err
    options = "step.onnx --state total:sum --out-time-dim 1 --fixed 2"
    assert tickwise(f"run {options} x.npy -o y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), 2 * x.cumsum(1))
    assert tickwise(f"check {options}").out.startswith("ok")
    for command in (f"bench {options} --seconds 0", f"compile {options} -o step.tick"):
        assert tickwise(command).status == 0
    assert tickwise("check step.tick --fixed 2").out.startswith("ok")


class Shifting(nn.Module):
    """Three dilated layers with their pasts in one cache, and a recurrence between two of them."""

    def __init__(self, start):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(8, 8, 2, dilation=41) for _ in range(3))
        self.register_buffer("cache", torch.full((3, 1, 8, 41), start))
        self.register_buffer("level", torch.zeros(1, 8, 1))
        self.register_buffer("line", torch.zeros(1, 60, 8))

    def forward(self, x):
        pasts = []
        for at, conv in enumerate(self.convs):
            x = torch.cat([self.cache[at], x], 2)
            pasts.append(x[..., -41:])
            x = conv(x).tanh()
            if at == 0:
                self.level = 0.5 * self.level + x.mean(2, keepdim=True)
                x = x + self.level
        self.cache = torch.stack(pasts)
        self.line = self.line.roll(-3, 1)
        self.line[:, -3:] = x.mT
        return x + self.level + self.line.mean(1)[..., None]


@pytest.mark.parametrize("start", [0.0, 0.25])
def test_a_cache_that_is_only_shifted_is_a_history(start):
    model, x = Shifting(start), torch.randn(1, 8, 200)
    program = tw.compile(model, x[..., :3], hop=3, out_time_dim=2)
    assert [carry.frame_size for carry in program._interface.machine.carries] == [8]
    expected = torch.cat([model(block) for block in x[..., :198].split(3, 2)], 2)
    stream = program.stream()
    first = stream.push(x[..., :100])
    assert_equal(
        torch.cat([first, program.resume(stream.snapshot()).push(x[..., 100:])], 2), expected
    )


def test_a_shifted_cache_that_feeds_itself_or_starts_unevenly_stays_a_carry():
    def echo(x, past, other):
        y = x + 0.5 * past[..., :2] + other[..., :2]
        return y, torch.cat([past[..., 2:], y], 2), torch.cat([other[..., 2:], x], 2)

    x, states = torch.randn(1, 8, 200), [torch.zeros(1, 8, 64), torch.randn(1, 8, 64)]
    assert tw.check(Apply(echo), (x[..., :2], *states), state={1: 1, 2: 2}, frames=300).ok
