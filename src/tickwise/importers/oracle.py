"""What `check` asks of an offline model, whatever its kind."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# The model's outputs for some inputs. It raises if the model rejects them.
Offline: TypeAlias = Callable[[Sequence[Any]], list[Any]]

# The same in float64, or None if that cannot be had. The flag allows a very slow way.
InFloat64: TypeAlias = Callable[[Sequence[Any], bool], list[Any] | None]
