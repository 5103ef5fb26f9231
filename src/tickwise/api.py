"""`compile`: imports a model, and has it built."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tickwise import pipeline
from tickwise.errors import only_our_errors
from tickwise.ir.model import leaves
from tickwise.runtime import ports
from tickwise.runtime.build import Options, frame_count, weight_format
from tickwise.runtime.program import Program
from tickwise.stream.weights import stored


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
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    weights: Literal["exact", "float16", "bfloat16", "int8"] = "exact",
    hop: int | None = None,
    state: Mapping[Any, Any] | None = None,
    out_time_dim: int | None = None,
) -> Program:
    """Turn an offline model into a streaming program. The model is untouched; weights are copied.

    Args:
        model: an `nn.Module`, or an `ExportedProgram` or ONNX file whose time axis is dynamic.
        example: one stream's offline input, of any length the model accepts; a tuple for several.
        time_dim: the time axis, or one per input, where None marks an input fixed for a stream.
        chunk: the usual frames per push. It tunes the code and never adds latency.
        backend: "native" for generated C, or "torch" for PyTorch ops.
        device: where the torch back end computes.
        max_length: the most input frames of a stream whose state would otherwise grow.
        sample_rate: input frames per second, for reports in time.
        inputs: names of the ONNX tensors at which to start, in the order of `example`.
        outputs: names of the ONNX tensors at which to stop.
        weights: the format to round the weights of products to. "exact" changes no value.
        hop: for a model that takes one block, as long as the example: frames from call to call.
        state: for such a model, each input that is state, with the output that replaces it.
        out_time_dim: the axis on which to join the calls' results; by default a new first one.

    >>> program = tw.compile(torch.nn.Conv1d(1, 4, 3, padding=1), torch.zeros(1, 1, 8))
    >>> program.lookahead, program.receptive_field
    (1, 3)
    """
    options = Options.checked(chunk, backend, device, sample_rate)
    max_length = frame_count("max_length", max_length)
    storage = weight_format(weights)
    with only_our_errors():
        blocks = {"hop": frame_count("hop", hop), "state": state, "out_time_dim": out_time_dim}
        imported = pipeline.to_model(
            model, example, time_dim, max_length, inputs, outputs, **blocks
        )
        imported = stored(imported, storage)
        return Program._built(imported, options, ports.flavour_of(leaves(example)[0]))
