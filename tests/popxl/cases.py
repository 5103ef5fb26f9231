"""Each PopXL op beside the same in PyTorch, and a way to run many in one program."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import tickwise.popxl as popxl
from tickwise.popxl import ops

RNG = np.random.default_rng(0)


def store(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def mapped(function, nest):
    if isinstance(nest, dict):
        return {key: mapped(function, item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return [mapped(function, item) for item in nest]
    return function(nest)


def evaluate(build, backend="native", replicas=1):
    """The values of the nested tensors that `build` returns, after one run."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        streams = mapped(store, build())
    with popxl.Session(ir, backend=backend) as session:
        return mapped(session.run().get, streams)


def per_replica(data):
    return popxl.variable(data, replica_grouping=popxl.gir().replica_grouping(group_size=1))


def normal(*shape):
    return np.asarray(RNG.standard_normal(shape), np.float32)


def positive(*shape):
    return np.asarray(np.abs(normal(*shape)) + np.float32(0.2))


def ints(*values):
    return np.array(values, np.int32)


@dataclass
class Case:
    ours: Callable
    theirs: Callable
    inputs: list


CASES = {}


def case(name, ours, theirs, *inputs):
    assert name not in CASES
    CASES[name] = Case(ours, theirs, [normal(*x) if isinstance(x, tuple) else x for x in inputs])


for name in ["abs", "ceil", "cos", "exp", "floor", "relu", "sign", "sin", "tanh"]:
    case(name, getattr(ops, name), getattr(torch, name), (3, 7))
for name in ["log", "log2", "sqrt"]:
    case(name, getattr(ops, name), getattr(torch, name), positive(3, 7))
for name in ["isfinite", "isinf", "isnan"]:
    odd = np.array([1, math.inf, -math.inf, math.nan], np.float32)
    case(name, getattr(ops, name), getattr(torch, name), odd)
for name in ["add", "sub", "mul", "div", "fmod", "maximum", "greater"]:
    case(name, getattr(ops, name), getattr(torch, name), (2, 1, 5), positive(3, 1))
case("gelu", ops.gelu, lambda x: F.gelu(x, approximate="tanh"), (3, 7))
case("geluerf", ops.geluerf, F.gelu, (3, 7))
case("swish", ops.swish, F.silu, normal(3, 7) * 40)
case("operators", *[lambda a, b: (2 - a) * -b / (3 + a * a) + 1 / b + 2**a] * 2, (5,), positive(5))
case("pow", ops.pow, torch.pow, positive(4, 3), (3,))
case("pow of literals", *[lambda x: x**2 + x**0.5 + x**-1.3 + x**0] * 2, positive(6))
case("equal", ops.equal, torch.eq, ints(1, 2, 3), ints([1], [3]))
case(
    "logic",
    lambda a, b: (a & ~b) | b[:1],
    lambda a, b: (a != 0) & (b == 0),
    ints(1, 0, 5),
    ints(0, 0, 2),
)
case("integer div", ops.div, torch.floor_divide, ints(7, -7, 7, -8), ints(2, 2, -2, -2))
case("integer fmod", ops.fmod, torch.fmod, ints(7, -7, 7, -8), ints(2, 2, -2, -3))
case("integer pow", *[lambda a, b: a**b + a**3] * 2, ints(7, -3, 2), ints(2, 3, 30))
case("where", ops.where, torch.where, normal(4, 1) > 0, (4, 3), (3,))
case("clip", lambda x: ops.clip(x, -0.5, 0.7), lambda x: x.clip(-0.5, 0.7), (20,))
case("integer clip", lambda x: ops.clamp(x, max=3), lambda x: x.clip(max=3), ints(1 - 2**31, 9))
case("cast", lambda x: ops.cast(x, popxl.float64), torch.Tensor.double, (5,))
case("cast to int", lambda x: ops.cast(x * 3, popxl.int16), lambda x: (x * 3).short(), (9,))
case("detach", *[lambda x: x * x.detach()] * 2, (4,))
case("identity", ops.identity, torch.clone, (4,))
case(
    "scaled_add",
    lambda x, y, a: ops.scaled_add(x, y, a, 0.5),
    lambda x, y, a: a * x + y / 2,
    (3, 4),
    (4,),
    (),
)
case("increment_mod", lambda x: ops.increment_mod(x, 2, 5), lambda x: (x + 2) % 5, ints(0, 3, 4))

for a, b in [
    ((5, 7), (7, 19)),
    ((40, 3), (3, 2)),
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((2, 1, 3, 4), (5, 4, 6)),
    ((3, 1), (1, 4)),
]:
    case(f"matmul {a} {b}", ops.matmul, torch.matmul, a, b)
