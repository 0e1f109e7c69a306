"""The operations of a step: two that measure the gradients' norms, and the update itself.

Before the update of a whole-tensor rule, one more measures its tensors.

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

from ..._base.dtypes import FLOAT32, HostArray, maths_dtype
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


def in_columns(flat: Sequence[Any], count: int) -> list[Sequence[Any]]:
    return [flat[start : start + count] for start in range(0, len(flat), count)]


def is_on_cpu(columns: Columns) -> bool:
    return isinstance(columns[GRADIENTS][0], np.ndarray)


class SumSquares(SingleUse):
    """Partial sums of the gradients' squares. `counts` says how many each tensor has."""

    def __init__(self, backend: Any, flags: Sequence[TensorFlags], columns: Columns) -> None:
        self.data = self._flags = flags
        if is_on_cpu(columns):
            self.counts = [1] * len(flags)
            self._dtypes = [maths_dtype(weights.dtype) for weights in columns[WEIGHTS]]
            self._compiled = Compiled(None, columns[:AVERAGES], flags)
        else:
            from .tables import partial_counts

            self.counts = partial_counts(backend, columns[:WEIGHTS])
        self.shape = max(1, sum(self.counts)), NORM_WIDTH

    def operands(
        self, table: Tensor, partials: Tensor, columns: Columns
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        return [partials], [table, *columns[GRADIENTS], *columns[MASKS]]

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import plan_sum_squares

        columns = in_columns(inputs[1:], len(self._flags))
        plan_sum_squares(plan, self._flags, inputs[0], outputs[0], columns)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        """Here a tensor has one partial sum, which is its norm."""
        table, columns = inputs[0], in_columns(inputs[1:], len(self._flags))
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
        rows = 1 + len(counts) if clipping.clip_tensor_norm else 1
        self.shape = rows, NORM_WIDTH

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


def roots_of_clips(
    clipping: Clipping, table: HostArray, norms: Any, rows: HostArray, slots: HostArray
) -> HostArray:
    """The square roots of the factors that clip to norms. The factors could underflow."""
    roots = np.ones(len(rows))
    if norms is not None:
        limits = CommonScalars(*table[rows, :COMMON_SCALARS].T)
        if clipping.clip_norm:
            roots = np.fmin(roots, limits.root_max_norm / norms[0, 3])
        if clipping.clip_tensor_norm:
            roots = np.fmin(roots, limits.root_max_tensor_norm / norms[slots, 3])
    return roots


def is_skipped(clipping: Clipping, norms: Any) -> bool:
    return clipping.skip_nonfinite and not isfinite(norms[0, 0])


class _RunRule(SingleUse):
    """`tensors` says which of the tensors that have norms each of its own is."""

    data: tuple[Rule, Sequence[TensorFlags], Clipping, Sequence[int]]
    _measures = False

    def __init__(
        self,
        rule: Rule,
        flags: Sequence[TensorFlags],
        clipping: Clipping,
        tensors: Sequence[int],
        columns: Columns,
    ) -> None:
        self.data = rule, flags, clipping, tensors
        self._rule, self._flags, self._clipping, _ = self.data
        self._clears = any(own.clear_gradient for own in flags)
        # Compiling comes first, so that nothing fails once a step has begun.
        if is_on_cpu(columns):
            self._compiled = Compiled(rule, columns, flags, self._measures)
            self._blockwise = Blockwise(rule, columns, flags, self._compiled.rest)
            self._rows = np.array([own.row for own in flags])
            self._norm_slots = 1 + np.array(tensors)

    def _roots(self, table: HostArray, norms: Any) -> HostArray:
        return roots_of_clips(self._clipping, table, norms, self._rows, self._norm_slots)


class MeasureRule(_RunRule):
    """For each tensor, the sums of w², of u² and of 1, over what is not frozen."""

    _measures = True

    def operands(
        self, table: Tensor, norms: Tensor | None, columns: Columns, measures: Tensor
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        return [measures], [table, norms, *chain(*columns)]

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import partial_counts, plan_finish_norms, plan_update

        columns = in_columns(inputs[2:], len(self._flags))
        counts = partial_counts(plan.gpu, columns)
        partials = plan.allocate((max(1, sum(counts)), NORM_WIDTH), FLOAT32)
        plan_update(plan, *self.data, [*inputs[:2], partials], columns, measures=True)
        plan_finish_norms(plan, counts, None, partials, outputs[0])

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (table, norms), columns = inputs[:2], in_columns(inputs[2:], len(self._flags))
        with np.errstate(all="ignore"):
            if not is_skipped(self._clipping, norms):
                roots = self._roots(table, norms)
                outputs[0][:, :3] = self._compiled.measure(columns, table.astype(np.float32), roots)
                outputs[0][:, :3] += self._blockwise.measure(columns, table, roots)


class ApplyRule(_RunRule):
    """The update."""

    def operands(
        self, table: Tensor, norms: Tensor | None, columns: Columns, measures: Tensor | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        outputs = [*chain(*columns[WEIGHTS:], columns[GRADIENTS] if self._clears else ())]
        return outputs, [table, norms, measures, *columns[GRADIENTS], *columns[MASKS]]

    def _columns(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Columns:
        columns = in_columns([*inputs[3:], *outputs], len(self._flags))
        return columns[:-1] if self._clears else columns

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import plan_update

        plan_update(plan, *self.data, inputs[:3], self._columns(outputs, inputs))

    def on_cpu(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.apply(self._columns(outputs, inputs), *inputs[:3])

    def apply(self, columns: Columns, table: HostArray, norms: Any, measures: Any = None) -> None:
        # A warning that the program has turned into an error would leave half a step.
        with np.errstate(all="ignore"):
            if is_skipped(self._clipping, norms):
                for gradient, own in zip(columns[GRADIENTS], self._flags, strict=True):
                    if own.clear_gradient:
                        gradient[...] = 0
                return
            roots = self._roots(table, norms)
            step_sizes = roots if measures is None else self._step_sizes(table, measures)
            self._compiled.update(columns, table.astype(np.float32), roots, step_sizes)
            self._blockwise.update(columns, table, roots, step_sizes)

    def _step_sizes(self, table: HostArray, measures: HostArray) -> HostArray:
        rule = self._rule
        assert rule.step_size is not None
        scalars = [rule.scalars(*row) for row in table[:, COMMON_SCALARS:].tolist()]
        sizes = np.sqrt(measures[:, :2] / np.maximum(measures[:, 2:3], 1)).tolist()
        pairs = zip(self._flags, sizes, strict=True)
        return np.array([rule.step_size(scalars[own.row], *pair) for own, pair in pairs])
