"""Whether the CPU's loops are compiled. Numba is imported only once it is needed."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

_may_compile = ContextVar("may_compile", default=True)


@cache
def _imported(load: Callable[[], ModuleType]) -> ModuleType | None:
    try:
        from numba import config

        return None if config.DISABLE_JIT else load()
    except ImportError as error:
        if error.name != "numba":
            logging.getLogger("vkcompute").warning("The CPU path is not compiled: %s", error)
        return None


def with_numba(load: Callable[[], ModuleType]) -> ModuleType | None:
    """The module that `load` imports. None without Numba, or if it is switched off."""
    is_off = os.environ.get("VKCOMPUTE_NUMBA") == "0" or not _may_compile.get()
    return None if is_off else _imported(load)


@contextmanager
def without_compiling() -> Iterator[None]:
    """For a few steps of many rules, which NumPy finishes sooner than Numba compiles them."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)
