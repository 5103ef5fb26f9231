"""Runs random networks in a process that one of GCC's sanitizers watches.

Any script can be watched in the same way, with the variables that `environment` sets.
"""

import functools
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tickwise as tw
from tests.support.law import assert_equal, offline
from tests.support.networks import MAX_LENGTH, Network, some_input

FAULTS = {
    "address,undefined": (
        "#include <stdlib.h>\nint fault(void) { return ((volatile char *)malloc(8))[9]; }"
    ),
    "thread": (
        "#include <pthread.h>\n#include <unistd.h>\nint shared;\n"
        "static void *bump(void *none) { shared++; usleep(50000); return none; }\n"
        "void fault(void) { pthread_t t; pthread_create(&t, 0, bump, 0); usleep(9000); bump(0); "
        "pthread_join(t, 0); }"
    ),
}


def environment(kind, folder):
    """The compiler runs without the sanitizer's library, which is for Python alone."""
    name = "libtsan.so" if kind == "thread" else "libasan.so"
    library = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    return os.environ | {
        "LD_PRELOAD": library,
        "CC": "env -u LD_PRELOAD gcc",
        "TICKWISE_CFLAGS": f"-fsanitize={kind} -fno-sanitize-recover=all -O1",
        "TICKWISE_CACHE": str(folder),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def watched(kind, folder, *arguments):
    command, variables = [sys.executable, *map(str, arguments)], environment(kind, folder)
    return subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True)


@functools.cache
def works(kind):
    """Whether this sanitizer reports a planted fault here."""
    code = "from tickwise.targets.cpu import compiler as c; c.load(c.find_compiler(), {!r}).fault()"
    with tempfile.TemporaryDirectory() as folder:
        report = shutil.which("gcc") and watched(kind, folder, "-c", code.format(FAULTS[kind]))
    found = ("heap-buffer-overflow", "insufficient space", "data race")
    return bool(report) and any(text in report.stderr for text in found)


def check_networks(kind, threads, seeds):
    with tempfile.TemporaryDirectory() as folder:
        expected = {}
        for seed in seeds:
            model, choices = Network(seed), random.Random(seed)
            x = some_input(model, choices)
            options = {"chunk": choices.choice([None, 1, 5]), "max_length": MAX_LENGTH}
            tw.compile(model, x, backend="torch", **options).save(Path(folder, f"{seed}.tick"))
            np.save(Path(folder, f"{seed}.npy"), x)
            expected[seed] = offline(model, x)
        check_saved(kind, threads, folder, expected)


def check_saved(kind, threads, folder, expected):
    """For each name in `expected`, the folder has a `.tick` file and an input."""
    if not works(kind):
        pytest.skip(f"-fsanitize={kind} does not work here")
    done = watched(kind, folder, Path(__file__).with_name("sanitized.py"), threads, *expected)
    assert done.returncode == 0, done.stderr[:4000]
    for name, y in expected.items():
        for found in np.load(Path(folder, f"{name}.npz")).values():
            assert_equal(found, y)
