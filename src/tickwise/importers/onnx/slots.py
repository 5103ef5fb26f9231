"""What the walk knows about each tensor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tickwise.errors import Blocker
from tickwise.importers.onnx.call import Call


@dataclass(frozen=True)
class Origin:
    call: Call
    inputs: tuple[Slot | None, ...]
    output: int


@dataclass(frozen=True, eq=False)
class Slot:
    value: Any
    reads_data: bool = False
    blockers: tuple[Blocker, ...] = ()  # that an output which depends on it has to report
    pending: Blocker | None = None  # one more, unless the value is used in the one way that works
    is_final_state: bool = False
    origin: Origin | None = None


def all_blockers(groups: Iterable[tuple[Blocker, ...]]) -> tuple[Blocker, ...]:
    distinct = list({id(group): group for group in groups if group}.values())
    if len(distinct) == 1:
        return distinct[0]
    return tuple({id(blocker): blocker for group in distinct for blocker in group}.values())
