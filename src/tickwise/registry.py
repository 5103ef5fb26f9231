"""Fills a table from the files of a folder, so that a new entry needs no list of imports."""

import importlib
import pkgutil
from types import ModuleType


def import_all(package: ModuleType) -> None:
    """In the order of their names."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
