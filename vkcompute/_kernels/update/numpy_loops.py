"""The pass over memory around every elementwise rule; shaders/include/update.glsl is its twin.

This is its NumPy form, for the tensors that the compiled loops do not take.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, cast

import numpy as np

from ..._base.dtypes import HostArray, maths_dtype
from ..._base.slices import BLOCK_ELEMENTS, blocks
from ..._base.threads import run_shares, shares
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
    has_factors,
)

_MOST_THREADS = 4


def _flat_part(array: HostArray, part: slice) -> HostArray:
    """A copy, unless the array is contiguous."""
    values: HostArray = array.reshape(-1)[part] if array.flags.c_contiguous else array.flat[part]
    return values


def _as_floats(stored: Sequence[Any], scales: Sequence[Any], start: int, dtype: Any) -> list[Any]:
    return [
        a if a is None or a.dtype.kind == "f" else unpacked(a, own, start).astype(dtype, copy=False)
        for a, own in zip(stored, scales, strict=True)
    ]


def treated(g: HostArray, s: CommonScalars, root: float) -> HostArray:
    """The gradient, unscaled and clipped."""
    if s.gradient_factor != 1:
        g = g * s.gradient_factor
    if root != 1:
        g = g * root * root
    return np.clip(g, -s.max_value, s.max_value) if s.max_value < inf else g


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

    def update(
        self, operands: Columns, table: HostArray, roots: HostArray, step_sizes: HostArray
    ) -> None:
        def update_block(number: int, row: Hyperparameters) -> None:
            tensor, start, index = self._blocks[number]
            flags, (scales, block) = self._flags[tensor], self._parts(operands, tensor, index)
            numbers = float(roots[tensor]), float(step_sizes[tensor])
            self._update(row, *numbers, flags, start, scales, *block)
            if flags.clear_gradient:
                block[GRADIENTS][...] = 0
            for column in (GRADIENTS, WEIGHTS) if flags.clear_gradient else (WEIGHTS,):
                if isinstance(index, slice) and not operands[column][tensor].flags.c_contiguous:
                    operands[column][tensor].flat[index] = block[column]

        self._for_each_block(update_block, table)

    def measure(self, operands: Columns, table: HostArray, roots: HostArray) -> HostArray:
        """For each tensor, the sums of w², of u² and of 1, over what is not frozen."""
        sums, totals = np.empty((len(self._blocks), 3)), np.zeros((len(roots), 3))

        def measure_block(number: int, row: Hyperparameters) -> None:
            tensor, start, index = self._blocks[number]
            scales, (gradient, mask, weights, _, *stored) = self._parts(operands, tensor, index)
            dtype, direction = maths_dtype(weights.dtype), cast(Any, self._rule.function)
            states = [
                a if a is None else a.copy() for a in _as_floats(stored, scales, start, dtype)
            ]
            w, g = (a.astype(dtype, copy=False) for a in (weights, gradient))
            u, *_ = direction(row[1], w, treated(g, row[0], float(roots[tensor])), *states)
            w, u = (w, u) if mask is None else (w[mask], u[mask])
            sums[number] = np.square(w).sum(), np.square(u).sum(), w.size

        self._for_each_block(measure_block, table)
        np.add.at(totals, np.array([tensor for tensor, _, _ in self._blocks], int), sums)
        return totals

    def _for_each_block(
        self, work: Callable[[int, Hyperparameters], None], table: HostArray
    ) -> None:
        if not self._blocks:
            return
        rows = [
            (CommonScalars(*row[:COMMON_SCALARS]), self._rule.scalars(*row[COMMON_SCALARS:]))
            for row in table.tolist()
        ]

        def work_on_share(first: int, end: int) -> None:
            with np.errstate(all="ignore"):  # Each thread has its own.
                for number in range(first, end):
                    work(number, rows[self._flags[self._blocks[number][0]].row])

        run_shares(work_on_share, self._shares)

    def _parts(self, operands: Columns, tensor: int, index: Any) -> tuple[list[Any], list[Any]]:
        """The states' scales, and a block of each of the other operands."""
        whole, flat = [column[tensor] for column in operands], isinstance(index, slice)
        for factor in (STATES, STATES + 1) if has_factors(self._rule, whole) else ():
            whole[factor] = np.broadcast_to(whole[factor], whole[WEIGHTS].shape)
        block = [
            a if a is None else _flat_part(a, index) if flat else a[index]
            for a in whole[: self._first_scales]
        ]
        return whole[self._first_scales :] or [None] * len(self._rule.states), block

    def _update(
        self,
        row: Hyperparameters,
        root: float,
        step_size: float,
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
        states = _as_floats(stored, scales, start, dtype)
        # The rule works in place, so under a mask it gets copies. A user's may even change g.
        w = weights.astype(dtype, copy=mask is not None)
        g = gradient.astype(dtype, copy=rule.source is not None)
        working = states if mask is None else [a if a is None else a.copy() for a in states]
        if average is not None and s.start_average:
            average[...] = w

        g = treated(g, s, root)
        if s.l2 != 0:
            g = g + s.l2 * w
        if s.shrink != 1 and rule.step_size is None:
            w *= s.shrink
        results = rule.function(scalars, w, g, *working)
        if rule.step_size is not None:
            results = w * s.shrink - step_size * results[0], *results[1:]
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
            # Factors are read-only, and the rule returns them as they are.
            if target is not None and result is not target and target.flags.writeable:
                np.copyto(target, result, "unsafe", True if mask is None else mask)
        for k, (codes, values) in enumerate(zip(stored, states, strict=True)):
            if codes is not values:
                pack(values, codes, scales[k], start, noise(1 + k))
        if average is not None:
            average += s.average_rate * (w - average)
            if mask is not None:
                np.copyto(average, weights, where=~mask)
