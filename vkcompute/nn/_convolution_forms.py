"""Convolutions that are built from that of images: over volumes, and transposed."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .._array.array import Array, backend_of
from .._array.autograd import record
from .._array.indexing import slice_of, take
from .._array.joining import pad
from .._array.modes import mode
from .._array.operands import activation_type, computed, filled, float_type
from .._base.tensor import Shape
from .._kernels.convolution import Convolve, ImageGradient, WeightGradient
from .._kernels.depthwise import is_depthwise
from .._kernels.windows import Windows
from . import _convolution
from ._images import packed, per_axis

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
    """The gradient that a convolution would pass to its input, with x as that of its result."""
    inputs, outputs, *kernel = weight.shape
    axes = len(kernel)
    if x.ndim - axes not in (1, 2) or x.shape[-axes - 1] != inputs or inputs % groups:
        raise ValueError(f"a weight of shape {weight.shape} does not fit an input of {x.shape}")
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    padding, extra = (per_axis("padding", own, axes, least=0) for own in (padding, output_padding))
    lengths = [(n - 1) * step + 1 for n, step in zip(x.shape[-axes:], stride, strict=True)]
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
    if axes == 3:  # a convolution with the mirrored kernel, with zeros between the elements of x
        spread = filled(backend_of(x), (*x.shape[:-axes], *lengths), 0.0)
        spread[(..., *[slice(None, None, step) for step in stride])] = x
        spread = _padded(spread, [(n, n + more) for n, more in zip(margins, extra, strict=True)])
        grouped = flip(weight, [2, 3, 4]).reshape(groups, inputs // groups, outputs, *kernel)
        mirrored = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel)
        return convolution(spread, mirrored, bias, 1, 0, dilation, groups)
    size = tuple((np.array(lengths) + margins - padding + extra).tolist())
    if min(size) < 1:
        raise ValueError(f"an input of shape {x.shape} would give a result of size {size}")
    line = (1,) * (2 - axes)  # A line is an image with one row.
    windows = Windows((*line, *kernel), line + stride, (0, *padding)[-2:], line + dilation)
    batch = x.shape[: -axes - 1]
    images = x.reshape(prod(batch), inputs, *line, *x.shape[-axes:])
    filters = weight.reshape(inputs, outputs, *windows.kernel)
    y = _spread(images, filters, windows, groups, line + size)
    y = y if bias is None else y + bias[:, None, None].astype(y.dtype)
    return y.reshape(*batch, groups * outputs, *size)


def _spread(x: Array, weight: Array, windows: Windows, groups: int, size: Shape) -> Array:
    settings = windows, groups, None if is_depthwise(weight.shape, groups) else mode.autocast
    shapes, type_ = (x.shape, weight.shape), activation_type(x)

    def to_x(g: Array, filters: Array) -> Array:
        return computed(Convolve(*settings), shapes[0], packed(g), filters, None, type_=type_)

    def to_weight(g: Array, images: Array) -> Array:
        if not g.size:
            return filled(backend_of(g), shapes[1], 0.0)
        return computed(WeightGradient(*settings), shapes[1], images, packed(g))

    images, filters, shape = packed(x), packed(weight), (len(x), groups * weight.shape[1], *size)
    narrow = float_type(is_product=True)
    y = computed(ImageGradient(*settings), shape, images, filters, None, type_=narrow)
    return record(y, (x, to_x, filters), (weight, to_weight, images))
