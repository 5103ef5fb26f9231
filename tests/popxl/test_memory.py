"""The memory that PopXL programs and streams are given, as their reports show it."""

import itertools
import random

import numpy as np
import pytest
import torch

import tickwise as tw
import tickwise.popxl as popxl
from tests.popxl.cases import normal, store
from tickwise.popxl import ops


def intermediates(report):
    return [x for x in report.tensors if x.live]


def assert_no_overlap(report):
    stored = [x for x in report.tensors if x.offset is not None]
    for a, b in itertools.combinations(stored, 2):
        if a.kind == b.kind and (not a.live or (a.live[0] <= b.live[1] and b.live[0] <= a.live[1])):
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset, (a, b)
    assert all(x.offset + x.nbytes <= report.peak_bytes for x in intermediates(report))


@pytest.mark.parametrize("where", ["main graph", "loop"])
def test_a_chain_of_100_matmuls_needs_at_most_three_intermediates(where):
    start, weights = normal(24, 32), [np.linalg.qr(normal(32, 32))[0] for _ in range(100)]

    def chain(x, matrices):
        for matrix in matrices:
            x = x @ matrix
        return x

    ir = popxl.Ir()
    with ir.main_graph:
        inputs = popxl.variable(start), [popxl.variable(w) for w in weights]
        if where == "loop":
            y = store(ops.repeat(ir.create_graph(chain, *inputs), 1, *inputs)[0])
        else:
            y = store(chain(*inputs))
    with popxl.Session(ir) as session:
        np.testing.assert_allclose(session.run()[y], chain(start, weights), atol=1e-4)
    report = session.memory_report()
    assert len(intermediates(report)) >= 99
    assert report.peak_bytes <= 3 * start.nbytes


def random_graph(seed):
    """Products and sums of earlier tensors of many widths; the value of the last few, too."""
    rng, ir = random.Random(seed), popxl.Ir()
    with ir.main_graph:
        pairs = [(popxl.variable(x := normal(8, 16)), x)]
        for _ in range(40):
            (a, x), (b, y) = rng.choice(pairs[-3:]), rng.choice(pairs)
            w = normal(x.shape[1], rng.choice([y.shape[1], 16, 48, 160])) / x.shape[1] ** 0.5
            a, x = a @ popxl.variable(w), x @ w
            pairs.append((a + b, x + y) if x.shape == y.shape else (a, x))
        total = store(ops.concat([ops.sum(t, 1) for t, _ in pairs[::-3]]))
    return ir, total, np.concatenate([x.sum(1) for _, x in pairs[::-3]])


def test_random_graphs_are_planned_tightly_and_without_overlap():
    ratios = []
    for seed in range(8):
        ir, total, expected = random_graph(seed)
        with popxl.Session(ir) as session:
            np.testing.assert_allclose(session.run()[total], expected, rtol=1e-3, atol=1e-2)
        assert_no_overlap(report := session.memory_report())
        lives = intermediates(report)
        bound = max(
            sum(x.nbytes for x in lives if x.live[0] <= other.live[0] <= x.live[1])
            for other in lives
        )
        assert bound <= report.live_bytes <= report.peak_bytes
        ratios.append(report.peak_bytes / bound)
    assert np.mean(ratios) <= 1.2


def test_updates_of_large_tables_in_a_loop_are_in_place():
    ir = popxl.Ir(2)
    ir.num_host_transfers = 500

    def step(table: popxl.TensorByRef, position: popxl.TensorByRef):
        x = ops.host_load(given) + ops.remote_load(buffer, position) + table[position]
        ops.var_updates.sparse_accumulate_(table, x, position)
        ops.remote_store(buffer, position, x)
        ops.conditional(ops.greater(x[0], x[1]), keep, keep, [x], [-x])
        ops.increment_mod_(position, 1, 500)

    with ir.main_graph:
        given, buffer = (
            popxl.h2d_stream((16,), popxl.float32),
            popxl.remote_buffer((16,), popxl.float32, 500),
        )
        kept = popxl.d2h_stream((16,), popxl.float32)
        keep = ir.create_graph(lambda x: ops.host_store(kept, x), given.spec)
        state = popxl.variable(np.zeros((500, 16))), popxl.variable(0)
        ops.repeat(ir.create_graph(step, *state), 500, *state)
    assert popxl.Session(ir).memory_report().peak_bytes < 2000


def test_an_update_that_reads_other_elements_sees_their_old_values():
    x = normal(40, 40)
    changes = [lambda w: w @ w, lambda w: w.T, lambda w: w[0], lambda w: w]

    def updated(change):
        w = popxl.variable(x)
        w += change(w)
        return w

    ir = popxl.Ir()
    with ir.main_graph:
        variables = [*map(updated, changes)]
    with popxl.Session(ir) as session:
        session.run()
    for w, change in zip(variables, changes, strict=True):
        np.testing.assert_allclose(session.get_tensor_data(w), x + change(x), atol=1e-4)


def test_the_report_names_each_kind_of_tensor(tmp_path):
    ir = popxl.Ir()
    with ir.main_graph:
        w, c = popxl.variable(normal(4, 4), name="w"), popxl.constant(normal(4, 4), name="c")
        w += ops.identity(w * c, "product") @ w
    report = popxl.Session(ir).memory_report()
    rows = {line.split()[0]: line.split()[1:] for line in str(report).splitlines() if line}
    assert rows["w"][:3] == ["variable", "64", "always"]
    assert rows["c"] == ["constant", "64", "always", "0"]
    assert rows["mul_out"][:3] == ["intermediate", "64", "1-2"]
    assert rows["product"] == ["intermediate", "0", "-", "-"]
    assert (report.constant_bytes, report.variable_bytes) == (64, 64)
    with pytest.raises(tw.Error, match="backend='native'"):
        popxl.Session(ir, backend="torch").memory_report()
    pytest.importorskip("matplotlib")
    figure = report.chart(tmp_path / "memory.png")
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    assert {" w", " c", " mul_out"} <= {t.get_text() for axes in figure.axes for t in axes.texts}


def test_a_streaming_program_has_the_same_report():
    convs = [torch.nn.Conv1d(16, 16, 3, dilation=2**n) for n in range(3)]
    program = tw.compile(torch.nn.Sequential(*convs), torch.zeros(1, 16, 40), chunk=4)
    assert_no_overlap(report := program.memory_report())
    weight_bytes = sum(w.nbytes for conv in convs for w in conv.parameters())
    assert weight_bytes <= report.constant_bytes < 1.2 * weight_bytes  # packing pads the biases
    assert 4 * 16 * (2 + 4 + 8) <= report.variable_bytes <= program.state_bytes
    names = {x.name for x in report.tensors if x.kind == "constant"}
    assert names == {"0.weight", "1.weight", "2.weight"}
