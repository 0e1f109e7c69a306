"""Matrix products."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from .._base.checks import constant
from .._base.dtypes import FLOAT32, ElementType
from .._base.tensor import broadcast_shape, empty, permuted
from .._kernels.matmul import GATE, TERM, Matmul
from .arithmetic import ADD
from .array import Array, backend_of, tensor_of, wrap
from .autograd import Fused, record, unchanged
from .functions import swiglu
from .modes import mode, tracks_gradients
from .operands import (
    activation_type,
    apply,
    arrays,
    as_floats,
    float_type,
    is_integer,
    store,
)
from .shapes import broadcast_to, reshape, reshaped


class LowRank(NamedTuple):
    """A change of a product's right factor by scale · down @ up, as in LoRA."""

    down: Array
    up: Array
    scale: float


def product(
    a: Array,
    b: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    pair: Sequence[Array] = (),
    scale: float = 1.0,
    rounding: ElementType | None = None,
    type_: ElementType = FLOAT32,
    role: int = TERM,
) -> Array:
    """Of checked arrays, as `Matmul`. `pair` is the low-rank one. It records no gradient."""
    batch, backend = broadcast_shape(a.shape[:-2], b.shape[:-2]), backend_of(a)
    result = empty(backend, (*batch, a.shape[-2], b.shape[-1]), type_)
    if not a.shape[-1] or not result.size:
        terms = [x for x in (bias, residual) if x is not None]
        store(result, apply(ADD, *terms) if len(terms) > 1 else terms[0] if terms else 0.0)
    else:
        given = a, b, bias, *(pair or (None, None)), residual
        inputs = [None if x is None else tensor_of(as_floats(x)) for x in given]
        backend.launch(Matmul(scale, rounding=rounding, role=role), [result], inputs)
    return wrap(result)


def multiply_into(op: Matmul, target: Array, *inputs: Array) -> None:
    """Into a view whose rows are contiguous. It records no gradient."""
    if target.size:
        backend_of(target).launch(op, [tensor_of(target)], [*map(tensor_of, inputs)])


def flipped(x: Array) -> Array:
    """The transposed matrices, with no history."""
    tensor = tensor_of(x)
    return wrap(tensor.at(permuted(tensor.layout, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))))


def _gradient_of(x: Array, type_: ElementType) -> Callable[..., Any]:
    """From the factors of x's gradient, and perhaps a low-rank pair, what its pull-back returns.

    If x is a transposed view, so is its gradient, which then reaches the weights row-major.
    """
    shape, is_transposed = x.shape, tensor_of(x).layout.strides[-1] > 1
    multiply = partial(product, rounding=mode.autocast, type_=type_)

    def plus(a: Array, b: Array, pair: Sequence[Array], total: Array | None = None) -> Array:
        if not is_transposed:
            return multiply(a, b, total, pair=pair)
        total, pair = None if total is None else flipped(total), [*map(flipped, pair[::-1])]
        return flipped(multiply(flipped(b), flipped(a), total, pair=pair))

    def gradient(a: Array, b: Array, *pair: Array) -> Any:
        fits = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]) == shape
        return Fused(partial(plus, a, b, pair)) if fits else plus(a, b, pair)

    return gradient


def _rows(x: Array | None) -> Any:
    return x if x is None or x.ndim < 3 else reshaped(x, (prod(x.shape[:-1]), x.shape[-1]))


class _LowRankProducts:
    """The narrow products that go with one call of `_matmul`. All their factors are matrices."""

    def __init__(self, change: LowRank) -> None:
        type_ = float_type(is_product=True)
        self._narrowly = partial(product, rounding=mode.autocast, scale=change.scale, type_=type_)
        self._of_down, self._of_up = (_gradient_of(x, activation_type(x)) for x in change[:2])
        self._low_gradient: Array | None = None

    def low(self, a: Array, down: Array) -> Array:
        return self._narrowly(a, down)

    def _to_low(self, g: Array, up: Array) -> Array:
        if self._low_gradient is None:  # The gradients of a and of down share it.
            self._low_gradient = self._narrowly(_rows(g), flipped(up))
        return self._low_gradient

    def pair_to_a(self, g: Array, down: Array, up: Array) -> Sequence[Array]:
        return self._to_low(g, up), flipped(down)

    def to_down(self, g: Array, a: Array, up: Array) -> Any:
        return self._of_down(flipped(a), self._to_low(g, up))

    def to_up(self, g: Array, low: Array) -> Any:
        return self._of_up(flipped(low), _rows(g))


