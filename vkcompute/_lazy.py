"""Modules that load on first use, because they are slow to import or built on their importer."""

from importlib import import_module
from typing import Any


class LazyModule:
    """Import the real one under TYPE_CHECKING, so that its uses are checked."""

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, name: str) -> Any:
        value = getattr(import_module(self._name), name)
        setattr(self, name, value)
        return value
