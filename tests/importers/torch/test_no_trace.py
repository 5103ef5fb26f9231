"""`compile` leaves the model and the process as they were, whether it succeeds or refuses."""

import contextlib
import functools
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.support.law import Apply

X = torch.randn(1, 64)
BY_DEVICE, SETTINGS, WINDOW, IS_READY = {}, types.SimpleNamespace(window=None), None, False


def in_a_dict(x):
    return BY_DEVICE.setdefault(str(x.device), torch.hann_window(8))


def in_an_object(_x):
    if SETTINGS.window is None:
        SETTINGS.window = torch.hann_window(8)
    return SETTINGS.window


def behind_a_flag(_x):
    global WINDOW, IS_READY
    if not IS_READY:
        WINDOW, IS_READY = torch.hann_window(8), True
    return WINDOW


class Shared:
    @classmethod
    def window(cls, _x):
        if "cached" not in vars(cls):
            cls.cached = torch.hann_window(8)
        return cls.cached


@functools.cache
def memoised(size):
    return torch.hann_window(size)


def in_a_closure():
    cached = None

    def window(_x):
        nonlocal cached
        cached = torch.hann_window(8) if cached is None else cached
        return cached

    return window


@pytest.fixture(autouse=True)
def _empty_caches():
    global WINDOW, IS_READY
    BY_DEVICE.clear()
    memoised.cache_clear()
    SETTINGS.window, WINDOW, IS_READY = None, None, False
    with contextlib.suppress(AttributeError):
        del Shared.cached


@pytest.mark.parametrize("is_refused", [False, True])
@pytest.mark.parametrize(
    "window", [in_a_dict, in_an_object, behind_a_flag, Shared.window, lambda _: memoised(8), None]
)
def test_no_cache_keeps_a_traced_tensor(window, is_refused):
    window = window or in_a_closure()

    def forward(x):
        y = x.unfold(-1, 8, 4) * window(x)
        return y.flip(1) if is_refused else y

    with pytest.raises(tw.NotStreamable) if is_refused else contextlib.nullcontext():
        tw.compile(Apply(forward), X, backend="torch")
    assert type(window(X)) is torch.Tensor


def test_random_numbers_go_on_as_before_after_a_refusal():
    state = torch.get_rng_state()
    for function in (torch.vmap(lambda x: x * x.item()), lambda x: x.flip(-1) + torch.randn(1)):
        with pytest.raises(tw.Error):
            tw.compile(Apply(function), X[:, :12])
    assert torch.equal(torch.get_rng_state(), state) and torch.randn(1).isfinite()


@pytest.mark.parametrize("factor", [1 / 441, 16000 / 44100, 0.7, 2**0.5])
def test_any_failure_is_one_of_ours(factor):
    with contextlib.suppress(tw.NotStreamable, tw.Unsupported):
        model, x = nn.Upsample(scale_factor=factor), torch.randn(1, 1, 4410)
        assert torch.equal(tw.compile(model, x, backend="torch")(x), model(x))


LONG = """
import torch, tickwise as tw
class Alibi(torch.nn.Module):
    def forward(self, x):
        age = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
        bias = (-age / 2 ** torch.arange(1.0, 33)[:, None, None]).masked_fill(age < 0, -torch.inf)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, bias)
tw.compile(torch.nn.Conv1d(1, 1, 2048), torch.randn(1, 1, 160_000), backend="torch")
tw.compile(Alibi(), torch.randn(1, 32, 9, 2), time_dim=2, max_length=4096, backend="torch")
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_taps_times_length():
    """Either would take gigabytes if it did."""
    assert int(subprocess.check_output([sys.executable, "-c", LONG])) < 1200
