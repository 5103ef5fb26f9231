"""PopXL's sessions: host and device copies, streams, replicas and collectives."""

import functools

import numpy as np
import pytest
import torch

import tickwise.popxl as popxl
from tests.popxl.cases import evaluate, normal, per_replica, store
from tickwise.popxl import ops
from tickwise.popxl.ops import collectives
from tickwise.targets.cpu import compiler


def counting(backend="native", **options):
    """A session that adds its input to one variable, and 1 to another."""
    ir = popxl.Ir()
    with ir.main_graph:
        total, runs = popxl.variable([0.0, 0.0], name="total"), popxl.variable(0, name="runs")
        given = popxl.h2d_stream((2,), popxl.float32)
        total += ops.host_load(given)
        runs += 1
        result = store(total)
    return popxl.Session(ir, backend=backend, **options), total, runs, given, result


def test_variables_keep_their_values_and_are_written_without_compiling(backend, monkeypatch):
    session, total, runs, given, result = counting(backend)
    monkeypatch.delattr(compiler, "load")
    with pytest.raises(ValueError, match=r"not on the device.*with session"):
        session.run({given: [1, 2]})
    with session:
        first, second = (session.run({given: [1, 2]})[result] for _ in range(2))
        session.write_variable_data(total, np.float32([10, 20]))
        session.run_with_outputs({given: [1, 2]}, outputs := session.create_host_outputs())
    assert np.array_equal([first, second, outputs[result]], [[1, 2], [2, 4], [11, 22]])
    assert session.get_tensor_data(runs) == 3  # the write did not roll it back


def test_the_host_copy_changes_only_when_asked():
    session, total, runs, given, _ = counting(weights_to_host_on_exit=False)
    io = popxl.PyWeightsIO({"total": np.zeros(2, np.float32), "unknown": np.zeros(1)})
    with session:
        session.run({given: [1, 2]})
        session.readWeights(io)
        assert io["total"].tolist() == [0, 0]
        session.weightsToHost()
        session.readWeights(io)
        assert io["total"].tolist() == [1, 2]
        session.writeWeights({"runs": np.int32(50)})
        session.weightsFromHost()
        session.run({given: [1, 2]})
        assert session.get_tensor_data(runs) == 51
        session.run({given: [1, 2]})
    assert session.get_tensor_data(total).tolist() == [2, 4]


def test_a_failed_call_changes_nothing():
    session, total, runs, given, result = counting()
    with session:
        for inputs in ({}, {given: [1, 2, 3]}, {given: [1, 2], result: [1, 2]}):
            with pytest.raises(ValueError, match=r"missing|shape|no op uses"):
                session.run(inputs)
        with pytest.raises(ValueError, match="shape"):
            session.run_with_outputs({given: [1, 2]}, {result: np.zeros(3, np.float32)})
        with pytest.raises(TypeError, match="dtype"):
            session.write_variables_data({runs: 9, total: np.ones(2)})
    assert session.get_tensor_data(runs) == 0
    with pytest.raises(KeyError), session:
        session.run({given: [1, 2]})[given]
    assert not session.is_attached and session.get_tensor_data(runs) == 0


def test_streams_step_through_their_transfers_and_wrap(backend):
    ir = popxl.Ir()
    with ir.main_graph:
        given, result = popxl.h2d_stream((), popxl.float16), popxl.d2h_stream((), popxl.float16)
        ops.host_load(given)
        ops.repeat(ir.create_graph(lambda: ops.host_store(result, ops.host_load(given))), 4)
    ir.num_host_transfers, ir.replication_factor = 3, 2
    x = normal(5, 2)
    with popxl.Session(ir, backend=backend) as session:
        for _ in range(2):
            assert np.array_equal(session.run({given: x})[result], x[[1, 2, 0]].astype(np.float16))


