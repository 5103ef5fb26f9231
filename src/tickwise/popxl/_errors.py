"""The errors that PopXL has beside Python's own."""

from typing import NoReturn

from tickwise.errors import Error


class popart_exception(Error):
    """Operands that do not fit together, or a graph that cannot be transformed or compiled."""


def needs_ipu(feature: str) -> NoReturn:
    raise NotImplementedError(f"{feature} is specific to the IPU, and tickwise does not have it")


def missing_attribute(module: str, name: str, ipu_only: str) -> NoReturn:
    """For a module's `__getattr__`. `ipu_only` lists names."""
    if name in ipu_only.split() or name.startswith("_pb_"):
        needs_ipu(f"`{name}`")
    raise AttributeError(f"{module!r} has no attribute {name!r}")


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{what}: expected one of {', '.join(map(repr, choices))}, got {value!r}")
