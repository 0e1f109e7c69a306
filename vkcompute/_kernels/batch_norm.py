"""BatchNorm and its gradient, for inputs of shape (batch, channels, length)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, HostArray
from .loops import Axis, axes_of, slices
from .op import Operand, float_bits, in_float32
from .rows import as_floats, dispatch_rows, four_operands

if TYPE_CHECKING:
    from .plan import Plan

_MOMENTS, _FORWARD, _GRADIENT_SUMS, _GRADIENT = range(4)
_MOST_PARTS, _FEWEST_TURNS = 32, 8
_MOST_TURNS = 2**14  # Older lavapipes end an invocation's loops after 65,535.


def _plan_pass(
    op: BatchNorm, plan: Plan, mode: int, operands: Sequence[Any], per_channel: Sequence[Any]
) -> None:
    """The operands are a target, x, the weight, and the bias or gradient. Any but x may be None."""
    batch, channels, length = shape = operands[1].layout.shape
    order = (1, 0, 2) if length > 1 else (1, 2, 0)  # The shader takes four of the last at a time.
    fours = batch * -(-length // 4) if length > 1 else -(-batch // 4)
    team = min(plan.workgroup_size, 1 << (-(-fours // _FEWEST_TURNS) - 1).bit_length())
    most = _MOST_PARTS
    if plan.software and fours <= plan.workgroup_size * _MOST_TURNS:
        team, most = 1, plan.workgroup_size  # No barriers, and a workgroup reads on in one line.
    count = max(1, min(most, fours // (team * _FEWEST_TURNS)))
    parts = plan.allocate((channels, count, 4), FLOAT32, purpose="parts")
    statistics, *others = per_channel
    buffers = [x and plan.whole(x)[0] for x in (statistics, parts, *others)]
    strided = four_operands(shape, operands)
    axes = [axes_of(shape, strided)[i] for i in order]
    longest = [np.inf, max(1, count * team * _MOST_TURNS // -(-axes[2].length // 4))]
    longest.append(4 * count * team * _MOST_TURNS)
    for part in slices(plan, axes, strided, [x.offset for x in strided], longest, cuttable=3):
        dispatch_rows(
            plan,
            "batch-norm",
            [Axis(1, (0,) * 4), *axes],
            part._replace(
                corner=part.corner[1:],
                shape=(1, *part.shape),
                regions=[part.regions[0] or buffers[1], *part.regions[1:], *buffers],
            ),
            strided,
            (mode, count, op.training, bool(others)),
            epsilon=op.epsilon,
            geometry=(team, -(-part.shape[0] * count * team // plan.workgroup_size)),
            extra=(part.corner[0], float_bits(op.momentum)),
        )


class BatchNorm(NamedTuple):
    """From (x, weight or None, bias or None), the result and each channel's statistics.

    Those are its mean and one over its deviation. The weight and bias have the shape (channels, 1).
    The running mean and variance follow the outputs in training, if any, and else the inputs.
    """

    training: bool
    epsilon: float = 0.0
    momentum: float = 0.0

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        per_channel = *outputs[1:], *inputs[3:]
        if self.training:
            _plan_pass(self, plan, _MOMENTS, [None, inputs[0]], [None])
        _plan_pass(self, plan, _FORWARD, [outputs[0], *inputs[:3]], per_channel)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (y, statistics, *running), (x, weight, bias, *fixed) = outputs, as_floats(inputs)
        size = x.size // len(statistics)
        with np.errstate(all="ignore"):
            mean = x.mean((0, 2), np.float64).astype(np.float32) if self.training else fixed[0]
            np.subtract(x, mean[:, None], out=y)
            variance = _channel_dots(y, y) / size if self.training else fixed[1]
            for old, new in zip(running, (mean, variance * size / max(1, size - 1)), strict=False):
                old += self.momentum * (new - old)
            statistics[:, 0], statistics[:, 1] = mean, 1 / np.sqrt(variance + self.epsilon)
            y *= statistics[:, 1:] * (1 if weight is None else weight)
            if bias is not None:
                y += bias


def _channel_dots(a: HostArray, b: HostArray) -> Any:
    return np.einsum("nci,nci->nc", a, b).sum(0, np.float64).astype(np.float32)


class BatchNormGradient(NamedTuple):
    """From (x, weight or None, the result's gradient, statistics), those of x, bias and weight."""

    training: bool

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (x, weight, g, statistics), op = inputs, BatchNorm(self.training)
        _plan_pass(op, plan, _GRADIENT_SUMS, [None, x, None, g], [statistics])
        _plan_pass(op, plan, _GRADIENT, [outputs[0], x, weight, g], [statistics, *outputs[1:]])

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result, of_bias, of_weight), (x, weight, g, statistics) = outputs, as_floats(inputs)
        mean, factor, size = statistics[:, :1], statistics[:, 1:], x.size // len(statistics)
        with np.errstate(all="ignore"):
            np.subtract(x, mean, out=result)
            of_bias[...] = g.sum((0, 2), np.float64)
            of_weight[...] = _channel_dots(result, g) * factor[:, 0]
            if self.training:
                result *= of_weight[:, None] * factor / -size
                result += g
                result -= of_bias[:, None] / size
            scale = factor * (1 if weight is None else weight)
            np.multiply(result if self.training else g, scale, out=result)
