"""An update on the CPU: the norms, and then the compiled loops or NumPy for each tensor."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import cast

import numpy as np

from .._backend import GRADIENTS, Guards, Leader, NormReader, Operands, Row, Rule, Treatment
from .._dtypes import HostArray, maths_dtype
from .._numerics.norms import combined, tensor_norm
from .blockwise import Blockwise
from .compiled import Compiled

_TORCH_EPSILON = 1e-6


def _roots_of_clip(root_limits: HostArray, norms: HostArray | float, epsilon: float) -> HostArray:
    """The square roots of the factors that clip to norms. The factors could underflow."""
    roots = np.where(np.isfinite(norms), np.sqrt(norms + epsilon), inf)
    return np.where(roots > root_limits, root_limits / roots, 1.0)


class CpuUpdate:
    def __init__(
        self,
        rule: Rule | None,
        operands: Operands,
        treatments: Sequence[Treatment],
        guards: Guards,
        leader: Leader | None,
    ) -> None:
        self._treatments = treatments
        self._guards = guards
        self._leader = leader
        self._compiled = Compiled(rule, operands, treatments, guards.need_norms and not leader)
        self._blockwise = rule and Blockwise(rule, operands, treatments, self._compiled.rest)
        self._row_of_tensor = np.array([treatment.row for treatment in treatments])
        self._measured: tuple[HostArray, float]
        self._unclipped = np.ones(len(treatments))

    def run(self, operands: Operands, rows: Sequence[Row]) -> NormReader | None:
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            table = np.array([around + scalars for around, scalars in rows], np.float32)
            self._compiled.bind(operands)
            if not self._guards.need_norms:
                self._update_all(operands, rows, table, self._unclipped)
                return None
            self._measured = norms, total = self._norms(operands, rows, table)
            if self._guards.skip_nonfinite and not isfinite(total):
                for gradient, treatment in zip(operands[GRADIENTS], self._treatments, strict=True):
                    if treatment.clear_gradient:
                        gradient[...] = 0
            else:
                limits = np.array([(s.root_max_norm, s.root_max_tensor_norm) for s, _ in rows])
                overall, own = limits[self._row_of_tensor].T
                epsilon = 0.0 if self._guards.bare_norms else _TORCH_EPSILON
                roots = np.minimum(
                    _roots_of_clip(overall, total, epsilon), _roots_of_clip(own, norms, epsilon)
                )
                self._update_all(operands, rows, table, roots)
            return lambda: total

    def _norms(
        self, operands: Operands, rows: Sequence[Row], table: HostArray
    ) -> tuple[HostArray, float]:
        """Each tensor's, and that of them all."""
        if self._leader is not None:
            norms, total = cast(CpuUpdate, self._leader.update)._measured
            return norms[self._leader.first :][: len(self._treatments)], total
        norms = np.zeros(len(self._treatments))
        self._compiled.measure(table, norms)
        for tensor in self._compiled.rest:
            gradient, mask, weights, *_ = (column[tensor] for column in operands)
            factor = rows[self._treatments[tensor].row][0].gradient_factor
            norms[tensor] = tensor_norm(gradient, mask, factor, maths_dtype(weights.dtype))
        return norms, combined(norms.tolist())

    def _update_all(
        self, operands: Operands, rows: Sequence[Row], table: HostArray, roots: HostArray
    ) -> None:
        if self._blockwise is not None:
            self._compiled.update(table, roots)
            self._blockwise.update(operands, rows, roots)
