"""Faults that users report in other streaming tools, each with the right value."""

import gc
import itertools
import tracemalloc

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline, pieces, streamed


def frames(*values):
    return torch.tensor([[values]], dtype=torch.float32)


def summing(*layers, bias=0.0):
    """Weights of 1, so that the right values can be worked out by hand."""
    model = nn.Sequential(*layers)
    for name, parameter in model.named_parameters():
        nn.init.constant_(parameter, bias if "bias" in name else 1.0)
    return model


def stream_of(model, backend):
    return tw.compile(model, torch.zeros(1, 1, 16), backend=backend).stream()


def values(x):
    return x.flatten().tolist()


def test_a_transposed_conv_adds_its_bias_once(backend):
    stream = stream_of(summing(nn.ConvTranspose1d(1, 1, 4, stride=2), bias=10.0), backend)
    assert values(streamed(stream, frames(1, 2, 3), [1, 1, 1])) == [11, 11, 13, 13, 15, 15, 13, 13]


def test_every_chunking_gives_the_same_codes(backend):
    stream = stream_of(summing(nn.Conv1d(1, 1, 3, 2, 1), nn.Conv1d(1, 1, 3, 1, 1)), backend)
    for gaps in itertools.product([False, True], repeat=4):
        edges = [0, *(index for index, cut in enumerate(gaps, 1) if cut), 5]
        cuts = [b - a for a, b in itertools.pairwise(edges)]
        assert values(streamed(stream, frames(1, 2, 3, 4, 5), cuts)) == [12, 21, 18]


def test_causal_padding_is_not_repeated_at_chunk_edges(backend):
    stream = stream_of(summing(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(1, 1, 3)), backend)
    parts = pieces(stream, frames(1, 2, 3, 4, 5, 6), [3, 3])
    assert [values(part) for part in parts] == [[1, 3, 6], [9, 12, 15], []]


def test_the_tail_survives_a_last_chunk_in_a_stride_gap(backend):
    stream = stream_of(summing(nn.Conv1d(1, 1, 2, 2), nn.Conv1d(1, 1, 3, 1, 1)), backend)
    assert values(streamed(stream, frames(1, 2, 3, 4, 5), [4, 1])) == [10, 10]


def test_streams_of_one_program_share_no_state(backend):
    program = tw.compile(summing(nn.Conv1d(1, 1, 2)), torch.zeros(1, 1, 4), backend=backend)
    a, b = program.stream(), program.stream()
    results = [(values(a.push(frames(t))), values(b.push(frames(10 * t)))) for t in (1, 2, 3)]
    assert results == [([], []), ([3], [30]), ([5], [50])]


@pytest.mark.parametrize(("backend", "steps"), [("native", 20_000), ("torch", 500)])
def test_a_stream_holds_on_to_nothing_with_gradients_on(backend, steps):
    model = Apply(lambda x, rnn: rnn(x)[0], nn.GRU(16, 16)).eval()
    stream = tw.compile(model, torch.zeros(4, 1, 16), time_dim=0, backend=backend).stream()
    frame = torch.randn(1, 1, 16, requires_grad=True)
    assert not stream.push(frame).requires_grad
    tracemalloc.start()
    for _ in range(steps):
        stream.push(frame)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20 * steps + 10_000  # far less than one array a step


def test_recurrent_state_carries_over_between_pushes(backend):
    rnn = Apply(lambda x, rnn: rnn(x[0].T)[0].T[None], nn.RNN(1, 1, nonlinearity="relu"))
    stream = stream_of(summing(rnn), backend)
    assert values(streamed(stream, frames(1, 2, 3, 4, 5, 6), [1] * 6)) == [1, 3, 6, 10, 15, 21]


def test_a_norm_over_time_is_refused_by_name():
    model = nn.ModuleDict({"encoder": nn.ModuleDict({"norm": nn.GroupNorm(1, 1)})})
    model.forward = lambda x: model["encoder"]["norm"](x)
    with pytest.raises(tw.NotStreamable, match=r"encoder\.norm averages over all time.*cumulative"):
        tw.compile(model, frames(1, 2, 3, 4))


def test_a_deep_encoder_keeps_all_its_layers(backend):
    """Offline, the last position of a 3-layer encoder on each window of 4 frames."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def on_windows(x, encoder):
        return encoder(x[0].unfold(0, 4, 1).mT)[None, :, -1]

    model, x = Apply(on_windows, nn.TransformerEncoder(layer, 3)).eval(), torch.randn(1, 12, 4)
    stream = tw.compile(model, x, time_dim=1, backend=backend).stream()
    steps = pieces(stream, x, [1] * 12, time_dim=1)
    for t in range(3, 12):
        assert_equal(steps[t], offline(model.part0, x[:, t - 3 : t + 1])[:, -1:])


def test_a_strided_step_shows_when_it_has_no_output(backend):
    stream = stream_of(summing(nn.Conv1d(1, 1, 3, stride=2)), backend)
    steps = [values(stream.push(frames(t))) for t in range(1, 11)]
    assert steps == [[], [], [6], [], [12], [], [18], [], [24], []]
