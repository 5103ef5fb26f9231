"""Finding a compiler, reusing its builds, and the same kernels on other vector widths."""

import importlib.util
import platform
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.support.law import assert_equal, assert_streams, offline
from tests.support.mixed import Mixed
from tickwise.targets.cpu import compiler

X = torch.randn(1, 3, 16)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TICKWISE_CACHE", str(folder := tmp_path / "a cache"))
    return folder


@pytest.fixture
def no_system_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def assert_mixed_streams():
    model, inputs = Mixed(), (torch.randn(1, 3, 50), torch.randn(20, 1))
    assert_equal(tw.compile(model, inputs, time_dim=(2, None))(*inputs), offline(model, *inputs))


def test_a_build_is_reused_for_other_weights_but_not_other_flags(cache, monkeypatch):
    assert_streams(nn.Conv1d(3, 2, 3), X)
    (library,) = cache.glob("*.so")
    built = library.stat().st_mtime_ns
    assert_streams(nn.Conv1d(3, 2, 3), X)
    assert [path.stat().st_mtime_ns for path in cache.glob("*.so")] == [built]
    monkeypatch.setenv("TICKWISE_CFLAGS", "-O1")
    assert_streams(nn.Conv1d(3, 2, 3), X)
    assert len(list(cache.glob("*.so"))) == 2


@pytest.mark.usefixtures("no_system_compiler")
def test_without_cc_zig_is_used():
    assert compiler.find_compiler().command[:3] == (sys.executable, "-m", "ziglang")
    assert_mixed_streams()


@pytest.mark.usefixtures("no_system_compiler")
def test_without_any_compiler_the_error_says_what_to_install(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "ziglang" else find(name, *a)
    )
    with pytest.raises(tw.Error, match="pip install ziglang"):
        tw.compile(nn.ReLU(), X)
    assert_streams(nn.ReLU(), X, "torch")


@pytest.mark.parametrize(
    ("name", "value"),
    [("TICKWISE_CFLAGS", "'"), ("TICKWISE_CFLAGS", "-Ofast"), ("CC", "cc -Ofast")],
)
def test_a_variable_that_cannot_be_used_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tw.BadInput, match=name):
        compiler.find_compiler()


def test_a_failing_compiler_is_reported_with_its_message(monkeypatch):
    monkeypatch.setenv("TICKWISE_CFLAGS", "--no-such-flag")
    with pytest.raises(tw.Error, match="no-such-flag"):
        tw.compile(nn.ReLU(), X)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize(("cpu", "lanes"), [("x86-64", 4), ("haswell", 8)])
def test_narrower_vectors_give_the_same_results(cpu, lanes, monkeypatch):
    if lanes > compiler.find_compiler().target.lanes:
        pytest.skip("this CPU is older")
    monkeypatch.setenv("TICKWISE_CFLAGS", f"-march={cpu} -Wall -Wextra -Werror")
    assert compiler.find_compiler().target.lanes == lanes
    assert_mixed_streams()


def test_a_layers_name_cannot_reach_the_c_code(cache):
    model = nn.Sequential()
    model.add_module("*/ #error broken \\", nn.Conv1d(3, 2, 3))
    assert_streams(model, X)
    assert "#error" not in Path(*cache.glob("*.c")).read_text()
