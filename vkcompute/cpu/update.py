"""The pass over memory around every elementwise rule; shaders/include/update.glsl is its twin."""

from collections.abc import Sequence

import numpy as np

from .._backend import Operands, Row, Rule, Treatment
from .._dtypes import HostArray, maths_dtype
from .blocks import blocks


class CpuUpdate:
    def __init__(self, rule: Rule, treatments: Sequence[Treatment]) -> None:
        self._rule = rule
        self._treatments = treatments

    def run(self, operands: Operands, rows: Sequence[Row]) -> None:
        tensors = zip(
            self._treatments, operands.weights, operands.gradients, *operands.states, strict=True
        )
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            for treatment, weights, gradient, *states in tensors:
                for index in blocks(weights.shape):
                    block_states = [None if state is None else state[index] for state in states]
                    self._update(rows[treatment.row], weights[index], gradient[index], block_states)
                    if treatment.clear_gradient:
                        gradient[index] = 0

    def _update(
        self, row: Row, weights: HostArray, gradient: HostArray, states: list[HostArray | None]
    ) -> None:
        around, scalars = row
        dtype = maths_dtype(weights.dtype)
        w, g = weights.astype(dtype, copy=False), gradient.astype(dtype, copy=False)
        if around.gradient_factor != 1:
            g = g * around.gradient_factor
        if around.l2 != 0:
            g = g + around.l2 * w
        if around.shrink != 1:
            w *= around.shrink
        results = self._rule.function(scalars, w, g, *states)
        for target, result in zip((weights, *states), results, strict=True):
            if target is not None and result is not target:
                target[...] = result
