"""The registry of kernels for CPUs. A file in `kernels/` adds to it by defining a class."""

from dataclasses import dataclass
from typing import ClassVar

from tickwise.plan.kernel import Kernel
from tickwise.plan.schedule import Call
from tickwise.targets.cpu.writer import Writer

KERNELS: list[type["CpuKernel"]] = []


@dataclass(frozen=True)
class CpuKernel(Kernel):
    operand_names: ClassVar[tuple[str, ...]] = ()  # in C
    header: ClassVar[str] = ""  # the file in `include/` that its code needs

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNELS.append(cls)

    def function_name(self, call: Call) -> str:
        return self.name.replace(" ", "_")

    def render(self, c: Writer, call: Call) -> None:
        """Writes the function's body. Every choice has been made, and is in this record."""
        raise NotImplementedError
