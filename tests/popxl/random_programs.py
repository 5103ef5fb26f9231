"""Makes a random program, and runs it both in a session and in NumPy."""

import itertools
import random

import numpy as np

import tickwise.popxl as popxl
from tickwise.popxl import ops

TRANSFERS, ENTRIES, VARIABLES = 3, 2, 3
# On square matrices of small whole numbers, so that every order of summing is exact.
FORMS = {
    "add": (lambda a, b: ops.clip(a + b, -9, 9), lambda a, b: (a + b).clip(-9, 9)),
    "matmul": (lambda a, b: ops.clip(a @ b - a, -9, 9), lambda a, b: (a @ b - a).clip(-9, 9)),
    "mix": (lambda a, b: (a * 3 + b.T) % 7, lambda a, b: np.fmod(a * 3 + b.T, 7)),
    "peak": (lambda a, b: ops.max(a, 0) - ops.abs(b), lambda a, b: a.max(0) - abs(b)),
    "join": (lambda a, b: ops.concat([a[1:], b[:1]]), lambda a, b: np.concatenate([a[1:], b[:1]])),
    "transposed copy": (lambda a, b: a.T, lambda a, b: a.T.copy()),
    "transposed view": (lambda a, b: a.T_, lambda a, b: a.T),
    "reversed view": (lambda a, b: ops.slice_(a, step=-1), lambda a, b: a[::-1]),
    "copy_": (ops.var_updates.copy_var_update_, lambda a, b: (np.copyto(a, b.copy()), a)[1]),
    "add_": (
        lambda a, b: ops.add_(a, ops.sign(b)),
        lambda a, b: np.add(a, np.sign(b), out=a),
    ),
    "add_ to a row": (
        lambda a, b: (ops.add_(ops.slice_(a, 1, 2), ops.sign(b[0])), a)[1],
        lambda a, b: (np.add(a[1], np.sign(b[0]), out=a[1]), a)[1],
    ),
}
TRANSFER_KINDS = ("load", "store", "remote_load", "remote_store")


def block(rng, inputs, depth):
    """Statements, each of which adds one value, and the value to return."""
    statements = []
    for count in range(inputs, inputs + rng.randint(2, 7 + 2 * depth)):
        kind = rng.choice([*FORMS, *TRANSFER_KINDS, *["call", "repeat", "conditional"] * depth])
        operands = [rng.randrange(count) for _ in range(2)]
        bodies = {"call": 1, "repeat": 1, "conditional": 2}.get(kind, 0)
        blocks = [block(rng, 2, depth - 1) for _ in range(bodies)]
        statements.append((kind, operands, blocks, rng.randrange(4), rng.random() < 0.6))
    return statements, rng.randrange(inputs + len(statements))


class Built:
    def __init__(self, program, first):
        self.ir = popxl.Ir(len(first[0]))
        self.ir.num_host_transfers = TRANSFERS
        with self.ir.main_graph:
            grouping = self.ir.replica_grouping(group_size=1)
            data = [x if len(x) > 1 else x[0] for x in first]
            self.variables = [popxl.variable(x, replica_grouping=grouping) for x in data]
            spec = self.variables[0].shape, self.variables[0].dtype
            self.input, self.output = popxl.h2d_stream(*spec), popxl.d2h_stream(*spec)
            self.buffer = popxl.remote_buffer(*spec, ENTRIES)
            ops.host_load(self.input)
            ops.host_store(self.output, self.run(program, self.variables))

    def graph(self, body, spec, by_ref):
        with self.ir.create_empty_graph() as graph:
            inputs = [popxl.graph_input(**spec), popxl.graph_input(**spec, by_ref=by_ref)]
            popxl.graph_output(self.run(body, inputs))
        return graph

    def run(self, body, values):
        values = list(values)
        for kind, operands, blocks, count, flag in body[0]:
            a, b = (values[index] for index in operands)
            y, chosen = a, ops.greater(a[0, 0], b[1, 0])
            offset = ops.cast(chosen, popxl.int32) if flag else count % ENTRIES
            graphs = [self.graph(own, a.spec, flag and len(blocks) == 1) for own in blocks]
            if kind in FORMS:
                y = FORMS[kind][0](a, b)
            elif kind == "load":
                y = ops.host_load(self.input)
            elif kind == "store":
                ops.host_store(self.output, a)
            elif kind == "remote_load":
                y = ops.remote_load(self.buffer, offset)
            elif kind == "remote_store":
                ops.remote_store(self.buffer, offset, a)
            elif kind == "call":
                (y,) = ops.call(*graphs, a, b)
            elif kind == "repeat":
                (y,) = ops.repeat(*graphs, count, a, b)
            else:
                (y,) = ops.conditional(chosen, *graphs, [a, b], [b, a])
            values.append(y)
        return values[body[1]]


