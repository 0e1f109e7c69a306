"""torch's layers and losses, with its arguments, on the kernels of `nn`."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from ... import nn, ops
from ..._array.array import Array, backend_of
from ..._array.autograd import record, wants_gradient
from ..._array.modes import no_grad
from ..._array.operands import converted, filled, is_integer
from ..._array.sparse import take_sparsely
from ..._base.tensor import broadcast_shape
from ...nn import _channel_norms, _convolution, _pooling
from ...nn._images import per_axis
from ...nn._normalizing import normalized
from ...nn._random import dropout_factors, dropout_key
from .elementwise import times
from .indexing import constant_pad, flip
from .reductions import argmax, with_position

Sizes = Sequence[int]
_REDUCTIONS = ("none", "mean", "sum")


def linear(x: Array, weight: Array, bias: Array | None = None, residual: Any = None) -> Array:
    return ops.matmul(x, weight.T, bias, residual=residual)


def matmul(a: Array, b: Array) -> Array:
    if min(a.ndim, b.ndim) > 1 and a.shape[-1] == 1:
        return a * b  # Such as rotary angles, which autocast must not round.
    return ops.matmul(a, b)


def addmm(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return ops.matmul(times(a, alpha), b, times(bias, beta) if beta else None)


def embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    rows = (take_sparsely if sparse else ops.take)(weight, indices)
    if padding_idx < 0 or not wants_gradient(rows):
        return rows

    def skipping_padding(g: Array, indices: Array) -> Array:
        return ops.where(indices[..., None] == padding_idx, 0.0, g)

    return record(rows.detach(), (rows, skipping_padding, indices))


def safe_softmax(x: Array, dim: int, *_: object) -> Array:
    """A row of nothing but −inf gives zeros."""
    is_hidden = (x != -inf).sum(dim, keepdims=True) == 0
    return ops.where(is_hidden, 0.0, nn.softmax(ops.where(is_hidden, 0.0, x), dim)) if x.size else x


def dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    factors = dropout_factors(x, p if train is not False else 0, dropout_key(backend_of(x), None))
    return x * factors, factors


def layer_norm(
    x: Array, shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: object
) -> Array:
    return normalized(x, len(shape), weight, bias, eps, centres=True)


def rms_norm(x: Array, shape: Sizes, weight: Any = None, eps: float | None = None) -> Array:
    return normalized(x, len(shape), weight, None, 2.0**-23 if eps is None else eps, centres=False)


def group_norm(
    x: Array, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: object
) -> Array:
    return _channel_norms.group_norm(x, groups, weight, bias, eps)


def batch_norm_in_place(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> tuple[Any, ...]:
    """The settings are `training`, `momentum` and `eps`."""
    y = _channel_norms.batch_norm(x, mean, variance, weight, bias, *settings)
    return y, None, None, mean, variance


def batch_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    return batch_norm_in_place(x, weight, bias, converted(mean), converted(variance), *settings)


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Array:
    return _convolution.convolution(x, weight, bias, stride, padding, dilation, groups)


def transposed_convolution(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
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
    pad = [n for i in reversed(range(axes)) for n in (margins[i], margins[i] + extra[i])]
    grouped = flip(weight, range(2, 2 + axes)).reshape(groups, inputs // groups, outputs, *kernel)
    mirrored = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *kernel)
    return convolution(constant_pad(spread, pad), mirrored, bias, (1,), (0,), dilation, groups)


def max_pool2d(
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Array:
    return _pooling.max_pool(x, kernel, stride or kernel, padding, dilation, ceil_mode)


def max_pool1d(x: Array, *settings: Any) -> Array:
    """As an image of one row. The settings are those of `max_pool2d`."""
    sizes: list[Any] = [own and (n, *own) for n, own in zip((1, 1, 0, 1), settings, strict=False)]
    return max_pool2d(x[..., None, :], *sizes, *settings[4:]).squeeze(-2)


def _largest_in_bins(x: Array, bins: int) -> tuple[Array, Array]:
    """Along the last axis, with their positions."""
    length = x.shape[-1]
    starts = np.arange(bins) * length // bins
    ends = -(-np.arange(1, bins + 1) * length // bins)
    windows = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
    largest, offsets = with_position(argmax)(ops.take(x, windows, -1), -1)
    return largest, offsets + starts.astype(np.int32)


def adaptive_max_pool2d(x: Array, sizes: Sizes) -> tuple[Array, Array]:
    of_rows, columns = _largest_in_bins(x, sizes[1])
    largest, rows = (
        z.swapaxes(-1, -2) for z in _largest_in_bins(of_rows.swapaxes(-1, -2), sizes[0])
    )
    return largest, rows * x.shape[-1] + ops.take_along_axis(columns, rows, -2)


def avg_pool2d(
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    options = ceil_mode, count_include_pad, divisor_override
    return _pooling.average_pool(x, kernel, stride or kernel, padding, *options)


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


def _classes_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1) if x.ndim > 2 else x


def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    logits = _classes_last(logits)
    if is_integer(target):
        return nn.cross_entropy(
            logits,
            target if logits.ndim > 1 else target.reshape(()),
            weight=weight,
            ignore_index=ignore_index,
            reduction=_REDUCTIONS[reduction],
            label_smoothing=label_smoothing,
        )
    shares = _classes_last(target) * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
    shares = shares if weight is None else shares * weight
    return _reduced(-(nn.log_softmax(logits) * shares).sum(-1), reduction)


def binary_cross_entropy_with_logits(
    logits: Array, target: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Array:
    return nn.binary_cross_entropy_with_logits(
        logits, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


def binary_cross_entropy(x: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    """With torch's limits, which keep it and its gradient finite at 0 and 1."""
    with no_grad():
        at_1, at_0 = (-ops.maximum(ops.log(z), -100.0) for z in (x, 1 - x))
        slope = (x - target) / ops.maximum(x * (1 - x), 1e-12)
    losses = at_0 + target * (at_1 - at_0)
    losses = record(losses.detach(), (losses, lambda g: g), (x, lambda g, slope: g * slope, slope))
    return _reduced(losses if weight is None else losses * weight, reduction)


def mse_loss(x: Array, target: Array, reduction: int = 1) -> Array:
    return nn.mse_loss(x, target, reduction=_REDUCTIONS[reduction])


def attention(q: Array, k: Array, v: Array, *args: Any, **options: Any) -> Array:
    """torch has checked the heads, so `enable_gqa` can stay on."""
    if not q.ndim == k.ndim == v.ndim:
        batch = broadcast_shape(*(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (ops.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    return nn.scaled_dot_product_attention(q, k, v, *args, **options | {"enable_gqa": True})
