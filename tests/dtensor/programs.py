"""Torch code on dtensors in random layouts, beside plain tensors, for any number of clients."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.dtensor.cases import assert_same, shard, whole
from tickwise import dtensor
from tickwise.dtensor import UNSHARDED, Layout

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64),
]
MESHES = [{"x": 4}, {"x": 2, "y": 2}, {"x": 1, "y": 4}, {"x": 2, "y": 2, "z": 2}, {"x": 3, "y": 4}]


def random_layout(choices, mesh, shape):
    free, specs = mesh.dim_names, []
    for length in shape:
        fitting = [dim for dim in free if length % mesh.dim_size(dim) == 0]
        specs.append(choices.choice([UNSHARDED, *fitting, *fitting]))
        free = [dim for dim in free if dim != specs[-1]]
    return Layout(specs, mesh)


def check_round_trips(choices, mesh):
    shape = [choices.choice([0, 1, 3, 4, 4, 6, 12]) for _ in range(choices.randint(0, 3))]
    numbers = torch.Generator().manual_seed(choices.randrange(1000))
    value = torch.randint(0, 100, shape, generator=numbers).to(choices.choice(DTYPES))
    if value.is_floating_point():
        value[value < 10] = torch.nan
    layout = random_layout(choices, mesh, shape)
    components = [shard(value, layout, id) for id in mesh.local_device_ids()]
    packed = dtensor.pack(components, layout)
    assert_same(dtensor.unpack(packed), components)
    assert_same(whole(packed), value)
    other = random_layout(choices, mesh, shape)
    moved = dtensor.relayout(packed, other)
    again = dtensor.pack(dtensor.unpack(moved), dtensor.fetch_layout(moved))
    assert dtensor.fetch_layout(again) == other
    assert_same(dtensor.unpack(again), [shard(value, other, id) for id in mesh.local_device_ids()])


def assigning(a, b):
    a = a * 1
    row, columns = a[1], a.transpose(0, 2)[1:3]
    a[1, :, 2] = b[0, :, 0]
    a[2:] += b[:2]
    columns.mul_(2)
    a[a > 1] = -1
    return a, row + 0, columns + 0


def copying(a, b):
    a = a * 1
    a.transpose(0, 1).contiguous().add_(b.transpose(0, 1))
    a.transpose(0, 1).reshape(-1).zero_()
    a.view(-1)[5:40:3] = 7
    a.diagonal().neg_()
    return a.unsqueeze_(0).transpose_(0, 2)


def writing_out(a, b):
    out, plain = torch.zeros_like(a), torch.zeros(a.shape, dtype=a.dtype)
    torch.add(a.detach(), b.detach(), out=out)
    plain += b.detach()
    plain[1] = a.detach()[2]
    return out, plain


# Each takes two tensors of shape (4, 12, 4).
PROGRAMS = {
    "arithmetic": lambda a, b: (2 - a) * b[0] / (b[:, :1].abs() + 1) + a.tanh() ** 2,
    "comparison": lambda a, b: torch.where((a > b) & ~(a == 0), a, b.clamp(0)).masked_fill(
        b < 0, 3
    ),
    "casts": lambda a, b: ((a * 9).to(torch.int16).sum(1), a.float().double(), a.view(torch.int64)),
    "activations": lambda a, b: F.gelu(a) + F.hardswish(b) + F.elu(a) * F.softplus(b) + F.silu(a),
    "sums": lambda a, b: (a.sum(), a.sum((0, -1), True), (b > 0).sum(1), b.mean(1), a.sum(())),
    "extremes": lambda a, b: (a.max(), *a.max(1), a.amin((0, 2)), b.argmax(), b.argmin(0, True)),
    "statistics": lambda a, b: (a.var(1), b.std(), a.logsumexp(-1), b.norm(dim=0), (a > 0).any(1)),
    "along": lambda a, b: (a.softmax(1), b.cumsum(0), *a.sort(), *b.topk(2, 1), F.glu(a, 1)),
    "products": lambda a, b: (
        a @ b.mT,
        a[0] @ b[0, 0],
        a[0, 0] @ b[0, 0],
        a[0, :, 0] @ b,
        a @ b[0].T,
    ),
    "linear": lambda a, b: (F.linear(a, b[0], b[1, :, 0]), torch.einsum("abc,dbc->ad", a, b)),
    "reshapes": lambda a, b: (a.reshape(2, 24, 4), a.flatten(1), b.mT.reshape(-1, 1), a[None]),
    "expands": lambda a, b: (a[:, :1].expand(2, -1, 6, -1), b[:1].squeeze(0), a.repeat(1, 2, 1)),
    "indexing": lambda a, b: (a[1:3, ::2], a[..., -1], a[:], b[[0, 2]], a[b > 0], a.flip(1)),
    "joins": lambda a, b: (torch.cat([a, b[:, :3]], 1), torch.stack([a, b], -2), *a.chunk(2, 1)),
    "pieces": lambda a, b: (*a.unbind(), *b.split([5, 7], 1), a.unfold(1, 3, 2), b[:0]),
    "convolution": lambda a, b: (
        F.conv1d(a, b[..., :3]),
        F.conv1d(a, b[0, :, None, :2], groups=12),
    ),
    "pooling": lambda a, b: (F.max_pool1d(a, 2), F.avg_pool2d(b, 2), F.pad(a, (1, -1, 2, 2))),
    "norms": lambda a, b: (F.layer_norm(a, [4], b[0, 0]), F.group_norm(b, 3), F.normalize(a)),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]),
    "lookup": lambda a, b: F.embedding((a > 0).long() * 3, b[0]),
    "losses": lambda a, b: (F.mse_loss(a, b), F.cross_entropy(a, b.argmax(1))),
    "spectrum": lambda a, b: (torch.fft.rfft(a).conj() * torch.complex(b, a)[..., :3]).imag,
    "solving": lambda a, b: torch.linalg.solve(a[:, :4], b[:, :4]),
    "equality": lambda a, b: torch.tensor(torch.equal(a, a.masked_fill(a == a.max(), 0))),
    "assigning": assigning,
    "copying": copying,
    "writing out": writing_out,
}


def assert_close(found, expected):
    # `whole` would also compare the clients' calls, which costs more than the programs do.
    found = found._share.whole() if dtensor.is_dtensor(found) else found
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def check_program(name, choices, mesh):
    """Values, also in inference mode, and gradients."""
    numbers = torch.Generator().manual_seed(choices.randrange(1000))
    plain = [torch.randn(4, 12, 4, generator=numbers).double().requires_grad_() for _ in "ab"]
    placed = [dtensor.relayout(x, random_layout(choices, mesh, x.shape)) for x in plain]

    def results(inputs):
        values = PROGRAMS[name](*inputs)
        return values if isinstance(values, tuple) else (values,)

    def gradients(values):
        losses = [y.sin().sum() for y in values if y.requires_grad]
        return torch.autograd.grad(sum(losses), plain, materialize_grads=True) if losses else ()

    expected, found = results(plain), results(placed)
    with torch.inference_mode():
        inferred = results(placed)
    pairs = zip(
        [*found, *inferred, *gradients(found)], [*expected * 2, *gradients(expected)], strict=True
    )
    for pair in pairs:
        assert_close(*pair)


def check_component_gradients(choices, mesh):
    """The loss is the sum of every client's own."""
    value = torch.arange(48.0, dtype=torch.float64).reshape(12, 4).requires_grad_()
    layout, own = random_layout(choices, mesh, value.shape), mesh.local_device_ids()
    loss = sum((shard(value, layout, id) ** 2).sum() * (id + 1) for id in range(mesh.size))
    parts = dtensor.unpack(dtensor.relayout(value, layout))
    own_loss = sum((part**2).sum() * (id + 1) for id, part in zip(own, parts, strict=True))
    assert_close(*(torch.autograd.grad(each, value)[0] for each in (own_loss, loss)))

    placed = dtensor.relayout(value.detach(), layout).requires_grad_()
    (dtensor.pack(dtensor.unpack(placed), layout) ** 2).sum().backward()
    assert dtensor.fetch_layout(placed.grad) == layout
    assert_close(placed.grad, 2 * value)


