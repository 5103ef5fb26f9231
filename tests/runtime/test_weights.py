"""`weights=` and `weight_bytes`: narrow formats, in memory, in files and in exports."""

import copy
import pickle
import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tickwise as tw
from tests.support.law import Apply, assert_equal, assert_streams, offline, streamed
from tests.support.narrow import fitting
from tickwise.runtime import container

BYTES = {"float16": 2, "bfloat16": 2, "int8": 1}
X = torch.randn(1, 21, 200, generator=torch.Generator().manual_seed(0))


def layers():
    """One matrix that stays in a core's cache, and one that does not."""
    return nn.Sequential(nn.Linear(200, 150), nn.Tanh(), nn.Linear(150, 500)).eval()


def count(model):
    return sum(x.numel() for x in model.parameters())


@pytest.mark.parametrize("form", BYTES)
def test_rounded_weights_give_what_the_rounded_model_gives(form, backend, tmp_path):
    model = layers()
    twin, before = copy.deepcopy(model), offline(model, X)
    fitting(twin[0], form), fitting(twin[2], form)
    program = tw.compile(model, X, time_dim=1, weights=form, backend=backend, chunk=1)
    assert_equal(streamed(program.stream(), X, [1, 2, 7, 11], 1), offline(twin, X), 1e-5)
    assert torch.equal(offline(model, X), before)
    program.save(path := tmp_path / "m.tick")
    assert path.stat().st_size < 1.1 * BYTES[form] * count(model)
    loaded = tw.load(path)
    assert BYTES[form] * count(model) < loaded.weight_bytes < 1.2 * BYTES[form] * count(model)
    assert_equal(loaded.resume(program.stream().snapshot()).push(X), offline(twin, X), 1e-5)


@pytest.mark.parametrize("form", BYTES)
def test_exact_weights_take_fewer_bits_where_that_loses_nothing(form):
    model = layers()
    fitting(model[0], form), fitting(model[2], form)
    assert assert_streams(model, X, time_dim=1).weight_bytes < 1.2 * BYTES[form] * count(model)
    model[2].weight.data[77, 5] = np.pi
    assert tw.compile(model, X, time_dim=1).weight_bytes > 4 * model[2].weight.numel()


@pytest.mark.parametrize("form", BYTES)
def test_check_allows_for_the_rounding_and_reports_it(form):
    model, options = layers(), {"time_dim": 1, "weights": form, "backend": "torch"}
    report = tw.check(model, X, **options)
    assert report.ok and report.max_error > 1e-4
    assert not tw.check(model, X, tolerance=1e-5, **options).ok


@pytest.mark.parametrize("form", ["exact", "int8"])
def test_a_tied_embedding_is_held_once(form, tmp_path):
    table, ids = nn.Embedding(1000, 96), torch.randint(1000, (1, 30))
    model = Apply(lambda ids, table: F.linear(table(ids).tanh(), table.weight), table).eval()
    program = tw.compile(model, ids, time_dim=1, weights=form)
    program.save(tmp_path / "m.tick")
    program.export_onnx(tmp_path / "m.onnx")
    sizes = [program.weight_bytes, *(path.stat().st_size for path in tmp_path.iterdir())]
    assert max(sizes) < 1.2 * BYTES.get(form, 4) * table.weight.numel()
    assert_equal(program(ids), offline(model, ids), 1e-4 if form == "exact" else 2e-2)


@pytest.mark.parametrize("form", BYTES)
def test_an_onnx_export_keeps_the_small_size(form, tmp_path):
    model, path = layers(), tmp_path / "m.onnx"
    program = tw.compile(model, X, time_dim=1, weights=form, chunk=21, backend="torch")
    program.export_onnx(path)
    assert path.stat().st_size < 1.1 * BYTES[form] * count(model)
    session = onnxruntime.InferenceSession(path)
    first, *others = session.get_inputs()
    feed = {port.name: np.zeros(port.shape, port.type[7:-1]) for port in others}
    assert_equal(session.run(None, {first.name: X.numpy(), **feed})[0], program(X), 1e-5)


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_weights_outside_the_range_of_float16_are_left_as_they_are(scale):
    model = nn.Linear(200, 40, bias=False)
    model.weight.data *= scale
    assert_streams(model, X, time_dim=1, weights="float16")


def test_the_smallest_float16_values_are_widened_exactly():
    model = nn.Linear(200, 40, bias=False)
    model.weight.data = torch.randint(-1000, 1000, (40, 200)) * 2.0**-24
    assert assert_streams(model, X, time_dim=1).weight_bytes < 3 * count(model)


def test_a_fourier_transform_is_never_rounded():
    assert_streams(lambda x: torch.fft.rfft(x[..., :60]).real, X, time_dim=1, weights="int8")


def test_an_unknown_format_is_refused():
    with pytest.raises(tw.BadInput, match=r"weights: expected 'exact'.*got 'int4'"):
        tw.compile(layers(), X, time_dim=1, weights="int4")


def test_streams_pools_and_copies_use_the_one_packed_copy(tmp_path):
    model, x = nn.Linear(1000, 3000).eval(), torch.randn(1, 3, 1000)
    tw.compile(model, x, time_dim=1, chunk=1, backend="torch").save(tmp_path / "m.tick")
    program = tw.load(tmp_path / "m.tick")
    engine, pool = program._interface.engine, program.pool()
    assert len(engine._builds) == 2 and len(engine._blocks) == 1
    assert_equal(pool.push([pool.open()], [x])[0], offline(model, x))
    assert_equal(pickle.loads(pickle.dumps(program))(x), offline(model, x))
    program.save(tmp_path / "again.tick")
    assert (tmp_path / "again.tick").read_bytes() == (tmp_path / "m.tick").read_bytes()


def test_a_compiled_program_keeps_no_float32_copy():
    model, x = nn.Linear(1000, 3000).eval(), torch.randn(1, 3, 1000)
    tw.compile(layers(), X, time_dim=1, weights="int8")  # whatever is loaded once
    tracemalloc.start()
    program = tw.compile(model, x, time_dim=1, weights="int8")
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < program.weight_bytes / 4


def test_a_program_without_narrow_weights_is_saved_for_older_readers_too(tmp_path):
    tw.compile(layers(), X, time_dim=1, backend="torch").save(tmp_path / "m.tick")
    assert "weights" not in container.unseal("program", 1, (tmp_path / "m.tick").read_bytes())[0]


FORGERIES = {
    "no matrix": lambda name, weights, arrays: arrays.update({name: arrays[name].ravel()}),
    "one float32 scale": lambda name, _, arrays: arrays.update({f"{name}.scales": np.ones(3)}),
    "no format of weights": lambda name, weights, _: weights[name].update(storage="int4"),
    "two values": lambda name, weights, _: weights.update({name: {"same_as": name}}),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_forged_weights_are_refused(message, tmp_path):
    path = tmp_path / "m.tick"
    tw.compile(layers(), X, time_dim=1, weights="int8", backend="torch").save(path)
    content, arrays = container.unseal("program", 2, path.read_bytes())
    FORGERIES[message](next(iter(content["weights"])), content["weights"], arrays)
    path.write_bytes(container.seal("program", 2, content, arrays))
    with pytest.raises(tw.BadInput, match=message):
        tw.load(path)
