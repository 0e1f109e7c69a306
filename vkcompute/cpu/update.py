"""The pass over memory around every elementwise rule; shaders/include/update.glsl is its twin.

This is its NumPy form, for the tensors that the compiled loops do not take.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, isfinite

import numpy as np

from .._backend import GRADIENTS, Guards, Memory, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import HostArray, maths_dtype
from .blocks import BLOCK_ELEMENTS, blocks
from .compiled import Compiled
from .norms import combined, tensor_norm
from .threads import run_shares, shares

_TORCH_EPSILON = 1e-6
_MOST_NUMPY_THREADS = 4


def _roots_of_clip(root_limits: HostArray, norms: HostArray | float) -> HostArray:
    """The square roots of the factors that clip to norms. The factors could underflow."""
    roots = np.where(np.isfinite(norms), np.sqrt(norms + _TORCH_EPSILON), inf)
    return np.where(roots > root_limits, root_limits / roots, 1.0)


class CpuUpdate:
    def __init__(
        self, rule: Rule, operands: Operands, treatments: Sequence[Treatment], guards: Guards
    ) -> None:
        self._rule = rule
        self._treatments = treatments
        self._guards = guards
        self._compiled = Compiled(rule, operands, treatments, guards)
        rest = [(tensor, operands[GRADIENTS][tensor]) for tensor in self._compiled.rest]
        self._blocks = [(tensor, i) for tensor, array in rest for i in blocks(array.shape)]
        sizes = [operands[GRADIENTS][tensor][index].size for tensor, index in self._blocks]
        # Threads gain only on blocks that NumPy works on long enough with the GIL released.
        threads = _MOST_NUMPY_THREADS if sum(sizes) > len(sizes) * BLOCK_ELEMENTS // 4 else 1
        self._shares = shares(sizes, threads)
        self._row_of_tensor = np.array([treatment.row for treatment in treatments])
        self._unclipped = np.ones(len(treatments))

    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            table = np.array([around + scalars for around, scalars in rows], np.float32)
            self._compiled.bind(operands)
            if not self._guards.need_norms:
                self._update_all(operands, rows, table, self._unclipped)
                return None
            norms = self._norms(operands, rows, table)
            total = combined(norms.tolist())
            if self._guards.skip_nonfinite and not isfinite(total):
                for gradient, treatment in zip(operands[GRADIENTS], self._treatments, strict=True):
                    if treatment.clear_gradient:
                        gradient[...] = 0
            else:
                limits = np.array([(s.root_max_norm, s.root_max_tensor_norm) for s, _ in rows])
                overall, own = limits[self._row_of_tensor].T
                roots = np.minimum(_roots_of_clip(overall, total), _roots_of_clip(own, norms))
                self._update_all(operands, rows, table, roots)
            return lambda: total

    def _norms(self, operands: Operands, rows: Sequence[Row], table: HostArray) -> HostArray:
        norms = np.zeros(len(self._treatments))
        self._compiled.measure(table, norms)
        for tensor in self._compiled.rest:
            gradient, mask, weights, *_ = (column[tensor] for column in operands)
            factor = rows[self._treatments[tensor].row][0].gradient_factor
            norms[tensor] = tensor_norm(gradient, mask, factor, maths_dtype(weights.dtype))
        return norms

    def _update_all(
        self, operands: Operands, rows: Sequence[Row], table: HostArray, roots: HostArray
    ) -> None:
        self._compiled.update(table, roots)
        if self._blocks:
            run_shares(partial(self._update_blocks, operands, rows, roots), self._shares)

    def _update_blocks(
        self, operands: Operands, rows: Sequence[Row], roots: HostArray, first: int, end: int
    ) -> None:
        with np.errstate(all="ignore"):  # Each thread has its own.
            for tensor, index in self._blocks[first:end]:
                row, clear_gradient = self._treatments[tensor]
                memories = (column[tensor] for column in operands)
                block: list[Memory] = [a if a is None else a[index] for a in memories]
                self._update(rows[row], float(roots[tensor]), *block)
                if clear_gradient:
                    block[GRADIENTS][...] = 0

    def _update(
        self,
        row: Row,
        root: float,
        gradient: HostArray,
        mask: HostArray | None,
        weights: HostArray,
        average: HostArray | None,
        *states: Memory,
    ) -> None:
        s, scalars = row
        dtype = maths_dtype(weights.dtype)
        # The rule works in place, so under a mask it gets copies.
        w, g = weights.astype(dtype, copy=mask is not None), gradient.astype(dtype, copy=False)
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
        results = self._rule.function(scalars, w, g, *working)

        for target, result in zip((weights, *states), results, strict=True):
            if target is not None and result is not target:
                np.copyto(target, result, "unsafe", True if mask is None else mask)
        if average is not None:
            average += s.average_rate * (results[0] - average)
            if mask is not None:
                np.copyto(average, weights, where=~mask)
