"""Finds a C compiler, and builds with it what the cache lacks."""

import contextlib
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

from tickwise.errors import BadInput, Error
from tickwise.plan.target import Target
from tickwise.targets.cpu import cache
from tickwise.targets.cpu.cpus import CPUS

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
_UNSAFE = {"-ffast-math", "-Ofast", "-funsafe-math-optimizations", "-ffinite-math-only"}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # predefined ones: they name the compiler's version and every CPU feature

    @property
    def target(self) -> Target:
        return next(target for macro, target in CPUS.items() if macro in self.macros)


def find_compiler() -> Compiler:
    return _find(
        os.environ.get("CC", "").strip(),
        os.environ.get("TICKWISE_CFLAGS", ""),
        os.environ.get("PATH"),
    )


@functools.cache
def _find(chosen: str, extra_flags: str, path: str | None) -> Compiler:
    candidates = [_words("CC", chosen)] if chosen else []
    if not chosen and (system := shutil.which("cc", path=path)):
        candidates.append([system])
    if not chosen and importlib.util.find_spec("ziglang"):
        candidates.append([sys.executable, "-m", "ziglang", "cc"])
    flags = _words("TICKWISE_CFLAGS", extra_flags)
    if unsafe := _UNSAFE.intersection([*flags, *_words("CC", chosen)]):
        raise BadInput(
            f"{min(unsafe)} would break NaN and infinity, or change how the whole process rounds; "
            "take it out of CC and TICKWISE_CFLAGS"
        )
    if not any(flag.startswith(("-march", "-mcpu")) for flag in flags):
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        flags.insert(0, "-march=native" if is_x86 else "-mcpu=native")
    failures = []
    for command in candidates:
        try:
            # With a libc header, since a compiler without one cannot build anything here.
            macros = run([*command, *flags, "-dM", "-E", "-x", "c", "-"], "#include <math.h>\n")
        except Error as failure:
            failures.append(f"\n{failure}")
        else:
            return Compiler((*command, *_FLAGS, *flags), "\n".join(sorted(macros.splitlines())))
    raise Error(
        "the native back end needs a C compiler, and found none that works. Install one "
        "(`apt install gcc`, `xcode-select --install`), or run `pip install ziglang`."
        + "".join(failures)
    )


def _words(variable: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as cause:
        raise BadInput(f"{variable}: cannot split {text!r:.80} into words: {cause}") from None


def run(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    except OSError as cause:
        raise Error(f"could not run {command[0]}: {cause}") from cause
    if done.returncode < 0:
        raise Error(
            f"the compiler {command[0]} was killed by signal {-done.returncode}, as happens when "
            "memory runs out. Nothing was kept; try again"
        )
    if done.returncode:
        raise Error(
            f"`{shlex.join(command)}` failed with status {done.returncode}:\n{done.stderr[-2000:]}"
        )
    return done.stdout


def _compile(compiler: Compiler, code: Path, library: Path) -> None:
    run([*compiler.command, "-x", "c", str(code), "-o", str(library), "-lm"])


def _cached(compiler: Compiler, source: str, key: str) -> Path:
    entry = cache.Entry(cache.folder(create=True), key)
    if not entry.is_whole():
        # Built elsewhere, so that a full cache is an OSError here and not the compiler's failure.
        with entry.locked(), tempfile.TemporaryDirectory(prefix="tickwise-") as work:
            if not entry.is_whole():
                entry.store_source(source)
                try:
                    _compile(compiler, entry.source, built := Path(work, "built.so"))
                except Error:
                    entry.source.stat()  # the cache may have been cleared meanwhile
                    raise
                entry.store_library(built.read_bytes())
        cache.trim(entry.folder, cache.most_bytes(), keep=key)
    entry.mark_used()
    return entry.library


def load(compiler: Compiler, source: str) -> ctypes.CDLL:
    """The compiled source, from the cache if the compiler, flags and CPU are the same too."""
    key = hashlib.sha256(repr((compiler, source)).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):  # a cache that cannot be written or run from only costs time
        return ctypes.CDLL(str(_cached(compiler, source, key)))
    try:
        with tempfile.TemporaryDirectory(prefix="tickwise-") as work:
            code, library = Path(work, f"{key}.c"), Path(work, f"{key}.so")
            code.write_bytes(source.encode())
            _compile(compiler, code, library)
            return ctypes.CDLL(str(library))
    except OSError as cause:
        raise Error(
            f"could not build and load the model's code in the cache or the temporary folder "
            f"({cause}). Set TICKWISE_CACHE and TMPDIR to folders that have room and allow programs"
        ) from cause
