"""`compile`: the one place that orders the pipeline."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any, Literal

from tickwise.backends.c.engine import NativeEngine
from tickwise.backends.engine import Engine
from tickwise.errors import BadInput, Unsupported
from tickwise.ir.model import leaves
from tickwise.passes.streamify import streamify
from tickwise.passes.timing import schedule
from tickwise.runtime import ports
from tickwise.runtime.interface import Interface
from tickwise.runtime.program import Program


def compile(
    model: Any,
    example: Any,
    *,
    time_dim: int | Sequence[int | None] = -1,
    chunk: int | None = None,
    backend: Literal["native", "torch"] = "native",
    device: Any = "cpu",
    max_length: int | None = None,
    sample_rate: float | None = None,
) -> Program:
    """Turn an offline model into a streaming program. The model is untouched; weights are copied.

    Args:
        model: an `nn.Module`, or an `ExportedProgram` whose time axis is dynamic.
        example: one stream's offline input, of any length the model accepts; a tuple for several.
        time_dim: the time axis, or one per input, where None marks an input fixed for a stream.
        chunk: the usual frames per push. It tunes the code and never adds latency.
        backend: "native" for generated C, or "torch" for PyTorch ops.
        device: where the torch back end computes.
        max_length: the most input frames of a stream whose state would otherwise grow.
        sample_rate: input frames per second, for reports in time.

    >>> program = tw.compile(torch.nn.Conv1d(1, 4, 3, padding=1), torch.zeros(1, 1, 8))
    >>> program.lookahead, program.receptive_field
    (1, 3)
    """
    _check_options(model, backend, device, sample_rate)
    chunk, max_length = _count("chunk", chunk), _count("max_length", max_length)
    from tickwise.frontends.torch import import_model

    imported = import_model(model, example, time_dim, max_length)
    program = streamify(imported.graph, schedule(imported.graph))
    engine: Engine
    if backend == "torch":
        from tickwise.backends.torch.engine import TorchEngine

        engine = TorchEngine(program, device)
    else:
        units = None if chunk is None else -(-chunk // program.input_rates[0])
        engine = NativeEngine(program, units, imported.limit.total if imported.limit else None)
    flavour = ports.flavour_of(leaves(example)[0])
    return Program(Interface(imported, program, engine, flavour), sample_rate)


def _count(name: str, value: Any) -> int | None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) > 0):
        raise BadInput(f"{name}: expected a positive number of frames, got {value!r}")
    return None if value is None else int(value)


def _check_options(model: Any, backend: str, device: Any, sample_rate: Any) -> None:
    if isinstance(model, str | os.PathLike):
        raise Unsupported(f"cannot read a model from a file ({model}); pass the nn.Module itself")
    if backend not in ("native", "torch"):
        raise BadInput(f"backend: expected 'native' or 'torch', got {backend!r}")
    if backend == "native" and str(device).partition(":")[0] != "cpu":
        raise BadInput(f"the native back end runs on the CPU; for {device!r}, pass backend='torch'")
    if sample_rate is not None and not (
        isinstance(sample_rate, numbers.Real) and 0 < float(sample_rate) < math.inf
    ):
        raise BadInput(f"sample_rate: expected a positive number, got {sample_rate!r}")
