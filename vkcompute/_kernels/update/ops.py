"""The three operations of a step: two that measure the gradients' norms, and the update itself.

Each is made for given columns, and serves any others with the same layouts. A norm, and a partial
sum, is a row of four numbers, as in shaders/include/norm.glsl and squares.glsl. Their Vulkan
side, tables.py, is imported on first use.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import inf, isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._base.dtypes import HostArray, maths_dtype
from ..._base.tensor import Tensor
from ..op import Operand, SingleUse
from .compiled import Compiled
from .norms import combined, tensor_norm
from .numpy_loops import Blockwise
from .rule import (
    AVERAGES,
    COMMON_SCALARS,
    GRADIENTS,
    MASKS,
    WEIGHTS,
    Clipping,
    Columns,
    CommonScalars,
    Rule,
    TensorFlags,
)

if TYPE_CHECKING:
    from ..plan import Plan


NORM_WIDTH = 4
_TORCH_EPSILON = 1e-6


def norm_from(row: Sequence[float]) -> float:
    """NaN or infinite if any gradient is."""
    value, unit, largest, _ = row
    return value * unit if isfinite(largest) else largest


def _columns(flat: Sequence[Any], count: int) -> list[Sequence[Any]]:
    return [flat[start : start + count] for start in range(0, len(flat), count)]


def _is_on_cpu(columns: Columns) -> bool:
    return isinstance(columns[GRADIENTS][0], np.ndarray)


class SumSquares(SingleUse):
    """Partial sums of the gradients' squares. `counts` says how many each tensor has."""

    def __init__(self, backend: Any, flags: Sequence[TensorFlags], columns: Columns) -> None:
        self.data = self._flags = flags
        if _is_on_cpu(columns):
            self.counts = [1] * len(flags)
            self._dtypes = [maths_dtype(weights.dtype) for weights in columns[WEIGHTS]]
            self._compiled = Compiled(None, columns[:AVERAGES], flags)
        else:
            from .tables import partial_counts

            self.counts = partial_counts(backend, columns)
        self.shape = max(1, sum(self.counts)), NORM_WIDTH

    def operands(
        self, table: Tensor, partials: Tensor, columns: Columns
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        return [partials], [table, *columns[GRADIENTS], *columns[MASKS]]

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import plan_sum_squares

        columns = _columns(inputs[1:], len(self._flags))
        plan_sum_squares(plan, self._flags, inputs[0], outputs[0], columns)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        """Here a tensor has one partial sum, which is its norm."""
        table, columns = inputs[0], _columns(inputs[1:], len(self._flags))
        with np.errstate(all="ignore"):
            norms = self._compiled.norms(columns, table.astype(np.float32))
            for i in self._compiled.rest:
                factor = float(table[self._flags[i].row, 0])
                norms[i] = tensor_norm(
                    columns[GRADIENTS][i], columns[MASKS][i], factor, self._dtypes[i]
                )
        outputs[0][:, 0] = norms


class FinishNorms(SingleUse):
    """From partial sums, the norm of all the gradients and, if that is clipped, of each."""

    def __init__(self, counts: Sequence[int], clipping: Clipping) -> None:
        """`counts` has the number of each tensor's partial sums."""
        self.data = self._counts, self._clipping = counts, clipping
        self.shape = 1 + len(counts) * clipping.clip_tensor_norm, NORM_WIDTH

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import plan_finish_norms

        plan_finish_norms(plan, self._counts, self._clipping, inputs[0], outputs[0])

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        each = inputs[0][:, 0]
        norms = np.append(combined(each.tolist()), each[: self.shape[0] - 1])
        epsilon = 0.0 if self._clipping.bare_norms else _TORCH_EPSILON
        with np.errstate(all="ignore"):
            roots = np.where(np.isfinite(norms), np.sqrt(norms + epsilon), inf)
        outputs[0][...] = 0, 1, 0, 0
        outputs[0][:, 0], outputs[0][:, 3] = norms, roots


class ApplyRule(SingleUse):
    """The update. `tensors` says which of the measured tensors each of its own is."""

    data: tuple[Rule, Sequence[TensorFlags], Clipping, Sequence[int]]

    def __init__(
        self,
        rule: Rule,
        flags: Sequence[TensorFlags],
        clipping: Clipping,
        tensors: Sequence[int],
        columns: Columns,
    ) -> None:
        self.data = rule, flags, clipping, tensors
        self._rule, self._flags, self._clipping, self._tensors = self.data
        self._clears = any(own.clear_gradient for own in flags)
        # Compiling comes first, so that nothing fails once a step has begun.
        if _is_on_cpu(columns):
            self._compiled = Compiled(rule, columns, flags)
            self._blockwise = Blockwise(rule, columns, flags, self._compiled.rest)
            self._rows = np.array([own.row for own in flags])
            self._norm_slots = 1 + np.array(tensors)
            self._unclipped = np.ones(len(flags))

    def operands(
        self, table: Tensor, norms: Tensor | None, columns: Columns
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        outputs = [*chain(*columns[WEIGHTS:], *[columns[GRADIENTS]] * self._clears)]
        return outputs, [table, norms, *columns[GRADIENTS], *columns[MASKS]]

    def _columns(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Columns:
        columns = _columns([*inputs[2:], *outputs], len(self._flags))
        return columns[: len(columns) - self._clears]

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import plan_update

        columns = self._columns(outputs, inputs)
        plan_update(plan, *self.data, *inputs[:2], columns=columns)

    def on_cpu(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.apply(self._columns(outputs, inputs), *inputs[:2])

    def apply(self, columns: Columns, table: HostArray, norms: Any) -> None:
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            if self._clipping.skip_nonfinite and not isfinite(norms[0, 0]):
                for gradient, own in zip(columns[GRADIENTS], self._flags, strict=True):
                    if own.clear_gradient:
                        gradient[...] = 0
                return
            roots = self._unclipped if norms is None else self._roots_of_clips(table, norms[:, 3])
            self._compiled.update(columns, table.astype(np.float32), roots)
            self._blockwise.update(columns, table, roots)

    def _roots_of_clips(self, table: HostArray, root_norms: HostArray) -> HostArray:
        """The square roots of the factors that clip to norms. The factors could underflow."""
        limits, roots = CommonScalars(*table[self._rows, :COMMON_SCALARS].T), self._unclipped
        if self._clipping.clip_norm:
            roots = np.fmin(roots, limits.root_max_norm / root_norms[0])
        if self._clipping.clip_tensor_norm:
            roots = np.fmin(roots, limits.root_max_tensor_norm / root_norms[self._norm_slots])
        return roots
