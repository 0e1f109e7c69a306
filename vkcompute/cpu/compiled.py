"""Runs the tensors that the compiled loops can take: contiguous, and computed in float32."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from .._backend import GRADIENTS, MASKS, STATES, WEIGHTS, Memory, Operands, Rule, Treatment
from .._dtypes import DType, HostArray, shader_format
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


@cache
def _name(dtype: DType) -> str:
    return dtype.name


def _formats(memories: Sequence[Memory]) -> tuple[str | None, ...] | None:
    """The name of each operand's type, or None if the loops cannot take them."""
    if None in (shader_format(memories[GRADIENTS].dtype), shader_format(memories[WEIGHTS].dtype)):
        return None
    if not all(m is None or (m.flags.c_contiguous and m.flags.aligned) for m in memories):
        return None
    return tuple(None if m is None else _name(m.dtype) for m in memories)


class _Batch:
    """The chunks of the tensors that have the same operands."""

    def __init__(self, sizes: dict[int, int], treatments: Sequence[Treatment]) -> None:
        # The columns: tensor, start, stop, the tensor's size, and the fields of its Treatment.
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
        self, rule: Rule | None, operands: Operands, treatments: Sequence[Treatment], measures: bool
    ) -> None:
        sizes: dict[tuple[str | None, ...] | None, dict[int, int]] = defaultdict(dict)
        for tensor, memories in enumerate(zip(*operands, strict=True)):
            formats = _formats(memories)
            key = formats and formats[: STATES + len(rule.states) if rule else STATES]
            sizes[key][tensor] = memories[WEIGHTS].size
        self.rest: list[int] = []
        self._batches: list[tuple[_Batch, Any, Any]] = []
        # Compiling happens here, so that nothing can fail once a step has begun.
        for formats, members in sizes.items():
            loops = formats and find_loops()
            update = loops and rule and loops.update_loop(rule, formats)
            if not formats or not loops or (rule and not update):
                self.rest += members
                continue
            squares = measures and loops.squares_loop(formats[GRADIENTS], bool(formats[MASKS]))
            self._batches.append((_Batch(members, treatments), update, squares))
        self._ids = np.empty((len(operands), len(treatments)), np.uintp)

    def bind(self, operands: Operands) -> None:
        if self._batches:
            self._ids[:] = [[*map(id, column)] for column in operands]

    def measure(self, rows: HostArray, norms: HostArray) -> None:
        """Adds each tensor's norm to `norms`."""
        for batch, _, loop in self._batches:
            chunks, sums = batch.chunks, np.empty(len(batch.chunks))
            run_shares(partial(loop, chunks, self._ids, rows, sums), batch.shares)
            norms += np.sqrt(np.bincount(chunks[:, 0], sums, len(norms)))

    def update(self, rows: HostArray, roots: HostArray) -> None:
        for batch, loop, _ in self._batches:
            run_shares(partial(loop, batch.chunks, self._ids, rows, roots), batch.shares)
