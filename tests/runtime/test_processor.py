"""A processor gives `latency` zeros and then the offline result, and no fewer zeros would do."""

import functools
import random
import resource
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline, on_torch
from tests.support.live import paced_models
from tickwise.runtime import pacing


@functools.cache
def compiled(name):
    model = paced_models()[name].eval()
    return model, tw.compile(model, torch.randn(1, 1, 60), sample_rate=48000)


def in_blocks(processor, x, sizes):
    parts, done = [], 0
    while done + (size := next(sizes)) <= x.shape[-1]:
        parts.append(torch.as_tensor(processor.process(x[..., done : done + size])))
        done += size
    return torch.cat(parts, -1), done


@pytest.mark.parametrize(("block", "prime"), [(None, 0), (12, 0), (24, 7), (None, 50)])
@pytest.mark.parametrize("name", paced_models())
def test_zeros_then_the_offline_result_with_the_least_latency(name, block, prime, backend):
    model, program = compiled(name)
    program = program if backend == "native" else on_torch(program)
    processor, step = (
        program.processor(block=block, prime=prime),
        block or program.ratio.denominator,
    )
    x, stream = torch.randn(1, 1, 480), program.stream()
    skipped = stream.push(torch.zeros(1, 1, prime)).shape[2]
    given = np.cumsum([stream.push(part).shape[2] for part in x[..., :120].split(step, 2)])
    wanted = np.arange(1, len(given) + 1) * int(step * program.ratio)
    assert processor.latency == max(0, (wanted - given).max())
    expected = F.pad(offline(model, F.pad(x, (prime, 0)))[..., skipped:], (processor.latency, 0))
    choices = random.Random(0)
    for signal in (x.numpy(), x):
        sizes = iter(lambda: step * choices.choice([0, 1, 1, 1, 2, 7]), None)
        found, done = in_blocks(processor, signal, sizes)
        assert_equal(found, expected[..., : int(done * program.ratio)])
        processor.reset()


def test_a_long_call_in_place():
    model, program = compiled("blocks")
    x, processor = torch.randn(1, 1, 9000), program.processor()
    out = x.numpy().copy()
    assert processor.process(out, out) is out
    assert_equal(out, F.pad(offline(model, x), (processor.latency, 0))[..., :9000])


def test_several_outputs_lag_by_the_same_time(backend):
    convs = nn.Conv1d(1, 1, 5, padding=2), nn.Conv1d(1, 1, 2, 2)
    model = Apply(lambda a, b, one, two: (one(a + b), two(b) > 0), *convs)
    a, b = torch.randn(2, 1, 1, 20)
    processor = tw.compile(model, (a, b), backend=backend).processor()
    parts = [processor.process(*pair) for pair in zip(a.split(4, 2), b.split(4, 2), strict=True)]
    for found, y, zeros in zip(zip(*parts, strict=True), offline(model, a, b), (2, 1), strict=True):
        assert_equal(torch.cat(found, 2), F.pad(y, (zeros, -zeros)))


def test_refusals_change_nothing(monkeypatch):
    model, program = compiled("fewer")
    for options, message in [
        ({"block": 6}, "block: expected a multiple of 4"),
        ({"block": 0}, "block"),
        ({"prime": -1}, "prime"),
        ({"prime": 10**12}, "prime"),
        ({"host_rate": 44100}, "same rate"),
    ]:
        with pytest.raises(tw.BadInput, match=message):
            program.processor(**options)
    x, processor = torch.randn(1, 1, 16), on_torch(program).processor(block=8)
    with pytest.raises(tw.BadInput, match="block=None"):
        processor.process(x[..., :4])
    with pytest.raises(tw.BadInput, match="out"):
        processor.process(x, out=torch.zeros(1, 2, 3))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pacing._Queue, "exchange", lambda *_: 1 / 0)
        processor.process(x)
    expected = F.pad(offline(model, x), (processor.latency, -processor.latency))
    assert_equal(processor.process(x), expected)


