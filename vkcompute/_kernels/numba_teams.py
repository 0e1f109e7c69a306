"""How a compiled loop is made, and how the threads of a `Team` share its chunks."""

import hashlib
from collections.abc import Callable
from functools import cache
from inspect import getfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from numba import njit

from .._base import threads
from .._base.threads import DONE, GONE, HELPING, LINGERING, STARTING, TAKEN
from . import numba_pointers
from .numba_pointers import add_atomically, inlined, read_atomically, write_atomically

Loop = Callable[..., bool]

_MOST_AT_ONCE, _FEWEST_AT_ONCE = 256, 4  # chunks
_SPINS = 400_000  # about 0.2 ms, or a few times what it takes to sleep and be woken


@inlined
def next_run(progress: Any, count: int, finished: int, role: int) -> tuple[int, int]:
    """The first and the end of this thread's next chunks. Runs get shorter toward the end."""
    add_atomically(progress, DONE, finished)
    for _ in range(_SPINS if role == LINGERING else 1):
        left = count - read_atomically(progress, TAKEN)
        if left > 0:
            length = min(max(left // 32, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
            first = add_atomically(progress, TAKEN, length)
            if first < count:
                return first, min(first + length, count)
    return count, count


@inlined
def first_run(progress: Any, count: int, role: int) -> Any:
    if role == STARTING:
        write_atomically(progress, DONE, 0)
        write_atomically(progress, TAKEN, 0)  # This lets the helpers in.
    return next_run(progress, count, 0, role)


@inlined
def all_done(progress: Any, count: int, role: int) -> bool:
    if role >= HELPING:
        add_atomically(progress, GONE, 1)
        return False
    for _ in range(_SPINS):  # noqa: SIM110
        if read_atomically(progress, DONE) == count:
            return True
    return False


@cache
def _sources(*inlined_code: Any) -> list[bytes]:
    everywhere: tuple[Any, ...] = numba_pointers, threads, compiled
    return [Path(getfile(code)).read_bytes() for code in (*everywhere, *inlined_code)]


def compiled(
    function: Any, signature: Any, key: object, inlined_code: tuple[Any, ...], **options: Any
) -> Loop:
    """With a key, it is cached on disk. `inlined_code` is what it calls from other files."""
    # Numba names a cache file after the function, and notices changes to its own file alone.
    digest = hashlib.sha256(repr((key, _sources(*inlined_code))).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    options |= dict(nogil=True, error_model="numpy", _nrt=False)
    try:
        loop: Loop = njit(signature, cache=key is not None, **options)(function)
    except (OSError, RuntimeError, EOFError, UnpicklingError):  # The cache is unusable.
        loop = njit(signature, **options)(function)
    return loop
