"""NumPy files, along any axis."""

import contextlib
import itertools
import math
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from tickwise import system
from tickwise.cli.formats.signal import Product, Signal, Write, numbered, size_of
from tickwise.errors import BadInput
from tickwise.ir.model import Port
from tickwise.runtime.ports import describe

_SLAB_BYTES = 4 << 20


class Array(NamedTuple):
    """A file's array, which becomes a signal once a model says which axis is time."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]

    def take(self, axis: int, start: int, stop: int) -> np.ndarray:
        """Maps the file afresh, since a map keeps every page that it has touched."""
        try:
            whole = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)
        except ValueError as cause:
            raise BadInput("it was cut off while it was being read") from cause
        part = whole[(slice(None),) * axis + (slice(start, stop),)]
        return np.array(part, self.dtype.newbyteorder("="), order="C")

    def signal(self, port: Port, any_channels: bool) -> Signal:
        """The array is laid out like `port`, with or without its leading axes of size 1."""
        missing = len(port.frame) + 1 - len(self.shape)
        axis = (port.time_axis or 0) - missing
        frame = self.shape[:axis] + self.shape[axis + 1 :]
        if min(axis, missing) < 0 or not (any_channels or (1,) * missing + frame == port.frame):
            raise BadInput(
                f"expected shape {describe(port.shape('n'))}, got {describe(self.shape)}"
            )
        frames, channels = self.shape[axis], math.prod(frame)

        def blocks(size: int) -> Iterator[np.ndarray]:
            for start in range(0, frames, size):
                part = self.take(axis, start, start + size)
                yield np.moveaxis(part, axis, 0).reshape(-1, channels)

        return Signal("npy", numbered(channels), blocks, frames=frames)


def read(file: IO[bytes]) -> Array:
    """`file` can seek."""
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            first, later = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
            read_header = {(1, 0): first, (2, 0): later, (3, 0): later}
            shape, is_fortran, dtype = read_header[np.lib.format.read_magic(file)](file)
    except Exception as cause:  # NumPy evaluates the header, and lets Python's own errors through
        raise BadInput("its .npy header is cut off, damaged, or of a newer version") from cause
    if dtype.kind not in "fiub":
        raise BadInput(f"expected an array of real numbers, got {dtype}")
    if min(shape, default=0) <= 0:
        raise BadInput(f"it holds no frames: its shape is {describe(shape)}")
    expected, present = math.prod(shape) * dtype.itemsize, (size_of(file) or 0) - file.tell()
    if present != expected:
        fault = "is cut off" if present < expected else "holds more than one array, or is damaged"
        raise BadInput(f"it {fault}: expected {expected:,} bytes of values, got {present:,}")
    return Array(file, file.tell(), shape, dtype, "F" if is_fortran else "C")


@contextlib.contextmanager
def writing(file: IO[bytes], product: Product) -> Iterator[Write]:
    """Slabs of frames wait in a scratch file, since the length decides where each value goes."""
    port, pending, edges = product.port, bytearray(), [0]
    runs = math.prod(port.frame[: port.time_axis])
    row_bytes = product.channels // runs * port.dtype.itemsize
    # Beside the output if it can be, since the temporary folder may lie in memory.
    beside = isinstance(file.name, str) and size_of(file) is not None
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name) if beside else None) as scratch:

        def spill() -> None:
            slab = np.frombuffer(bytes(pending), np.uint8).reshape(-1, runs, row_bytes)
            edges.append(edges[-1] + scratch.write(slab.swapaxes(0, 1).tobytes()))
            pending.clear()

        def write(block: np.ndarray) -> None:
            pending.extend(block.astype(port.dtype, copy=False).tobytes())
            if len(pending) >= _SLAB_BYTES:
                spill()

        yield write
        spill()
        scratch.flush()
        shape = port.shape(edges[-1] // (runs * row_bytes))
        header = {"descr": port.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for run in range(runs):
            for start, stop in itertools.pairwise(edges):
                nbytes = (stop - start) // runs
                file.write(system.read_at(scratch, nbytes, start + run * nbytes))
