"""Random numbers that are a function of a seed and their position."""

from tickwise.ir import FLOAT
from tickwise.ops.primitives.noise import Draw, Noise
from tickwise.plan.schedule import Call
from tickwise.targets.cpu.kernel import CpuKernel
from tickwise.targets.cpu.writer import Writer


class SplitMix(CpuKernel):
    """`seed[item, row, 2]` gives `output[item, row, count]`."""

    name, header, operand_names = "noise", "noise.h", ("seed",)
    primitive = Noise

    def render(self, c: Writer, call: Call) -> None:
        (seed,), out = call.operands, call.result
        value = "tw_unit_interval(bits)" if out.buffer.dtype == FLOAT else "bits"
        with c.loop("row", c.count(out, [0, 1])) as row:
            high, low = (c.element(seed, [(row, [0, 1]), (word, [2])]) for word in (0, 1))
            joined = f"(uint64_t){high} << 32 | {low}"
            if call.head is not None and isinstance(call.head.op, Draw):
                joined = f"tw_scramble((uint64_t){high}) + (uint64_t){low}"
            c.line(f"const uint64_t key = tw_scramble({joined});")
            with c.loop("at", out.shape[2]) as at:
                c.line(f"const uint32_t bits = tw_random_bits(key, {at});")
                c.line(f"{c.element(out, [(row, [0, 1]), (at, [2])])} = {value};")
