"""A scan with outputs of its own, captured values and a scan inside, against a NumPy loop."""

import numpy as np
import pytest
import torch

import tickwise as tw
from tests.runtime.invented import pointwise
from tests.support.law import assert_equal, streamed
from tests.targets.onnx_step import Caller
from tickwise.ir import FLOAT, TIME, Tensor, constant
from tickwise.ir.model import Model, Port
from tickwise.ops import primitives as p
from tickwise.ops.builder import Builder
from tickwise.runtime import saved
from tickwise.runtime.build import Options

LAYERS, WIDTH = 3, 5


def by_hand(x, gain):
    state, outputs = np.zeros((LAYERS, WIDTH), np.float32), []
    for frame in x:
        value = frame
        for layer in reversed(range(LAYERS)):
            state[layer] = value = np.tanh(value * gain + state[layer])
        outputs.append(state.sum(1))
    return np.array(outputs)


def stacked_layers():
    def static(*frame):
        return Tensor(None, frame, FLOAT)

    def each(name, *operands):
        return pointwise(name, operands, operands[0].frame, FLOAT)

    with Builder().active() as builder:
        own, value, gain = inputs = [static(WIDTH) for _ in range(3)]
        new = each("tanh", each("add", each("mul", value, gain), own))
        layer = builder.graph(inputs, [new, new])
    with Builder().active() as builder:
        frame, state, gain = inputs = static(WIDTH), static(LAYERS, WIDTH), static(WIDTH)
        (new,) = p.scan(layer, [state], [frame], [gain], axis=1, reverse=True)
        step = builder.graph(inputs, [new, p.reduce("sum", [new], [2])])
    with Builder().active() as builder:
        x, gain = inputs = Tensor(TIME, (WIDTH,), FLOAT), static(WIDTH)
        first = constant(np.zeros((LAYERS, WIDTH), FLOAT))
        graph = builder.graph(inputs, p.scan(step, [x], [first], [gain], axis=0))
    ports = Port("x", (WIDTH,), FLOAT, 0), Port("gain", (WIDTH,), FLOAT, None)
    return Model(graph, ports, (Port("y", (LAYERS,), FLOAT, 0),), (), None, False, None)


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_nested_scan_streams_pools_saves_and_exports(chunk, backend, tmp_path):
    (tmp_path / "m.tick").write_bytes(saved.write(stacked_layers(), Options(chunk)))
    program = tw.load(tmp_path / "m.tick", backend=backend)
    x, gains = torch.randn(11, WIDTH), torch.randn(3, WIDTH)
    expected = [torch.from_numpy(by_hand(x.numpy(), gain.numpy())) for gain in gains]
    assert_equal(streamed(program.stream(gains[0]), x, [1, 0, 7, 3], time_dim=0), expected[0])
    pool = program.pool()
    ids = [pool.open(gain) for gain in gains]
    for found, wanted in zip(pool.push(ids, [x] * 3), expected, strict=True):
        assert_equal(found, wanted)
    stream = program.stream(gains[1])
    stream.push(x[:6])
    assert_equal(program.resume(stream.snapshot()).push(x[6:]), expected[1][6:])
    assert_equal(Caller(program)(x, gains[2])[0], expected[2])