class Replica:
    """The same, eagerly, with NumPy's own views and in-place ops."""

    def __init__(self, variables):
        self.variables = [x.copy() for x in variables]
        self.buffer = np.zeros((ENTRIES, *variables[0].shape), variables[0].dtype)

    def outputs(self, program, inputs):
        outputs = np.zeros_like(inputs)
        self.loads, self.stores = itertools.cycle(inputs), itertools.cycle(outputs)
        next(self.loads)
        y = self.run(program, self.variables)
        next(self.stores)[...] = y
        return outputs

    def run(self, body, values):
        values = list(values)
        for kind, operands, blocks, count, flag in body[0]:
            a, b = (values[index] for index in operands)
            y, chosen = a, bool(a[0, 0] > b[1, 0])
            offset = int(chosen) if flag else count % ENTRIES
            if kind in FORMS:
                y = FORMS[kind][1](a, b)
            elif kind == "load":
                y = next(self.loads).copy()
            elif kind == "store":
                next(self.stores)[...] = a
            elif kind == "remote_load":
                y = self.buffer[offset].copy()
            elif kind == "remote_store":
                self.buffer[offset] = a
            elif kind == "conditional":
                y = self.run(blocks[not chosen], [x.copy() for x in ([a, b] if chosen else [b, a])])
            else:
                y, second = a.copy(), b.copy()
                for _ in range(count if kind == "repeat" else 1):
                    y = self.run(*blocks, [y, second]).copy()
                if flag and self.writes_second(*blocks):
                    b[...] = second
            values.append(y)
        return values[body[1]]

    def writes_second(self, body):
        roots = [0, 1]
        for kind, (a, b), blocks, _, flag in body[0]:
            if roots[a] == 1 and "_" in kind and kind in FORMS:
                return True
            if roots[b] == 1 and flag and len(blocks) == 1 and self.writes_second(*blocks):
                return True
            is_alias = "view" in kind or "store" in kind or (kind in FORMS and "_" in kind)
            roots.append(roots[a] if is_alias else None)
        return False


def check(seed, backend):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    program, replicas = block(rng, VARIABLES, 2), rng.choice([1, 1, 2, 3])
    size, dtype = rng.choice([2, 5, 16, 19]), rng.choice([np.float32, np.float32, np.int32])
    first = numbers.integers(-3, 4, (VARIABLES, replicas, size, size)).astype(dtype)
    built, models = Built(program, first), [Replica(own) for own in first.swapaxes(0, 1)]
    with popxl.Session(built.ir, backend=backend) as session:
        for _ in range(2):
            inputs = numbers.integers(-3, 4, (TRANSFERS, replicas, size, size)).astype(dtype)
            ours = session.run({built.input: inputs if replicas > 1 else inputs[:, 0]})
            expected = [own.outputs(program, inputs[:, r]) for r, own in enumerate(models)]
            assert np.array_equal(ours[built.output].reshape(inputs.shape), np.stack(expected, 1))
    for index, t in enumerate(built.variables):
        expected = [own.variables[index] for own in models]
        assert np.array_equal(session.get_tensor_data(t).reshape(first.shape[1:]), expected)
