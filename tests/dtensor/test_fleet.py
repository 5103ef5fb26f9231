"""Fleets equal the offline model, whatever happens to their processes in between."""

import itertools
import json
import os
import pathlib
import runpy
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tickwise as tw
from tests.dtensor.cases import whole
from tests.dtensor.clients import assert_all_raise, run_clients
from tests.dtensor.fleets import FRAMES, STREAMS, X, compiled, network
from tests.support.law import Apply, assert_equal, offline
from tests.support.paths import FIXTURES, ROOT
from tickwise import dtensor
from tickwise.dtensor import UNSHARDED, Layout

MESH = dtensor.create_mesh({"x": 2})


def pushed(fleet, mesh, *edges):
    layout = Layout(["x", UNSHARDED, UNSHARDED], mesh)
    chunks = (dtensor.relayout(X[..., a:b], layout) for a, b in itertools.pairwise(edges))
    return [fleet.push(chunk) for chunk in chunks]


def joined(results):
    assert all(dtensor.fetch_layout(y).is_batch_parallel() for y in results)
    return whole(torch.cat(results, -1))[:, 0]


def assert_finishes(fleet, mesh, start):
    """From input frame `start`, the fleet gives exactly the frames that were still due."""
    found = joined([*pushed(fleet, mesh, start, start + 1, start + 1, 55, FRAMES), fleet.flush()])
    done = compiled().stream().push(X[:1, :, :start]).shape[-1]
    assert_equal(found, offline(network(), X)[..., done:])
    return found


