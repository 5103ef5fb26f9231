"""`tickwise bench`: the time of a step, and where it goes."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from tickwise.backends.c.engine import NativeEngine
from tickwise.cli import models
from tickwise.errors import BadInput
from tickwise.ir.model import leaves
from tickwise.runtime import ports
from tickwise.runtime.explain import table
from tickwise.runtime.program import Program
from tickwise.runtime.stream import Stream

_WARM_UP_STEPS = 20


def step_seconds(
    stream: Stream, chunks: Sequence[Any], seconds: float, most_steps: float
) -> np.ndarray:
    """The time of each push, after a warm-up. The stream starts over every `most_steps`."""
    times: list[float] = []
    clock: Callable[[], float] = time.perf_counter
    deadline, age = clock() + seconds, 0
    while len(times) < 2 * _WARM_UP_STEPS or clock() < deadline:
        if age >= most_steps:
            stream.reset()
            age = 0
        start = clock()
        stream.push(*chunks)
        times.append(clock() - start)
        age += 1
    return np.array(times[_WARM_UP_STEPS:])


def _profile(
    program: Program, chunks: Sequence[Any], seconds: float, most_steps: float
) -> list[dict[str, Any]]:
    """Each kernel's share of the time spent in kernels."""
    engine = program._interface.engine
    if not isinstance(engine, NativeEngine):
        raise BadInput("--profile needs the native back end")
    states = engine.profiling_states()
    step_seconds(Stream(program._interface, states, ()), chunks, seconds, most_steps)
    cycles = states.profile
    return [
        {"layers": list(kernel.sources), "kernel": kernel.description, "share": float(share)}
        for kernel, share in zip(engine.kernels, cycles / max(cycles.sum(), 1), strict=True)
    ]


def bench(
    model: models.Model,
    shape: models.Shape = None,
    time_dim: models.TimeDim = None,
    chunk: models.Chunk = None,
    backend: models.Backend = "native",
    max_length: models.MaxLength = None,
    sample_rate: models.SampleRate = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="Show each kernel's share.")] = False,
    as_json: models.AsJson = False,
) -> None:
    """Time a push: median, p99, worst step, and with --sample-rate the real-time factor.

    Without --chunk, a push is the fewest frames that always give output.
    """
    loaded = models.load(model, shape, time_dim)
    program = loaded.compile(
        chunk=chunk or 1, backend=backend, max_length=max_length, sample_rate=sample_rate
    )
    interface = program._interface
    rates, limit = interface.program.input_rates, interface.model.limit
    units = -(-chunk // rates[0]) if chunk else interface.program.timing.tick
    examples = [ports.as_flavour(x, None) for x in leaves(loaded.example)]
    chunks = [
        x.take(np.arange(units * rate), loaded.time_dim, mode="wrap").astype(port.dtype)
        for x, rate, port in zip(examples, rates, interface.streamed, strict=True)
    ]
    most_steps = np.inf if limit is None else limit.total // units
    times = step_seconds(program.stream(), chunks, seconds, most_steps)
    frames, median = units * rates[0], float(np.median(times))
    result: dict[str, Any] = {
        "chunk": frames,
        "steps": len(times),
        "median_us": 1e6 * median,
        "p99_us": 1e6 * float(np.quantile(times, 0.99)),
        "worst_us": 1e6 * float(times.max()),
        "real_time_factor": float(times.mean()) * sample_rate / frames if sample_rate else None,
    }
    if profile:
        result["profile"] = _profile(program, chunks, seconds, most_steps)
    print(json.dumps(result, indent=2) if as_json else _report(result))


def _report(result: dict[str, Any]) -> str:
    factor = result["real_time_factor"]
    lines = [
        f"{result['steps']:,} pushes of {result['chunk']} frame{'s' * (result['chunk'] != 1)}",
        *(f"{name:17}{result[f'{name}_us']:10.2f} us" for name in ("median", "p99", "worst")),
        f"real-time factor {factor:10.2g}  ({1 / factor:,.0f}x faster than real time)"
        if factor
        else "real-time factor: pass --sample-rate",
    ]
    if "profile" in result:
        rows = [
            (f"{row['share']:.1%}", row["kernel"], ", ".join(row["layers"]))
            for row in result["profile"]
        ]
        lines += ["", table(("share", "kernel", "layers"), rows, right=(0,))]
    return "\n".join(lines)
