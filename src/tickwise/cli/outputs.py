"""Where results go. A file is only replaced once the new one is whole."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, TypeAlias

import numpy as np

from tickwise import system
from tickwise.cli import messages
from tickwise.cli.formats import npy, pcm, table, wav
from tickwise.cli.formats.signal import Product, Write
from tickwise.errors import BadInput, Error
from tickwise.ir.model import Port
from tickwise.runtime import atomic

Format: TypeAlias = Literal["wav", "npy", "csv", "raw"]

_WRITERS = {"wav": wav.writing, "npy": npy.writing, "csv": table.writing, "raw": pcm.writing}
_SUFFIXES = {f".{format}": format for format in _WRITERS} | {".pcm": "raw"}


def shown(path: str) -> str:
    return "stdout" if path == "-" else messages.one_line(path)


def _file_names(ports: Sequence[Port]) -> list[str]:
    """A model's own names, without anything that a path or a shell would act on."""
    names = [re.sub(r"[^A-Za-z0-9_]+", "_", port.name).strip("_")[:48] for port in ports]
    if all(names) and len({name.lower() for name in names}) == len(names):
        return names
    return [f"{number}_{name}".rstrip("_") for number, name in enumerate(names, 1)]


@dataclass(frozen=True)
class Destination:
    """The `-o` argument: a file, a folder, or `-` for stdout."""

    path: str
    format: str | None  # None: like each input's
    is_folder: bool

    @classmethod
    def of(cls, path: str, format: str | None, inputs: int) -> "Destination":
        by_suffix = _SUFFIXES.get(Path(path).suffix.lower())
        several = inputs > 1 and path != "-" and not Path(path).suffix
        if several or path.endswith(os.sep) or (path != "-" and os.path.isdir(path)):
            return cls(path, format, is_folder=True)
        if inputs > 1:
            raise BadInput(f"{inputs} inputs need a folder for their results, as in `-o results/`")
        if format and by_suffix not in (None, format):
            raise BadInput(f"{shown(path)}: its name does not fit `--to {format}`")
        if not (format := format or by_suffix or "raw" * (path == "-")):
            raise BadInput(
                f"{shown(path)}: expected a name ending in {', '.join(_SUFFIXES)} or /, or --to"
            )
        if path == "-" and format != "csv" and sys.stdout.isatty():
            raise BadInput("stdout is a terminal; pipe it on, or pass `--to csv` or `-o FILE`")
        return cls(path, format, is_folder=False)

    def paths(self, input: str, ports: Sequence[Port], format: str) -> list[str]:
        """One for each of the model's outputs."""
        if not self.is_folder:
            if len(ports) > 1:
                raise BadInput(
                    f"the model's {len(ports)} outputs need a folder, as in `-o results/`"
                )
            return [self.path]
        stem = "stdin" if input == "-" else Path(input).stem
        parts = [f".{name}" for name in _file_names(ports)] if len(ports) > 1 else [""]
        return [os.path.join(self.path, f"{stem}{part}.{format}") for part in parts]


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (BadInput, OSError) as cause:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
        raise Error(f"cannot write {shown(path)}: {reason}") from cause


def _open_in_place(path: str) -> io.BufferedWriter:
    if path != "-":
        return open(path, "wb")
    appends = system.appends(sys.stdout.fileno())
    return open(sys.stdout.fileno(), "ab" if appends else "wb", closefd=False)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if all goes well. Pipes and devices are written to."""
    with _naming(path):
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            with _open_in_place(path) as direct:
                try:
                    yield direct
                except BaseException:
                    direct.raw.close()  # or closing would wait for a reader that has stalled
                    raise
        else:
            with atomic.replacing(path) as file:
                yield file


@contextlib.contextmanager
def writing(path: str, format: str, product: Product) -> Iterator[Write]:
    with replacing(path) as file, _WRITERS[format](file, product) as write:

        def write_now(block: np.ndarray) -> None:
            with _naming(path):
                write(block)
                file.flush()

        yield write_now
