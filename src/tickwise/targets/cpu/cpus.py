"""The kinds of CPU that code is tuned for."""

from tickwise.plan.target import Target
from tickwise.registry import import_all
from tickwise.targets.cpu import kernels
from tickwise.targets.cpu.kernel import KERNELS

import_all(kernels)
_ALL = tuple(KERNELS)

# By the macro that a compiler defines for it. The first that fits is the best.
CPUS = {
    # As measured in tiles: 512-bit broadcasts load at half the rate of narrower ones.
    "__AVX512F__": Target("avx512", _ALL, lanes=16, registers=32, load_cycles=1),
    # AVX2 only shuffles within halves.
    "__AVX__": Target("avx2", _ALL, lanes=8, registers=16, shuffle_cycles=4),
    "__aarch64__": Target("neon", _ALL, lanes=4, registers=32),
    "": Target("generic", _ALL, lanes=4, registers=16),
}
