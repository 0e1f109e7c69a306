"""From what callers pass to arrays on one device, and from those to elementwise kernels.

Nothing here records gradients.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, nan
from operator import attrgetter
from typing import Any, cast

import numpy as np

from .._base.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, MASK, ElementType, operand_values
from .._base.tensor import Shape, Tensor, broadcast_shape, empty
from .._engine.backend import Backend
from .._engine.devices import device_name, open_backend
from .._engine.trace import OTHER_DEVICE, local
from .._kernels.elementwise import COPY, SUM, Elementwise, Function
from .._kernels.op import Number, Op
from .array import Array, Parameter, backend_of, describe, storable, tensor_of, wrap
from .autograd import base_of, is_leaf, standing_for, stands_for_weights
from .modes import mode
from .numpy_results import NumpyResult, without_path_back
from .ranges import check_fits_int32, note_copy

_LARGEST_FLOAT16, _LARGEST_BFLOAT16 = 65504.0, 2.0**128 - 2.0**120
_NUMBERS = (int, float, np.number, np.bool_)
_shape_of = attrgetter("shape")
_elementwise = lru_cache(maxsize=1024)(Elementwise)  # To find one is quicker than to make it.


def backend_for(values: Sequence[Any]) -> Backend:
    """That of the device arrays among them, which must agree."""
    first = None
    for value in values:
        array = value.data if isinstance(value, Parameter) else value
        if isinstance(array, Array):
            if first is None:
                first = array
            elif backend_of(array) is not backend_of(first):
                raise ValueError(
                    f"{describe(first)} and {describe(array)} are on different devices"
                )
    if first is not None:
        return backend_of(first)
    if local.trace is not None:
        return cast(Backend, local.trace.backend)
    return open_backend(device_name(None, default="auto"))


def as_array(backend: Backend, value: Any) -> Array:
    if isinstance(value, Array):
        tensor = tensor_of(value)
        if not tensor.layout.type.is_readable:
            raise TypeError(
                f"operations cannot read an array of {value.dtype}; use float32 or int32"
            )
        if local.trace is not None and local.trace.backend is not backend:
            raise ValueError(OTHER_DEVICE)
        if mode.checkpoint is not None:
            mode.checkpoint.note_read(tensor.storage)
        return value
    if not isinstance(value, Parameter):
        values, type_ = operand_values(value)
        if mode.checkpoint is not None:
            mode.checkpoint.note_host_values(values)
        array = wrap(backend.upload(values, type_))
        return without_path_back(array) if isinstance(value, NumpyResult) else array
    if local.trace is not None and not isinstance(value.data, Array):
        raise TypeError("a captured function needs its parameters on the device, not in NumPy")
    return standing_for(value, as_array(backend, value.data))


def _are_ready(values: Sequence[Any]) -> bool:
    """Whether all are arrays that `as_array` would pass as they are, which is the usual case."""
    backend = None if local.trace is None else local.trace.backend
    for value in values:
        if type(value) is not Array or not tensor_of(value).layout.type.is_readable:
            return False
        own = tensor_of(value).storage.backend
        if own is not (backend := backend or own):
            return False
    return mode.checkpoint is None


def arrays(*values: Any) -> list[Array]:
    if _are_ready(values):
        return [*values]
    backend = backend_for(values)
    return [as_array(backend, value) for value in values]


def operands(*values: Any) -> list[Any]:
    """Like `arrays`, but numbers stay numbers, as long as there is one array."""
    if _are_ready(values):
        return [*values]
    backend = backend_for(values)
    placed = [x if isinstance(x, _NUMBERS) else as_array(backend, x) for x in values]
    given = [x for x in placed if isinstance(x, Array)]
    if len(given) == len(placed):
        return placed
    if not given:
        given = placed[:1] = [as_array(backend, values[0])]
    floats = not all(map(is_integer, given))
    return [
        x if isinstance(x, Array) else float(x) if floats else _int32_or_float(x) for x in placed
    ]


def _int32_or_float(number: Any) -> Number:
    value, type_ = operand_values(number)
    return bool(value) if type_ is MASK else cast(Number, value.item())


def type_of(operand: Array | Number) -> ElementType:
    if isinstance(operand, Array):
        return tensor_of(operand).layout.type
    return FLOAT32 if isinstance(operand, float) else MASK if isinstance(operand, bool) else INT32


def is_integer(operand: Array | Number) -> bool:
    if isinstance(operand, Array):
        return tensor_of(operand).layout.type.is_integer
    return not isinstance(operand, float)


def is_mask(operand: Array | Number) -> bool:
    return type_of(operand) in (MASK, BOOL)


def float_type(*inputs: Any, is_product: bool = False) -> ElementType:
    """The type of a result of floats, which follows torch's autocast on CUDA.

    Under autocast it has 16 bits if all the floats among these inputs have. Numbers do not count
    unless they would overflow, nor do arrays without axes beside larger ones. A product passes only
    its residual, since it rounds its factors. Sums, statistics and losses are always float32, and
    so never ask.
    """
    if (narrow := mode.autocast) is None:
        return FLOAT32
    largest = _LARGEST_FLOAT16 if narrow is FLOAT16 else _LARGEST_BFLOAT16
    if any(isinstance(x, float) and largest < abs(x) < inf for x in inputs):
        return FLOAT32
    floats = [x for x in inputs if isinstance(x, Array) and not is_integer(x)]
    types = {type_of(x) for x in floats if x.ndim} or {*map(type_of, floats)}
    return narrow if types == {narrow} or (is_product and not types) else FLOAT32


def activation_type(x: Any) -> ElementType:
    """That of x's gradient, and of rows that are taken from it. For weights it is float32."""
    if mode.autocast is None or not isinstance(x, Array):
        return FLOAT32
    is_weights = stands_for_weights(base_of(x)) or is_leaf(base_of(x))
    return FLOAT32 if is_weights else float_type(x)


