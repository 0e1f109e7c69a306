"""Runs the tensors that the compiled loops can take: contiguous, and computed in float32."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np

from ..._base.dtypes import DType, HostArray, element_type
from .rule import GRADIENTS, MASKS, STATES, WEIGHTS, Columns, Rule, TensorFlags
from .threads import run_shares, shares

# A chunk's gradient is still in the cache when it is cleared. Sums are by chunk, so they do not
# depend on the number of threads.
_CHUNK_ELEMENTS = 2048


@cache
def _import_loops() -> ModuleType | None:
    try:
        from . import numba_loops as loops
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


def _formats(arrays: Sequence[Any]) -> tuple[str | None, ...] | None:
    """The name of each operand's type, or None if the loops cannot take them."""
    if not all(element_type(arrays[i].dtype).is_shader_float for i in (GRADIENTS, WEIGHTS)):
        return None
    if not all(a is None or (a.flags.c_contiguous and a.flags.aligned) for a in arrays):
        return None
    return tuple(None if a is None else _name(a.dtype) for a in arrays)


class _Batch:
    """The chunks of the tensors that have the same operands."""

    def __init__(self, sizes: dict[int, int], flags: Sequence[TensorFlags]) -> None:
        # The columns: tensor, start, stop, the tensor's size, and the fields of its TensorFlags.
        whole = np.array([(t, 0, n, n, *flags[t]) for t, n in sizes.items()], np.int64)
        counts = -(-whole[:, 2] // _CHUNK_ELEMENTS)
        self.chunks = chunks = np.repeat(whole, counts, axis=0)
        position = np.arange(len(chunks)) - np.repeat(counts.cumsum() - counts, counts)
        chunks[:, 1] = position * _CHUNK_ELEMENTS
        chunks[:, 2] = np.minimum(chunks[:, 2], chunks[:, 1] + _CHUNK_ELEMENTS)
        self.shares = shares(chunks[:, 2] - chunks[:, 1])


class Compiled:
    """A rule's loops or, with no rule, those for norms. `rest` lists the tensors left to NumPy."""

    def __init__(self, rule: Rule | None, columns: Columns, flags: Sequence[TensorFlags]) -> None:
        sizes: dict[tuple[str | None, ...] | None, dict[int, int]] = defaultdict(dict)
        for tensor, arrays in enumerate(zip(*columns, strict=True)):
            formats = _formats(arrays)
            key = formats and formats[: STATES + len(rule.states) if rule else WEIGHTS]
            sizes[key][tensor] = arrays[WEIGHTS].size
        self.rest: list[int] = []
        self._batches: list[tuple[_Batch, Any]] = []
        for formats, members in sizes.items():
            loop = None
            if formats and (loops := find_loops()):
                squares = formats[GRADIENTS], bool(formats[MASKS])
                loop = loops.update_loop(rule, formats) if rule else loops.squares_loop(*squares)
            if loop:
                self._batches.append((_Batch(members, flags), loop))
            else:
                self.rest += members

    def norms(self, columns: Columns, table: HostArray) -> HostArray:
        """Those of the tensors in `rest` are 0."""
        norms, ids = np.zeros(len(columns[GRADIENTS])), _ids(columns)
        for batch, loop in self._batches:
            chunks, sums = batch.chunks, np.empty(len(batch.chunks))
            run_shares(partial(loop, chunks, ids, table, sums), batch.shares)
            norms += np.sqrt(np.bincount(chunks[:, 0], sums, len(norms)))
        return norms

    def update(self, columns: Columns, table: HostArray, roots: HostArray) -> None:
        ids = _ids(columns)
        for batch, loop in self._batches:
            run_shares(partial(loop, batch.chunks, ids, table, roots), batch.shares)


def _ids(columns: Columns) -> HostArray:
    return np.fromiter(map(id, chain(*columns)), np.uintp).reshape(len(columns), -1)
