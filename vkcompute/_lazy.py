"""Modules that load on first use, because they are slow to import or built on their importer."""

from importlib import import_module
from types import ModuleType
from typing import Any


class LazyModule:
    """For uses that are many or frequent. For any other, import it in the function.

    Import the real one under TYPE_CHECKING, so that the uses are checked.
    """

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"
        self._module: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        self._module = self._module or import_module(self._name)
        value = getattr(self._module, name)
        setattr(self, name, value)
        return value
