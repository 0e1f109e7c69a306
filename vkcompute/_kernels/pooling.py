"""Pooling, on the shaders of windows.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import HostArray, widened
from .._base.tensor import Shape
from .op import Operand, in_float32
from .windows import ADAPTIVE, AVERAGE, MAX, Sweep, Windows

if TYPE_CHECKING:
    from .plan import Plan


class MaxPool(NamedTuple):
    """From images, the largest tap of each window, and as int32 which tap that was."""

    windows: Windows

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        Sweep(MAX, self.windows).forward(plan, outputs[0], inputs[0], None, None, outputs[1])

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (y, winners), x = outputs, widened(inputs[0])
        y[...], winners[...] = -np.inf, -1
        for tap, pixels, own in self.windows.overlaps(x.shape, y.shape):
            wins = (x[pixels] > y[own]) | np.isnan(x[pixels]) | (winners[own] < 0)
            np.maximum(y[own], x[pixels], out=y[own])
            np.maximum(winners[own], wins * np.int32(tap + 1) - 1, out=winners[own])


class MaxPoolGradient(NamedTuple):
    """From the result's gradient and the taps that were the largest, that of the images."""

    windows: Windows

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        Sweep(MAX, self.windows).backward(plan, *outputs, *inputs)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (g, winners) = outputs, inputs
        result[...] = 0
        with np.errstate(all="ignore"):
            for tap, pixels, own in self.windows.overlaps(result.shape, g.shape):
                result[pixels] += np.where(winners[own] == tap, g[own], np.float32(0))


class AveragePool(NamedTuple):
    """From images, each window's average. With `gradient`, from its gradient that of the images.

    A `divisor` of 0 stands for the number of taps in the image, or also in the padding.
    """

    windows: Windows
    counts_padding: bool
    divisor: float
    gradient: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        sweep = Sweep(AVERAGE, self.windows, 0, self.counts_padding, self.divisor)
        (sweep.backward if self.gradient else sweep.forward)(plan, *outputs, *inputs)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), given = outputs, widened(inputs[0])
        shapes = (result.shape, given.shape) if self.gradient else (given.shape, result.shape)
        divisor = self.divisor or np.outer(*(self._lengths(*shapes, i) for i in (-2, -1)))
        result[...] = 0
        with np.errstate(all="ignore"):
            given = given / divisor if self.gradient else given
            for _, pixels, own in self.windows.overlaps(*shapes):
                target, source = (pixels, own) if self.gradient else (own, pixels)
                result[target] += given[source]
            if not self.gradient:
                result /= divisor

    def _lengths(self, size: Shape, counts: Shape, axis: int) -> Any:
        kernel, stride, padding, _ = (field[axis] for field in self.windows)
        starts = np.arange(counts[axis]) * stride - padding
        margin = padding if self.counts_padding else 0
        ends = np.minimum(starts + kernel, size[axis] + margin)
        return (ends - np.maximum(starts, -margin)).astype(np.float32)


def longest_overlap(length: int, other: int) -> int:
    """Where one line is cut into `length` parts and into `other`, the most that one of the latter
    can touch."""
    return min(length, -(-length // other) + 1)


class AdaptiveAveragePool(NamedTuple):
    """As `AveragePool`, with windows that divide the image as evenly as they can."""

    gradient: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        kernel = map(longest_overlap, inputs[0].layout.shape[2:], outputs[0].layout.shape[2:])
        sweep = Sweep(ADAPTIVE, Windows(tuple(kernel)))
        (sweep.backward if self.gradient else sweep.forward)(plan, *outputs, *inputs)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        values = widened(inputs[0])
        for axis in (2, 3):
            values = self._along(values.swapaxes(0, axis), outputs[0].shape[axis]).swapaxes(0, axis)
        outputs[0][...] = values

    def _along(self, given: HostArray, length: int) -> HostArray:
        result = np.zeros((length, *given.shape[1:]), np.float32)
        size, count = (length, len(given)) if self.gradient else (len(given), length)
        with np.errstate(all="ignore"):
            for window in range(count):
                pixels = slice(window * size // count, -(-(window + 1) * size // count))
                if self.gradient:
                    result[pixels] += given[window] / (pixels.stop - pixels.start)
                else:
                    result[window] = given[pixels].mean(0, np.float64)
        return result
