"""State dicts with short keys, and small helpers that `continual` makes public."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from tickwise.continual.logging import getLogger

_logger = getLogger(__name__)


class _FlatStateDict:
    """`with flat_state_dict:` turns `flatten` on for every state dict within."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


flat_state_dict = _FlatStateDict()


def _is_flat(module: nn.Module, flatten: bool) -> bool:
    return flatten or flat_state_dict.depth > 0 or getattr(module, "flatten_state_dict", False)


def _short(key: str) -> str:
    return ".".join(part for part in key.split(".") if not part.isdigit())


def state_dict(
    module: nn.Module,
    destination: Any = None,
    prefix: str = "",
    keep_vars: bool = False,
    flatten: bool = False,
) -> Any:
    """With `flatten`, keys lose their all-digit parts, unless two would then be the same."""
    found = nn.Module.state_dict(
        module, destination=destination, prefix=prefix, keep_vars=keep_vars
    )
    # A parent that collects into `destination` decides for all of its children.
    if not _is_flat(module, flatten) or (destination is not None and not flatten):
        return found
    short = OrderedDict((_short(key), value) for key, value in found.items())
    if len(short) < len(found):
        _logger.warning("Two keys would be the same when flattened, so they stay as they are.")
        return found
    return short


def load_state_dict(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    strict: bool = True,
    flatten: bool = False,
    assign: bool = False,
) -> Any:
    if _is_flat(module, flatten):
        keys = nn.Module.state_dict(module)
        long = {_short(key): key for key in keys}
        if len(long) == len(state_dict):
            state_dict = {k if k in keys else long.get(k, k): v for k, v in state_dict.items()}
        else:
            _logger.warning(
                "The checkpoint's keys are not the model's short ones; loading as given."
            )
    return nn.Module.load_state_dict(module, state_dict, strict, assign)


def flatten(lst: Any, remove_none: bool = True) -> list[Any]:
    """The leaves of nested lists and tuples, depth first."""
    if isinstance(lst, list | tuple):
        return [leaf for item in lst for leaf in flatten(item, remove_none)]
    return [] if lst is None and remove_none else [lst]


def num_from(tuple_or_num: Any, dim: int = 0) -> Any:
    is_sequence = isinstance(tuple_or_num, list | tuple) or bool(getattr(tuple_or_num, "shape", ()))
    return tuple_or_num[dim] if is_sequence else tuple_or_num


@contextlib.contextmanager
def temporary_parameter(obj: Any, attr: str, val: Any) -> Iterator[Any]:
    missing = object()
    before = getattr(obj, attr, missing)
    setattr(obj, attr, val)
    try:
        yield obj
    finally:
        if before is missing:
            delattr(obj, attr)
        else:
            setattr(obj, attr, before)
