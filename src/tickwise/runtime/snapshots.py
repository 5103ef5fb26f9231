"""A stream's state as bytes that only the same model accepts."""

import sys
from typing import Any

import numpy as np

from tickwise.errors import BadInput
from tickwise.runtime import container
from tickwise.runtime.interface import Interface
from tickwise.runtime.ports import Flavour
from tickwise.runtime.serial import expect, fields

VERSION = 1


def write(interface: Interface, state: dict[str, np.ndarray], flavour: Flavour) -> bytes:
    content = {
        "model": interface.fingerprint,
        "timing": interface.state_form.timing,
        "torch": flavour is not None,
    }
    return container.seal("snapshot", VERSION, content, state)


def read(interface: Interface, snapshot: Any) -> tuple[dict[str, np.ndarray], Flavour]:
    """The state, and the kind of array for a flush that comes before any push."""
    if not isinstance(snapshot, bytes | bytearray | memoryview):
        raise BadInput(f"expected the bytes from `snapshot`, got {type(snapshot).__name__}")
    try:
        content, state = container.unseal("snapshot", VERSION, bytes(snapshot))
        model, timing, used_torch = fields(content, "model", "timing", "torch")
        if model != interface.fingerprint:
            raise BadInput(
                "it was taken from another model, or from other weights; resume it with the "
                "program that made it, or with one loaded from that program's file"
            )
        if timing != interface.state_form.timing:
            raise BadInput("its delays are not those of this program")
        interface.state_form.check(state)
        torch = sys.modules.get("torch") if expect(used_torch, bool) else None
    except BadInput as cause:
        raise BadInput(f"cannot resume this snapshot: {cause}") from None
    return state, torch and (interface.flavour or torch.device("cpu"))
