"""The operations of torch's that run here. torch decomposes others into these where it can.

A name stands for the overloads in `torch.ops.aten` whose arguments the function takes. Those that
concern only types, devices and memory layouts never reach it. One with an argument `backend` makes
an array from nothing.
"""

import operator
from collections.abc import Callable
from functools import partial
from math import inf, log
from typing import Any

import torch
from torch.fx import Node

from ... import nn, ops
from ..._array import shapes
from ..._array.compute import compute_on
from ...nn._pooling import adaptive_average_pool
from . import elementwise as each
from . import indexing, layers, reductions
from .hazards import READS_VALUES
from .indexing import on_scalars

_LAYERS: dict[str, Callable[..., Any]] = {
    "linear": layers.linear,
    "matmul mm bmm": layers.matmul,
    "addmm baddbmm": layers.addmm,
    "embedding": layers.embedding,
    "scaled_dot_product_attention": layers.attention,
    "native_dropout": layers.dropout,
    "layer_norm": layers.layer_norm,
    "rms_norm": layers.rms_norm,
    "group_norm": layers.group_norm,
    "_native_batch_norm_legit_functional": layers.batch_norm,
    "_native_batch_norm_legit_no_training": lambda *args: layers.batch_norm_in_place(
        *args[:5], False, *args[5:]
    ),
    "_native_batch_norm_legit.no_stats": lambda *args: layers.batch_norm_in_place(
        *args[:3], None, None, *args[3:]
    ),
    "conv1d conv1d.padding conv2d conv2d.padding": layers.convolution,
    "conv_transpose1d conv_transpose2d.input": layers.transposed_convolution,
    "max_pool1d": layers.max_pool1d,
    "max_pool2d": layers.max_pool2d,
    "adaptive_max_pool2d": layers.adaptive_max_pool2d,
    "avg_pool2d": layers.avg_pool2d,
    "adaptive_avg_pool2d _adaptive_avg_pool2d": adaptive_average_pool,
    "upsample_nearest2d.vec": lambda x, size, by: indexing.upsample("nearest", x, size, None, by),
    "upsample_bilinear2d.vec": partial(indexing.upsample, "bilinear"),
    "upsample_bicubic2d.vec": partial(indexing.upsample, "bicubic"),
    "_softmax": on_scalars(lambda x, dim, _: nn.softmax(x, dim) if x.size else x),
    "_safe_softmax": on_scalars(layers.safe_softmax),
    "_log_softmax": on_scalars(lambda x, dim, _: nn.log_softmax(x, dim) if x.size else x),
    "cross_entropy_loss": layers.cross_entropy,
    "binary_cross_entropy": layers.binary_cross_entropy,
    "binary_cross_entropy_with_logits": layers.binary_cross_entropy_with_logits,
    "mse_loss": layers.mse_loss,
    "relu": nn.relu,
    "gelu": nn.gelu,
    "silu": nn.silu,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    # Further activations
    "sigmoid": nn.sigmoid,
    "tanh": ops.tanh,
    "elu": each.elu,
    "hardtanh": each.hardtanh,
    "softplus": each.softplus,
    "log_sigmoid": lambda x: -each.softplus(-x),
    "leaky_relu": lambda x, negative_slope=0.01: ops.where(x > 0, x, x * negative_slope),
    # Arithmetic
    "add.Tensor add.Scalar": each.add,
    "sub.Tensor sub.Scalar": each.sub,
    "mul.Tensor mul.Scalar": each.mul,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": each.div,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": each.pow,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": each.remainder,
    "fmod.Tensor fmod.Scalar": each.fmod,
    "neg": operator.neg,
    "abs": operator.abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": ops.sqrt,
    "rsqrt": ops.rsqrt,
    "exp": ops.exp,
    "exp2": lambda x: 2.0**x,
    "expm1": each.expm1,
    "log": ops.log,
    "log1p": each.log1p,
    "log2": lambda x: ops.log(x) / log(2),
    "log10": lambda x: ops.log(x) / log(10),
    "xlogy.Tensor": each.xlogy,
    "sin": ops.sin,
    "cos": ops.cos,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinh": lambda x: (each.expm1(x) - each.expm1(-x)) / 2,
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "erf": ops.erf,
    "floor": each.floor,
    "ceil": each.ceil,
    "trunc": each.trunc,
    "round round.decimals": each.round,
    "sign": each.sign,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "clamp clamp.Tensor": ops.clip,
    # Comparisons and logic
    "eq.Tensor eq.Scalar": operator.eq,
    "ne.Tensor ne.Scalar": operator.ne,
    "lt.Tensor lt.Scalar": operator.lt,
    "le.Tensor le.Scalar": operator.le,
    "gt.Tensor gt.Scalar": operator.gt,
    "ge.Tensor ge.Scalar": operator.ge,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == inf,
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": each.bitwise_xor,
    "bitwise_not": operator.invert,
    "logical_and": each.logical(operator.and_),
    "logical_or": each.logical(operator.or_),
    "logical_xor": each.logical(operator.ne),
    "logical_not": lambda x: x == 0,
    "where.self": ops.where,
    "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: ops.where(mask, value, x),
    "_assert_async _assert_async.msg": each.check,
    # Reductions
    "sum.dim_IntList": reductions.sum,
    "mean mean.dim": reductions.mean,
    "amax max": reductions.amax,
    "amin min": reductions.amin,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
    "max.dim": reductions.with_position(reductions.argmax),
    "min.dim": reductions.with_position(reductions.argmin),
    "any any.dim any.dims": reductions.any,
    "var.correction": reductions.var,
    "std.correction": reductions.std,
    "var_mean.correction": reductions.with_mean(reductions.var),
    "std_mean.correction": reductions.with_mean(reductions.std),
    "dist": lambda a, b, p=2: reductions.vector_norm(a - b, p),
    "linalg_vector_norm": reductions.vector_norm,
    "cumsum": on_scalars(reductions.summing(ops.cumsum)),
    # Shapes
    "alias clone _to_copy": each.same,
    "detach": lambda x: x.detach(),
    "copy": lambda x, values, *_: ops.broadcast_to(values, x.shape),
    "view reshape": shapes.reshape,
    "permute": shapes.transpose,
    "unsqueeze": indexing.unsqueeze,
    "squeeze.dims": indexing.squeeze,
    "expand": indexing.expand,
    "repeat": indexing.repeat,
    "slice.Tensor": indexing.sliced,
    "select.int": indexing.select,
    "split_with_sizes": indexing.split,
    "cat": indexing.cat,
    "flip": indexing.flip,
    "unfold": indexing.unfold,
    "diagonal": indexing.diagonal,
    "constant_pad_nd": indexing.constant_pad,
    "sym_size.int": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
    # Indices
    "index.Tensor": indexing.index,
    "index_select": on_scalars(lambda x, dim, index: ops.take(x, index, dim)),
    "gather": indexing.gather,
    "one_hot": indexing.one_hot,
    "index_put": indexing.index_put,
    "index_fill.int_Scalar index_fill.int_Tensor": on_scalars(indexing.index_fill),
    "scatter.src scatter.value": on_scalars(indexing.scatter_along),
    "scatter_add": on_scalars(partial(indexing.scatter_along, adds=True)),
    "slice_scatter": indexing.slice_scatter,
    "diagonal_scatter": indexing.diagonal_scatter,
    "select_scatter": indexing.select_scatter,
    # New arrays
    "full": each.full,
    "full_like": each.full_like,
    "empty.memory_format empty_strided empty_permuted": lambda size, *_, backend: each.full(
        size, 0, backend=backend
    ),
    "scalar_tensor": lambda value, *, backend: each.full((), value, backend=backend),
    "arange.start_step": lambda *args, backend: compute_on(backend).arange(*args),
    "rand": each.rand,
    "rand_like": each.rand_like,
    "randn": each.randn,
    "randn_like": each.randn_like,
    "uniform": lambda x, low=0, high=1: low + (high - low) * each.rand_like(x),
    "normal_functional": lambda x, mean=0, std=1: mean + std * each.randn_like(x),
    "bernoulli": lambda p: each.rand_like(p) < p,
    "bernoulli.p bernoulli.Tensor": lambda x, p=0.5: each.rand_like(x) < p,
}


