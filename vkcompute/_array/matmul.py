"""Matrix products."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from .._base.dtypes import FLOAT32, ElementType
from .._base.tensor import broadcast_shape, empty, permuted
from .._kernels.matmul import Matmul
from .arithmetic import ADD
from .array import Array, backend_of, tensor_of, wrap
from .autograd import Fused, record, unchanged
from .modes import mode
from .operands import apply, arrays, as_floats, converted, is_integer, store, type_of
from .shapes import reshape, reshaped


def product(a: Array, b: Array, *bias: Array, scale: float = 1.0) -> Array:
    """Of checked stacks of matrices. It records no gradient."""
    batch, backend = broadcast_shape(a.shape[:-2], b.shape[:-2]), backend_of(a)
    result = empty(backend, (*batch, a.shape[-2], b.shape[-1]))
    if not a.shape[-1] or not result.size:
        store(result, apply(ADD, *bias) if len(bias) > 1 else bias[0] if bias else 0.0)
    else:
        backend.launch(Matmul(scale), [result], [tensor_of(as_floats(x)) for x in (a, b, *bias)])
    return wrap(result)


def multiply_into(
    target: Array, a: Array, b: Array, scale: float = 1.0, adds: bool = False
) -> None:
    """Of floats, into a view whose rows are contiguous. It records no gradient."""
    if target.size:
        inputs = [tensor_of(a), tensor_of(b)]
        backend_of(a).launch(Matmul(scale, adds), [tensor_of(target)], inputs)


def _flipped(x: Array) -> Array:
    """The transposed matrices, with no history."""
    tensor = tensor_of(x)
    return wrap(tensor.at(permuted(tensor.layout, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))))


def _gradient_of(x: Array) -> Callable[[Array, Array], Any]:
    """From the factors of x's gradient, what its pull-back returns.

    If x is a transposed view, so is its gradient, which then reaches the weights row-major.
    """
    shape, is_flipped = x.shape, tensor_of(x).layout.strides[-1] > 1

    def plus(a: Array, b: Array, *total: Array) -> Array:
        if is_flipped:
            return _flipped(product(_flipped(b), _flipped(a), *map(_flipped, total)))
        return product(a, b, *total)

    def gradient(a: Array, b: Array) -> Any:
        fits = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]) == shape
        return Fused(partial(plus, a, b)) if fits else plus(a, b)

    return gradient


def narrowed(x: Array, type_: ElementType | None) -> Array:
    """As an operand of a product under this autocast, with no history. It stays transposed."""
    if type_ is None or type_of(x) is type_:
        return x
    if x.ndim > 1 and tensor_of(x).layout.strides[-1] > 1:
        return _flipped(converted(_flipped(x), type_))
    return converted(x, type_)


def _rows(x: Array) -> Array:
    return x if x.ndim < 3 else reshaped(x, (prod(x.shape[:-1]), x.shape[-1]))


def _matmul(a: Array, b: Array, *bias: Array) -> Array:
    type_, shape = mode.autocast, a.shape
    # One tall product is faster than many short ones, and b's gradient needs no sum.
    whole = *shape[:-1], b.shape[-1]
    is_tall = b.ndim == 2 < a.ndim and all(x.ndim < 2 or x.shape == whole for x in bias)
    matrix = _rows if is_tall else unchanged
    left, right = matrix(narrowed(a, type_)), narrowed(b, type_)
    of_a, of_b, narrow = _gradient_of(left), _gradient_of(b), list[Array]()

    def shared(g: Array) -> Array:
        narrow[:] = narrow or [matrix(narrowed(g, type_))]
        return narrow[0]

    def to_a(g: Array, right: Array) -> Any:
        term = of_a(shared(g), _flipped(right))
        if not is_tall:
            return term
        return Fused(lambda *total: reshaped(term.plus(*map(_rows, total)), shape))

    result = product(left, right, *map(matrix, bias))
    return record(
        reshaped(result, whole) if is_tall else result,
        (a, to_a, right),
        (b, lambda g, left: of_b(_flipped(left), shared(g)), left),
        *((term, unchanged) for term in bias),
    )


def matmul(a: Any, b: Any, bias: Any = None, *, residual: Any = None) -> Array:
    """a @ b + bias + residual in one pass, with NumPy's rules for vectors and batches.

    Either operand may be a transposed or sliced view, at no copy.
    """
    a, b, *terms = arrays(a, b, *[term for term in (bias, residual) if term is not None])
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(0, b.ndim - 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if is_integer(a) and is_integer(b):
        raise TypeError("matmul is in float32; convert one of its integer operands with astype")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    if residual is not None and terms[-1].shape != shape:
        raise ValueError(f"the residual has shape {terms[-1].shape}, and the product {shape}")
    if terms and broadcast_shape(terms[0].shape, shape) != shape:
        raise ValueError(f"a bias of shape {terms[0].shape} does not fit a product of {shape}")

    if a.ndim == 1 or b.ndim == 1:
        left = reshape(a, (1, a.size)) if a.ndim == 1 else a
        result = reshape(matmul(left, reshape(b, (b.size, 1)) if b.ndim == 1 else b), shape)
        return sum(terms, result)
    if len(terms) > 1 and not (tensor_of(terms[1]).whole and type_of(terms[1]) is FLOAT32):
        return _matmul(a, b, terms[0]) + terms[1]
    return _matmul(a, b, *terms)
