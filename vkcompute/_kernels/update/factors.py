"""Adafactor's factors, for any number of tensors: shaders/adafactor-factors.comp."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._base.dtypes import FLOAT32, HostArray
from ..._base.slices import blocks
from ..._base.tensor import Shape, Tensor
from ..._base.threads import run_shares, shares
from ..op import Operand, SingleUse
from .numpy_loops import treated
from .ops import in_columns, is_skipped, roots_of_clips
from .rule import COMMON_SCALARS, Clipping, Columns, CommonScalars, TensorFlags, as_matrices

if TYPE_CHECKING:
    from ..plan import Plan

_PARTS, _BLEND, _SHARES = range(3)
_MOST_PARTS = 1024
_TALLEST = 2**17  # One workgroup goes through the rows of a matrix.


class AdafactorScalars(NamedTuple):
    lr: float
    rate: float  # 1 − β₂
    epsilon1: float
    epsilon2: float
    d: float


def _part_counts(shape: Shape) -> tuple[int, int]:
    """How many partial sums the rows have in all, and how many bands give the columns' sums."""
    count, height, width = as_matrices(shape)
    of_a_row, bands = min(-(-width // 128), _MOST_PARTS), min(-(-height // 64), _MOST_PARTS)
    return count * height * of_a_row, count * bands


def fits_the_kernel(shape: Shape, largest_binding: int) -> bool:
    """Whether its partial sums fit in one binding. Then so do its factors."""
    (count, height, width), (of_rows, bands) = as_matrices(shape), _part_counts(shape)
    size = count * height * width
    stretches = -(-4 * size // largest_binding)
    fits = 8 * stretches * (of_rows + bands * width) <= largest_binding
    return fits and height <= _TALLEST and size < 2**31


class UpdateFactors(SingleUse):
    """Moves the factors, and gives each row's over the mean of its matrix: its share.

    The columns are the gradients, masks, shares, row factors and column factors.
    """

    def __init__(
        self, flags: Sequence[TensorFlags], clipping: Clipping, tensors: Sequence[int]
    ) -> None:
        self.data = self._flags, self._clipping, self._tensors = flags, clipping, tensors

    def operands(
        self, table: Tensor, norms: Tensor | None, columns: Columns
    ) -> tuple[list[Any], list[Any]]:
        """Its outputs and its inputs."""
        return [*chain(*columns[2:])], [table, norms, *chain(*columns[:2])]

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        from .tables import Stretches, Variant, Words, any_mask_of, cut_at_blocks

        columns, size = in_columns([*inputs[2:], *outputs], len(self._flags)), plan.workgroup_size
        bound, any_mask = [inputs[0], inputs[1] or inputs[0]], any_mask_of(columns)
        stages = [
            Stretches(plan, "adafactor-factors", None, bound, 1, own)
            for own in (columns[0], (), ())
        ]
        common = Variant(size, skip_nonfinite=self._clipping.skip_nonfinite)
        summing = common._replace(has_mask=any_mask is not None, **self._clipping._asdict())
        for own, tensor, gradient, mask, *factors in zip(
            self._flags, self._tensors, *columns, strict=True
        ):
            shape, cuts = gradient.layout.shape, [*cut_at_blocks(plan.gpu, [gradient, mask])]
            (count, height, width), (of_rows, bands) = as_matrices(shape), _part_counts(shape)
            parts = plan.allocate((len(cuts), of_rows + bands * width, 2), FLOAT32)
            words = Words(
                parts.layout.size, own.row, 1 + tensor, 0, 0, len(cuts), count, height, width
            )
            # A stage is given just what it uses, so that the others' blocks do not divide it.
            variant = summing._replace(gradient_format=gradient.layout.type.code)
            groups = -(-(of_rows + bands * -(-width // 4)) // size)
            for number, (start, length) in enumerate(cuts):
                stretch = words._replace(elements=length, start=start, partial=number)
                operands = [gradient, mask, *[parts] * 4]
                stages[_PARTS].add(variant, stretch, operands, any_mask, range(2, 6), groups)
            for stage, groups in (_BLEND, -(-count * (height + width) // size)), (_SHARES, count):
                variant = common._replace(stage=stage)
                stages[stage].add(variant, words, [*[parts] * 3, *factors], groups=groups)
        for stretches in stages:
            stretches.finish()

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (table, norms), rows = inputs[:2], np.array([own.row for own in self._flags])
        if is_skipped(self._clipping, norms):
            return
        tensors = [*zip(*in_columns([*inputs[2:], *outputs], len(rows)), strict=True)]
        with np.errstate(all="ignore"):
            roots = roots_of_clips(self._clipping, table, norms, rows, 1 + np.array(self._tensors))

        def update(first: int, end: int) -> None:
            with np.errstate(all="ignore"):
                for i in range(first, end):
                    _update(table[rows[i]].tolist(), float(roots[i]), *tensors[i])

        run_shares(update, shares([own[0].size for own in tensors]))


def _update(
    row: list[float],
    root: float,
    gradient: HostArray,
    mask: HostArray | None,
    row_shares: HostArray,
    *factors: HostArray,
) -> None:
    common, s = CommonScalars(*row[:COMMON_SCALARS]), AdafactorScalars(*row[COMMON_SCALARS:])
    by_row, by_column = sums = [np.zeros(factor.shape) for factor in factors]
    for block in blocks(gradient.shape):
        index: Any = [slice(i, i + 1) if isinstance(i, int) else i for i in block]
        *stack, down, across = index + [slice(None)] * (gradient.ndim - len(index))
        g = treated(gradient[tuple(index)].astype(np.float32, copy=False), common, root)
        g = g if mask is None else np.where(mask[tuple(index)], g, 0)
        by_row[(*stack, down, 0)] += np.einsum("...ij,...ij->...i", g, g)
        by_column[(*stack, 0, across)] += np.einsum("...ij,...ij->...j", g, g)
    counts: list[Any] = [
        gradient.shape[axis] if mask is None else mask.sum(axis, keepdims=True) for axis in (-1, -2)
    ]
    for factor, total, count in zip(factors, sums, counts, strict=True):
        factor += s.rate * (total / np.maximum(count, 1) - factor)
    trained = gradient.shape[-2] if mask is None else (counts[0] > 0).sum(-2, keepdims=True)
    mean = factors[0].sum(-2, np.float64, keepdims=True) / np.maximum(trained, 1)
    row_shares[...] = factors[0] / np.maximum(mean, s.epsilon1)
