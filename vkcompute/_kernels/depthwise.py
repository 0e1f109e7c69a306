"""Convolutions with one filter for each channel. Their products are too thin for matrix kernels."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from .._base.dtypes import FLOAT32
from .._base.tensor import Shape
from .elementwise import COPY, Elementwise
from .op import Operand
from .views import reshaped
from .windows import DEPTHWISE, Sweep, Windows

if TYPE_CHECKING:
    from .plan import Plan

_WINDOWS_IN_A_PART = 512  # of the sum for a tap's gradient


def is_depthwise(weight: Shape, groups: int) -> bool:
    return groups > 1 and weight[:2] == (groups, 1)


def _as_image(x: Operand) -> Operand:
    """A weight or a bias, as the one image that all others share."""
    return reshaped(x, (1, x.layout.shape[0], prod(x.layout.shape[1:]), 1))


def plan_forward(
    plan: Plan, windows: Windows, y: Operand, x: Operand, weight: Operand, bias: Operand | None
) -> None:
    Sweep(DEPTHWISE, windows).forward(plan, y, x, _as_image(weight), bias and _as_image(bias))


def plan_image_gradient(
    plan: Plan, windows: Windows, result: Operand, g: Operand, weight: Operand, total: Operand
) -> None:
    Sweep(DEPTHWISE, windows).backward(plan, result, g, _as_image(weight), total)


def plan_weight_gradient(
    plan: Plan, windows: Windows, result: Operand, g: Operand, x: Operand
) -> None:
    (images, channels), counts = g.layout.shape[:2], g.layout.shape[2:]
    parts = -(-prod(counts) // _WINDOWS_IN_A_PART)
    partials = plan.allocate((images, channels, windows.taps, parts), FLOAT32)
    sweep, operands = Sweep(DEPTHWISE, windows, tap_stride=parts), [partials, x, g]
    for part in sweep.parts(plan, operands):
        taps = prod(part.shape[:2]) * windows.taps
        grid = taps * parts, taps * -(-prod(counts) // 2)
        sweep.dispatch(plan, "depthwise-weight-gradient", operands, part, x.layout, counts, *grid)
    Elementwise(COPY).plan(plan, [_as_image(result)], [partials])
