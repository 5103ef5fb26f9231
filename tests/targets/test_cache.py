"""The cache of compiled code, under races, crashes, other users and lack of room."""

import contextlib
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.support.command import in_this_process  # noqa: F401
from tests.support.law import assert_streams
from tickwise.targets.cpu import compiler

LOAD = """
from tickwise.targets.cpu import compiler
print(compiler.load(compiler.find_compiler(), "int answer(void) { return 42; }").answer())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TICKWISE_CACHE", str(folder := tmp_path / "-a 'cache' $of, é"))
    return folder


@pytest.fixture
def after_each_build(tmp_path, monkeypatch):
    """Has `cc` run a shell command once it has written the library `$out`."""
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    (script := tmp_path / "cc.sh").write_text(
        'for word; do [ "$last" = -o ] && out=$word; last=$word; done\n'
        '[ -z "$out" ] || eval "$BEFORE_BUILD"\n'
        'cc "$@" || exit\n'
        '[ -z "$out" ] || eval "$AFTER_BUILD"\n'
    )
    monkeypatch.setenv("CC", shlex.join(["sh", str(script)]))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda command: monkeypatch.setenv("AFTER_BUILD", command)


def build(number=42):
    """Builds and calls a function, and gives the path that it was loaded from."""
    library = compiler.load(compiler.find_compiler(), f"int answer(void) {{ return {number}; }}")
    assert library.answer() == number
    return Path(library._name)


def test_eight_processes_that_need_one_build_make_it_once(cache, after_each_build):
    after_each_build("echo >> builds; sleep 0.5")
    code = f"import sys, tickwise; print(flush=True); sys.stdin.read()\n{LOAD}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", code]
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(8)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        assert [process.stdout.read() for process in processes] == [b"42\n"] * 8
    assert Path("builds").read_text() == "\n" and len(list(cache.glob("*.so"))) == 1


def test_a_compiler_killed_halfway_is_reported_and_leaves_no_library(cache, after_each_build):
    after_each_build('echo half > "$out"; kill -9 $$')
    with pytest.raises(tw.Error, match="killed by signal 9"):
        build()
    assert not list(cache.glob("*.so"))
    after_each_build("")
    assert build().parent == cache


def test_a_process_killed_during_its_build_holds_up_no_other(cache, after_each_build):
    after_each_build('echo half > "$out"; kill -9 $PPID')
    assert subprocess.run([sys.executable, "-c", LOAD]).returncode == -signal.SIGKILL
    after_each_build("")
    assert build().parent == cache


def test_clearing_the_cache_during_a_build_does_no_harm(after_each_build, monkeypatch):
    monkeypatch.setenv("BEFORE_BUILD", 'rm -rf "$TICKWISE_CACHE"')
    assert not build().exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:5000], lambda data: data[:-1], lambda data: data[::-1]],
)
def test_a_damaged_entry_is_built_again(cache, tmp_path, monkeypatch, damage):
    library = build()
    (damaged := tmp_path / library.name).write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("TICKWISE_CACHE", str(tmp_path))
    assert build() == damaged and damaged.stat().st_size == library.stat().st_size


def on_a_mount(cache, mount):
    """Runs `LOAD` with the cache on a mount that only that process sees."""
    script = f'{mount} && echo mounted && exec "$0" -c "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, sys.executable, LOAD]
    cache.mkdir(0o700, exist_ok=True)
    done = shutil.which("unshare") and subprocess.run(command, capture_output=True, text=True)
    if not done or not done.stdout.startswith("mounted"):
        pytest.skip("needs mount namespaces")
    return done.stdout.removeprefix("mounted\n") + done.stderr


@pytest.mark.parametrize("options", ["ro", "size=4k", "size=12k", "nr_inodes=1", "noexec"])
def test_a_read_only_or_full_cache_only_costs_time(cache, options):
    assert on_a_mount(cache, f'mount -t tmpfs -o mode=700,{options} x "$TICKWISE_CACHE"') == "42\n"


def test_a_read_only_cache_still_serves_what_it_has(cache, after_each_build):
    build()
    after_each_build("exit 1")
    assert on_a_mount(cache, 'mount --bind -o ro "$TICKWISE_CACHE" "$TICKWISE_CACHE"') == "42\n"


def test_with_nowhere_to_build_the_error_says_what_to_set(cache, monkeypatch):
    cache.write_text("a file where the folder should be")
    assert_streams(nn.Conv1d(3, 2, 3), torch.randn(1, 3, 16))
    monkeypatch.setattr(tempfile, "tempdir", str(cache))
    with pytest.raises(tw.Error, match="Set TICKWISE_CACHE and TMPDIR"):
        build()


def test_nobody_else_can_read_or_write_it_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        build()
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir()))


@pytest.mark.parametrize("mode", [0o1777, 0o775])
def test_in_a_shared_folder_each_user_has_their_own(cache, mode):
    planted = build()
    cache.chmod(mode)
    own = build().parent
    assert own.parent == planted.parent and stat.S_IMODE(own.stat().st_mode) == 0o700
    own.chmod(0o777)
    assert cache not in build().parents


def test_a_folder_in_which_anyone_can_rename_is_not_used(cache):
    build()
    cache.chmod(0o777)
    assert cache not in build().parents


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_library_is_never_loaded(cache):
    os.chown(library := build(), 12345, -1)
    assert build().stat().st_uid == 0
    os.chown(cache, 12345, -1)
    assert build() != library


def test_the_entries_used_longest_ago_make_room(cache, monkeypatch):
    libraries = [build(number) for number in range(3)]
    total = sum(path.stat().st_size for path in cache.iterdir())
    for age, library in enumerate(reversed(libraries)):
        for path in cache.glob(f"{library.stem}.*"):
            os.utime(path, (0, 1000 - age))
    monkeypatch.setenv("TICKWISE_CACHE_MB", str(1.1 * total / 1e6))
    assert {build(0), libraries[2], build(3)} == set(cache.glob("*.so"))
    monkeypatch.setenv("TICKWISE_CACHE_MB", "0")
    assert [build(4)] == list(cache.glob("*.so"))
    monkeypatch.setenv("TICKWISE_CACHE_MB", "lots")
    with pytest.raises(tw.BadInput, match="TICKWISE_CACHE_MB"):
        build(5)


def test_clear_removes_only_builds_and_spares_running_programs(cache, tickwise):
    assert "removed 0 builds" in tickwise("cache clear").out and not cache.exists()
    program = tw.compile(nn.ReLU(), torch.zeros(1, 8))
    (cache / "notes.c").write_text("mine")
    assert tickwise("cache info").out.startswith(f"{cache}: 1 build, ")
    assert "removed 1 build" in tickwise("cache clear").out
    assert os.listdir(cache) == ["notes.c"]
    assert program(torch.tensor([[-1.0, 2.0]])).tolist() == [[0, 2]]