case("matmul of transposes", *[lambda a, b: a.T @ b.T @ b @ a] * 2, (6, 9), (18, 6))
case("integer matmul", ops.matmul, torch.matmul, ints([1, 2], [3, 4]), ints([5, 6], [7, -8]))
MATRIX = normal(7, 5)
case(
    "matmul by a constant",
    lambda x: MATRIX @ (x @ MATRIX).T,
    lambda x: torch.tensor(MATRIX) @ (x @ torch.tensor(MATRIX)).T,
    (3, 7),
)

case("reshape", *[lambda x: x.T.reshape((2, -1)).flatten()] * 2, (3, 4))
case("transpose", lambda x: x.transpose((2, 0, 1)), lambda x: x.permute(2, 0, 1), (2, 3, 4))
case("squeeze", lambda x: ops.squeeze(x, [-1]), lambda x: x.squeeze(-1), (1, 3, 1))
case("slice", *[lambda x: x[-1, 1:, ::2] * x[0, :-1, 1:4]] * 2, (2, 4, 5))
case("slice backwards", lambda x: x[:, 3:0:-2], lambda x: x[:, [3, 1]], (2, 5))
case("slice by axis", lambda x: ops.slice(x, 1, 3, axis=-1), lambda x: x[:, 1:3], (2, 5))
case("subsample", lambda x: ops.subsample(x, [2]), lambda x: x[::2], (5, 3))
case("diag", *[lambda x: x.diag()] * 2, (5, 3))
case(
    "concat",
    lambda a, b: ops.concat([a, b, a], 1),
    lambda a, b: torch.cat([a, b, a], 1),
    (2, 3),
    (2, 1),
)
case("split", lambda x: ops.mul(*ops.split(x, 2, 1)), lambda x: torch.mul(*x.chunk(2, 1)), (3, 8))
case("index by a list", *[lambda x: x[[2, -1, 2]]] * 2, (4, 3))
case("index by a mask", lambda x, m: x[m], lambda x, m: x * m, (4,), normal(4) > 0)
case(
    "gather",
    lambda x, i: ops.gather(x, i, 1),
    lambda x, i: x[:, i],
    (2, 4, 20),
    ints([3, 0], [3, 1]),
)
case(
    "gather outside",
    lambda x, i: ops.gather(x, i, zero_OOR=True),
    lambda x, i: F.pad(x, (0, 0, 0, 1))[[1, 3, 3, 3]],
    (3, 2),
    ints(1, -1, 3, 2**31 - 1),
)
case(
    "groupedgather",
    lambda x, i: ops.groupedgather(x, i, 2, 2),
    lambda x, i: torch.stack([x[0][:, i[0]], x[1][:, i[1]]]),
    (2, 3, 4),
    ints([0, 3, 0], [1, 2, 2]),
)
PLACES = ints([2, 0], [1, 3], [0, 1])
case(
    "scatter",
    lambda x, i, v: ops.scatter(x, i - 4, v, 1),
    lambda x, i, v: x.scatter(1, i, v),
    (4, 4),
    PLACES,
    (3, 2),
)
for how, theirs in {"sum": "sum", "max": "amax", "min": "amin"}.items():
    case(
        f"scatter_reduce {how}",
        lambda v, i, x, how=how: ops.scatter_reduce(v, i, how, x),
        lambda v, i, x, how=theirs: x.scatter_reduce(0, i, v, how),
        (4, 2),
        ints([2, 0], [1, 0], [2, 2], [2, 0]),
        (3, 2),
    )
    case(
        f"scatter_reduce {how} of rows",
        lambda v, i, how=how: ops.scatter_reduce(v, i, how, axis_size=5),
        lambda v, i, how=theirs: torch.zeros(5, 3).scatter_reduce(
            0, i[:, None].expand(4, 3), v, how, include_self=False
        ),
        (4, 3),
        ints(3, 0, 3, 1),
    )
case(
    "scatter_reduce none",
    lambda v, i: ops.scatter_reduce(v, i, "none", axis_size=2),
    lambda v, i: v[[1, 2]],
    (3, 2),
    ints(1, 0, 1),
)
case(
    "onehot",
    lambda i, v: ops.onehot(i, popxl.constant(4), v, 1),
    lambda i, v: v[F.one_hot(i, 4)].movedim(-1, 1),
    PLACES,
    (2,),
)
case(
    "dynamic_slice",
    lambda x, i: ops.dynamic_slice(x, i, [0, 2], [2, 1], False),
    lambda x, i: x[1:3, :, 3:4],
    (4, 2, 5),
    ints(1, 3),
)
case(
    "dynamic_update",
    lambda x, i, v: ops.dynamic_update(x, i, v, [0, 1], [2, 2], False),
    lambda x, i, v: x * F.pad(0 * v, (3, 0, 1, 1), value=1) + F.pad(v, (3, 0, 1, 1)),
    (4, 5),
    ints(1, 3),
    (2, 2),
)

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
    "median": lambda x, axis: x.median(axis).values,
    "l1": lambda x, axis: x.norm(1, axis),
    "l2": lambda x, axis: x.norm(2, axis),
    "sumsquare": lambda x, axis: x.square().sum(axis),
    "logsum": lambda x, axis: x.sum(axis).log(),
    "logsumexp": torch.logsumexp,
}
for name, theirs in REDUCTIONS.items():
    case(
        name,
        lambda x, name=name: getattr(ops, name)(x, [0, -1], keepdims=True),
        lambda x, op=theirs: op(x.transpose(0, 1).flatten(1), 1)[None, :, None],
        (positive if name == "logsum" else normal)(2, 4, 3),
    )
