"""Python threads for the CPU's work. Unlike OpenMP's, they get along with fork and torch."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import HostArray

# A smaller share is done sooner than a thread wakes up.
_SHARE_ELEMENTS = 2**17
_MOST_THREADS = 256
_MOST_TO_LINGER_FOR = 2**21  # elements. Beside more, a thread's time to wake counts for little.
TAKEN, DONE, GONE = range(3)  # a team's counts of chunks, and of helpers that have left
_ALL_TAKEN = 2**62
_COPY_SHARE_BYTES = 2**20
_MOST_COPYING_THREADS = 8  # More than these gain nothing from the memory.
STARTING, WAITING, HELPING, LINGERING = range(4)  # what a thread calls a team's loop for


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


class Team:
    """The threads of a compiled loop, each of which takes chunks as it comes free.

    Nobody waits for a thread to wake. As in OpenMP, helpers spin for a moment after short work,
    in case there is more. So the loop's arguments are arrays that are refilled for each run.
    """

    def __init__(self, loop: Callable[..., bool], sizes: HostArray, *constants: HostArray) -> None:
        """`sizes` are those of the chunks."""
        self.loop, self.size, self._constants = loop, len(shares(sizes)), constants
        self._role = LINGERING if sizes.sum() <= _MOST_TO_LINGER_FOR else HELPING
        self._arguments: list[HostArray] = []
        self._progress = np.array([_ALL_TAKEN, 0, 0], np.int64)
        self._sent, self._process = 0, os.getpid()
        self._lock = threading.Lock()  # Prepared direct calls are shared by the program's threads.

    def run(self, *given: HostArray) -> HostArray:
        """Returns what the loop has left in the last of its arguments."""
        if self.size == 1 or not self._lock.acquire(blocking=False):
            self.loop(*self._constants, *given, np.zeros(3, np.int64), STARTING)
            return given[-1]
        try:
            self._arguments = self._arguments or [*map(np.empty_like, given)]
            for own, values in zip(self._arguments, given, strict=True):
                own[...] = values
            loop = partial(self.loop, *self._constants, *self._arguments, self._progress)
            gone = int(self._progress[GONE])
            if self._process != os.getpid() or self._role == HELPING:
                self._sent, self._process = gone, os.getpid()  # None can be counted on.
            present = max(0, self._sent - gone)
            with suppress(RuntimeError):  # The system has no thread to give, or Python is exiting.
                for _ in range(1 + present, self.size):
                    _pool().submit(loop, self._role)
                    self._sent += 1
            role = STARTING
            while not loop(role):
                role = WAITING
                time.sleep(0)
            return self._arguments[-1].copy()
        finally:
            self._lock.release()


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


def copy_into(target: HostArray, source: HostArray) -> None:
    """`target[...] = source`, for one shape. One thread alone cannot keep up with a card's bus."""
    if target.nbytes < 2 * _COPY_SHARE_BYTES:
        target[...] = source
        return
    if target.flags.c_contiguous and source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    count = min(thread_count(), _MOST_COPYING_THREADS, target.nbytes // _COPY_SHARE_BYTES)

    def copy(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            target[start:stop] = source[start:stop]

    run_shares(copy, [*pairwise(len(target) * i // count for i in range(count + 1))])
