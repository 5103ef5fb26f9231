"""Random numbers that are a function of a seed and their position."""

from tickwise.ir import FLOAT
from tickwise.targets.cpu.places import Place
from tickwise.targets.cpu.writer import Kernel


def noise(k: Kernel, seed: Place, out: Place) -> None:
    """`seed[item, row, 2]` gives `out[item, row, count]`."""
    row = ("row", [0, 1])
    high, low = (k.load_scalar(seed, [row, (word, [2])]) for word in "01")
    value = "tw_unit_interval(bits)" if out.buffer.dtype == FLOAT else "bits"
    k.note = "noise"
    with k.loop("row", k.count(out.shape, [0, 1])):
        k.line(f"uint64_t key = tw_mix((uint64_t){high} << 32 | {low});")
        with k.loop("at", out.shape[2]):
            k.line("uint32_t bits = tw_random_bits(key, at);")
            k.line(f"*({k.address(out, [row, ('at', [2])])}) = {value};")
