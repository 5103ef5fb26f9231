"""The benchmark's models obey the law, as do others of their families."""

import dataclasses
import functools

import pytest
import workloads
from workloads import WORKLOADS

import tickwise as tw
from tests.support.law import assert_equal, offline, streamed

RELATIVES = {
    "tcn": functools.partial(workloads.tcn, 37, 3, 4),
    "keyword": functools.partial(workloads.keyword, 50, 2, 6),
    "amp": functools.partial(workloads.Amp, 12, 6, 3),
    "transformer": functools.partial(workloads.transformer, 36, 2, 3, 17),
    "vocoder": functools.partial(workloads.vocoder, 40, (3, 7)),
    "video": functools.partial(workloads.video, (5, 9, 18)),
}
CASES = {name: work for name, work in WORKLOADS.items() if work.step_shape[0] == 1}
CASES |= {
    f"odd {name}": dataclasses.replace(WORKLOADS[name], make=make)
    for name, make in RELATIVES.items()
}


@pytest.mark.parametrize("name", CASES)
def test_workload_streams_like_offline(name):
    work = CASES[name]
    model, steps = work.model(), max(20, (work.window + 40) // work.chunk)
    x = work.signal(steps * work.chunk)
    program = tw.compile(
        model, work.signal(4 * work.chunk), time_dim=work.time_dim, chunk=work.chunk
    )
    expected = offline(model, x)
    assert_equal(streamed(program.stream(), x, [work.chunk] * steps, work.time_dim), expected)
    assert_equal(program(x), expected)


def test_a_long_input_gets_a_build_of_its_own():
    work = WORKLOADS["denoiser"]
    model, x = work.model(), work.signal(1001)
    program = tw.compile(model, x, chunk=1)
    assert_equal(program(x), offline(model, x))
    assert len(program._interface.engine._builds) == 2