COMBINATIONS = {
    "add": np.sum,
    "mean": np.mean,
    "mul": np.prod,
    "min": np.min,
    "max": np.max,
    "and": np.all,
    "or": np.any,
    "square_add": lambda x, axis: np.sum(x * x, axis),
}


@pytest.mark.parametrize(("stride", "size"), [(1, 12), (3, 2), (2, 6)])
def test_collectives(stride, size, backend):
    x = normal(12, size, 5).clip(-0.5) + 0.5

    def build():
        t, group = per_replica(x), popxl.gir().replica_grouping(stride, size)
        shard = collectives.replica_sharded_slice(t[0], group)
        results = {op: collectives.replicated_all_reduce(t, op, group) for op in COMBINATIONS}
        return results | {
            "scatter": collectives.replicated_reduce_scatter(t[0], "add", group),
            "gather": collectives.replicated_all_gather(t, 1, group),
            "slice": collectives.replicated_slice(t, 0, group),
            "shards": collectives.replicated_all_gather(shard * 2, group=group),
            "in place": (collectives.replicated_all_reduce_(t, group=group), t)[1],
        }

    ours, piece = evaluate(build, backend, replicas=12), -(-5 // size)
    for r in range(12):
        rank = r // stride % size
        members = x[r - rank * stride :: stride][:size]
        padded = np.pad(members[:, 0], ((0, 0), (0, piece * size - 5))).reshape(size, size, piece)
        expected = {op: combine(members, 0) for op, combine in COMBINATIONS.items()} | {
            "scatter": padded.sum(0)[rank],
            "gather": np.concatenate(members, 1),
            "slice": x[r, rank],
            "shards": 2 * padded[range(size), range(size)].ravel()[:5],
            "in place": members.sum(0),
        }
        for name, value in expected.items():
            np.testing.assert_allclose(ours[name][r], value, 1e-5, 1e-5, err_msg=name)


def test_the_gradients_of_collectives_slice_and_gather(backend):
    x, seeds = normal(2, 3, 4), [normal(2, 3, 8), normal(2, 3, 2), normal(2, 6)]
    functions = [
        functools.partial(collectives.replicated_all_gather, axis=1),
        functools.partial(collectives.replicated_slice, axis=1),
        collectives.replica_sharded_slice,
    ]

    def gradient(function, seed):
        info = popxl.transforms.autodiff(popxl.gir().create_graph(function, per_replica(x)))
        return ops.call(info.graph, per_replica(seed))[0]

    gathered, sliced, sharded = evaluate(lambda: [*map(gradient, functions, seeds)], backend, 2)
    assert np.array_equal(gathered, [seeds[0][0, :, :4], seeds[0][1, :, 4:]])
    assert np.array_equal(sliced, [np.concatenate(seeds[1], 1)] * 2)
    assert np.array_equal(sharded, [seeds[2].reshape(3, 4)] * 2)


def test_code_does_not_grow_with_the_replicas(monkeypatch):
    sources, load = [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda *given: sources.append(given[1]) or load(*given))
    for replicas in (8, 256):
        y = evaluate(
            lambda n=replicas: collectives.replicated_all_reduce(per_replica(range(n))),
            replicas=replicas,
        )
        assert y.tolist() == [sum(range(replicas))] * replicas
    assert sources[0].count("\n") == sources[1].count("\n")


def test_groupings():
    ir = popxl.Ir(8)
    grouping = ir.replica_grouping(2, 2)
    assert grouping.assignment == [0, 1, 0, 1, 2, 3, 2, 3]
    assert ir.replica_grouping(1, 2).transpose() == ir.replica_grouping(stride=2)
    assert (
        repr(ir.replica_grouping(4, 1))
        == "ReplicaGrouping(num_replicas=8, stride=1, group_size=1, num_groups=8)"
    )
    assert not grouping.transpose().is_const and grouping.transpose().const_rg.group_size == 2
    for assignment in ([0] * 4, [1, 0] * 4, [0] * 6 + [1] * 2):
        with pytest.raises(ValueError, match="group"):
            ir.replica_grouping_from_assignments(assignment)
    with pytest.raises(ValueError, match="does not divide"):
        ir.replica_grouping(2, 3)


@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
def test_grouped_remote_and_sharded_variables_read_back_whole(mode, backend):
    ir, data = popxl.Ir(8), normal(2, 5)
    with ir.main_graph:
        grouping, own = ir.replica_grouping(stride=2), per_replica(np.arange(8.0))
        options = {"replica_grouping": grouping, "retrieval_mode": mode}
        plain = popxl.variable(data, **options)
        plain += own
        sharded, shard = popxl.replica_sharded_variable(data, shard_over=2, **options)
        shard += own
        buffers = (
            popxl.remote_buffer((5,), popxl.float32, 2),
            popxl.replica_sharded_buffer(data.shape, popxl.float32, grouping, 2, 2),
        )
        makers = popxl.remote_variable, popxl.remote_replica_sharded_variable
        remote = [
            make(data, buffer, 1, **options) for make, buffer in zip(makers, buffers, strict=True)
        ]
        for buffer in buffers:
            loaded = ops.remote_load_(buffer, 1, ops.init(buffer.tensor_shape, popxl.float32))
            ops.remote_store(buffer, popxl.constant(1), loaded + own)
    with popxl.Session(ir, backend=backend) as session:
        session.run()
    replicas = np.arange(8 if mode == "all_replicas" else 2)[:, None]
    holders = replicas // 4 * 4 + replicas % 2 + [0, 0, 0, 2, 2]
    for t, added in zip((plain, sharded, *remote), (replicas, holders) * 2, strict=True):
        np.testing.assert_allclose(
            session.get_tensor_data(t), data[replicas[:, 0] % 2] + added, 1e-6
        )


@pytest.mark.parametrize(
    "assignment", [[0, 0, 1, 1] * 2, [0, 1, 1, 0] * 2, [0, 1, 0, 1, 1, 0, 1, 0]]
)
def test_shards_of_a_free_form_grouping_gather_over_its_strided_one(assignment):
    data = normal(2, 6)

    def build():
        grouping = popxl.gir().replica_grouping_from_assignments(assignment)
        strided = grouping.const_rg
        _, shard = popxl.replica_sharded_variable(
            data, replica_grouping=grouping, shard_over=strided.group_size
        )
        return collectives.replicated_all_gather(shard, group=strided)

    assert np.array_equal(evaluate(build, "torch", replicas=8), data[assignment])


def test_a_memory_map_is_the_host_copy(tmp_path):
    np.arange(4, dtype=np.float32).tofile(path := tmp_path / "weights")
    for mode in ("r+", "r"):
        ir, mapped = popxl.Ir(), np.memmap(path, np.float32, mode)
        with ir.main_graph:
            w = popxl.variable(mapped)
            w += 1
            y = store(w)
        with popxl.Session(ir) as session:
            assert session.run()[y][0] == (1 if mode == "r+" else 2)
        assert session.get_tensor_data(w) is mapped
        assert np.fromfile(path, np.float32).tolist() == [1, 2, 3, 4]


def test_lists_are_data_and_a_refused_read_fills_nothing():
    ir = popxl.Ir()
    with ir.main_graph:
        a = popxl.variable([torch.ones((), requires_grad=True)] * 2, name="a")
        b = popxl.variable([0.0, 0.0], name="b")
        a += b
    with popxl.Session(ir, backend="torch") as session:
        session.write_variable_data(b, [1, 2.5])
        session.run()
    assert session.get_tensor_data(a).tolist() == [2, 3.5]
    targets = {"a": np.zeros(2, np.float32), "b": np.broadcast_to(np.float32(0), 2)}
    with pytest.raises(TypeError, match="writable"):
        session.readWeights(targets)
    assert not targets["a"].any()