case("prod with a zero", ops.prod, torch.prod, np.array([2, 0, 3, 5, 7], np.float32))
case("max with a tie", ops.max, torch.amax, np.array([2, 0, 2], np.float32))
case("integer sum", ops.sum, lambda x: x.sum().int(), PLACES)
case("sum of a scalar", ops.sum, torch.sum, ())
case("lamb_square", ops.lamb_square, lambda x: x.square().sum(), (3, 4))
case("argmax", lambda x: ops.argmax(x, 1), lambda x: x.argmax(1).int(), (3, 20))
case("argmin", ops.argmin, lambda x: x.argmin(0).int(), ints(4, 1, 1, 7))
case("cumsum", lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), (2, 5, 3))
case("topk", lambda x: ops.topk(x, 9, 1, True, True)[0], lambda x: x.topk(9, 1)[0], (2, 37, 3))
case(
    "topk positions",
    lambda x: ops.topk(x, 4, 0, False, True)[1],
    lambda x: x.argsort(stable=True)[:4].int(),
    ints(5, 1, 5, 1, 5, 9),
)
case(
    "histogram",
    lambda x: ops.histogram(x, [0.5, 1], True),
    lambda x: (
        torch.bucketize(x.abs(), torch.tensor([0.5, 1]), right=True).bincount().to(torch.uint32)
    ),
    np.array([0.1, -0.5, 1, -3, 0.7, 2], np.float32),
)
case("softmax", lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), (3, 10))
case(
    "softmax of later axes",
    lambda x: ops.softmax(x, 1),
    lambda x: x.flatten(1).softmax(1).view_as(x),
    (2, 3, 4),
)

case(
    "group_norm",
    lambda x, w, b: ops.group_norm(x, w, b, 2),
    lambda x, w, b: F.group_norm(x, 2, w, b),
    (2, 6, 3),
    (6,),
    (6,),
)
case("layer_norm", ops.layer_norm, lambda x, w, b: F.layer_norm(x, (9,), w, b), (3, 9), (9,), (9,))
case(
    "batch_norm_inference",
    ops.batch_norm_inference,
    lambda x, w, b, m, v: ((x.mT - m) / (v + 1e-5).sqrt() * w + b).mT,
    (2, 3, 4),
    (3,),
    (3,),
    (3,),
    positive(3),
)
for reduction, ignored in [("mean", None), ("mean", 2), ("sum", -1), ("none", 2)]:
    labels, options = ints(1, ignored or 0, 4, 0), {"reduction": reduction}
    case(
        f"nll_loss {reduction} {ignored}",
        lambda x, i, n=ignored, o=options: ops.nll_loss(x, i, n, **o),
        lambda x, i, n=ignored, o=options: F.nll_loss(x.log(), i, ignore_index=n or -100, **o),
        positive(4, 5),
        labels,
    )
case(
    "nll_loss of logs",
    lambda x, i: ops.nll_loss(x, i, log_prob=True),
    F.nll_loss,
    (3, 5),
    ints(1, 4, 0),
)
case(
    "nll_loss_with_softmax_grad",
    lambda x, i: ops.nll_loss_with_softmax_grad(ops.softmax(x, 1), i, 3, ignore_index=0)[1],
    lambda x, i: torch.func.grad(lambda x: 3 * F.cross_entropy(x, i, ignore_index=0))(x),
    (3, 5),
    ints(1, 4, 0),
)

