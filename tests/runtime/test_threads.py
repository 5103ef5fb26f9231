"""Threads that share the steps of one stream."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tickwise as tw
from tests.support.law import assert_equal, streamed

CUTS = [16, 1, 0, 7, 100, 16, 260]


@pytest.fixture(scope="module")
def program(tuned_file):
    return tw.load(tuned_file[0])


@pytest.mark.parametrize("threads", [2, 3, 11])
def test_threads_give_the_bits_of_one(program, tuned_file, threads):
    _, x, expected = tuned_file
    assert_equal(alone := streamed(program.stream(), x, CUTS), expected)
    assert torch.equal(streamed(program.stream(threads=threads), x, CUTS), alone)


def test_the_model_needs_every_tuned_kernel(program):
    kernels = program.explain()
    for name in ("along rows", "filter of 700", "winograd on float16", "on int8", "take from a"):
        assert name in kernels


def test_a_resumed_stream_may_have_threads(program, tuned_file):
    (_, x, expected), stream = tuned_file, program.stream()
    stream.push(x[..., :333])
    resumed = program.resume(stream.snapshot(), threads=2)
    assert_equal(resumed.push(x[..., 333:]), expected[..., 333:])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_are_right_on_one_core(program, tuned_file):
    (_, x, expected), cores = tuned_file, os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert_equal(streamed(program.stream(threads=4), x, CUTS), expected)
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_helpers_work_then_sleep_and_end_with_their_stream(program, tuned_file):
    def tasks():
        return set(Path("/proc/self/task").iterdir())

    before = tasks()
    stream = program.stream(threads=3)
    helpers = tasks() - before
    stream.push(tuned_file[1][..., :16])
    assert len(helpers) == 2
    while any("(sleeping)" not in (task / "status").read_text() for task in helpers):
        time.sleep(0.01)
    del stream
    while helpers & tasks():
        time.sleep(0.01)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stream_goes_on_in_a_forked_child(program, tuned_file):
    (_, x, expected), stream = tuned_file, program.stream(threads=2)
    stream.push(x[..., :50].numpy())
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(stream.push(x[..., 50:90].numpy())))
    child.start()
    assert_equal(results.get(), expected[..., 50:90])
    child.join()


@pytest.mark.parametrize("threads", [0, 1.5, 10**6])
def test_a_bad_number_of_threads_is_refused(program, threads):
    with pytest.raises(tw.BadInput, match="threads: expected a positive int"):
        program.stream(threads=threads)


def test_the_number_of_threads_may_come_from_numpy(program, tuned_file):
    _, x, expected = tuned_file
    assert_equal(program.stream(threads=np.int64(2)).push(x), expected)
