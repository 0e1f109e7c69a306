"""Python threads for the compiled loops. Unlike OpenMP's, they get along with fork and torch."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache


def thread_count() -> int:
    if setting := os.environ.get("VKCOMPUTE_THREADS"):
        if not setting.strip().isdigit() or int(setting) < 1:
            raise ValueError(f"VKCOMPUTE_THREADS must be a whole number above 0, not {setting!r}")
        return int(setting)
    if (shared := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(shared):
        return int(shared)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "vkcompute")  # It starts threads only as they are needed.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_shares(work: Callable[[int, int], None], shares: list[tuple[int, int]]) -> None:
    """This thread takes the first share."""
    own, futures = shares[:1], []
    for share in shares[1:]:
        try:
            futures.append(_pool().submit(work, *share))
        except RuntimeError:
            if threading.main_thread().is_alive():
                raise
            own.append(share)  # The pool takes no work once the interpreter is exiting.
    for share in own:
        work(*share)
    for future in futures:
        future.result()
