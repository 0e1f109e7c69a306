"""Runs the tensors that the compiled loops can take: contiguous, and computed in float32."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from ..._base.dtypes import DType, HostArray, element_type
from ..._base.threads import Team
from ..compiling import with_numba
from .rule import GRADIENTS, MASKS, STATES, WEIGHTS, Columns, Rule, TensorFlags

# A chunk's gradient is still in the cache when it is cleared. Sums are by chunk, so they do not
# depend on the number of threads.
_CHUNK_ELEMENTS = 2048


def _load_loops() -> Any:
    from . import numba_loops

    return numba_loops


@cache
def _name(dtype: DType) -> str:
    return dtype.name  # NumPy works it out anew each time, which is slow.


def _formats(arrays: Sequence[Any]) -> tuple[str | None, ...] | None:
    """The name of each operand's type, or None if the loops cannot take them."""
    if not all(element_type(arrays[i].dtype).is_shader_float for i in (GRADIENTS, WEIGHTS)):
        return None
    if not all(a is None or (a.flags.c_contiguous and a.flags.aligned) for a in arrays):
        return None
    return tuple(None if a is None else _name(a.dtype) for a in arrays)


def _chunks(sizes: dict[int, int]) -> HostArray:
    """The chunks of tensors of these sizes. A row has the tensor's index, a start and a stop."""
    whole = np.array([(tensor, 0, n) for tensor, n in sizes.items()], np.int64)
    counts = -(-whole[:, 2] // _CHUNK_ELEMENTS)
    chunks = np.repeat(whole, counts, axis=0)
    position = np.arange(len(chunks)) - np.repeat(counts.cumsum() - counts, counts)
    chunks[:, 1] = position * _CHUNK_ELEMENTS
    chunks[:, 2] = np.minimum(chunks[:, 2], chunks[:, 1] + _CHUNK_ELEMENTS)
    return chunks


class Compiled:
    """A rule's loops or, with no rule, those for norms. `rest` lists the tensors left to NumPy."""

    def __init__(
        self,
        rule: Rule | None,
        columns: Columns,
        flags: Sequence[TensorFlags],
        measures: bool = False,
    ) -> None:
        sizes: dict[tuple[str | None, ...] | None, dict[int, int]] = defaultdict(dict)
        for tensor, arrays in enumerate(zip(*columns, strict=True)):
            formats = _formats(arrays)
            key = formats and formats[: STATES + len(rule.states) if rule else WEIGHTS]
            sizes[key][tensor] = arrays[WEIGHTS].size
        # For each: its size, the height and width of its matrices, and the fields of its flags.
        facts = zip(columns[WEIGHTS], flags, strict=True)
        self._tensors = np.array([(x.size, *(1, 1, *x.shape)[-2:], *own) for x, own in facts], "i8")
        self.rest: list[int] = []
        self._batches: list[tuple[Team, HostArray]] = []  # each with the tensors of its chunks
        for formats, members in sizes.items():
            loop = None
            if formats and (loops := with_numba(_load_loops)):
                if rule:
                    loop = loops.update_loop(rule, formats, measures)
                else:
                    loop = loops.squares_loop(formats[GRADIENTS], bool(formats[MASKS]))
            if loop:
                chunks = _chunks(members)
                team = Team(loop, chunks[:, 2] - chunks[:, 1], chunks, self._tensors)
                self._batches.append((team, chunks[:, 0]))
            else:
                self.rest += members

    def _sums(self, columns: Columns, table: HostArray, roots: HostArray, count: int) -> HostArray:
        """`count` sums for each tensor. Those of the tensors in `rest` are 0."""
        totals, ids = np.zeros((count, len(roots))), _ids(columns)
        for team, tensors in self._batches:
            sums = team.run(ids, table, roots, np.empty(count * len(tensors))).reshape(-1, count)
            totals += [np.bincount(tensors, own, len(roots)) for own in sums.T]
        return totals.T

    def norms(self, columns: Columns, table: HostArray) -> HostArray:
        return np.sqrt(self._sums(columns, table, np.ones(len(self._tensors)), 1)[:, 0])

    def measure(self, columns: Columns, table: HostArray, roots: HostArray) -> HostArray:
        return self._sums(columns, table, roots, 3)

    def update(
        self, columns: Columns, table: HostArray, roots: HostArray, step_sizes: HostArray
    ) -> None:
        ids = _ids(columns)
        for team, _ in self._batches:
            team.run(ids, table, roots, step_sizes)


def _ids(columns: Columns) -> HostArray:
    return np.fromiter(map(id, chain(*columns)), np.uintp).reshape(len(columns), -1)
