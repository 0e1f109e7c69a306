"""Runs the tensors that the compiled loops can take: contiguous float32 throughout."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from types import ModuleType

import numpy as np

from .._backend import MASKS, WEIGHTS, Guards, Memory, Operands, Rule, Treatment
from .._dtypes import FLOAT32, HostArray
from .threads import run_shares, shares

# A chunk's gradient is still in the cache when it is cleared. Sums are by chunk, so they do not
# depend on the number of threads.
_CHUNK_ELEMENTS = 2048


@cache
def _import_loops() -> ModuleType | None:
    try:
        from . import loops
    except ImportError as error:
        if error.name != "numba":
            logging.getLogger("vkcompute").warning("The CPU path is not compiled: %s", error)
        return None
    return None if loops.DISABLED else loops


def find_loops() -> ModuleType | None:
    """None without Numba, or if it is switched off."""
    return None if os.environ.get("VKCOMPUTE_NUMBA") == "0" else _import_loops()


def _fits(memories: Sequence[Memory]) -> bool:
    return all(
        m is None
        or (m.flags.c_contiguous and m.flags.aligned and (i == MASKS or m.dtype == FLOAT32))
        for i, m in enumerate(memories)
    )


class _Batch:
    """The chunks of the tensors that have the same operands."""

    def __init__(self, sizes: dict[int, int], treatments: Sequence[Treatment]) -> None:
        # The columns: tensor, start, stop, the tensor's size, row, whether to clear the gradient.
        whole = np.array([(t, 0, n, n, *treatments[t]) for t, n in sizes.items()], np.int64)
        counts = -(-whole[:, 2] // _CHUNK_ELEMENTS)
        self.chunks = chunks = np.repeat(whole, counts, axis=0)
        position = np.arange(len(chunks)) - np.repeat(counts.cumsum() - counts, counts)
        chunks[:, 1] = position * _CHUNK_ELEMENTS
        chunks[:, 2] = np.minimum(chunks[:, 2], chunks[:, 1] + _CHUNK_ELEMENTS)
        self.shares = shares(chunks[:, 2] - chunks[:, 1])


class Compiled:
    """`rest` lists the tensors that it leaves to NumPy."""

    def __init__(
        self, rule: Rule, operands: Operands, treatments: Sequence[Treatment], guards: Guards
    ) -> None:
        self.rest: list[int] = []
        fitting = [_fits(memories) for memories in zip(*operands, strict=True)]
        loops = find_loops() if any(fitting) else None
        sizes: dict[tuple[bool, ...], dict[int, int]] = defaultdict(dict)
        for tensor, memories in enumerate(zip(*operands, strict=True)):
            if fitting[tensor] and loops is not None:
                sizes[tuple(m is not None for m in memories)][tensor] = memories[WEIGHTS].size
            else:
                self.rest.append(tensor)
        # Compiling happens here, so that nothing can fail once a step has begun.
        self._batches = [
            (
                _Batch(members, treatments),
                loops.update_loop(rule, present),
                loops.squares_loop(present[MASKS]) if guards.need_norms else None,
            )
            for present, members in sizes.items()
            if loops is not None
        ]
        self._ids = np.empty((len(operands), len(treatments)), np.uintp)

    def bind(self, operands: Operands) -> None:
        if self._batches:
            self._ids[:] = [[*map(id, column)] for column in operands]

    def measure(self, rows: HostArray, norms: HostArray) -> None:
        """Adds each tensor's norm to `norms`."""
        for batch, _, loop in self._batches:
            chunks, sums = batch.chunks, np.empty(len(batch.chunks))
            assert loop is not None
            run_shares(partial(loop, chunks, self._ids, rows, sums), batch.shares)
            norms += np.sqrt(np.bincount(chunks[:, 0], sums, len(norms)))

    def update(self, rows: HostArray, roots: HostArray) -> None:
        for batch, loop, _ in self._batches:
            run_shares(partial(loop, batch.chunks, self._ids, rows, roots), batch.shares)
