"""How tickwise scales and behaves over time. Each figure is a ratio within one run.

`python benchmarks/behaviour.py [call | pools | workloads]`
"""

import ctypes
import itertools
import os
import random
import sys
import tempfile
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch
from small import compiled
from workloads import WORKLOADS, Workload

import tickwise as tw
from tickwise import pipeline
from tickwise.runtime.explain import table
from tickwise.targets.cpu.engine import NativeEngine


def best(jobs: dict[str, Callable[[], object]], calls: int, rounds: int = 15) -> dict[str, float]:
    """Seconds per call of each job, the best of interleaved rounds."""
    times = [
        {name: timeit.timeit(job, number=calls) for name, job in jobs.items()}
        for _ in range(rounds)
    ]
    return {name: min(each[name] for each in times) / calls for name in jobs}


def call() -> None:
    x, out = np.zeros((2, 1, 4, 1), np.float32)
    push, foreign = tw.compile(torch.nn.ReLU(), x, chunk=1).stream().push, ctypes.CDLL(None).labs
    tensor = torch.from_numpy(x)
    jobs = {
        "allocation": lambda: np.empty((1, 4, 1), np.float32),
        "foreign call": lambda: foreign(0),
        "push": lambda: push(x),
        "push with out=": lambda: push(x, out=out),
        "push of a torch tensor": lambda: push(tensor),
    }
    times = best(jobs, 20_000)
    unit = times["allocation"] + times["foreign call"]
    rows = [(name, f"{1e6 * t:.2f}", f"{t / unit:.1f}x") for name, t in times.items()]
    print(table(("trivial model", "us", "vs allocation + call"), rows, right=(1, 2)), end="\n\n")


def pools() -> None:
    work, choices = WORKLOADS["tcn"], random.Random(0)
    program = compiled(work)

    def pushing(streams: int, share: float = 1, threads: int = 1) -> Callable[[], object]:
        pool, count = program.pool(threads), round(share * streams)
        ids = [pool.open() for _ in range(streams)]
        ages = [choices.randrange(300, 600) if share < 1 else 300 for _ in ids]
        pool.push(ids, [work.signal(age).numpy() for age in ages])
        subsets = itertools.cycle(
            [choices.sample(ids, count) for _ in range(64)] if share < 1 else [ids]
        )
        x = work.signal(1, count).numpy()
        return lambda: pool.push(next(subsets), x)

    cases = {
        "256 in lockstep": (256, 1, 1),
        "256 of mixed ages, a random 90% pushed": (256, 0.9, 1),
        "2,560 in lockstep": (2560, 1, 1),
        "256 on two threads": (256, 1, 2),
        "2,560 on two threads": (2560, 1, 2),
    }
    times = best({name: pushing(*case) for name, case in cases.items()}, 40)
    each = {
        name: times[name] / round(streams * share) for name, (streams, share, _) in cases.items()
    }
    rows = [
        (name, f"{1e6 * t:.2f}", f"{t / each['256 in lockstep']:.2f}x") for name, t in each.items()
    ]
    print(table(("tcn streams", "us per stream", "vs first row"), rows, right=(1, 2)), end="\n\n")


def compile_seconds(program: tw.Program, work: Workload) -> list[float]:
    """From the captured graph to a loaded program: with an empty cache, then again."""
    model, seconds = program._interface.model, []
    with tempfile.TemporaryDirectory() as os.environ["TICKWISE_CACHE"]:
        for _ in range(2):
            start = time.perf_counter()
            NativeEngine(pipeline.to_machine(model), work.chunk, pipeline.to_artifact)
            seconds.append(time.perf_counter() - start)
    del os.environ["TICKWISE_CACHE"]
    return seconds


def one_workload(name: str, work: Workload) -> list[str]:
    program, model = compiled(work), work.model()
    x, calls = work.signal(work.chunk).numpy(), 20 if name == "video" else 300
    faint = x * np.float32(1e-40)
    young, old, silent = (program.stream() for _ in range(3))
    for _ in range(300 * calls):
        old.push(x)

    def restarted() -> None:
        young.reset()
        for _ in range(calls):
            young.push(x)

    def steps(stream: tw.Stream, chunk: np.ndarray) -> Callable[[], object]:
        return lambda: [None for _ in range(calls) if stream.push(chunk) is None]

    long = work.signal(work.chunk * (64 if name == "video" else 2000))
    jobs = {"young": restarted, "old": steps(old, x), "denormal": steps(silent, faint)}
    times = best(jobs, 1) | best(
        {"ours": lambda: program(long), "torch": lambda: model(long)}, 1, 5
    )
    history = sum(each.past.nbytes for each in program._interface.machine.histories)
    history += sum(variable.nbytes for variable in program._interface.machine.variables)
    return [
        name,
        f"{times['old'] / times['young']:.2f}x",
        f"{times['denormal'] / times['old']:.2f}x",
        f"{times['torch'] / times['ours']:.1f}x",
        f"{program.state_bytes:,}",
        f"{history:,}",
        *(f"{seconds:.2f}" for seconds in compile_seconds(program, work)),
    ]


def workloads() -> None:
    header = (
        "",
        "old / young",
        "denormal / normal",
        "program(x) vs torch",
        "state",
        "history",
        "cold s",
        "cached s",
    )
    rows = [one_workload(name, work) for name, work in WORKLOADS.items() if work.step_shape[0] == 1]
    print(table(header, rows, right=range(1, len(header))))


if __name__ == "__main__":
    torch.set_num_threads(1)
    sections = {section.__name__: section for section in (call, pools, workloads)}
    for title in sys.argv[1:] or sections:
        sections[title]()
