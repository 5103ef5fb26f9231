"""PopXL's ops, dtypes and gradients, against PyTorch and NumPy."""

import functools
import itertools

import numpy as np
import pytest
import torch

import tickwise.popxl as popxl
from tests.popxl.cases import CASES, evaluate, ints, normal, per_replica
from tickwise.popxl import ops
from tickwise.popxl.ops import var_updates

# The second replica shows any kernel that mixes rows, with data of its own where it has floats.
SCALES = (1, 0.75)
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
complex64 complex128"""


def inputs_of(case, scale):
    return [np.asarray(x * x.dtype.type(scale)) if x.dtype.kind == "f" else x for x in case.inputs]


def seed_for(shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def with_gradients(case):
    xs = [
        per_replica(np.stack(each))
        for each in zip(*(inputs_of(case, s) for s in SCALES), strict=True)
    ]
    graph = popxl.gir().create_graph(lambda *xs: case.ours(*xs), *xs)
    site = ops.call_with_info(graph, *xs)
    if not site.outputs[0].dtype.is_floating_point:
        return site.outputs
    info = popxl.transforms.autodiff(
        graph, None, [x for x in graph.inputs if not x.dtype.is_int and x.dtype is not popxl.bool]
    )
    y = site.outputs[0]
    return y, *ops.call(info.graph, seed_for(y.shape), inputs_dict=info.inputs_dict(site))


@functools.cache
def results(backend):
    return evaluate(lambda: {n: with_gradients(c) for n, c in CASES.items()}, backend, len(SCALES))


@pytest.mark.parametrize("name", CASES)
def test_op_and_its_gradient_match_torch(name, backend):
    for replica, scale in enumerate(SCALES):
        xs = [
            torch.tensor(x, requires_grad=x.dtype.kind == "f")
            for x in inputs_of(CASES[name], scale)
        ]
        keeps_int32 = "integer" in name or name == "increment_mod"
        y = CASES[name].theirs(
            *(x.long() if x.dtype == torch.int32 and not keeps_int32 else x for x in xs)
        )
        expected = [y]
        if y.is_floating_point():
            seed = torch.tensor(seed_for(y.shape))
            expected += torch.autograd.grad(y, [x for x in xs if x.requires_grad], seed)
        for ours, theirs in zip(results(backend)[name], expected, strict=True):
            torch.testing.assert_close(torch.tensor(ours[replica]), theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_op_is_the_same_on_constants_and_on_other_layouts(name):
    for y in on_other_operands()[name]:
        np.testing.assert_allclose(y, results("torch")[name][0][0], rtol=1e-4, atol=2e-5)


@functools.cache
def on_other_operands(backend="torch"):
    makers = popxl.constant, lambda x: popxl.variable(x.T).T
    return evaluate(
        lambda: {n: [c.ours(*map(f, c.inputs)) for f in makers] for n, c in CASES.items()}, backend
    )


def extremes(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([[limits.max, limits.min + 1, 7, 0], [3, 5, limits.max - 1, 2]], dtype)
    if dtype.kind == "b":
        return np.array([[0, 0, 1, 1], [0, 1, 0, 1]], dtype)
    return (normal(2, 4) + (1j * normal(2, 4) if dtype.kind == "c" else 0)).astype(dtype)


@pytest.mark.parametrize("names", np.reshape(DTYPES.split(), (2, -1)).tolist())
def test_each_dtype_computes_like_numpy(names, backend):
    pairs = {}

    def build():
        for dtype in map(np.dtype, names):
            x, y = data = extremes(dtype)
            both = popxl.variable(data, downcast=False)
            a, b = both[0], both[1]
            own = [(a + b, x + y), (a * b, x * y), (ops.equal(a, b), x == y), (a * y[0], x * y[0])]
            own += [(ops.concat([a[::-1], b]), np.concatenate([x[::-1], y]))]
            if dtype.kind != "b":
                own += [(a - b, x - y), (-a, -x), (ops.sum(both, 0), data.sum(0, dtype))]
                own += [(a / b, x // y if dtype.kind in "iu" else x / y), (both @ a, data @ x)]
            if dtype.kind != "c":
                own += [(ops.greater(a, b), x > y), (ops.maximum(a, b), np.maximum(x, y))]
                own += [(ops.max(both, 1), data.max(1)), (ops.argmin(b), np.int32(y.argmin()))]
                own += [(ops.cast(a, popxl.float64), x.astype(float))]
            if dtype.kind in "iuf":
                own += [
                    (a % b, np.fmod(x, y)),
                    (ops.abs(a), abs(x)),
                    (ops.median(b), np.sort(y)[1]),
                ]
            pairs[dtype.name] = own
        return {name: [t for t, _ in own] for name, own in pairs.items()}

    for name, values in evaluate(build, backend).items():
        for ours, (t, theirs) in zip(values, pairs[name], strict=True):
            assert ours.dtype == theirs.dtype, (name, t)
            if ours.dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs, rtol=16 * np.finfo(ours.dtype).eps)
            else:
                assert np.array_equal(ours, theirs), (name, t)


def test_float16_rounds_like_numpy(backend):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[:-2] + halves[1:-1]) / 2, np.float32(65520))
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), [np.nan]])
    y = evaluate(lambda: ops.cast(popxl.variable(x), popxl.float16), backend)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, x.astype(np.float16))


def test_in_place_forms_overwrite_their_argument(backend):
    x, index = normal(4, 3), ints(1)
    forms = {
        "exp_": (),
        "gelu_": (),
        "geluerf_": (),
        "relu_": (),
        "swish_": (),
        "add_": (x[0],),
        "scaled_add_": (x[::-1], 2.0, 3.0),
        "increment_mod_": (2, 1.5),
        "dynamic_update_": (index, x[:2], [0], [2], True),
    }

    def three_ways(name, arguments):
        t = popxl.variable(x)
        given = [popxl.constant(a) if isinstance(a, np.ndarray) else a for a in arguments]
        return getattr(ops, name[:-1])(t, *given), getattr(ops, name)(t, *given), t

    for plain, *others in evaluate(lambda: [three_ways(*form) for form in forms.items()], backend):
        assert not np.allclose(plain, x)
        np.testing.assert_allclose(others, [plain, plain], rtol=1e-6)


def test_indices_out_of_range_touch_nothing(backend):
    x, outside = normal(3, 20), np.array([-(2**62), -4, 3, 2**31, 2**62])

    def build():
        t, index = popxl.variable(x), popxl.variable(outside, downcast=False)
        rows = popxl.variable(np.ones((5, 20), np.float32))
        return [
            ops.scatter(t, index.reshape((5, 1)), rows[:, :1]),
            ops.scatter_reduce(rows, index, "sum", t),
            ops.dynamic_update(t, index[-1], rows[:2], [0], [2], False),
            var_updates.sparse_accumulate_(t, rows, index),
            ops.tied_gather(t, index),
            ops.dynamic_slice(t, index[0], [1], [4], False),
        ]

    *written, gathered, sliced = evaluate(build, backend)
    np.testing.assert_array_equal(written, [x] * 4)
    assert np.isnan(gathered).all() and np.isnan(sliced).all()


def test_interpolation_matches_onnx_runtime():
    onnxruntime, parser = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.parser")
    x, scales = normal(1, 1, 5, 4), np.array([1, 1, 0.3, 2.5], np.float32)
    roundings = ["round_prefer_floor", "round_prefer_ceil", "ceil"]
    options = [
        (mode, rounding, coordinates)
        for coordinates in [
            "half_pixel",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_crop_and_resize",
        ]
        for mode, rounding in [
            ("linear", "floor"),
            ("cubic", "floor"),
            *itertools.product(["nearest"], roundings),
        ]
    ]
    ours = evaluate(
        lambda: [ops.interpolate(popxl.variable(x), scales, *o) for o in options], "torch"
    )
    for y, (mode, rounding, coordinates) in zip(ours, options, strict=True):
        model = parser.parse_model(
            f"""<ir_version: 8, opset_import: ["" : 13]>
            resize (float[1,1,5,4] x, float[8] roi, float[4] scales) => (float[1,1,1,10] y) {{
              y = Resize <mode = "{mode}", nearest_mode = "{rounding}",
                          coordinate_transformation_mode = "{coordinates}"> (x, roi, scales) }}"""
        )
        feeds = {"x": x, "roi": np.repeat(np.float32([0, 1]), 4), "scales": scales}
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        np.testing.assert_allclose(
            y, expected, atol=1e-5, err_msg=f"{mode} {rounding} {coordinates}"
        )


def test_wide_numbers_keep_all_their_bits(backend):
    def build():
        wide = functools.partial(popxl.variable, downcast=False)
        return [
            wide([3, 7, -5, 2, -1, 1, 0]) ** wide([39, 22, 27, -1, -3, -2, 0]),
            popxl.variable([3]) ** np.int64(21),
            popxl.variable([3]) ** 70,
            3 ** popxl.variable([5, 200], popxl.uint8),
            ops.scaled_add(wide([1]), wide([1]), 2**53 + 1, 2),
            ops.clip(wide([3, 2**64 - 1], popxl.uint64), 4, 2**63 + 9),
            wide([1], popxl.uint64) + 2**63,
            ops.histogram(popxl.variable([-128, 0, 1, 2], popxl.int8), [0.5, 1.5], True),
            ops.equal(wide([2.0]) ** [0.1], wide([2.0]) ** 0.1),
        ]

    assert [y.tolist() for y in evaluate(build, backend)] == [
        [3**39, 7**22, -(5**27), 0, -1, 1, 1],
        (ints(3) ** 21).tolist(),
        (ints(3) ** 70).tolist(),
        [243, 3**200 % 256],
        [2**53 + 3],
        [4, 2**63 + 9],
        [2**63 + 1],
        [1, 1, 2],
        [True],
    ]


def test_random_ops_have_their_distributions_on_both_back_ends():
    def build():
        seed = per_replica(popxl.create_seeds(7, replicas=2))
        first, second = ops.split_random_seed(seed)
        ones = popxl.variable(np.ones((100, 200), np.float32))
        graph = popxl.gir().create_graph(ops.dropout, ones, second, 0.25)
        site, info = ops.call_with_info(graph, ones, second), popxl.transforms.autodiff(graph)
        return [
            ops.random_uniform(seed, (20000,), -1, 3),
            ops.random_uniform(first, (20000,), -1, 3),
            ops.random_normal(second, (20000,), 1, 2),
            ops.shaped_dropout(ones, first, (100, 1), 0.5),
            site.outputs[0],
            ops.call(info.graph, ones, inputs_dict=info.inputs_dict(site))[0],
        ]

    native, reference = (evaluate(build, backend, 2) for backend in ("native", "torch"))
    for pair in zip(native, reference, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    uniform, other, gaussian, rows, dropped, gradient = native
    quantiles = np.quantile(uniform, [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quantiles, [-1, 0, 1, 2, 3], atol=0.04)
    np.testing.assert_allclose(np.quantile(gaussian, [0.1587, 0.5, 0.9772]), [-1, 1, 5], atol=0.1)
    np.testing.assert_allclose(np.corrcoef([*uniform, *other, *gaussian]), np.eye(6), atol=0.03)
    assert set(rows.sum(-1).flat) == {0, 400}
    assert abs(np.mean(dropped == 0) - 0.25) < 0.01 and abs(dropped.mean() - 1) < 0.01
    np.testing.assert_array_equal(gradient, dropped)


def test_accumulations(backend):
    t, x, rows = normal(3, 5), normal(3, 5), ints(2, 0, 2)
    sparse = t.copy()
    np.add.at(sparse, rows, 0.3 * x)
    forms = [
        (lambda t, x, f: var_updates.copy_var_update_(t, x), x),
        (var_updates.accumulate_, t + 0.3 * x),
        (var_updates.accumulate_square_, t + 0.3 * x**2),
        (var_updates.accumulate_mean_, (0.3 * t + x) / 1.3),
        (var_updates.accumulate_moving_average_, 0.3 * t + 0.7 * x),
        (var_updates.accumulate_moving_average_square_, 0.3 * t + 0.7 * x**2),
        (lambda t, x, f: var_updates.accumulator_scale_(t, f), 0.3 * t),
        (lambda t, x, f: var_updates.accumulator_zero_(t), 0 * t),
        (lambda t, x, f: var_updates.sparse_accumulate_(t, x, popxl.constant(rows), f=f), sparse),
    ]

    def updated(update, factor):
        update(own := popxl.variable(t), popxl.variable(x), factor)
        return own

    def build():
        return [[updated(update, f) for f in (0.3, popxl.variable(0.3))] for update, _ in forms]

    for values, (_, expected) in zip(evaluate(build, backend), forms, strict=True):
        np.testing.assert_allclose(values, [expected] * 2, atol=1e-6)


def adamw(w, g, m, v, step):
    var_updates.accumulate_moving_average_(m, g, 0.9)
    var_updates.accumulate_moving_average_square_(v, g, 0.99)
    direction = var_updates.adam_updater(m, v, w, step, 0.01, 0.9, 0.99, 1e-8)
    var_updates.accumulate_(w, direction, -0.1)


def adamax(w, g, m, v, step):
    var_updates.accumulate_moving_average_(m, g, 0.9)
    var_updates.copy_var_update_(v, ops.maximum(v * 0.99, ops.abs(g)))
    var_updates.accumulate_(w, var_updates.adamax_updater(m, v, time_step=step, epsilon=1e-8), -0.1)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(adamw, torch.optim.AdamW), (adamax, torch.optim.Adamax)]
)
def test_optimisers_follow_torch(ours, theirs, backend):
    start, target = normal(4, 5), normal(4, 5)

    def step(*state: popxl.TensorByRef):
        ours(state[0], state[0] - target, *state[1:])

    def build():
        state = [popxl.variable(x) for x in (start, 0 * start, 0 * start, 0)]
        ops.repeat(popxl.gir().create_graph(step, *state), 7, *state)
        return state[0], state[3]

    w = torch.tensor(start)
    optimiser = theirs([w], lr=0.1, betas=(0.9, 0.99))
    for _ in range(7):
        w.grad = w - torch.tensor(target)
        optimiser.step()
    weights, steps = evaluate(build, backend)
    np.testing.assert_allclose(weights, w, atol=1e-5)
    assert steps == 7


def test_a_lamb_step_scales_by_the_ratio_of_norms(backend):
    w, m, v = normal(6), normal(6), normal(6) ** 2

    def build(start):
        t, *moments = map(popxl.variable, (start, m, v))
        x = var_updates.lamb_updater(*moments)
        return var_updates.adam_var_update(t, x, ops.lamb_square(t), ops.lamb_square(x), 0.1, 0.5)

    x = m / (np.sqrt(v) + 1e-7)
    expected = [w - 0.1 * x * min(np.linalg.norm(w), 0.5) / np.linalg.norm(x), -0.1 * x]
    np.testing.assert_allclose(evaluate(lambda: [build(w), build(0 * w)], backend), expected, 1e-5)
