"""Softmax and the negative log-likelihood in one pass: shaders/cross-entropy.comp."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import HostArray, widened
from .._base.errors import Error
from .._base.slices import PART_ELEMENTS
from .elementwise import access, nibbles
from .loops import Axis, slices
from .op import Operand, absent, float_bits

if TYPE_CHECKING:
    from .plan import Plan


# Older lavapipes end an invocation's loops after 65,535 turns, and a row takes three loops.
_MOST_TURNS = 20_000


class CrossEntropy(NamedTuple):
    """From (logits, labels, factors, class weights): each row's gradient, its loss, or both.

    The gradient is a matrix, and comes first. Each of its rows is multiplied by its factor or, if
    the factors are None, by `scale`. The weights may be None too. All lie in one piece along their
    last axis. A row whose label is out of range gets zeros.
    """

    smoothing: float = 0.0
    scale: float = 1.0
    softcap: float = 0.0  # Above 0, a logit x becomes softcap · tanh(x / softcap).

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        given = *_by_rank(outputs, [x.layout.ndim for x in outputs]), *inputs
        operands = [absent(2) if x is None else x.over(x.layout.shape) for x in given]
        gradient, _, logits, *_, weights = operands
        rows, classes = inputs[0].layout.shape
        workgroup_per_row = classes > (4096 if plan.software else 32)
        size = max(128, plan.workgroup_size) if workgroup_per_row else plan.workgroup_size
        capacities = [plan.capacity(x, (rows, classes)) for x in (gradient, logits)]
        most = min(
            size * _MOST_TURNS,
            *capacities,
            plan.capacity(weights, (classes,) * len(weights.strides)),
        )
        if classes > most:
            raise Error(
                f"cross_entropy takes up to {most:,} classes on this device, not {classes:,}"
            )
        pitches = gradient.strides[0], logits.strides[0]
        axes = [Axis(rows, (pitches[0], 1, pitches[1], 1, 1, 0)), Axis(classes, (1, 0, 1, 0, 0, 1))]
        offsets, types = [x.offset for x in operands], nibbles(x.type.code for x in operands)
        for part in slices(plan, axes, operands, offsets, targets=(0, 1), cuttable=1):
            groups = part.shape[0] if workgroup_per_row else -(-part.shape[0] // size)
            stores = access(gradient.type, part.offsets[0], 1, pitches[0])
            constants = size, types, stores, workgroup_per_row, self.smoothing > 0, self.softcap > 0
            words = [*part.shape, *pitches, *part.offsets, *map(float_bits, self)]
            # An output that is absent is bound to the other, since both count as written.
            regions = [part.regions[0] or part.regions[1], *part.regions[1:]]
            traffic = 16 * prod(part.shape)
            plan.dispatch("cross-entropy", constants, regions, groups, words, traffic=traffic)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        by_row = *_by_rank(outputs, [x.ndim for x in outputs]), *inputs[:3]
        rows = max(1, PART_ELEMENTS // inputs[0].shape[1])
        with np.errstate(all="ignore"):
            for first in range(0, len(inputs[0]), rows):
                own = [x if x is None else x[first : first + rows] for x in by_row]
                self._on_rows(inputs[3], *own)

    def _on_rows(
        self, weights: Any, gradient: Any, losses: Any, logits: Any, labels: Any, factors: Any
    ) -> None:
        classes, smoothing = logits.shape[1], self.smoothing
        is_counted = (labels >= 0) & (labels < classes)
        end = len(np.trim_zeros(is_counted, "b"))  # Sorted labels have the ignored ones last.
        logits, labelled = widened(logits[:end]), (np.arange(end), (labels * is_counted)[:end])
        if self.softcap:
            logits = self.softcap * (squashed := np.tanh(logits / self.softcap))
        weights = np.ones(classes, np.float32) if weights is None else weights
        own, spread = (1 - smoothing) * weights[labelled[1]], smoothing / classes * weights
        mass, is_wide = own + spread.sum(), gradient is not None and gradient.itemsize == 4
        largest = logits.max(1, keepdims=True)
        margins = np.subtract(logits, largest, out=gradient[:end] if is_wide else None)
        expected = own * margins[labelled] + (margins @ spread if smoothing else 0)
        slopes = np.exp(margins, out=margins)
        totals = slopes.sum(1)
        if losses is not None:
            losses[:end] = mass * np.log(totals) - expected
            losses[~is_counted] = 0
        if gradient is not None:
            factors = np.full(end, self.scale, np.float32) if factors is None else factors[:end]
            slopes *= (factors * mass / totals)[:, None]
            slopes[labelled] -= factors * own
            if smoothing:
                slopes -= factors[:, None] * spread
            if self.softcap:
                slopes *= 1 - squashed * squashed
            if not is_wide:
                gradient[:end] = slopes
            gradient[~is_counted] = 0


def _by_rank(outputs: Sequence[Any], ranks: Sequence[int]) -> tuple[Any, Any]:
    """The gradient and the losses, either of which may be None."""
    return outputs[0] if ranks[0] == 2 else None, outputs[-1] if ranks[-1] == 1 else None
