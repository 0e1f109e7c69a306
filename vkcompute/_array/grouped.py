"""Matrix products in which each group of rows has its own weights, as in a mixture of experts."""

from typing import Any

from .._base.dtypes import INT32, ElementType
from .._base.tensor import Shape
from .._kernels.matmul import INNER_GROUPS, ROW_GROUPS, Matmul
from .._kernels.value_check import ValueCheck
from .array import Array, backend_of, tensor_of, wrap
from .autograd import record
from .matmul import flipped
from .modes import mode
from .operands import (
    activation_type,
    arrays,
    as_floats,
    as_row_major,
    computed,
    float_type,
    is_integer,
    is_mask,
)
from .ranges import check_values


def _product(role: int, shape: Shape, type_: ElementType, *inputs: Array) -> Array:
    if not inputs[0].size or not inputs[1].size:
        return wrap(backend_of(inputs[0]).zeros(shape, type_))
    return computed(Matmul(rounding=mode.autocast, role=role), shape, *inputs, type_=type_)


def grouped(x: Array, weights: Array, offsets: Array) -> Array:
    """As `grouped_matmul`, of arrays on one device. The weights may be quantized."""
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[1] or not len(weights):
        raise ValueError(
            f"a grouped product takes shapes (rows, inner) and (groups, inner, columns), not "
            f"{x.shape} and {weights.shape}"
        )
    if not is_integer(offsets) or is_mask(offsets):
        raise TypeError(f"the offsets must be integers, not {offsets.dtype}")
    if offsets.shape != weights.shape[:1]:
        raise ValueError(f"{len(weights)} groups need as many offsets, not shape {offsets.shape}")
    message = f"the offsets must rise from 0 and end at the {len(x)} rows, but one of them is {{}}"
    check_values(tensor_of(offsets), ValueCheck(0, len(x), ValueError, message, of_offsets=True))
    offsets, x, weights = as_row_major(offsets, INT32), as_floats(x), as_floats(weights)
    of_x, of_weights = ((z.shape, activation_type(z)) for z in (x, weights))
    is_transposed = tensor_of(weights).layout.strides[2] > 1

    def to_x(g: Array, weights: Array, offsets: Array) -> Array:
        return _product(ROW_GROUPS, *of_x, g, flipped(weights), offsets)

    def to_weights(g: Array, x: Array, offsets: Array) -> Array:
        """Of a transposed view it is one too, and so reaches the parameter row-major."""
        (groups, inner, columns), type_ = of_weights
        if not is_transposed:
            return _product(INNER_GROUPS, (groups, inner, columns), type_, x.T, g, offsets)
        return flipped(_product(INNER_GROUPS, (groups, columns, inner), type_, g.T, x, offsets))

    shape = len(x), weights.shape[2]
    result = _product(ROW_GROUPS, shape, float_type(is_product=True), x, weights, offsets)
    return record(result, (x, to_x, weights, offsets), (weights, to_weights, x, offsets))


def grouped_matmul(x: Any, weights: Any, offsets: Any) -> Array:
    """x's rows up to `offsets[0]` times `weights[0]`, those up to `offsets[1]` times the next, ...

    The last offset is the number of rows. The offsets may be computed on the device. The work
    follows the rows, however many groups there are.
    """
    return grouped(*arrays(x, weights, offsets))
