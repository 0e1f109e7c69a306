"""The pass over memory around every elementwise rule; shaders/include/update.glsl is its twin.

This is its NumPy form, for the tensors that the compiled loops do not take.
"""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from ..._base.dtypes import HostArray, maths_dtype
from ..._base.slices import BLOCK_ELEMENTS, blocks
from ..random import rounding_key
from .numpy_formats import noise_for, pack, rounded_at_random, unpacked
from .rule import (
    COMMON_SCALARS,
    GRADIENTS,
    STATES,
    WEIGHTS,
    Columns,
    CommonScalars,
    Hyperparameters,
    Rule,
    TensorFlags,
)
from .threads import run_shares, shares

_MOST_THREADS = 4


def _flat_part(array: HostArray, part: slice) -> HostArray:
    """A copy, unless the array is contiguous."""
    values: HostArray = array.reshape(-1)[part] if array.flags.c_contiguous else array.flat[part]
    return values


class Blockwise:
    def __init__(
        self, rule: Rule, operands: Columns, flags: Sequence[TensorFlags], tensors: list[int]
    ) -> None:
        self._rule = rule
        self._flags = flags
        self._first_scales = STATES + len(rule.states)
        self._blocks: list[tuple[int, int, Any]] = []  # a tensor, a first element and an index
        sizes = []
        for tensor in tensors:
            weights, start = operands[WEIGHTS][tensor], 0
            # Only flat parts are sure to hold whole blocks of 8-bit codes.
            flat = any(column[tensor] is not None for column in operands[self._first_scales :])
            for index in blocks((weights.size,) if flat else weights.shape):
                self._blocks.append((tensor, start, index[0] if flat else index))
                sizes.append(
                    min(BLOCK_ELEMENTS, weights.size - start) if flat else weights[index].size
                )
                start += sizes[-1]
        # Threads gain only on blocks that NumPy works on long enough with the GIL released.
        threads = _MOST_THREADS if sum(sizes) > len(sizes) * BLOCK_ELEMENTS // 4 else 1
        self._shares = shares(sizes, threads)

    def update(self, operands: Columns, table: HostArray, roots: HostArray) -> None:
        if self._blocks:
            rows = [
                (CommonScalars(*row[:COMMON_SCALARS]), self._rule.scalars(*row[COMMON_SCALARS:]))
                for row in table.tolist()
            ]
            run_shares(partial(self._update_blocks, operands, rows, roots), self._shares)

    def _update_blocks(
        self,
        operands: Columns,
        rows: Sequence[Hyperparameters],
        roots: HostArray,
        first: int,
        end: int,
    ) -> None:
        with np.errstate(all="ignore"):  # Each thread has its own.
            for tensor, start, index in self._blocks[first:end]:
                flags, flat = self._flags[tensor], isinstance(index, slice)
                whole = [column[tensor] for column in operands]
                block: list[Any] = [
                    a if a is None else _flat_part(a, index) if flat else a[index]
                    for a in whole[: self._first_scales]
                ]
                scales = whole[self._first_scales :] or [None] * len(self._rule.states)
                self._update(rows[flags.row], float(roots[tensor]), flags, start, scales, *block)
                if flags.clear_gradient:
                    block[GRADIENTS][...] = 0
                for column in (GRADIENTS, WEIGHTS)[not flags.clear_gradient :] if flat else ():
                    if not whole[column].flags.c_contiguous:
                        whole[column].flat[index] = block[column]

    def _update(
        self,
        row: Hyperparameters,
        root: float,
        flags: TensorFlags,
        start: int,
        scales: list[Any],
        gradient: HostArray,
        mask: HostArray | None,
        weights: HostArray,
        average: HostArray | None,
        *stored: Any,
    ) -> None:
        (s, scalars), rule, dtype = row, self._rule, maths_dtype(weights.dtype)
        assert rule.function is not None
        states = [
            a
            if a is None or a.dtype.kind == "f"
            else unpacked(a, own, start).astype(dtype, copy=False)
            for a, own in zip(stored, scales, strict=True)
        ]
        # The rule works in place, so under a mask it gets copies. A user's may even change g.
        w = weights.astype(dtype, copy=mask is not None)
        g = gradient.astype(dtype, copy=rule.source is not None)
        working = states if mask is None else [a if a is None else a.copy() for a in states]
        if average is not None and s.start_average:
            average[...] = w

        if s.gradient_factor != 1:
            g = g * s.gradient_factor
        if root != 1:
            g = g * root * root
        if s.max_value < inf:
            g = np.clip(g, -s.max_value, s.max_value)
        if s.l2 != 0:
            g = g + s.l2 * w
        if s.shrink != 1:
            w *= s.shrink
        results = rule.function(scalars, w, g, *working)
        results = results if states else [results]
        # A user's rule may return one operand in the place of another.
        w, *results = results if rule.source is None else map(np.array, results)

        def noise(stream: int) -> HostArray:
            return noise_for(flags.noise, rounding_key(s.step, stream), start, weights)

        if flags.stochastic and weights.itemsize == 2:
            results.insert(0, rounded_at_random(w, weights.dtype, noise(0)))
        else:
            results.insert(0, w)
        for target, result in zip((weights, *states), results, strict=True):
            if target is not None and result is not target:
                np.copyto(target, result, "unsafe", True if mask is None else mask)
        for k, (codes, values) in enumerate(zip(stored, states, strict=True)):
            if codes is not values:
                pack(values, codes, scales[k], start, noise(1 + k))
        if average is not None:
            average += s.average_rate * (w - average)
            if mask is not None:
                np.copyto(average, weights, where=~mask)
