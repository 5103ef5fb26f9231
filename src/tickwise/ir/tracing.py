"""The graphs that a user is writing by hand, so that eager-only calls can refuse to run."""

import contextvars
from typing import Any

# Innermost last.
OPEN_GRAPHS: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("graphs", default=())
