"""Convolutions along one or two axes, with their derivatives."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import numpy as np

from .._array.array import Array, Parameter, backend_of
from .._array.autograd import Fused, record, unchanged
from .._array.modes import mode
from .._array.operands import (
    activation_type,
    arrays,
    as_row_major,
    computed,
    filled,
    float_type,
    is_integer,
)
from .._base.checks import choice, count, flag
from .._base.tensor import Shape
from .._kernels.convolution import Convolve, ImageGradient, WeightGradient
from .._kernels.depthwise import is_depthwise
from .._kernels.windows import MOST_TAPS, Windows
from ._images import packed, per_axis, window_counts
from ._layers import on_cpu, with_parameter
from ._module import Module
from ._random import generator

# NumPy's name for each of torch's, and how much less than the axis's length it can add.
_PADDING_MODES = {"reflect": ("reflect", 1), "replicate": ("edge", None), "circular": ("wrap", 0)}


def padding_per_side(
    padding: Any, kernel: Shape, stride: Shape, dilation: Shape
) -> tuple[Shape, Shape]:
    """The padding before each axis, and after it."""
    if not isinstance(padding, str):
        return (own := per_axis("padding", padding, len(kernel), least=0)), own
    is_same = choice("padding", padding, ("same", "valid")) == "same"
    if is_same and max(stride) > 1:
        raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
    totals = [d * (k - 1) if is_same else 0 for k, d in zip(kernel, dilation, strict=True)]
    return tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)


def _check_shapes(x: Array, weight: Array, bias: Array | None, groups: int) -> None:
    axes = weight.ndim - 2
    if axes not in (1, 2) or not weight.size:
        raise ValueError(
            "a convolution's weight must have 3 or 4 axes, none of them empty, not the shape "
            f"{weight.shape}"
        )
    outputs, channels = weight.shape[0], weight.shape[1] * groups
    if outputs % groups:
        raise ValueError(f"{outputs} output channels cannot be divided into {groups} groups")
    if x.ndim - axes not in (1, 2) or x.shape[-axes - 1] != channels or 0 in x.shape[-axes:]:
        wanted = f"([batch,] {channels}, {'length' if axes == 1 else 'height, width'})"
        raise ValueError(f"this convolution needs an input of shape {wanted}, not {x.shape}")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"the bias has shape {bias.shape}, for {outputs} output channels")
    if prod(weight.shape[2:]) > MOST_TAPS:
        raise ValueError(f"a kernel may have {MOST_TAPS} elements, not {weight.shape[2:]}")
    if is_integer(x) and is_integer(weight):
        raise TypeError("a convolution is in float32; convert an integer operand with astype")


def convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    """As torch's conv1d or conv2d, by the number of the weight's axes. The bias may be None."""
    if bias is None:
        x, weight = arrays(x, weight)
    else:
        x, weight, bias = arrays(x, weight, bias)
    groups = count("groups", groups, least=1)
    _check_shapes(x, weight, bias, groups)
    kernel, axes = weight.shape[2:], weight.ndim - 2
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    before, after = padding_per_side(padding, kernel, stride, dilation)

    def pair(own: Shape, first: int = 1) -> Shape:
        """A line is an image with one row."""
        return (first, *own)[-2:]

    windows = Windows(pair(kernel), pair(stride), pair(before, 0), pair(dilation))
    batch, size = x.shape[: -axes - 1], pair(x.shape[-axes:])
    counts = window_counts(size, windows, pair(after, 0))
    images = x.reshape(prod(batch), x.shape[-axes - 1], *size)
    filters = weight.reshape(*weight.shape[:2], *windows.kernel)
    y = _convolve(images, filters, bias, windows, groups, counts)
    return y.reshape(*batch, weight.shape[0], *counts[-axes:])


def _convolve(
    x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int, counts: Shape
) -> Array:
    # A depthwise convolution has no matrix product that would gain from rounding.
    settings = windows, groups, None if is_depthwise(weight.shape, groups) else mode.autocast
    shapes, type_ = (x.shape, weight.shape), activation_type(x)

    def to_x(g: Array, filters: Array) -> Fused:
        def plus(total: Array | None = None) -> Array:
            given = packed(g), filters, None if total is None else as_row_major(total, type_)
            return computed(ImageGradient(*settings), shapes[0], *given, type_=type_)

        return Fused(plus)

    def to_weight(g: Array, images: Array) -> Array:
        if not g.size:
            return filled(backend_of(g), shapes[1], 0.0)
        return computed(WeightGradient(*settings), shapes[1], packed(g), images)

    images, filters, shape = packed(x), packed(weight), (len(x), len(weight), *counts)
    given = images, filters, None if bias is None else packed(bias)
    y = computed(Convolve(*settings), shape, *given, type_=float_type(is_product=True))
    terms = [] if bias is None else [(bias.reshape(-1, 1, 1), unchanged)]
    return record(y, (x, to_x, filters), (weight, to_weight, images), *terms)


class _Convolution(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        self.in_channels = count("in_channels", in_channels, least=1)
        self.out_channels = count("out_channels", out_channels, least=1)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.dilation = per_axis("dilation", dilation, self._axes)
        before, _ = padding_per_side(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else before
        self.padding_mode = choice("padding_mode", padding_mode, ("zeros", *_PADDING_MODES))
        self.groups = count("groups", groups, least=1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"in_channels and out_channels must be multiples of groups, which is {groups}, "
                f"not {in_channels} and {out_channels}"
            )
        shape = self.out_channels, self.in_channels // self.groups, *self.kernel_size
        bound = 1 / sqrt(prod(shape[1:]))
        self.weight = Parameter(on_cpu(generator().uniform(-bound, bound, shape)))
        self.bias = None
        if flag("bias", bias):
            self.bias = Parameter(on_cpu(generator().uniform(-bound, bound, shape[0])))

    def forward(self, x: Any) -> Array:
        x, weight = with_parameter(x, self.weight)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            _check_shapes(x, weight, None, self.groups)
            x, padding = self._padded(x), 0
        return convolution(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _padded(self, x: Array) -> Array:
        name, less = _PADDING_MODES[self.padding_mode]
        margins = padding_per_side(self.padding, self.kernel_size, self.stride, self.dilation)
        for axis, before, after in zip(range(x.ndim - self._axes, x.ndim), *margins, strict=True):
            if less is not None and after > x.shape[axis] - less:
                raise ValueError(
                    f"an axis of {x.shape[axis]} is too short for {self.padding_mode} padding of "
                    f"{after}"
                )
            if after:
                positions = np.pad(np.arange(x.shape[axis]), (before, after), name)  # type: ignore[call-overload]
                x = x[(*[slice(None)] * axis, positions)]
        return x

    def _arguments(self) -> str:
        ones, zeros = (1,) * self._axes, (0,) * self._axes
        defaults = dict(stride=ones, padding=zeros, dilation=ones, groups=1, padding_mode="zeros")
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}"
            + "".join(f", {name}={getattr(self, name)!r}" for name in changed)
            + (", bias=False" if self.bias is None else "")
        )


class Conv1d(_Convolution):
    """Slides learnt filters along an input of shape ([batch,] in_channels, length)."""

    _axes = 1


class Conv2d(_Convolution):
    """Slides learnt filters over an input of shape ([batch,] in_channels, height, width)."""

    _axes = 2
