"""Keeps the module paths that released pickles name importable, each loaded only on demand."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "tickwise.backends.torch.engine": "tickwise.targets.torch.engine",  # _State
    "tickwise.backends.torch.history": "tickwise.targets.torch.history",  # Slide
    "tickwise.continual._driven": "tickwise.continual._capture._driven",  # Captured, _Saved
    "tickwise.continual._stepping": "tickwise.continual._base._stepping",  # its functions
}


class _OldPaths:
    """A finder and its loader. A folder that is gone becomes an empty package."""

    def find_spec(self: Any, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = any(f"{old}.".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _MOVED:
            sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_OldPaths())  # last, so that a module that exists comes first
