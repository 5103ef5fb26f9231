"""What tells one model from another."""

import hashlib
import json

import numpy as np

from tickwise.ir.model import Model
from tickwise.runtime.serial import Encoder


def fingerprint(model: Model) -> str:
    """A digest of the ops, the weights and the time axes. Names and formats are no part of it."""
    encoder = Encoder(with_sources=False)
    graph, tables = encoder.graph(model.graph), encoder.tables()
    axes = [port.time_axis for port in (*model.inputs, *model.outputs)]
    shapes = [(x.dtype.name, x.shape) for x in encoder.constants.values()]
    digest = hashlib.sha256(json.dumps([graph, tables, axes, shapes]).encode())
    for values in encoder.constants.values():
        digest.update(np.ascontiguousarray(values.read()).data)
    return digest.hexdigest()