def _matmul(
    a: Array, b: Array, bias: Array | None, residual: Array | None, low_rank: LowRank | None
) -> Array:
    shape, whole = a.shape, (*a.shape[:-1], b.shape[-1])
    # One tall product is faster than many short ones, and b's gradient needs no sum.
    is_tall = b.ndim == 2 < a.ndim and (bias is None or bias.ndim < 2 or bias.shape == whole)
    matrix: Any = _rows if is_tall else unchanged
    left = matrix(a)
    of_a, of_b = _gradient_of(left, activation_type(a)), _gradient_of(b, activation_type(b))
    edges: list[tuple[Any, ...]] = [(b, lambda g, left: of_b(flipped(left), matrix(g)), left)]
    pair: Sequence[Array] = ()
    changes: Sequence[Array] = ()
    if low_rank is not None:
        narrow, (down, up) = _LowRankProducts(low_rank), (changes := low_rank[:2])
        pair = narrow.low(left, down), up
        edges += (down, narrow.to_down, left, up), (up, narrow.to_up, pair[0])

    def to_a(g: Array, b: Array, *changes: Array) -> Any:
        term = of_a(matrix(g), flipped(b), *(narrow.pair_to_a(g, *changes) if changes else ()))
        if not is_tall:
            return term
        return Fused(lambda *total: reshaped(term.plus(*map(_rows, total)), shape))

    terms, type_ = (matrix(bias), matrix(residual)), float_type(residual, is_product=True)
    result = product(left, b, *terms, pair, rounding=mode.autocast, type_=type_)
    result = reshaped(result, whole) if is_tall else result
    return record(result, (a, to_a, b, *changes), *edges, (bias, unchanged), (residual, unchanged))


def _only_forward(
    a: Array, b: Array, gate: Array | None, residual: Array | None, low_rank: LowRank | None
) -> Array:
    """Of a matrix b. With no gradient to serve, a gated product itself need not be stored."""
    left, pair = _rows(a), list[Array]()
    if low_rank is not None:
        pair = [_LowRankProducts(low_rank).low(left, low_rank.down), low_rank.up]
    type_, role = float_type(residual, is_product=True), TERM if gate is None else GATE
    result = product(left, b, _rows(gate), _rows(residual), pair, 1.0, mode.autocast, type_, role)
    return reshaped(result, (*a.shape[:-1], b.shape[1]))


def checked_low_rank(a: Array, b: Array, given: Any) -> LowRank:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise TypeError("low_rank must be a tuple (down, up, scale)")
    _, down, up = arrays(a, *given[:2])
    are_matrices = b.ndim == down.ndim == up.ndim == 2
    if not (are_matrices and (len(down), up.shape[1]) == b.shape and down.shape[1] == len(up) > 0):
        raise ValueError(
            f"low_rank has shapes {down.shape} and {up.shape}, whose product must be a matrix of "
            f"the right factor's shape, {b.shape}"
        )
    return LowRank(down, up, constant("the scale of low_rank", given[2]))


def linear(a: Array, b: Array, bias: Any, residual: Any, low_rank: Any, gate: Any = None) -> Array:
    """As `matmul`, of arrays on one device. `b` may be quantized."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(0, b.ndim - 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if is_integer(a) and is_integer(b):
        raise TypeError("matmul is in float32; convert one of its integer operands with astype")
    low_rank = None if low_rank is None else checked_low_rank(a, b, low_rank)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*batch, *a.shape[-2:-1], *columns)
    if residual is not None and residual.shape != shape:
        raise ValueError(f"the residual has shape {residual.shape}, and the product {shape}")
    if bias is not None and broadcast_shape(bias.shape, shape) != shape:
        raise ValueError(f"a bias of shape {bias.shape} does not fit a product of {shape}")
    if gate is not None:
        gate = arrays(a, gate)[1]
        if residual is not None:
            raise ValueError("a product takes a gate or a residual, not both")
        if gate.shape != shape:
            raise ValueError(f"a gate needs the product's shape, {shape}, not {gate.shape}")
    # In 16 bits a fused gate would skip a rounding, and so differ from the pass with gradients.
    is_plain = bias is None and b.ndim == 2 <= a.ndim and (gate is None or mode.autocast is None)
    if is_plain and a.size and not tracks_gradients():
        return _only_forward(a, b, gate, residual, low_rank)
    if gate is not None:
        return swiglu(gate, linear(a, b, bias, None, low_rank))

    if a.ndim == 1 or b.ndim == 1:
        a = reshape(a, (1, a.size)) if a.ndim == 1 else a
        b = reshape(b, (b.size, 1)) if b.ndim == 1 else b
        whole = *batch, a.shape[-2], b.shape[-1]
        terms = [
            x if x is None else reshape(broadcast_to(x, shape), whole) for x in (bias, residual)
        ]
        return reshape(linear(a, b, terms[0], terms[1], low_rank), shape)
    if low_rank is not None and bias is not None and bias.ndim > 1:
        bias = broadcast_to(bias, shape)  # The pair has no axes for a batch.
    return _matmul(a, b, bias, residual, low_rank)


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    residual: Any = None,
    low_rank: Any = None,
    gate: Any = None,
) -> Array:
    """a @ b + bias + residual in one pass, with NumPy's rules for vectors and batches.

    Either operand may be a transposed or sliced view, at no copy. `low_rank` is (down, up, scale),
    and adds scale · a @ down @ up, as LoRA does. A `gate`, in the place of a residual, makes it
    `swiglu(gate, the result)`.
    """
    given = arrays(a, b, *[term for term in (bias, residual) if term is not None])
    bias, residual = (None if x is None else given[i] for i, x in ((2, bias), (-1, residual)))
    return linear(given[0], given[1], bias, residual, low_rank, gate)
