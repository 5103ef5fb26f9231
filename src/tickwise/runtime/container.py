"""The envelope of everything that users store: a safetensors file that checks itself.

Its one metadata entry, "tickwise", is JSON with a checksum, a kind, a version and the content.
The checksum is the SHA-256 of the whole file, with zeros in the place of its own digits.
"""

import hashlib
import io
import json
import math
import mmap
import operator
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from tickwise.errors import BadInput
from tickwise.ir.dtypes import MODEL_DTYPES
from tickwise.stream.limits import MOST_BYTES

_BLANK = "0" * 64
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors
_SNIFFED_BYTES = 64
_PAGED = 128 << 10
_ENVELOPE = ("checksum", "kind", "version", "content")
_DTYPES = {  # by their names in safetensors
    "BOOL" if each.kind == "b" else f"{each.kind.upper()}{8 * each.itemsize}": each
    for each in MODEL_DTYPES.values()
}


def _checksum(data: bytes, at: int) -> str:
    view, digest = memoryview(data), hashlib.sha256()
    for part in (view[:at], _BLANK.encode(), view[at + len(_BLANK) :]):
        digest.update(part)
    return digest.hexdigest()


def seal(kind: str, version: int, content: Any, arrays: Mapping[str, np.ndarray]) -> bytes:
    envelope = {"checksum": _BLANK, "kind": kind, "version": version, "content": content}
    data = safetensors.numpy.save(
        {name: np.asarray(array, order="C") for name, array in arrays.items()},
        {"tickwise": json.dumps(envelope, separators=(",", ":"), allow_nan=False)},
    )
    at, view = data.index(_BLANK.encode()), memoryview(data)
    return b"".join([view[:at], _checksum(data, at).encode(), view[at + len(_BLANK) :]])


def _header(kind: str, file: BinaryIO) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    """Its bytes, the table of arrays, and our envelope. A foreign file may have no end."""
    start = file.read(8)
    size = int.from_bytes(start, "little")
    start += file.read(size if size <= _MOST_HEADER_BYTES else _SNIFFED_BYTES)
    try:
        table = json.loads(start[8:])
        envelope = json.loads(table["__metadata__"]["tickwise"])
        if re.fullmatch("[0-9a-f]{64}", envelope["checksum"]):
            del table["__metadata__"]
            return start, table, {key: envelope[key] for key in _ENVELOPE}
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    if b'"tickwise"' in start[:_SNIFFED_BYTES]:
        raise BadInput("it is damaged or cut short")
    raise BadInput(f"it is not a tickwise {kind}" if start else "it is empty")


def _arrays(table: dict[str, Any], file: BinaryIO, digest: Any) -> dict[str, np.ndarray]:
    """safetensors would hold the file twice. Here each array's memory can be given back alone."""
    arrays, at = {}, 0
    for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise BadInput(f"its array {name!r:.40} has the dtype {entry['dtype']!r:.20}")
        size = math.prod(map(operator.index, entry["shape"])) * dtype.itemsize
        if entry["data_offsets"] != [at, at + size] or not 0 <= size <= MOST_BYTES:
            raise ValueError(f"the place of {name}")
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size > _PAGED else bytearray(size)
        got = file.readinto(memory)  # type: ignore[attr-defined]
        digest.update(memoryview(memory)[:got])
        if got < size:
            raise ValueError(f"the size of {name}")
        arrays[name], at = np.frombuffer(memory, dtype).reshape(entry["shape"]), at + size
        if dtype.kind == "b" and arrays[name].view(np.uint8).max(initial=0) > 1:
            raise BadInput(f"its array {name!r:.40} holds a bool that is neither 0 nor 1")
    return arrays


def unseal(kind: str, newest: int, data: bytes | BinaryIO) -> tuple[Any, dict[str, np.ndarray]]:
    """The content and the arrays. A `BadInput` says what is wrong with "it"."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    start, table, envelope = _header(kind, file)
    version, checksum = envelope["version"], envelope["checksum"]
    # The version comes first, since a later one may be summed in another way.
    if envelope["kind"] == kind and type(version) is int and version > newest:
        raise BadInput(
            f"it has format version {version!r:.20}, and this tickwise reads up to {newest}; "
            "upgrade tickwise"
        )
    digest, fault = hashlib.sha256(start.replace(checksum.encode(), _BLANK.encode(), 1)), None
    try:
        arrays = _arrays(table, file, digest)
    except BadInput as cause:
        fault = cause
    except (KeyError, TypeError, ValueError) as cause:
        fault = BadInput(f"its arrays cannot be read: {cause!r:.120}")
    while rest := file.read(_PAGED):
        digest.update(rest)
        fault = fault or BadInput("its arrays cannot be read: they end before it does")
    if digest.hexdigest() != checksum:
        raise BadInput("it is damaged or cut short: its checksum does not match")
    if envelope["kind"] != kind:
        raise BadInput(f"it is a tickwise {envelope['kind']!r:.20}, not a {kind}")
    if type(version) is not int or version < 1:
        raise BadInput(f"there is no format version {version!r:.20}")
    if fault:
        raise fault
    return envelope["content"], arrays
