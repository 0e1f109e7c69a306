"""Python threads for the CPU's work. Unlike OpenMP's, they get along with fork and torch."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A smaller share is done sooner than a thread wakes up.
_SHARE_ELEMENTS = 2**17
_MOST_THREADS = 256


def thread_count() -> int:
    if setting := os.environ.get("VKCOMPUTE_THREADS"):
        if not setting.strip().isdigit() or int(setting) < 1:
            raise ValueError(f"VKCOMPUTE_THREADS must be a whole number above 0, not {setting!r}")
        return int(setting)
    if (shared := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(shared):
        return int(shared)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shares(sizes: ArrayLike, most: int = _MOST_THREADS) -> list[tuple[int, int]]:
    """Divide items of these sizes among the threads, as ranges of about equal work."""
    done = np.cumsum(sizes, dtype=np.int64)  # On Windows, NumPy 1 would count in 32 bits.
    total = int(done[-1]) if len(done) else 0
    count = max(1, min(thread_count(), most, total // _SHARE_ELEMENTS))
    goals = np.arange(1, count, dtype=np.int64) * total // count
    cuts = np.searchsorted(done, goals, "right").tolist()
    return list(pairwise([0, *cuts, len(done)]))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, "vkcompute")  # They start only when needed.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_together(loop: Callable[[Any], bool], threads: int) -> None:
    """Of a compiled loop, which takes its own share. A thread that wakes late finds nothing left."""
    progress = np.zeros(2, np.int64)
    with suppress(RuntimeError):  # The system has no thread to give, or the interpreter is exiting.
        for _ in range(1, threads):
            _pool().submit(loop, progress)
    while not loop(progress):
        time.sleep(0)


def run_shares(work: Callable[[int, int], None], shares: list[tuple[int, int]]) -> None:
    """This thread takes the first share, and those for which no other can be had."""
    own, futures = shares[:1], []
    for share in shares[1:]:
        claim = threading.Lock()

        def unless_claimed(share: tuple[int, int] = share, claim: Any = claim) -> None:
            if claim.acquire(blocking=False):
                work(*share)

        try:
            futures.append(_pool().submit(unless_claimed))
        except RuntimeError:
            # The system has no thread to give, or the interpreter is exiting. The pool may have
            # queued the work all the same, and must not do it during a later step.
            if claim.acquire(blocking=False):
                own.append(share)
            else:
                _pool().shutdown()  # Another thread has it, and this is how to wait for that.
                _pool.cache_clear()
    for share in own:
        work(*share)
    for future in futures:
        future.result()
