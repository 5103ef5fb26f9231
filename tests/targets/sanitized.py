"""Streams saved programs in a process without torch, for `sanitizers.py` to watch.

Usage: THREADS NAME... Each NAME.tick gets NAME.npy, and its results go to NAME.npz.
"""

import random
import sys

import numpy as np

import tickwise as tw


def chunks(x, choices):
    cuts = sorted(choices.randrange(x.shape[-1]) for _ in range(6))
    return [part.copy() for part in np.split(x, cuts, -1)]  # each in a block of its exact size


def main(threads, *names):
    for name in names:
        program, x, choices = tw.load(f"{name}.tick"), np.load(f"{name}.npy"), random.Random(0)
        stream, pool = program.stream(threads=int(threads)), program.pool(int(threads))
        alone = [stream.push(chunk) for chunk in chunks(x, choices)]
        results = [[*alone, program.resume(stream.snapshot()).flush()]]
        for _ in range(3):
            ids = [pool.open() for _ in range(7)]
            rounds = zip(*(chunks(x, choices) for _ in ids), strict=True)
            parts = [*(pool.push(ids, list(each)) for each in rounds), map(pool.close, ids)]
            results += zip(*parts, strict=True)
        np.savez(f"{name}.npz", *(np.concatenate(parts, -1) for parts in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
