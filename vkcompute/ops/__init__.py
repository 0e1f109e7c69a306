"""Differentiable array maths. Arithmetic, reductions and reshaping are on `Array` itself."""

from .._array.arithmetic import clip, maximum, minimum, where
from .._array.custom import custom
from .._array.functions import cos, erf, exp, log, rsqrt, sin, sqrt, tanh
from .._array.indexing import take, take_along_axis
from .._array.joining import concatenate, pad, split, stack
from .._array.matmul import matmul
from .._array.reductions import cumsum
from .._array.shapes import broadcast_to

__all__ = [
    "broadcast_to",
    "clip",
    "concatenate",
    "cos",
    "cumsum",
    "custom",
    "erf",
    "exp",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "pad",
    "rsqrt",
    "sin",
    "split",
    "sqrt",
    "stack",
    "take",
    "take_along_axis",
    "tanh",
    "where",
]
