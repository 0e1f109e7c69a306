"""Softmax and the negative log-likelihood in one pass: shaders/cross-entropy.comp."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import HostArray
from .._base.errors import Error
from .._base.slices import PART_ELEMENTS
from .loops import Axis, slices
from .op import Candidate, Operand

if TYPE_CHECKING:
    from .plan import Plan


# Older lavapipes end an invocation's loops after 65,535 turns, and a row takes three loops.
_MOST_TURNS = 20_000


def _plan(
    op: CrossEntropy, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> None:
    logits, gradient = inputs[0].layout, len(inputs) > 2
    operands = [x.over(x.layout.shape) for x in (*outputs, *inputs)]
    rows, classes = logits.shape
    workgroup_per_row = classes > (4096 if plan.software else 32)
    size = max(128, plan.workgroup_size) if workgroup_per_row else plan.workgroup_size
    most = min(
        size * _MOST_TURNS, *(plan.capacity(x, logits.shape) for x in operands[1 - gradient : 2])
    )
    if classes > most:
        raise Error(f"cross_entropy takes up to {most:,} classes on this device, not {classes:,}")
    axes = [
        Axis(rows, (classes if gradient else 1, classes, 1, 1)),
        Axis(classes, (gradient, 1, 0, 0)),
    ]
    axes = [Axis(length, strides[: len(operands)]) for length, strides in axes]
    for part in slices(plan, axes, operands, [x.offset for x in operands]):
        groups = part.shape[0] if workgroup_per_row else -(-part.shape[0] // size)
        constants = (size, gradient, workgroup_per_row, logits.type.code)
        words = [*part.shape, *part.offsets, 0][:6]
        traffic = 16 * prod(part.shape)
        plan.dispatch("cross-entropy", constants, part.regions, groups, words, traffic=traffic)


class CrossEntropy(NamedTuple):
    """From (logits, labels), each row's loss. From (logits, labels, factors), each row's gradient
    times its factor. All are contiguous. A row whose label is out of range gets zeros.
    """

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [Candidate(_plan)]

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        rows = max(1, PART_ELEMENTS // inputs[0].shape[1])
        with np.errstate(all="ignore"):
            for first in range(0, len(inputs[0]), rows):
                _on_rows(*(x[first : first + rows] for x in (*outputs, *inputs)))


def _on_rows(target: HostArray, logits: HostArray, labels: HostArray, factors: Any = None) -> None:
    logits = logits.astype(np.float32, copy=False)
    counts = (labels >= 0) & (labels < logits.shape[1])
    labelled = np.arange(len(labels)), np.where(counts, labels, 0)
    margins = logits - logits.max(1, keepdims=True)
    weights = np.exp(margins, out=None if factors is None else target)
    totals = weights.sum(1)
    if factors is None:
        target[...] = np.log(totals) - margins[labelled]
    else:
        target /= totals[:, None]
        target[labelled] -= 1
        target *= factors[:, None]
    target[~counts] = 0
