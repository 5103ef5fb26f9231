"""The two kinds of long run: on a range of seeds, and for a time."""

import argparse
import collections
import faulthandler
import gc
import itertools
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path


def run_seeds(check, description):
    """Calls `check(seed)` on the range of seeds that the command line gives."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    def outcomes(seed):
        outcome = check(seed)
        return [outcome if isinstance(outcome, str) else "passed"]

    _run(outcomes, range(arguments.first, arguments.stop))


def run_for(check, description, hang_seconds):
    """Counts the outcomes that `check(seed, folder)` yields, until the time given is up."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("seconds", type=float, help="how long to run")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed (default: 0)")
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.seconds
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(arguments.first))
    with tempfile.TemporaryDirectory() as folder:

        def outcomes(seed):
            faulthandler.dump_traceback_later(hang_seconds, exit=True)
            return check(seed, Path(folder))

        _run(outcomes, seeds)


def _run(outcomes, seeds):
    faulthandler.enable()
    if torch := sys.modules.get("torch"):  # not imported here: it cannot run under the sanitizers
        torch.set_num_threads(1)
    gc.freeze()  # tracing makes many objects, and each collection would walk all of torch
    gc.set_threshold(50_000)
    counts = collections.Counter(seeds=0, failed=0)
    for seed in seeds:
        print(seed, end="\r", file=sys.stderr, flush=True)  # so that a crash leaves its seed
        counts["seeds"] += 1
        try:
            counts.update(outcomes(seed))
        except Exception:
            counts["failed"] += 1
            print(f"seed {seed}\n{traceback.format_exc(-3)}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    sys.exit(bool(counts["failed"]))
