"""Convolutions that are built from that of images: over volumes, and transposed."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .._array.array import Array, backend_of
from .._array.indexing import slice_of, take
from .._array.joining import pad
from .._array.operands import filled
from . import _convolution
from ._images import per_axis

Sizes = Sequence[int] | int


def _padded(x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """Before and after each of the last axes. A negative width cuts."""
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + [*pairs]
    x = pad(x, np.maximum(pairs, 0).reshape(-1, 2))
    return slice_of(x, [slice(max(0, -a), b if b < 0 else None) for a, b in pairs])


def flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims if x.ndim else ():
        x = take(x, np.arange(x.shape[dim])[::-1], dim)
    return x


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Over one to three axes. The slices of a volume that a kernel spans become channels."""
    if weight.ndim < 5:
        return _convolution.convolution(x, weight, bias, stride, padding, dilation, groups)
    stride, dilation = per_axis("stride", stride, 3), per_axis("dilation", dilation, 3)
    sides = _convolution.padding_per_side(padding, weight.shape[2:], stride, dilation)
    x, taps = _padded(x, [*zip(*sides, strict=True)]), np.arange(weight.shape[2]) * dilation[0]
    starts = np.arange(0, x.shape[-3] - taps[-1], stride[0])
    slices = take(x, starts[:, None] + taps, -3).swapaxes(-4, -5)
    images = slices.reshape(prod(slices.shape[:-4]), x.shape[-4] * len(taps), *x.shape[-2:])
    filters = weight.reshape(len(weight), -1, *weight.shape[3:])
    y = convolution(images, filters, bias, stride[1:], 0, dilation[1:], groups)
    return y.reshape(*slices.shape[:-4], *y.shape[1:]).swapaxes(-3, -4)


def transposed_convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """A convolution with the mirrored kernel, over the input with zeros between its elements."""
    inputs, outputs, *kernel = weight.shape
    axes = len(kernel)
    stride, padding, extra, dilation = (
        per_axis("a size", own, axes, least=0)
        for own in (stride, padding, output_padding, dilation)
    )
    lengths = [(n - 1) * step + 1 for n, step in zip(x.shape[-axes:], stride, strict=True)]
    spread = filled(backend_of(x), (*x.shape[:-axes], *lengths), 0.0)
    spread[(..., *[slice(None, None, step) for step in stride])] = x
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
    spread = _padded(spread, [(n, n + more) for n, more in zip(margins, extra, strict=True)])
    grouped = flip(weight, range(2, 2 + axes)).reshape(groups, inputs // groups, outputs, *kernel)
    mirrored = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel)
    return convolution(spread, mirrored, bias, 1, 0, dilation, groups)