def resumed(folder, dims):
    mesh = dtensor.create_distributed_mesh(dims)
    fleet = compiled().shard(mesh, "x", STREAMS)
    fleet.restore(folder)
    return fleet, mesh


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def start_on_two(folder):
    client = dtensor.client_id()
    for dims in {"x": 4}, {"y": 2, "x": 2}, {"y": 3, "x": 2}, {"x": 2}:
        mesh = dtensor.create_distributed_mesh(dims)
        fleet = compiled().shard(mesh, "x", STREAMS)
        assert_finishes(fleet, mesh, 0)
    assert fleet.ids == [4 * client + row for row in range(4)]
    assert_all_raise(ValueError, "the fleet must", compiled().shard, mesh, "x", 2 + 2 * client)
    other = compiled(seed=client).shard
    assert_all_raise(ValueError, "the program, with its weights, must", other, mesh, "x", 2)

    pushed(fleet, mesh, 0, 23)
    assert dtensor.unpack(fleet.state()["age"])[0].tolist() == [23] * 4
    fleet.save(folder)
    assert_all_raise(ValueError, "1: there is no", fleet.restore, [folder, folder / "no"][client])
    torch.save(assert_finishes(fleet, mesh, 23), folder / f"rest of {client}.pt")

    # Client 1 dies in the next save, with its file half written.
    if client == 1:
        write = pathlib.Path.write_bytes
        pathlib.Path.write_bytes = lambda file, data: die(write(file, data[: len(data) // 2]))
    with pytest.raises(RuntimeError, match="another client died"):
        fleet.save(folder)
    fleet.push(X)  # waits for no one


def resume_and_compare(folder, dims):
    rest = assert_finishes(*resumed(folder, dims), 23)
    torch.testing.assert_close(rest, torch.load(folder / "rest of 0.pt"), rtol=0, atol=1e-6)


def resume_on_four(folder):
    resume_and_compare(folder, {"x": 4})
    resume_and_compare(folder, {"x": 2, "y": 2})
    fleet, mesh = resumed(folder, {"x": 8})
    pushed(fleet, mesh, 23, 40)
    fleet.save(folder)
    pushed(fleet, mesh, 40, 50)
    pathlib.Path.replace = die  # client 0 does, with every file of the next save written
    with pytest.raises(RuntimeError, match="another client died"):
        fleet.save(folder)


def test_a_fleet_is_killed_while_saving_and_resumes_on_other_numbers_of_processes(tmp_path):
    assert run_clients(2, start_on_two, tmp_path) == [0, -signal.SIGKILL]
    resume_and_compare(tmp_path, {"x": 1})
    assert run_clients(4, resume_on_four, tmp_path) == [-signal.SIGKILL, 0, 0, 0]
    fleet, mesh = resumed(tmp_path, {"x": 2})
    assert_finishes(fleet, mesh, 40)
    fleet.save(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def run_example(folder, pushes):
    sys.argv[1:] = [str(folder), f"--pushes={pushes}"]
    runpy.run_path(ROOT / "examples" / "fleet.py")["main"]()


def test_the_example_goes_on_from_its_checkpoint(tmp_path, capsys, monkeypatch):
    assert run_clients(2, run_example, tmp_path, 12) == [0, 0]
    monkeypatch.setattr(sys, "argv", ["fleet.py"])
    try:
        run_example(tmp_path, 15)
    finally:
        dtensor.shutdown_accelerator_system()
    assert "streams 0 to 63 equal the offline model from frame 160" in capsys.readouterr().out


def test_state_moves_between_back_ends_and_failed_restores_change_nothing(tmp_path):
    first, second = (compiled(name).shard(MESH, "x", STREAMS) for name in ("torch", "native"))
    pushed(first, MESH, 0, 17)
    first.save(tmp_path / "good")
    second.restore(tmp_path / "good")

    compiled("torch", seed=1).shard(MESH, "x", STREAMS).save(tmp_path / "another program")
    compiled().shard(MESH, "x", 2).save(tmp_path / r"shape .2")
    dtensor.name_based_save(MESH, tmp_path / "name_based_save", first.state())
    first.save(tmp_path / "version 2")
    index = tmp_path / "version 2" / "tickwise-checkpoint.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 2}))
    for cause in "another program", "shape .2", "name_based_save", "version 2":
        with pytest.raises(tw.BadInput, match=f"(by|of|format) .*{cause}"):
            second.restore(tmp_path / cause)
    assert_finishes(second, MESH, 17)


def test_a_version_1_checkpoint_goes_on(backend):
    folder = FIXTURES / "fleet-1"
    x, expected = map(torch.from_numpy, np.load(folder / "offline.npz").values())
    program = tw.load(folder / "model.tick", backend=backend)
    start, fleet = program.shard(MESH, "x", 2).push(x[..., :23]), program.shard(MESH, "x", 2)
    fleet.restore(folder)
    assert_equal(joined([start, fleet.push(x[..., 23:]), fleet.flush()]), expected)


def test_several_inputs_and_outputs(tmp_path, backend):
    def function(x, tokens, gain, table):
        y = (x * gain[..., None] + table(tokens).mT).cumsum(-1)
        return {"sum": y, "pairs": (nn.functional.avg_pool1d(y, 3, 2, 1),)}

    model = Apply(function, nn.Embedding(5, 2))
    tokens, gain = torch.randint(5, (STREAMS, FRAMES)), torch.randn(STREAMS, 2)
    example = X[:1], tokens[:1], gain[:1]
    program = tw.compile(model, example, time_dim=(-1, -1, None), backend=backend)
    first = program.shard(
        MESH, "x", STREAMS, dtensor.relayout(gain, Layout(["x", UNSHARDED], MESH))
    )
    results = [first.push(X[..., :9].numpy(), tokens[:, :9].numpy())]
    first.save(tmp_path)
    second = program.shard(MESH, "x", STREAMS, 0 * gain)
    second.restore(tmp_path)
    with pytest.raises(tw.BadInput, match="values from 0 to 4"):
        second.push(X, tokens + 1)
    results += [second.push(X[..., 9:], tokens[:, 9:]), second.flush()]
    expected = offline(model, X, tokens, gain)
    assert_equal(joined([y["sum"] for y in results]), expected["sum"])
    assert_equal(joined([y["pairs"][0] for y in results]), expected["pairs"][0])


def test_streams_can_be_driven_one_by_one(tmp_path):
    fleet, expected = compiled().shard(MESH, "x", STREAMS), offline(network(), X)
    first = fleet.push(X[..., :21])
    tail = fleet.local.close(3)
    assert_equal(
        torch.cat([whole(first)[3], torch.as_tensor(tail)], -1), offline(network(), X[3:4, :, :21])
    )
    fleet.save(tmp_path)
    fleet.reset()
    fleet.restore(tmp_path)
    for call in lambda: fleet.push(X[..., :4]), fleet.flush:
        with pytest.raises(tw.BadInput, match=r"fleet\.local"):
            call()
    fleet.local.push([3], [X[3:4, :, :21]])
    assert_equal(joined([first, fleet.push(X[..., 21:]), fleet.flush()]), expected)
    fleet.local.open()
    with pytest.raises(tw.BadInput, match="no part of"):
        fleet.save(tmp_path)


def test_bad_arguments_change_nothing():
    for dim, streams, message in ("x", 3, "round up to 4"), ("y", 2, "no dim"), ("x", 0, "least 1"):
        with pytest.raises(tw.BadInput, match=message):
            compiled().shard(MESH, dim, streams)
    fleet = compiled().shard(MESH, "x", STREAMS)
    for message, x in [
        ("8 streams on axis 0", X[:4]),
        ("expected shape", X[:, :1]),
        ("got list", [X]),
        ("`relayout` it", dtensor.relayout(X, Layout([UNSHARDED, "x", UNSHARDED], MESH))),
    ]:
        with pytest.raises(tw.BadInput, match=message):
            fleet.push(x)
    assert_finishes(fleet, MESH, 0)