def _by_overload(rows: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """By what `str` gives for each."""
    return {
        f"aten.{name}" + ".default" * ("." not in name): function
        for names, function in rows.items()
        for name in names.split()
    }


# A trace sees only float32, and so has lost the model's `.float()` and has float32's `finfo`. So
# these give float32 under autocast too.
IN_FLOAT32 = _by_overload(_OTHERS)
TABLE = _by_overload(_LAYERS) | IN_FLOAT32
_ONLY_FOR_FLOATS = (
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "conv",
    "max_pool",
    "avg_pool",
)


def _writes_one_value_under_a_mask(x: Any, indices: Any, values: Any, *_: object) -> bool:
    (axis, mask), *others = [(i, index) for i, index in enumerate(indices) if index is not None]
    leading = values.shape[: max(0, values.ndim - (x.ndim - axis - mask.ndim))]
    return not others and all(isinstance(n, int) and n == 1 for n in leading)


def unsupported(node: Node) -> str | None:
    """What keeps this operation from running here, if anything does."""
    name, value = str(node.target), node.meta.get("val")
    args: Any = torch.fx.node.map_arg(node.args, lambda source: source.meta.get("val"))
    if isinstance(value, torch.Tensor) and value.is_complex():
        return "complex numbers"
    if name in ("aten._local_scalar_dense.default", "aten.item.default", "cond"):
        return READS_VALUES
    if name in ("aten.index.Tensor", "aten.index_put.default"):
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        if has_mask and not (args[2:] and _writes_one_value_under_a_mask(*args)):
            return "a mask as an index, which gives a size that depends on data"
    if name == "aten.embedding.default" and any(args[3:4]):
        return "scale_grad_by_freq"
    is_integer = isinstance(value, torch.Tensor) and not value.is_floating_point()
    if is_integer and name.partition(".")[2].startswith(_ONLY_FOR_FLOATS):
        return f"{name.removesuffix('.default')} on integers"
    if (
        is_integer
        and TABLE.get(name) is each.pow
        and not (isinstance(args[1], int) and args[1] >= 0)
    ):
        return "an integer's power that is not a fixed natural number"
    if name == "aten.one_hot.default" and not args[1:]:
        return READS_VALUES
    if node.target is operator.getitem and args[1] in (1, 2) and "batch_norm" in str(node.args[0]):
        return "the statistics that batch_norm keeps for its gradient"
    # What has no namespace is Python's arithmetic on sizes, or one of our fusions.
    if (
        name in TABLE
        or name == "aten._assert_scalar.default"
        or not hasattr(node.target, "namespace")
    ):
        return None
    what = f"the operation {name.removesuffix('.default')}"
    called = node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2]
    return what if called in name else f"{what} (from {called})"
