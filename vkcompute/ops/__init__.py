"""Differentiable array maths. Arithmetic, reductions and reshaping are on `Array` itself."""

from .._array.arithmetic import clip, maximum, minimum, where
from .._array.custom import custom
from .._array.functions import cos, erf, exp, log, rsqrt, sin, sqrt, tanh
from .._array.grouped import grouped_matmul
from .._array.indexing import scatter_add, take, take_along_axis
from .._array.joining import concatenate, pad, split, stack
from .._array.matmul import matmul
from .._array.reductions import cumsum
from .._array.shapes import broadcast_to
from .._array.sorting import argsort, sort, topk

__all__ = [
    "argsort",
    "broadcast_to",
    "clip",
    "concatenate",
    "cos",
    "cumsum",
    "custom",
    "erf",
    "exp",
    "grouped_matmul",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "pad",
    "rsqrt",
    "scatter_add",
    "sin",
    "sort",
    "split",
    "sqrt",
    "stack",
    "take",
    "take_along_axis",
    "tanh",
    "topk",
    "where",
]
