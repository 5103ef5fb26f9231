"""Runs every supported op through the samples of PyTorch's `op_db`, on static axes and on time."""

import argparse
import collections
import gc
import itertools
import random
import re
import sys
import warnings

import torch

from tests.ops.op_db_cases import cases_of, supported_entries
from tests.ops.op_db_sweep import judge

DTYPES = "float32 complex64 int64 int32 int16 int8 uint8 bool".split()
OUTCOMES = "right refused wrong crashed".split()
CASES_PER_TRACE = 24


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="", help="only the entries that match this pattern")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--backend", default="torch", choices=["torch", "native"])
    parser.add_argument("--most", type=int, help="draw this many cases of each entry and dtype")
    parser.add_argument("--share", type=float, default=1, help="draw this share of the entries")
    parser.add_argument("--seed", type=int, default=0, help="for those draws")
    parser.add_argument("--refusals", action="store_true", help="print those too")
    return parser.parse_args()


def chosen_cases(dtype, options):
    for entry in supported_entries():
        choices = random.Random(f"{entry.full_name} {dtype} {options.seed}")
        if re.search(options.ops, entry.full_name) and choices.random() < options.share:
            candidates = list(cases_of(entry, getattr(torch, dtype)))
            if options.most:
                choices.shuffle(candidates)
            fitting = (next((case for case in each if case.fits()), None) for each in candidates)
            yield from itertools.islice(filter(None, fitting), options.most)


def main():
    options, failed = parse_arguments(), False
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of `op_db`
    for dtype in options.dtypes:
        cases = sorted(chosen_cases(dtype, options), key=lambda case: case.on_time)
        counts = collections.Counter()
        for start in range(0, len(cases), CASES_PER_TRACE):
            for case, outcome, why in judge(cases[start:][:CASES_PER_TRACE], options.backend):
                counts[case.on_time, outcome] += 1
                failed |= outcome in ("wrong", "crashed")
                if outcome != "right" and (outcome != "refused" or options.refusals):
                    print(f"{outcome}: {case}: {' '.join(why.split())}", flush=True)
        for on_time, place in enumerate(["static axes", "time"]):
            totals = ", ".join(f"{counts[on_time, outcome]} {outcome}" for outcome in OUTCOMES)
            print(f"{dtype} on {place}: {totals}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
