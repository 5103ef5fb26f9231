"""The `.tick` format: a model's offline graph and weights, before any streaming or layout."""

from typing import Any

from tickwise.errors import BadInput
from tickwise.ir import Tensor
from tickwise.ir.model import Limit, Model, Port, Requirement
from tickwise.runtime import container, structure
from tickwise.runtime.build import Options
from tickwise.runtime.explain import printable
from tickwise.runtime.serial import Decoder, Encoder, expect, fields
from tickwise.stream.verify import verify

VERSION = 1


def write(model: Model, options: Options) -> bytes:
    encoder, limit = Encoder(), model.limit
    content = {
        "graph": encoder.graph(model.graph),
        "inputs": [_encode_port(port) for port in model.inputs],
        "outputs": [_encode_port(port) for port in model.outputs],
        "structure": model.pack and structure.describe(model.pack, len(model.outputs)),
        "requirements": [
            [encoder.size(need.slack), need.source, need.need, bool(need.too_short)]
            for need in model.requirements
        ],
        "limit": limit and {"total": int(limit.total), "cause": limit.cause},
        "remembers_all": bool(model.remembers_all),
        "chunk": options.chunk,
        "sample_rate": options.sample_rate,
    }
    return container.seal(
        "program", VERSION, {**content, "tables": encoder.tables()}, encoder.arrays
    )


def _encode_port(port: Port) -> dict[str, Any]:
    valid = port.index_range
    return {
        "name": port.name,
        "time_axis": port.time_axis,
        "index_range": None if valid is None else [valid.start, valid.stop],
    }


def read(data: bytes) -> tuple[Model, Options]:
    """A verified model, and the `chunk` and `sample_rate` that it was compiled with."""
    content, arrays = container.unseal("program", VERSION, data)
    encoded, inputs, outputs, nesting, needs, limit, remembers_all, chunk, rate, tables = fields(
        content,
        *("graph", "inputs", "outputs", "structure", "requirements", "limit", "remembers_all"),
        *("chunk", "sample_rate", "tables"),
    )
    decoder = Decoder(tables, arrays)
    verify(graph := decoder.graph(encoded))
    if nesting is None and len(graph.outputs) > 1:
        raise BadInput("several outputs need a structure")
    model = Model(
        graph,
        _decode_ports(inputs, graph.inputs),
        _decode_ports(outputs, graph.outputs),
        tuple(_decode_requirement(need, decoder) for need in expect(needs, list)),
        None if limit is None else _decode_limit(limit),
        expect(remembers_all, bool),
        None if nesting is None else structure.packer(nesting, len(graph.outputs)),
    )
    rate = rate if rate is None or type(rate) is float else expect(rate, int)
    chunk = chunk if chunk is None else expect(chunk, int)
    return model, Options.checked(chunk, "native", "cpu", rate)


def _text(value: Any) -> str:
    """These strings end up in error messages."""
    return printable(expect(value, str))


def _decode_ports(values: Any, tensors: tuple[Tensor, ...]) -> tuple[Port, ...]:
    if len(expect(values, list)) != len(tensors):
        raise BadInput("its inputs and outputs are not those of its graph")
    ports = []
    for value, x in zip(values, tensors, strict=True):
        name, axis, valid = fields(value, "name", "time_axis", "index_range")
        if axis is not None if x.frames is None else not 0 <= expect(axis, int) <= len(x.frame):
            raise BadInput(f"{name!r:.40} cannot have time on axis {axis!r:.20}")
        if valid is not None and len(expect(valid, list)) != 2:
            raise BadInput(f"{name!r:.40} has no valid range")
        valid = valid and range(expect(valid[0], int), expect(valid[1], int))
        ports.append(Port(_text(name), x.frame, x.dtype, axis, valid))
    return tuple(ports)


def _decode_requirement(value: Any, decoder: Decoder) -> Requirement:
    match value:
        case [slack, source, need, bool(too_short)]:
            return Requirement(decoder.size(slack), _text(source), _text(need), too_short)
    raise BadInput(f"expected a requirement on the length, got {value!r:.40}")


def _decode_limit(value: Any) -> Limit:
    total, cause = fields(value, "total", "cause")
    if expect(total, int) < 0:
        raise BadInput("its longest stream has a negative length")
    return Limit(total, _text(cause))