case("conv", ops.conv, F.conv2d, (2, 3, 5, 6), (4, 3, 3, 2))
case(
    "conv in groups",
    lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 2, 3), (1, 2), 2),
    lambda x, w: F.conv2d(F.pad(x, (0, 3, 1, 2)), w, None, (2, 1), 0, (1, 2), 2),
    (1, 4, 5, 6),
    (6, 2, 2, 3),
)
case(
    "depthwise conv",
    lambda x, w: ops.conv(x, w, groups=3, pad_type="same_lower"),
    lambda x, w: F.conv1d(F.pad(x, (2, 1)), w, groups=3),
    (2, 3, 7),
    (3, 1, 4),
)
case(
    "conv_transpose",
    lambda x, w: ops.conv_transpose(x, w, (2, 3), (1, 0, 1, 0), groups=2, output_padding=(1, 2)),
    lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2), 2),
    (2, 4, 3, 2),
    (4, 3, 3, 2),
)
case(
    "conv_transpose to a shape",
    lambda x, w: ops.conv_transpose(x, w, (2,), pad_type="same_upper"),
    lambda x, w: F.conv_transpose1d(x, w, stride=2)[..., :-1],
    (1, 2, 4),
    (2, 3, 3),
)
case(
    "average_pool",
    lambda x: ops.average_pool(x, (3, 2), (2, 2), (1, 0, 1, 0), ceil_mode=True),
    lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), True, False),
    (2, 2, 6, 5),
)
case(
    "max_pool",
    lambda x: ops.max_pool(x, (2, 3), padding=(1, 1, 1, 1), dilation=(2, 1)),
    lambda x: F.max_pool2d(x, (2, 3), 1, 1, (2, 1)),
    (1, 2, 5, 4),
)
for mode, coordinates, theirs in [
    ("nearest", "asymmetric", {"mode": "nearest"}),
    ("linear", "half_pixel", {"mode": "bilinear"}),
    ("cubic", "align_corners", {"mode": "bicubic", "align_corners": True}),
]:
    case(
        f"interpolate {mode}",
        lambda x, m=mode, c=coordinates: ops.interpolate(x, (1, 1, 2.5, 0.6), m, "floor", c),
        lambda x, o=theirs: F.interpolate(x, scale_factor=(2.5, 0.6), **o),
        (1, 2, 4, 5),
    )

REGIONS = np.array([[1, 2, 9, 7], [0, 0, 11.5, 9]], np.float32)


def roi_align(x, images):
    """Two bins by three, two samples in each direction, at half the regions' scale."""
    left, top, right, bottom = torch.tensor(REGIONS).T[..., None] / 2
    columns = (left + (right - left) * (torch.arange(6) + 0.5) / 6) / (x.shape[3] - 1)
    rows = (top + (bottom - top) * (torch.arange(4) + 0.5) / 4) / (x.shape[2] - 1)
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[..., None]), -1) * 2 - 1
    return F.avg_pool2d(F.grid_sample(x[images], grid, "bilinear", "border", True), 2)


case(
    "roi_align",
    lambda x, i: ops.roi_align(x, popxl.constant(REGIONS), i, (2, 3), 0.5, 2),
    roi_align,
    (2, 3, 5, 6),
    ints(1, 0),
)

# Below a pixel, partly outside, far larger than the image, and outside.
ODD_REGIONS = np.float32(
    [[1, 1, 1.2, 1.2], [-2.3, 1, 5, 6.2], [-40, -31, 52, 38], [20, 20, 29, 29]]
)


def adaptive_roi_align(x, images):
    def weights(start, stop, size, bins):
        width = max(stop - start, 1) / bins
        count = math.ceil(width)
        at = start + (np.arange(bins * count) + 0.5) * width / count
        samples = [np.interp(at, range(size), pixel) for pixel in np.eye(size)]
        samples = np.float32(samples) * ((at >= -1) & (at <= size))
        return torch.tensor(samples.reshape(size, bins, count).mean(2))

    return torch.stack(
        [
            weights(top, bottom, 5, 2).T @ x[image] @ weights(left, right, 6, 3)
            for image, (left, top, right, bottom) in zip(images, ODD_REGIONS, strict=True)
        ]
    )


case(
    "adaptive roi_align",
    lambda x, i: ops.roi_align(x, popxl.constant(ODD_REGIONS), i, (2, 3), 1.0, 0),
    adaptive_roi_align,
    (2, 3, 5, 6),
    ints(1, 0, 1, 0),
)


def spread(x, fill):
    y = torch.full((*x.shape[:2], 2 * x.shape[2] - 1, x.shape[3]), fill)
    y[:, :, ::2] = x
    return y


case(
    "spread max_pool",
    lambda x: ops.max_pool(x, (3, 2), out_pads=(1, 0, 0, 2), in_dilations=(2, 1)),
    lambda x: F.pad(F.max_pool2d(spread(x, -math.inf), (3, 2), 1), (0, 2, 1, 0)),
    (2, 3, 4, 3),
)
case(
    "spread average_pool",
    lambda x: ops.average_pool(x, (3, 2), in_dilations=(2, 1)),
    lambda x: torch.div(*(F.avg_pool2d(spread(y, 0.0), (3, 2), 1) for y in (x, 0 * x + 1))),
    (2, 3, 4, 3),
)
