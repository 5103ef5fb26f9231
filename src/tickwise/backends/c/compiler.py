"""Finds a C compiler, and keeps what it builds in a cache."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from tickwise.backends.c.target import Target
from tickwise.errors import Error

# Never -ffast-math: it breaks NaN and infinity.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fwrapv",
    "-fPIC",
    "-shared",
    "-pthread",
)
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # predefined ones: they name the compiler's version and every CPU feature

    @property
    def target(self) -> Target:
        if "__AVX512F__" in self.macros:
            return Target(lanes=16, registers=32)
        if "__AVX__" in self.macros:
            return Target(lanes=8, registers=16)
        return Target(lanes=4, registers=32 if "__aarch64__" in self.macros else 16)


def find_compiler() -> Compiler:
    return _find(
        os.environ.get("CC", ""), os.environ.get("TICKWISE_CFLAGS", ""), os.environ.get("PATH")
    )


@functools.cache
def _find(chosen: str, extra_flags: str, path: str | None) -> Compiler:
    candidates = [shlex.split(chosen)] if chosen else []
    if not chosen and (system := shutil.which("cc", path=path)):
        candidates.append([system])
    if not chosen and importlib.util.find_spec("ziglang"):
        candidates.append([sys.executable, "-m", "ziglang", "cc"])
    flags = shlex.split(extra_flags)
    if not any(flag.startswith(("-march", "-mcpu")) for flag in flags):
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        flags.insert(0, "-march=native" if is_x86 else "-mcpu=native")
    failures = []
    for command in candidates:
        try:
            # With a libc header, since a compiler without one cannot build anything here.
            macros = _run([*command, *flags, "-dM", "-E", "-x", "c", "-"], "#include <math.h>\n")
        except Error as failure:
            failures.append(f"\n{failure}")
        else:
            return Compiler((*command, *_FLAGS, *flags), "\n".join(sorted(macros.splitlines())))
    raise Error(
        "the native back end needs a C compiler, and found none that works. Install one "
        "(`apt install gcc`, `xcode-select --install`), or run `pip install ziglang`."
        + "".join(failures)
    )


def _run(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    except OSError as cause:
        raise Error(f"could not run {command[0]}: {cause}") from cause
    if done.returncode:
        raise Error(
            f"`{shlex.join(command)}` failed with status {done.returncode}:\n{done.stderr[-2000:]}"
        )
    return done.stdout


def cache_folder() -> Path:
    return Path(os.environ.get("TICKWISE_CACHE") or platformdirs.user_cache_dir("tickwise"))


def _is_whole(library: Path) -> bool:
    """Loading a cut-off library would crash, so each one ends in the digest of its contents."""
    data = library.read_bytes() if library.exists() else b""
    return data[-_DIGEST_BYTES:] == hashlib.sha256(data[:-_DIGEST_BYTES]).digest()


def _build(compiler: Compiler, source: str, folder: Path, key: str) -> Path:
    library = folder / f"{key}.so"
    if _is_whole(library):
        return library
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder / f"{key}.lock"), tempfile.TemporaryDirectory(dir=folder) as work:
        if not _is_whole(library):
            code, built = library.with_suffix(".c"), Path(work, library.name)
            code.write_text(source)
            _run([*compiler.command, str(code), "-o", str(built), "-lm"])
            with built.open("ab") as file:
                file.write(hashlib.sha256(built.read_bytes()).digest())
            built.replace(library)
    return library


def load(compiler: Compiler, source: str) -> ctypes.CDLL:
    """The compiled source, from the cache if the compiler, flags and CPU are the same too."""
    key = hashlib.sha256(repr((compiler, source)).encode()).hexdigest()[:32]
    try:
        return ctypes.CDLL(str(_build(compiler, source, cache_folder().absolute(), key)))
    except OSError:  # a cache that cannot be written or run from only costs time
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(compiler, source, Path(folder), key)))
