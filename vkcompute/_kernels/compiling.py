"""Whether the CPU's loops are compiled. Numba is imported only once it is needed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

_may_compile = ContextVar("may_compile", default=True)


@cache
def _imported(name: str) -> ModuleType | None:
    try:
        is_disabled = import_module("numba").config.DISABLE_JIT
        return None if is_disabled else import_module(f".{name}", __package__)
    except ImportError as error:
        if error.name != "numba":
            logging.getLogger("vkcompute").warning("The CPU path is not compiled: %s", error)
        return None


def numba_module(name: str) -> ModuleType | None:
    """One of this package's. None without Numba, or if it is switched off."""
    is_off = os.environ.get("VKCOMPUTE_NUMBA") == "0" or not _may_compile.get()
    return None if is_off else _imported(name)


@contextmanager
def without_compiling() -> Iterator[None]:
    """For a few steps of many rules, which NumPy finishes sooner than Numba compiles them."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)