def test_the_limit_of_a_stream_holds():
    model = Apply(lambda x, table: x + table[: x.shape[0]], nn.Parameter(torch.randn(10)))
    processor = tw.compile(model, torch.randn(6), max_length=10).processor()
    x = np.zeros(4, "f")
    processor.process(x), processor.process(x)
    with pytest.raises(tw.BadInput, match="can take 10"):
        processor.process(x)
    assert_equal(processor.process(x[:2]), model.part0.detach()[8:])


@pytest.mark.parametrize("host_rate", [None, 44100])
def test_no_call_takes_memory_or_a_fresh_page(host_rate):
    model = nn.Sequential(nn.Conv1d(1, 64, 8, 4), nn.Conv1d(64, 64, 2, dilation=2000))
    model.append(nn.ConvTranspose1d(64, 1, 4, 4))
    program = tw.compile(model, torch.randn(1, 1, 9000), sample_rate=48000)
    blocks = [np.ones((1, 1, n), "f") for n in (4000, 64, 64, 7, 3000) * 4]

    def faults(processor):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for x in blocks:
            processor.process(x, out=x)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    processors = [program.processor(host_rate=host_rate) for _ in range(3)]
    # Python's own small objects may take a page now and then. The state has 500.
    assert min(map(faults, processors[:2])) <= 2
    tracemalloc.start()
    faults(processors[2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000


def tone(hertz, rate, frames, late=0):
    return torch.sin(2 * torch.pi * hertz / rate * (torch.arange(frames).double() - late)).float()


@pytest.mark.parametrize("host", [44100, 96000, 16000])
def test_another_host_rate_only_delays_the_signal(host):
    model = nn.Conv1d(1, 2, 7, padding=3, bias=False).requires_grad_(False)
    model.weight.zero_()[:, 0, 3] = torch.tensor([1.0, -0.5])
    processor = tw.compile(model, torch.zeros(1, 9), sample_rate=48000).processor(host_rate=host)
    hertz, choices = 0.4 * min(host, 48000), random.Random(0)
    for _ in range(2):
        sizes = iter(lambda: choices.choice([1, 1, 64, 64, 500]), None)
        found, done = in_blocks(processor, tone(hertz, host, 4000)[None].numpy(), sizes)
        expected = tone(hertz, host, done, processor.latency) * torch.tensor([[1.0], [-0.5]])
        assert_equal(found[:, 400:], expected[:, 400:])
        processor.reset()


def test_at_44100_the_delay_is_under_2_ms_and_aliases_are_90_db_down():
    program = tw.compile(Apply(lambda x: x * x), torch.zeros(9), sample_rate=48000)
    processor = program.processor(host_rate=44100)
    assert processor.latency < 0.002 * 44100
    for hertz in range(11030, 12000, 60):  # twice that fits the model's rate, but not the host's
        found = processor.process(tone(hertz, 44100, 1500))[300:]
        assert (found - 0.5).abs().max() < 0.5 * 10 ** (-90 / 20)
    with pytest.raises(tw.BadInput, match="usual rate"):
        program.processor(host_rate=44101)


@pytest.mark.parametrize("host_rate", [None, 44100])
@pytest.mark.parametrize("prime", [0, 30, 999])
@pytest.mark.parametrize(("tap", "padding"), [(50, 50), (100, 0)])
def test_delay_is_where_an_impulse_comes_out(tap, padding, prime, host_rate):
    model = nn.Conv1d(1, 1, 101, padding=padding).requires_grad_(False)
    model.weight.zero_()[..., tap], model.bias[:] = 1, 0.25
    program = tw.compile(model, torch.zeros(1, 200), sample_rate=48000)
    processor, x = program.processor(prime=prime, host_rate=host_rate), torch.zeros(1, 900)
    x[0, 500] = 1
    y = processor.process(x)[0]
    assert y.argmax() == 500 + processor.delay
    assert prime < 999 or (y[:400] - 0.25).abs().max() < 1e-4


def test_explain_tells_latency_from_dropped_frames():
    assert "latency 3 output frames (0.0625 ms) for any block\n" in compiled("centred")[1].explain()
    text = compiled("unpadded")[1].explain()
    assert "latency 0 output frames" in text and "drops 40" in text and "prime=40" in text
