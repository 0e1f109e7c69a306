"""Matrix products."""

from math import prod
from typing import Any

from .._base.dtypes import FLOAT32
from .._base.tensor import broadcast_shape, empty
from .._kernels.matmul import Matmul
from .array import Array, backend_of, tensor_of, wrap
from .autograd import record, unchanged
from .operands import arrays, converted, is_integer, store
from .shapes import reshape, swapaxes


def product(a: Array, b: Array, *bias: Array, scale: float = 1.0) -> Array:
    """Of checked stacks of matrices. It records no gradient."""
    batch, backend = broadcast_shape(a.shape[:-2], b.shape[:-2]), backend_of(a)
    result = empty(backend, (*batch, a.shape[-2], b.shape[-1]))
    if not a.shape[-1] or not result.size:
        store(result, *bias or [0.0])
    else:
        floats = [converted(x, FLOAT32) if is_integer(x) else x for x in (a, b, *bias)]
        backend.launch(Matmul(scale), [result], [*map(tensor_of, floats)])
    return wrap(result)


def _flipped(x: Array) -> Array:
    return swapaxes(x, -1, -2)


def _product_like(x: Array) -> Any:
    """If x is a transposed view, so is its gradient, which then reaches the weights row-major."""
    if tensor_of(x).layout.strides[-1] <= 1:
        return product
    return lambda a, b: _flipped(product(_flipped(b), _flipped(a)))


def _matmul(a: Array, b: Array, *bias: Array) -> Array:
    like_a, like_b = _product_like(a), _product_like(b)
    return record(
        product(a, b, *bias),
        (a, lambda g, b: like_a(g, _flipped(b)), b),
        (b, lambda g, a: like_b(_flipped(a), g), a),
        *((term, unchanged) for term in bias),
    )


def matmul(a: Any, b: Any, bias: Any = None) -> Array:
    """a @ b + bias in one pass, with NumPy's rules for vectors and batches.

    Either operand may be a transposed or sliced view, at no copy.
    """
    a, b, *terms = arrays(a, b) if bias is None else arrays(a, b, bias)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(0, b.ndim - 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if is_integer(a) and is_integer(b):
        raise TypeError("matmul is in float32; convert one of its integer operands with astype")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    if terms and broadcast_shape(terms[0].shape, shape) != shape:
        raise ValueError(f"a bias of shape {terms[0].shape} does not fit a product of {shape}")

    if a.ndim == 1 or b.ndim == 1:
        left = reshape(a, (1, a.size)) if a.ndim == 1 else a
        result = reshape(matmul(left, reshape(b, (b.size, 1)) if b.ndim == 1 else b), shape)
        return result + terms[0] if terms else result
    if a.ndim > 2 and b.ndim == 2 and all(term.ndim <= 1 for term in terms):
        # One tall product is faster than many short ones, and b's gradient needs no sum.
        return reshape(_matmul(reshape(a, (prod(a.shape[:-1]), a.shape[-1])), b, *terms), shape)
    return _matmul(a, b, *terms)
