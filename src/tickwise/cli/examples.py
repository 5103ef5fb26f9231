"""Example inputs for a model that comes without one."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tickwise.cli.messages import complain, one_line
from tickwise.errors import BadInput
from tickwise.ir import FLOAT
from tickwise.runtime.program import Program

if TYPE_CHECKING:
    from tickwise.importers.onnx.part import Declared

_MOST_FRAMES = 16384  # long enough for any usual stride and kernel
_LEAST_FRAMES = 64
_ELEMENTS = 1 << 16
_BATCH_LABEL = re.compile(r"b|n|bs|.*batch.*", re.IGNORECASE)
_TIME_LABEL = re.compile(r"t|l|.*(time|seq|frames|samples|len|steps).*", re.IGNORECASE)
# Of a first axis, where names such as `n_samples` and `num_sequences` count examples.
_PLAIN_TIME_LABEL = re.compile(r"t|l|.*(time|frames|len|length|steps|seq|sequence)", re.IGNORECASE)
_KERAS_LABEL = re.compile(r"unk__\d+")


def length(channels: int, most: int | None) -> int:
    """A power of two, since models with strides often take only multiples of one."""
    frames = min(max(_LEAST_FRAMES, _ELEMENTS // channels), _MOST_FRAMES, most or _MOST_FRAMES)
    return 1 << frames.bit_length() - 1


def filled(shape: Sequence[int], dtype: np.dtype[Any] = FLOAT, valid: range | None = None) -> Any:
    """Noise; for integers, values that any table has."""
    random = np.random.default_rng(0)
    try:
        if dtype.kind == "f":
            return random.standard_normal(shape, np.float32).astype(dtype, copy=False)
        return random.integers(*(valid.start, valid.stop) if valid else (0, 2), shape).astype(dtype)
    except (MemoryError, ValueError):
        raise BadInput(f"an example of shape {list(shape)} does not fit in memory") from None


def of(program: Program) -> tuple[np.ndarray, ...]:
    """For each of a program's inputs."""
    interface = program._interface
    limit, rates = interface.model.limit, iter(interface.machine.input_rates)
    most = None if limit is None else limit.total
    units = length(max(math.prod(port.frame) for port in interface.streamed), most)
    return tuple(
        filled(
            port.shape(0 if port.time_axis is None else units * next(rates)),
            port.dtype,
            port.index_range,
        )
        for port in interface.model.inputs
    )


def time_axis(declared: "Declared") -> int | None:
    """Among the open axes. Taking the batch for time would compile, but mean something else."""
    if declared.shape is None:
        return -1
    labels = dict(enumerate(declared.labels))
    opened = [axis for axis, size in enumerate(declared.shape) if size is None]
    opened = [axis for axis in opened if not _BATCH_LABEL.fullmatch(labels.get(axis, ""))]
    named = [axis for axis in opened if _TIME_LABEL.fullmatch(labels.get(axis, ""))]
    if len(likely := named or opened) <= 1:
        if likely == [0]:
            _doubt_first_axis(declared)
        return likely[0] if likely else None
    if likely == [0, len(declared.shape) - 1]:
        return likely[1]
    raise BadInput(
        f"input `{declared.name}` has shape {declared}, so time could be any of the axes {likely}; "
        "pass --time-dim"
    )


def _doubt_first_axis(declared: "Declared") -> None:
    """Asks whether it is time. The rows of a mere table usually are, so there it only warns."""
    labels = declared.labels
    if _PLAIN_TIME_LABEL.fullmatch(labels[0]) or any(map(_BATCH_LABEL.fullmatch, labels)):
        return
    doubt = f"input `{one_line(declared.name)}` has shape {declared}, and its axis 0 may be a batch"
    if len(labels) > 2 or _KERAS_LABEL.fullmatch(labels[0]):
        raise BadInput(
            f"{doubt}; export it with time as a dynamic axis, or pass --time-dim 0 to stream along "
            "that axis"
        )
    complain(f"warning: {doubt}; taking it for time, as --time-dim 0 would")


def declared_shape(declared: "Declared", axis: int | None, frames: int) -> tuple[int, ...] | None:
    """With a batch of 1. None if more than that and time is left open."""
    if declared.shape is None:
        return None
    sizes = list(declared.shape)
    if axis is not None and -len(sizes) <= axis < len(sizes):
        sizes[axis] = frames
    return None if sizes.count(None) > 1 else tuple(size or 1 for size in sizes)


def block_shape(declared: "Declared", axis: int | None) -> tuple[int, ...] | None:
    """With a batch of 1. None if the block's length is left open."""
    shape = declared.shape
    if shape is None or (
        axis is not None and axis in range(-len(shape), len(shape)) and not shape[axis]
    ):
        return None
    return tuple(size or 1 for size in shape)


def known_channels(declared: "Declared") -> int:
    return math.prod(size or 1 for size in declared.shape or ())
