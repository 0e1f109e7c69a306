"""torch's layers and losses, with its arguments, on the kernels of `nn`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ... import nn, ops
from ..._array.array import Array
from ..._array.autograd import record, wants_gradient
from ..._array.operands import is_integer
from ..._array.sparse import take_sparsely
from ..._base.errors import Error
from ..._base.tensor import broadcast_shape
from ...nn._normalizing import normalized
from .._tensors import plainly
from .elementwise import times

REDUCTIONS = ("none", "mean", "sum")


def matmul(a: Array, other: Array) -> Array:
    if min(a.ndim, other.ndim) > 1 and a.shape[-1] == other.shape[-2] == 1:
        return a * other  # Such as rotary angles, which autocast must not round.
    return ops.matmul(a, other)


def addmm(bias: Array, mat1: Array, mat2: Array, beta: float = 1, alpha: float = 1) -> Array:
    alpha = 1 if is_integer(mat1) else alpha  # The product then refuses integers.
    return ops.matmul(times(mat1, alpha), mat2, times(bias, beta) if beta else None)


def embedding(weight: Array, indices: Array, padding: int = -1, scales: bool = False) -> Array:
    """Its gradient is sparse at first, so that a tied weight needs no second dense one."""
    if scales:
        raise Error("vkcompute has no embedding with scale_grad_by_freq")
    rows = take_sparsely(weight, indices)
    if padding < 0 or not wants_gradient(rows):
        return rows
    edge = rows, lambda g, indices: ops.where(indices[..., None] == padding, 0.0, g), indices
    return record(rows.detach(), edge)


def softmax(function: Any, x: Array, dim: int) -> Array:
    return function(x, dim) if x.size and x.ndim else function(x.reshape(1))[0] if x.size else x


def _last_axes(x: Array, shape: Sequence[int]) -> int:
    if x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"a norm over the shape {[*shape]} got an input of shape {x.shape}")
    return len(shape)


def layer_norm(
    x: Array, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Array:
    return normalized(x, _last_axes(x, shape), weight, bias, eps, centres=True)


def rms_norm(x: Array, shape: Any, weight: Any = None, eps: float | None = None) -> Array:
    eps = 2.0**-23 if eps is None else eps
    return normalized(x, _last_axes(x, shape), weight, None, eps, centres=False)


@lru_cache(64)
@plainly
def _terms(length: int, size: Any, scale: Any, **options: Any) -> list[Any]:
    """The positions and weights from which torch interpolates along one axis.

    It interpolates combs whose teeth are too far apart for any result to depend on two.
    """
    period = 4 * (1 + int(length / (size or length * scale)) * options["antialias"]) + 1
    steps, phases = torch.arange(length), torch.arange(period)[:, None]
    combs = torch.stack([(steps % period == phases) * n for n in (1.0, 1.0 * (steps // period))])
    sizes = size and (1, size), scale and (1.0, scale)
    weights, teeth = torch.nn.functional.interpolate(combs[:, :, None], *sizes, **options)[:, :, 0]
    at = ((teeth / weights).nan_to_num().round().long() * period + phases).clamp(0, length - 1)
    used = weights.abs().topk(int(weights.count_nonzero(0).max()), 0).indices
    return [*zip(at.gather(0, used).numpy(), weights.gather(0, used).numpy(), strict=True)]


def upsample(mode: str, antialias: bool, x: Array, *args: Any, **kwargs: Any) -> Array:
    size, *corners, scales = *args, *kwargs.values()
    if isinstance(scales, float):
        raise Error("vkcompute interpolates to a size or by scales, as interpolate does, not both")
    options = dict(mode=mode, align_corners=corners[0] if corners else None, antialias=antialias)
    for axis in range(2, x.ndim):
        terms, sizes = [], (size and size[axis - 2], scales and scales[axis - 2])
        for at, weights in _terms(x.shape[axis], *sizes, **options):
            term, factors = ops.take(x, at, axis), weights.reshape(-1, *[1] * (x.ndim - axis - 1))
            terms.append(term if (weights == 1).all() else term * factors)
        x = sum(terms[1:], terms[0])
    return x


def _classes_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1) if x.ndim > 2 else x


def cross_entropy(logits: Array, target: Array, weight: Any, *settings: Any) -> Any:
    logits, (reduction, ignored, smoothing) = _classes_last(logits), settings
    if is_integer(target):
        options = dict(weight=weight, ignore_index=ignored, label_smoothing=smoothing)
        labels = target if logits.ndim > 1 else target.reshape(())
        return nn.cross_entropy(logits, labels, reduction=REDUCTIONS[reduction], **options)
    shares = _classes_last(target) * (1 - smoothing) + smoothing / logits.shape[-1]
    losses = -(nn.log_softmax(logits) * (shares if weight is None else shares * weight)).sum(-1)
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


def binary_cross_entropy_with_logits(x: Array, y: Array, weight: Any, *settings: Any) -> Array:
    options: Any = dict(pos_weight=settings[0], reduction=REDUCTIONS[settings[1]])
    return nn.binary_cross_entropy_with_logits(x, y, weight, **options)


def attention(q: Array, k: Array, v: Array, enable_gqa: bool = False, **options: Any) -> Array:
    if not q.ndim == k.ndim == v.ndim:
        batch = broadcast_shape(*(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (ops.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    return nn.scaled_dot_product_attention(q, k, v, enable_gqa=enable_gqa, **options)
