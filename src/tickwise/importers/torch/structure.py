"""How a model nests its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node


def packer(structure: Any, results: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    if structure.is_leaf():
        return None
    literals = {i: result for i, result in enumerate(results) if not isinstance(result, Node)}
    count = len(results)

    def pack(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return structure.unflatten(
            [literals[i] if i in literals else next(remaining) for i in range(count)]
        )

    return pack
