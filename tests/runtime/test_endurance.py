"""Old streams, threads, forks and workers. `benchmarks/soak.py` has the long runs."""

import gc
import math
import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, offline

ONES = np.ones((1, 50_000), np.float32)


@pytest.fixture(scope="module")
def counter():
    return tw.compile(Apply(lambda x: x.cumsum(1)), ONES[:, :4])


@pytest.mark.parametrize("boundary", [2**31, 2**32, 3 * 2**32, 2**45])
def test_a_stream_crosses_any_age_unchanged(boundary, backend):
    def model(x, down, conv):
        y = conv(F.pad(down(x), (3, 3), mode="reflect")).mT
        at = torch.arange(y.shape[1])
        return F.scaled_dot_product_attention(y, y, y, (at[:, None] - at).abs() < 3).mT, at

    model = Apply(model, nn.Conv1d(2, 4, 5, 3, 2), nn.Conv1d(4, 4, 3, dilation=3))
    x, ticks = torch.randn(1, 2, 200), boundary // 3 - 30
    pool = tw.compile(model, x, chunk=9, backend=backend).pool()
    parts = pool.push([young := pool.open()], [x[..., :60]])
    state = pool._export(young)
    state["age"] += 3 * ticks
    old = pool._import(state)
    parts += [
        *(pool.push([old], [chunk])[0] for chunk in x[..., 60:].split(7, -1)),
        pool.close(old),
    ]
    (y, at), (expected, positions) = zip(*parts, strict=True), offline(model, x)
    assert_equal(torch.cat(y, -1), expected)
    assert_equal(torch.cat(at[1:]), positions[len(at[0]) :] + ticks)


def test_pushes_flushes_and_snapshots_from_several_threads_lose_no_frame(counter):
    stream = counter.stream()

    def work(_):
        for turn in range(60):
            y = stream.push(ONES[:, : 1 + 97 * turn])[0]
            assert (np.diff(y) == 1).all()
            resumed = counter.pool()
            state = resumed._export(resumed.resume(stream.snapshot()))
            assert state["age"] == state["carry.0"].item()
            if turn % 20 == 0:
                stream.flush()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_threads_share_a_threaded_pool(counter):
    pool = counter.pool(threads=2)

    def work(gain):
        for _ in range(30):
            ids = [pool.open() for _ in range(3)]
            pool.push(ids, gain * np.ones((3, 1, 500), np.float32))
            assert (pool.push(ids, np.zeros((3, 1, 1), np.float32)) == 500 * gain).all()
            list(map(pool.close, ids))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(1, 4)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("pooled", [False, True])
def test_a_fork_during_another_threads_push_gets_a_whole_state(counter, pooled):
    stream, pool, stop = counter.stream(), counter.pool(threads=2), threading.Event()
    ids, silence = [pool.open(), pool.open()], np.zeros((1, 2_000_000), np.float32)
    silence[0, :1] = silence[0, -1:] = 0.5

    def push(x):
        return pool.push(ids, [x, x])[1] if pooled else stream.push(x)

    def keep_pushing():
        while not stop.is_set():
            push(silence)

    def child():
        assert push(silence[:, 1:2]).item() % 1 == 0
        assert counter(ONES[:, :3]).tolist() == [[1, 2, 3]]

    (thread := threading.Thread(target=keep_pushing)).start()
    try:
        for _ in range(4):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(20)
            assert process.exitcode == 0
    finally:
        stop.set()
        thread.join()


def test_a_program_travels_to_a_spawned_worker():
    model, x = nn.Conv1d(2, 3, 5, 2, 2), torch.randn(1, 2, 21)
    program = tw.compile(model, x.numpy())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        assert_equal(workers.submit(program, x.numpy()).result(), offline(model, x))
    for live in (program.stream(), program.pool()):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            pickle.dumps(live)


def test_streams_and_threaded_pools_outlive_their_program():
    model, x = nn.Conv1d(200, 200, 3), torch.randn(1, 200, 9)
    program = tw.compile(model, x)
    stream, pool, gone = program.stream(), program.pool(threads=2), weakref.ref(program)
    del program
    gc.collect()
    litter = [np.full(1 << 17, math.nan, np.float32) for _ in range(20)]
    assert gone() is None and litter
    for y in (stream.push(x), *pool.push([pool.open(), pool.open()], [x, x])):
        assert_equal(y, offline(model, x))


def test_an_interrupted_flush_leaves_a_fresh_stream(monkeypatch):
    model, x = nn.Conv1d(1, 1, 5, padding=2), torch.randn(1, 1, 9)
    stream = tw.compile(model, x).stream()
    advance = stream._worker.advance

    def interrupted(*arguments):
        advance(*arguments)
        raise KeyboardInterrupt

    stream.push(x)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream._worker, "advance", interrupted)
        stream.flush()
    assert_equal(torch.cat([stream.push(x), stream.flush()], -1), offline(model, x))


def test_opening_and_closing_reuses_memory(counter):
    pool = counter.pool()
    for _ in range(2000):
        pool.close(pool.open())
    assert len(pool._states._slabs) == 1 and not pool._handles and not pool._fixed
