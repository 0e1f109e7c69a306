"""Differentiable array maths. Arithmetic, reductions and reshaping are on `Array` itself."""

from ._custom import custom
from ._elementwise import cos, exp, log, maximum, minimum, sin, sqrt, tanh, where
from ._indexing import take
from ._matmul import matmul

__all__ = [
    "cos",
    "custom",
    "exp",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "sin",
    "sqrt",
    "take",
    "tanh",
    "where",
]
