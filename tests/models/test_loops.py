"""Python loops over time, against the same loops run by Python."""

import array
import collections
import functools
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.models.loops import IDIOMS, STREAMING
from tests.support.law import Apply, assert_equal, assert_streams, offline, streamed
from tickwise.ops.primitives.loops import Scan
from tickwise.ops.primitives.products import Dense

X = torch.randn(1, 90, 4, generator=torch.Generator().manual_seed(0))
LOOKAHEAD = {"looks_ahead": 1, "blocks_with_memory": 3, "chunk_mask": 3, "mask_by_blocks": 2}


def compiled(function, **options):
    return tw.compile(Apply(function), X[:, :12], time_dim=1, backend="torch", **options)


@pytest.mark.parametrize("name", STREAMING)
def test_a_loop_streams(name):
    torch.manual_seed(0)
    model = STREAMING[name]()
    program = tw.compile(model, X[:, :12], time_dim=1)
    assert program.lookahead == LOOKAHEAD.get(name, 0)
    for frames, cuts in ((90, [1, 0, 2, 40, 47]), (3, [1, 1, 1])):
        x = X[:, :frames]
        assert_equal(streamed(program.stream(), x, cuts, 1), offline(model, x))


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_streams(name):
    program = compiled(IDIOMS[name])
    for x in (X, X[:, :3]):
        assert_equal(streamed(program.stream(), x, [1, x.shape[1] - 1], 1), IDIOMS[name](x))


def test_only_the_recurrence_stays_in_the_scan():
    program = tw.compile(STREAMING["lstm_from_none"](), X, time_dim=1, backend="torch")
    nodes = program._interface.machine.step.nodes
    (scan,) = (node.op for node in nodes if isinstance(node.op, Scan))
    assert [isinstance(node.op, Dense) for node in nodes].count(True) == 2
    assert [node.op.name for node in scan.body.nodes if node.op.name in ("dense", "where")] == [
        "dense"
    ]


def test_a_long_example_is_not_unrolled_by_the_trace():
    def by_index(x):
        y = x + 1
        for t in range(x.shape[1]):
            y[:, t] = y[:, t].sin()
        return y

    assert_streams(by_index, torch.randn(1, 3000, 2), time_dim=1)


def running(step, finish=lambda out, h: torch.stack(out, 1)):
    def model(x):
        h, out = torch.zeros(1, 4), []
        for t in range(x.shape[1]):
            h = step(x, t, h, out)
            out.append(h)
        return finish(out, h)

    return model


def leaves_early(x):
    out = []
    for t, frame in enumerate(x.unbind(1)):
        if t == 700:
            break
        out.append(frame)
    return torch.stack(out, 1)


def keeps_what_it_overwrites(x):
    h, out = torch.zeros(1, 4), []
    for frame in x.unbind(1):
        h += frame
        out.append(h)
    return torch.stack(out, 1)


def overwrites_what_it_kept(x):
    h, out = torch.zeros(1, 4), []
    for frame in x.unbind(1):
        h *= 0.5
        out.append(h := h + frame)
    return torch.stack(out, 1)


def hidden_counter(x):
    out = []
    for count, frame in zip(itertools.count(), x.unbind(1)):
        out.append(frame * (count != 700))
    return torch.stack(out, 1)


def counts_in_an_iterator(x):
    out, counter = [], itertools.count()
    for frame in x.unbind(1):
        out.append(frame * (next(counter) != 700))
    return torch.stack(out, 1)


def stale_view(x):
    line, out = torch.zeros(3, 4), []
    for t in range(x.shape[1]):
        old = line[t % 3]
        line[t % 3] = x[0, t]
        out.append(old + 1)
    return torch.stack(out)[None]


def overlap_add(x):
    y = torch.zeros(1, x.shape[1] + 1, 4)
    for t in range(x.shape[1]):
        y[:, t : t + 2] += x[:, t]
    return y


def backward(x):
    return torch.stack([x[:, t] for t in range(x.shape[1] - 1, -1, -1)], 1)


def late(change, make=list):
    """Only in round 700, so that no example shows it."""

    def model(x):
        held, out = make(), []
        for t, frame in enumerate(x.unbind(1)):
            if t == 700:
                change(held, out)
            out.append([frame + 1])
        return torch.stack([entry[0] for entry in out], 1)

    return model


