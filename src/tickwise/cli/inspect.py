"""`tickwise explain` and `tickwise check`."""

import dataclasses
import json

import typer

import tickwise as tw
from tickwise.cli import models
from tickwise.runtime.explain import layers


def explain(
    model: models.Model,
    shape: models.Shape = None,
    time_dim: models.TimeDim = None,
    chunk: models.Chunk = None,
    backend: models.Backend = "native",
    max_length: models.MaxLength = None,
    sample_rate: models.SampleRate = None,
    as_json: models.AsJson = False,
) -> None:
    """Show each layer's rate, look-ahead, state and kernels."""
    loaded = models.load(model, shape, time_dim)
    program = loaded.compile(
        chunk=chunk, backend=backend, max_length=max_length, sample_rate=sample_rate
    )
    if not as_json:
        print(program.explain())
        return
    summary = {
        "ratio": program.ratio,
        "lookahead": program.lookahead,
        "receptive_field": program.receptive_field,
        "state_bytes": program.state_bytes,
        "layers": [dataclasses.asdict(layer) for layer in layers(program._interface)],
    }
    print(json.dumps(summary, indent=2, default=str))


def check(
    model: models.Model,
    shape: models.Shape = None,
    time_dim: models.TimeDim = None,
    chunk: models.Chunk = None,
    backend: models.Backend = "native",
    max_length: models.MaxLength = None,
) -> None:
    """Compare streams of random lengths and chunks with the offline model."""
    loaded = models.load(model, shape, time_dim)
    options = {"chunk": chunk, "backend": backend, "max_length": max_length}
    report = tw.check(loaded.model, loaded.required_example(), time_dim=loaded.time_dim, **options)
    print(report)
    if not report.ok:
        raise typer.Exit(1)