def check_training(mesh):
    """Adam on a batch sharded one way, with weights plain and sharded another."""
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 2)
    ).double()
    model, x = copy.deepcopy(plain), torch.randn(12, 4).double()
    first, *_, last = mesh.dim_names * 2
    layout = Layout([last, UNSHARDED], mesh)
    model[0].weight = dtensor.DVariable(model[0].weight, layout=layout)
    model[1].running_mean = dtensor.relayout(model[1].running_mean, Layout([first], mesh))
    for each, batch in (plain, x), (model, dtensor.relayout(x, Layout([first, UNSHARDED], mesh))):
        optimizer = torch.optim.Adam(each.parameters(), 0.1, eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            each(batch).square().mean().backward()
            optimizer.step()
    assert dtensor.fetch_layout(model[0].weight.grad) == model[0].weight.layout == layout
    for name, expected in plain.state_dict().items():
        assert_close(model.state_dict()[name], expected)


def check_all(seed, shapes=MESHES):
    choices = random.Random(seed)
    meshes = [dtensor.create_distributed_mesh(dims) for dims in shapes]
    for mesh in meshes:
        check_component_gradients(choices, mesh)
        for _ in range(4):
            check_round_trips(choices, mesh)
    for name in PROGRAMS:
        try:
            check_program(name, choices, choices.choice(meshes))
        except Exception as error:
            error.add_note(f"in the program {name!r}")
            raise
    check_training(choices.choice(meshes))
