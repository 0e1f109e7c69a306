"""Gives arrays and parameters the methods that are operations.

The operations are built on `Array`, so the class cannot import them itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from . import arithmetic, reductions, shapes
from .arithmetic import EQUAL, NOT_EQUAL
from .array import Array, Operators, backend_of, tensor_of, wrap
from .backward import backward
from .host_operators import call_numpy_function, call_torch_function, call_ufunc
from .in_place import assign, update
from .indexing import item_at
from .matmul import matmul
from .operands import arrays, converted


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: operation(other, self)


def _in_place(
    operation: Callable[[Any, Any], Any], may_grow: bool = False
) -> Callable[[Any, Any], Any]:
    return lambda self, other: update(self, operation, other, may_grow)


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _reshape(self: Any, *shape: Any) -> Array:
    """A view if the strides allow one, else a copy. One length may be -1."""
    return shapes.reshape(self, _one_or_many(shape))


def _transpose(self: Any, *axes: Any) -> Array:
    """A view with the axes in this order, or else reversed, as in NumPy."""
    return shapes.transpose(self, _one_or_many(axes) if axes else None)


def _detach(self: Any) -> Array:
    """The same memory, with no gradient flowing through it."""
    return wrap(tensor_of(*arrays(self)))


def _copy(self: Array) -> Array:
    tensor = tensor_of(self)
    return wrap(backend_of(self).copy(tensor)) if tensor.whole else converted(self)


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "pow": arithmetic.power,
    "matmul": matmul,
    "and": arithmetic.bitwise_and,
    "or": arithmetic.bitwise_or,
}
_METHODS: dict[str, Any] = {
    "__lt__": arithmetic.less,
    "__le__": arithmetic.less_equal,
    "__gt__": _reflected(arithmetic.less),
    "__ge__": _reflected(arithmetic.less_equal),
    "__eq__": lambda self, other: arithmetic.compare(self, other, EQUAL),
    "__ne__": lambda self, other: arithmetic.compare(self, other, NOT_EQUAL),
    "__neg__": arithmetic.negative,
    "__abs__": arithmetic.absolute,
    "__invert__": arithmetic.invert,
    "__getitem__": item_at,
    "__setitem__": assign,
    "__array_ufunc__": call_ufunc,
    "__array_function__": call_numpy_function,
    "__torch_function__": classmethod(call_torch_function),
    "astype": arithmetic.astype,
    "detach": _detach,
    "reshape": _reshape,
    "transpose": _transpose,
    "T": property(shapes.transpose),
    "swapaxes": shapes.swapaxes,
    "squeeze": shapes.squeeze,
    "flatten": shapes.flatten,
    "sum": reductions.sum_of,
    "mean": reductions.mean_of,
    "var": reductions.variance_of,
    "max": reductions.max_of,
    "min": reductions.min_of,
    "argmax": reductions.argmax_of,
}
for _name, _operation in _BINARY.items():
    _METHODS[f"__{_name}__"], _METHODS[f"__r{_name}__"] = _operation, _reflected(_operation)
    _METHODS[f"__i{_name}__"] = _in_place(
        getattr(operator, f"__{_name}__"), _name in ("pow", "matmul")
    )
for _name, _method in _METHODS.items():
    setattr(Operators, _name, _method)
for _name, _method in {"backward": backward, "__copy__": _copy}.items():
    setattr(Array, _name, _method)