def writes_what_a_list_views(x):
    y = x + 1
    frames = [y[:, t] for t in range(x.shape[1])]
    y.clamp_(max=100)
    return torch.stack(frames, 1)


def writes_through_a_list(x):
    y = x + 1
    frames = [y[:, t] for t in range(x.shape[1])]
    for frame in frames:
        frame.clamp_(max=100)
    return y


def appends_one_dict(x):
    entry, out = {}, []
    for frame in x.unbind(1):
        entry["y"] = frame
        out.append(entry)
    return torch.stack([each["y"] for each in out], 1)


def cuts_a_list_in_its_caller(x):
    def fill(out):
        for frame in x.unbind(1):
            out.append(frame)

    fill((held := {"y": []})["y"])
    return torch.stack(held["y"][:700], 1)


def doubles(x):
    count, out = 1, []
    for frame in x.unbind(1):
        count *= 2
        out.append(frame + 1 / count)
    return torch.stack(out, 1)


def measures_what_it_joins(x):
    y = torch.zeros(1, 0, 4)
    for t, frame in enumerate(x.split(1, 1)):
        y = torch.cat([y, frame * y.shape[1] if t == 700 else frame], 1)
    return y


def ordered():
    return collections.OrderedDict(a=1, b=2)


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (late(lambda _, out: out[-1][0].zero_()), tw.Unsupported, "also keeps elsewhere"),
        (late(lambda _, out: out[-1].clear()), tw.Unsupported, "also keeps elsewhere"),
        (late(lambda x, _: x.move_to_end("a"), ordered), tw.Unsupported, "`held`"),
        (late(lambda x, _: x.append(1), lambda: array.array("i")), tw.Unsupported, "`held`"),
        (late(lambda x, _: setattr(x, "data", x + 1), X.clone), tw.Unsupported, "`.data`"),
        (writes_what_a_list_views, tw.Unsupported, "also keeps elsewhere"),
        (writes_through_a_list, tw.Unsupported, "also keeps elsewhere"),
        (appends_one_dict, tw.Unsupported, "also keeps elsewhere"),
        (cuts_a_list_in_its_caller, tw.Unsupported, "more with a list"),
        (
            lambda x: torch.stack(list(itertools.islice(x.unbind(1), 700)), 1),
            tw.Unsupported,
            "more with a list",
        ),
        (running(lambda x, t, *_: x[:, t] * (f"{t}" != "700")), tw.Unsupported, "a string"),
        (running(lambda x, t, *_: x[:, t] * (t**7 % 5)), tw.Unsupported, "64 bits"),
        (running(lambda x, t, *_: x[:, torch.tensor(t)]), tw.Unsupported, "tensor as the index"),
        (doubles, tw.Unsupported, "64 bits"),
        (measures_what_it_joins, tw.Unsupported, "values in `y`"),
        (running(lambda x, t, h, _: h + x[:, t], lambda _, h: h), tw.NotStreamable, "at the end"),
        (running(lambda x, t, h, _: h + x[:, t - 1]), tw.NotStreamable, "negative index"),
        (running(lambda x, t, h, _: h + x[:, -1 - t]), tw.NotStreamable, "from the end"),
        (running(lambda x, t, h, _: x[:, t] / x.shape[1]), tw.NotStreamable, "length as a value"),
        (running(lambda x, t, h, _: x[:, : t + 1].sum(1)), tw.Unsupported, "more frames in each"),
        (running(lambda x, t, h, _: x[:, t : t + 2].sum(1)), tw.Unsupported, "past the end"),
        (running(lambda x, t, h, _: x[:, t] * (t in {5, 700})), tw.Unsupported, "a plain number"),
        (running(lambda x, t, h, out: x[:, t] + sum(out)), tw.Unsupported, "values in `out`"),
        (running(lambda x, t, h, out: x[:, t] + sum(out[700:])), tw.Unsupported, "`out`"),
        (
            running(lambda x, t, *_: x[:, t], lambda out, _: torch.stack(out[:700], 1)),
            tw.Unsupported,
            "more with a list",
        ),
        (
            lambda x: torch.stack([frame + 1 for frame in x.unbind(1)][:700], 1),
            tw.Unsupported,
            "more with a list",
        ),
        (lambda x: torch.stack([*(frame for frame in x[0])]), tw.Unsupported, "in a generator"),
        (leaves_early, tw.Unsupported, "before its end"),
        (keeps_what_it_overwrites, tw.Unsupported, "also keeps elsewhere"),
        (overwrites_what_it_kept, tw.Unsupported, "also keeps elsewhere"),
        (hidden_counter, tw.Unsupported, "more with a list"),
        (counts_in_an_iterator, tw.Unsupported, "`counter`"),
        (stale_view, tw.Unsupported, "after writing"),
        (overlap_add, tw.Unsupported, "F.fold"),
        (backward, tw.NotStreamable, "backwards"),
    ],
)
def test_a_loop_is_refused_at_its_line(model, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        compiled(model)
    assert "test_loops.py:" in str(refusal.value)
    assert sys.gettrace() is None or "tickwise" not in repr(sys.gettrace())


def test_a_short_last_block_is_an_error_that_loses_nothing():
    def in_blocks(x):
        level, out = 0, []
        for block in x.split(4, 1):
            out.append(block - level)
            level = block.mean(1, keepdim=True) + out[-1].amax()
        return torch.cat(out, 1)

    stream = compiled(in_blocks).stream()
    first = stream.push(X[:, :10])
    with pytest.raises(tw.BadInput, match="whole blocks of 4 frames"):
        stream.flush()
    assert_equal(
        torch.cat([first, stream.push(X[:, 10:12]), stream.flush()], 1), in_blocks(X[:, :12])
    )


def test_an_input_that_ends_before_the_loop_starts_does_not_lose_other_entries():
    def model(x):
        return torch.stack([torch.ones(1, 4)] + [x[:, t] for t in range(5, x.shape[1])], 1)

    stream = compiled(model).stream()
    stream.push(X[:, :3])
    with pytest.raises(tw.BadInput):
        stream.flush()


class Neuron(nn.Module):
    def reset(self):
        self.potential = 0.0

    def forward(self, current):
        self.potential = 0.9 * self.potential + current
        spike = (self.potential > 1).float()
        self.potential = self.potential - spike
        return spike


def test_state_in_a_modules_attributes_is_carried_and_put_back():
    def spiking(x, neuron):
        neuron.reset()
        return torch.stack([neuron(frame) for frame in x.unbind(1)], 1)

    model = Apply(spiking, Neuron())
    with torch.inference_mode():
        assert_streams(model, X, time_dim=1, lengths=[1])
    assert not hasattr(model.part0, "potential")


def test_a_loop_takes_tokens_and_a_fixed_first_state():
    def model(tokens, h, table):
        out = []
        for token in tokens.unbind(1):
            out.append(h := (h + table(token)).tanh())
        return torch.stack(out, 1)

    model, tokens = Apply(model, nn.Embedding(5, 4)), torch.randint(5, (1, 30))
    program = tw.compile(model, (tokens, X[:, 0]), time_dim=(1, None))
    assert_equal(
        streamed(program.stream(X[:, 1]), tokens, [7, 23], 1), offline(model, tokens, X[:, 1])
    )
    with pytest.raises(tw.BadInput):
        program.stream(X[:, 1]).push(tokens + 5)


def test_frames_cut_in_a_loop_stream_at_any_length():
    def energies(x):
        x = F.pad(x, (0, 0, 3, 0))
        starts = range(0, x.shape[1] - 5 + 1, 2)
        return torch.stack([x[:, start : start + 5].square().mean(1) for start in starts], 1)

    assert_streams(energies, X, "torch", time_dim=1, lengths=[2, 13])


def test_an_exported_scan_streams():
    model, shapes = STREAMING["torchs_scan"](), torch.export.ShapesCollection()
    shapes[x := X[:, :12].clone()] = {1: torch.export.Dim.DYNAMIC}
    program = tw.compile(torch.export.export(model, (x,), dynamic_shapes=shapes), x, time_dim=1)
    assert_equal(streamed(program.stream(), X, [1, 89], 1), offline(model, X))


def test_a_counter_inside_a_cached_result():
    box = functools.cache(lambda: [0])

    def model(x):
        box()[0], out = 0, []
        for frame in x.unbind(1):
            box()[0] += 1
            out.append(frame * (box()[0] < 70))
        return torch.stack(out, 1)

    assert_equal(compiled(model)(X), model(X))


def test_a_model_that_writes_a_global_keeps_its_builtins():
    def model(x):
        global LATEST
        LATEST = x * 2
        return torch.stack([x[:, t] for t in range(x.shape[1])], 1)

    assert_equal(compiled(model)(X), X)
    assert not {"range", "len", "int", "zip"} & globals().keys()
