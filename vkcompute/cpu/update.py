"""The pass over memory around every elementwise rule; shaders/include/update.glsl is its twin."""

from collections.abc import Sequence
from math import inf, isfinite, sqrt

import numpy as np

from .._backend import Guards, Memory, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import HostArray, maths_dtype
from .blocks import blocks
from .norms import combined, tensor_norm

_TORCH_EPSILON = 1e-6


def _root_of_clip(root_limit: float, norm: float) -> float:
    """The square root of the factor that clips to a norm. The factor itself could underflow."""
    root = sqrt(norm + _TORCH_EPSILON) if isfinite(norm) else inf
    return root_limit / root if root > root_limit else 1.0


class CpuUpdate:
    def __init__(self, rule: Rule, treatments: Sequence[Treatment], guards: Guards) -> None:
        self._rule = rule
        self._treatments = treatments
        self._guards = guards

    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            return self._run(list(zip(*operands, strict=True)), rows)

    def _run(self, tensors: list[tuple[Memory, ...]], rows: Sequence[Row]) -> NormReader | None:
        own_rows = [rows[treatment.row] for treatment in self._treatments]
        norms = [0.0] * len(tensors)
        if self._guards.need_norms:
            norms = [
                tensor_norm(gradient, mask, around.gradient_factor, maths_dtype(weights.dtype))
                for (gradient, mask, weights, *_), (around, _) in zip(
                    tensors, own_rows, strict=True
                )
            ]
        total = combined(norms)
        skip = self._guards.skip_nonfinite and not isfinite(total)
        for tensor, row, norm, treatment in zip(
            tensors, own_rows, norms, self._treatments, strict=True
        ):
            root = min(
                _root_of_clip(row[0].root_max_norm, total),
                _root_of_clip(row[0].root_max_tensor_norm, norm),
            )
            gradient = tensor[0]
            for index in blocks(gradient.shape):
                if not skip:
                    block: list[Memory] = [a if a is None else a[index] for a in tensor]
                    self._update(row, root, *block)
                if treatment.clear_gradient:
                    gradient[index] = 0
        return (lambda: total) if self._guards.need_norms else None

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
