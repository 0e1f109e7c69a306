"""The functions and operations of torch's that run here. Others are decomposed into these."""

import operator
from functools import partial
from math import inf, log, pi
from typing import Any

from ... import nn, ops
from ..._array import advanced_indexing, arithmetic, functions, special
from ..._array.array import backend_of
from ..._array.compute import compute_on
from ..._array.functions import ATAN2, EXPM1, LOG1P
from ..._array.operands import apply
from ...nn import _convolution_forms, _pooling_forms
from ...nn._channel_norms import batch_norm, group_norm
from ...nn._losses import SOFTPLUS
from ...nn._random import integers, normal, uniform
from . import axes, elementwise, layers

expm1, log1p = partial(apply, EXPM1), partial(apply, LOG1P)
floor_divide = partial(elementwise.div, rounding_mode="floor")


def _by_name(rows: dict[str, Any]) -> dict[str, Any]:
    """A row may have several names, and braces in one stand for 1, 2 and 3 axes."""
    named = {name: function for names, function in rows.items() for name in names.split()}
    return {name.format(n): function for name, function in named.items() for n in (1, 2, 3)}


def _of(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_POOLING: dict[str, Any] = {
    "max_pool{}d": _pooling_forms.max_pool,
    "max_pool{}d_with_indices": _pooling_forms.max_pool_with_indices,
    "adaptive_max_pool{}d": _pooling_forms.adaptive_max_pool,
    "avg_pool{}d": _pooling_forms.average_pool,
    "adaptive_avg_pool{}d": _pooling_forms.adaptive_average_pool,
}
_LAYERS = {
    **_of(nn, "gelu silu"),
    **_of(layers, "matmul addmm embedding layer_norm rms_norm binary_cross_entropy_with_logits"),
    **{name.format(n): partial(pool, n) for name, pool in _POOLING.items() for n in (1, 2, 3)},
    "linear": lambda x, weight, bias=None: ops.matmul(x, weight.T, bias),
    "_grouped_mm grouped_mm_fallback": lambda a, b, offs, **_: ops.grouped_matmul(a, b, offs),
    "scaled_dot_product_attention": layers.attention,
    "dropout": lambda x, p, train: nn.Dropout(p)(x),
    "group_norm": lambda x, n, w=None, b=None, eps=1e-5, *_: group_norm(x, n, w, b, eps),
    "batch_norm": lambda x, w, b, mean, var, *rest: batch_norm(x, mean, var, w, b, *rest[:3]),
    "conv{}d": _convolution_forms.convolution,
    "conv_transpose{}d": _convolution_forms.transposed_convolution,
    "upsample_nearest{}d": partial(layers.upsample, "nearest", False),
    "_upsample_nearest_exact{}d": partial(layers.upsample, "nearest-exact", False),
    "upsample_linear1d upsample_trilinear3d": partial(layers.upsample, "bilinear", False),
    "upsample_bilinear2d": partial(layers.upsample, "bilinear", False),
    "upsample_bicubic2d": partial(layers.upsample, "bicubic", False),
    "_upsample_bilinear2d_aa": partial(layers.upsample, "bilinear", True),
    "_upsample_bicubic2d_aa": partial(layers.upsample, "bicubic", True),
    "softmax": partial(layers.softmax, nn.softmax),
    "log_softmax": partial(layers.softmax, nn.log_softmax),
    "cross_entropy_loss": layers.cross_entropy,
    "mse_loss": lambda x, y, reduction=1: nn.mse_loss(x, y, reduction=layers.REDUCTIONS[reduction]),
}
_FACTORIES = {  # They take a backend first.
    "full": elementwise.full,
    "randint": lambda backend, *args: integers(backend, *(0, *args)[-3:]),
    "rand": uniform,
    "randn": normal,
    "zeros empty empty_strided": lambda backend, size, *_: elementwise.full(backend, size),
    "arange": lambda backend, *args: compute_on(backend).arange(*args),
    "randperm": lambda backend, n: ops.argsort(uniform(backend, (n,))),
}
_OPERATIONS = {
    "mm bmm mv dot": layers.matmul,
    "addmm baddbmm": layers.addmm,
    # Activations
    **_of(nn, "relu sigmoid silu"),
    "threshold_backward": partial(apply, functions.THRESHOLD_GRADIENT),
    "softshrink_backward hardshrink_backward": lambda g, x, size: ops.where(abs(x) <= size, 0.0, g),
    "sigmoid_backward": partial(apply, functions.SIGMOID_GRADIENT),
    "tanh_backward": partial(apply, functions.TANH_GRADIENT),
    "softplus": lambda x, k=1, most=20: ops.where(x * k > most, x, apply(SOFTPLUS, x * k) / k),
    # Arithmetic
    **_of(operator, "neg abs"),
    **_of(ops, "sqrt rsqrt exp log sin cos tanh erf maximum minimum"),
    **_of(elementwise, "add sub mul div pow floor round"),
    **_of(special, "asinh erfc lgamma digamma polygamma"),
    "ceil": lambda x: -elementwise.floor(-x),
    "trunc": lambda x: elementwise.floor(abs(x)) * elementwise.sign(x),
    "expm1": expm1,
    "log1p": log1p,
    "floor_divide": floor_divide,
    "remainder": partial(elementwise.remainder, "floor"),
    "fmod": partial(elementwise.remainder, "trunc"),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: ops.log(x) / log(2),
    "log10": lambda x: ops.log(x) / log(10),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "atan atan2": lambda y, x=1.0: apply(ATAN2, y, x),
    "asin": lambda x: apply(ATAN2, x, ops.sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda x: apply(ATAN2, ops.sqrt((1.0 - x) * (1.0 + x)), x),
    "angle": lambda x: ops.where(x != x, x, pi * (x < 0)),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "acosh": lambda x: special.asinh(ops.sqrt(x - 1.0) * ops.sqrt(x + 1.0)),
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "special_erfcx": special.erfcx,
    "hypot": lambda a, b: ops.sqrt(a**2 + b**2),
    "sign sgn": elementwise.sign,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "fmax": lambda a, b: ops.where((a > b) | (b != b), a, b),
    "fmin": lambda a, b: ops.where((a < b) | (b != b), a, b),
    "clamp": ops.clip,
    # Comparisons and logic
    **_of(operator, "eq ne lt le gt ge"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == inf,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": lambda a, b: (a | b) - (a & b),
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": partial(elementwise.shift, elementwise.mul),
    "bitwise_right_shift __rshift__": partial(elementwise.shift, floor_divide),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "logical_not": lambda x: x == 0,
    "where": ops.where,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "_assert_async": elementwise.check,
    # Reductions
    **_of(axes, "sum mean prod amax amin argmax argmin var sort topk cumsum cumprod"),
    "max": partial(axes.extreme, axes.amax, axes.argmax),
    "min": partial(axes.extreme, axes.amin, axes.argmin),
    "cummax": partial(axes.running, arithmetic.MAXIMUM),
    "cummin": partial(axes.running, arithmetic.MINIMUM),
    # Shapes and indices
    **_of(axes, "cat gather searchsorted"),
    "clone _to_copy": lambda x: x,
    "copy fill": lambda x, values, *_: elementwise.full_like(x, values),
    "flip": _convolution_forms.flip,
    "index _unsafe_index": advanced_indexing.index,
    "index_put _unsafe_index_put": advanced_indexing.index_put,
    "index_select": lambda x, dim, index: ops.take(x, index, dim),
    "scatter": partial(axes.scatter_along, False),
    "scatter_add": partial(axes.scatter_along, True),
    # Random numbers
    "uniform": lambda x, low=0, high=1: low + (high - low) * uniform(backend_of(x), x.shape),
    "bernoulli": lambda x, p=None: uniform(backend_of(x), x.shape) < (x if p is None else p),
}

# By the names of torch's built-in functions. These bring our own derivatives.
LAYERS = _by_name(_LAYERS)
# By the names in `torch.ops.aten`. Arguments about types, devices and layouts never reach these.
FACTORIES = _by_name(_FACTORIES)
TABLE = FACTORIES | _by_name(_OPERATIONS)
