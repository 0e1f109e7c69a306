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
from .op import Operand, absent, float_bits

if TYPE_CHECKING:
    from .plan import Plan


# Older lavapipes end an invocation's loops after 65,535 turns, and a row takes three loops.
_MOST_TURNS = 20_000


class CrossEntropy(NamedTuple):
    """From (logits, labels, factors, class weights), each row's gradient times its factor.

    If the factors are None, it gives each row's loss. The weights may be None too. All are
    contiguous. A row whose label is out of range gets zeros.
    """

    smoothing: float = 0.0

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        logits, gradient = inputs[0].layout, inputs[2] is not None
        operands = [absent(1) if x is None else x.over(x.layout.shape) for x in (*outputs, *inputs)]
        rows, classes = logits.shape
        workgroup_per_row = classes > (4096 if plan.software else 32)
        size = max(128, plan.workgroup_size) if workgroup_per_row else plan.workgroup_size
        with_classes = [*operands[1 - gradient : 2], operands[4]]
        most = min(
            size * _MOST_TURNS,
            *(plan.capacity(x, logits.shape[-len(x.strides) :]) for x in with_classes),
        )
        if classes > most:
            raise Error(
                f"cross_entropy takes up to {most:,} classes on this device, not {classes:,}"
            )
        axes = [
            Axis(rows, (classes if gradient else 1, classes, 1, 1, 0)),
            Axis(classes, (gradient, 1, 0, 0, 1)),
        ]
        for part in slices(plan, axes, operands, [x.offset for x in operands], cuttable=1):
            groups = part.shape[0] if workgroup_per_row else -(-part.shape[0] // size)
            constants = (
                size,
                gradient,
                workgroup_per_row,
                logits.type.code,
                inputs[3] is not None,
                self.smoothing > 0,
            )
            words = [*part.shape, *part.offsets, float_bits(self.smoothing)]
            traffic = 16 * prod(part.shape)
            plan.dispatch("cross-entropy", constants, part.regions, groups, words, traffic=traffic)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        rows = max(1, PART_ELEMENTS // inputs[0].shape[1])
        with np.errstate(all="ignore"):
            for first in range(0, len(inputs[0]), rows):
                own = [x if x is None else x[first : first + rows] for x in (*outputs, *inputs[:3])]
                _on_rows(self.smoothing, inputs[3], *own)


def _on_rows(
    smoothing: float,
    weights: Any,
    target: HostArray,
    logits: HostArray,
    labels: HostArray,
    factors: Any,
) -> None:
    logits, classes = logits.astype(np.float32, copy=False), logits.shape[1]
    counts = (labels >= 0) & (labels < classes)
    labelled = np.arange(len(labels)), np.where(counts, labels, 0)
    weights = np.ones(classes, np.float32) if weights is None else weights
    own, spread = (1 - smoothing) * weights[labelled[1]], smoothing / classes * weights
    mass = own + spread.sum()
    margins = np.subtract(
        logits, logits.max(1, keepdims=True), out=None if factors is None else target
    )
    if factors is None:
        expected = own * margins[labelled] + (margins @ spread if smoothing else 0)
        target[...] = mass * np.log(np.exp(margins, out=margins).sum(1)) - expected
    else:
        target *= (factors * mass / np.exp(margins, out=target).sum(1))[:, None]
        target[labelled] -= factors * own
        if smoothing:
            target -= factors[:, None] * spread
    target[~counts] = 0