def result_type(*inputs: Array | Number) -> ElementType:
    """Of an operation that picks from its inputs."""
    if all(map(is_integer, inputs)):
        return MASK if all(map(is_mask, inputs)) else INT32
    return float_type(*inputs)


def run(op: Elementwise, target: Tensor, *inputs: Array | Number) -> None:
    """Reduces over the axes along which the target has a length of 1."""
    if target.layout.size:
        given: list[Any] = []
        for x in inputs:
            given.append(tensor_of(x) if type(x) is Array else x)
        if mode.checkpoint is not None:
            mode.checkpoint.note_host_values((op, [x for x in given if type(x) is not Tensor]))
        target.storage.backend.launch(op, (target,), given)


def apply(
    function: Function,
    *inputs: Array | Number,
    over: Sequence[int] = (),
    reduction: int = SUM,
    integers: bool = False,
    type_: ElementType | None = None,
    scale: float = 1.0,
) -> Array:
    """The function of the broadcast inputs. The axes that it is reduced over keep a length of 1."""
    given = []
    for x in inputs:
        if isinstance(x, Array):
            given.append(x)
    shape = broadcast_shape(*map(_shape_of, given))
    kept = tuple([1 if axis in over else n for axis, n in enumerate(shape)]) if over else shape
    target = empty(backend_of(given[0]), kept, type_ or (INT32 if integers else FLOAT32))
    if over and 0 in shape:  # A sum of nothing.
        run(Elementwise(COPY, integers), target, 0 if abs(scale) < inf else nan)
        return wrap(target)
    for x in given if integers else ():
        check_fits_int32(tensor_of(x))
    run(_elementwise(function, integers, reduction, scale), target, *inputs)
    return wrap(target)


def computed(op: Op, shape: Shape, *inputs: Array | None, type_: ElementType = FLOAT32) -> Array:
    """The one result of an operation, whose first input is an array."""
    given = [None if x is None else tensor_of(x) for x in inputs]
    backend = cast(Tensor, given[0]).storage.backend
    target = empty(backend, shape, type_)
    if target.size:
        backend.launch(op, [target], given)
    return wrap(target)


def as_floats(x: Array) -> Array:
    return converted(x, FLOAT32) if is_integer(x) else x


def with_rows(x: Array) -> Array:
    """As floats whose rows each lie in one piece, which the operations on rows need."""
    if is_integer(x):
        return converted(x, FLOAT32)
    return converted(x) if tensor_of(x).layout.strides[-1] > 1 else x


def filled(backend: Backend, shape: Shape, value: Number, type_: ElementType = FLOAT32) -> Array:
    target = empty(backend, shape, type_)
    store(target, value)
    return wrap(target)


def store(target: Tensor, values: Array | Number) -> None:
    """Broadcasts the values and converts them to the target's type. They must not overlap it."""
    type_, backend = target.layout.type, target.storage.backend
    if not isinstance(values, Array):
        number = storable(np.asarray(values), type_.dtype)
        if type_.code <= INT32.code:
            run(Elementwise(COPY, type_.is_integer), target, values)
        else:
            backend.copy(backend.upload(number, type_), target)
    elif values.dtype == type_.dtype:
        backend.copy(tensor_of(values), target)
    elif type_.code <= INT64.code:
        if type_.is_integer:
            check_fits_int32(tensor_of(values))
        run(Elementwise(COPY, type_.is_integer and is_integer(values)), target, values)
    else:
        raise TypeError(f"cannot write {values.dtype} values to an array of {type_}")


def converted(array: Array, type_: ElementType | None = None) -> Array:
    """A row-major copy. By default floats keep their type, and integers become int32."""
    source = tensor_of(array)
    type_ = type_ or (result_type(array) if is_integer(array) else source.layout.type)
    target = empty(source.storage.backend, array.shape, type_)
    store(target, array)
    if type_.is_integer and is_integer(array):
        note_copy(source, target.storage)
    return wrap(target)


def as_row_major(array: Array, type_: ElementType) -> Array:
    fits = tensor_of(array).whole and array.dtype == type_.dtype
    return array if fits else converted(array, type_)
