"""The envelope of everything that users store: a safetensors file that checks itself.

Its one metadata entry, "tickwise", is JSON with a checksum, a kind, a version and the content.
The checksum is the SHA-256 of the whole file, with zeros in the place of its own digits.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tickwise.errors import BadInput
from tickwise.ir.dtypes import MODEL_DTYPES

_BLANK = "0" * 64
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors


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


def is_sealed(start: bytes) -> bool:
    """Whether a file that starts with these 64 bytes can be one of ours."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MOST_HEADER_BYTES


def _envelope(kind: str, data: bytes) -> dict[str, Any]:
    try:
        if is_sealed(data[:64]):
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            envelope = json.loads(header["__metadata__"]["tickwise"])
            if re.fullmatch("[0-9a-f]{64}", envelope["checksum"]):
                return {key: envelope[key] for key in ("checksum", "kind", "version", "content")}
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    if b'"tickwise"' in data[:64]:
        raise BadInput("it is damaged or cut short")
    raise BadInput(f"it is not a tickwise {kind}" if data else "it is empty")


def unseal(kind: str, newest: int, data: bytes) -> tuple[Any, dict[str, np.ndarray]]:
    """The content and the arrays. A `BadInput` says what is wrong with "it"."""
    envelope = _envelope(kind, data)
    version, checksum = envelope["version"], envelope["checksum"]
    # The version comes first, since a later one may be summed in another way.
    if envelope["kind"] == kind and type(version) is int and version > newest:
        raise BadInput(
            f"it has format version {version!r:.20}, and this tickwise reads up to {newest}; "
            "upgrade tickwise"
        )
    if _checksum(data, data.find(checksum.encode())) != checksum:
        raise BadInput("it is damaged or cut short: its checksum does not match")
    if envelope["kind"] != kind:
        raise BadInput(f"it is a tickwise {envelope['kind']!r:.20}, not a {kind}")
    if type(version) is not int or version < 1:
        raise BadInput(f"there is no format version {version!r:.20}")
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as cause:
        raise BadInput(f"its arrays cannot be read: {cause!r:.120}") from None
    for name, array in arrays.items():
        if array.dtype.name not in MODEL_DTYPES:
            raise BadInput(f"its array {name!r:.40} has the dtype {array.dtype}")
        if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
            raise BadInput(f"its array {name!r:.40} holds a bool that is neither 0 nor 1")
    return envelope["content"], arrays
