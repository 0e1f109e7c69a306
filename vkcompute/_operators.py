"""The operators and methods that arrays and parameters share. `ops` does the work."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from opcode import opname
from typing import TYPE_CHECKING, Any

from ._lazy import LazyModule
from ._tape import local

if TYPE_CHECKING:
    from ._array import Array
    from .ops import (
        _autograd,
        _elementwise,
        _host_operators,
        _in_place,
        _indexing,
        _matmul,
        _reductions,
        _shapes,
    )
else:
    _autograd = LazyModule("ops._autograd")
    _elementwise = LazyModule("ops._elementwise")
    _in_place = LazyModule("ops._in_place")
    _indexing = LazyModule("ops._indexing")
    _matmul = LazyModule("ops._matmul")
    _reductions = LazyModule("ops._reductions")
    _shapes = LazyModule("ops._shapes")
    _host_operators = LazyModule("ops._host_operators")

Axes = int | Sequence[int] | None


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


class _UfuncHook:
    """An `__array_ufunc__` that can tell `np.add(host, x)`, which is NumPy's, from `host + x`.

    Both make the same call. But for an operator, NumPy looks this attribute up more than once.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        frame = sys._getframe(1)
        instruction = id(frame), frame.f_lasti
        self._thread.again = instruction == getattr(self._thread, "instruction", None)
        self._thread.instruction = instruction
        return self._call if instance is None else partial(self._call, instance)

    def _call(self, _: object, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        by_name, self._thread.instruction = not getattr(self._thread, "again", False), None
        return _host_operators.call_ufunc(ufunc, method, inputs, options, by_name)


class _TorchHook:
    """A `__torch_function__` for `tensor -= x`, which would otherwise only rebind the name.

    Only operators see it, since `torch.Tensor(x)` refuses any object that has one.
    """

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        frame = sys._getframe(1)
        in_torch = frame.f_globals.get("__package__") == "torch"  # which wraps `**=` in Python
        instruction = opname[frame.f_code.co_code[frame.f_lasti]]
        if not (in_torch or instruction.startswith(("BINARY_OP", "INPLACE_"))):
            raise AttributeError("__torch_function__")
        return self._call

    @staticmethod
    def _call(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _host_operators.call_torch(function, args, kwargs or {})


class Operators:
    __slots__ = ("_grad",)

    @property
    def grad(self) -> Any:
        """The gradient: None, or an array of the same shape, which `backward()` adds to."""
        if local.tape is not None:
            local.tape.watch(self, "_grad")
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if local.tape is not None:
            local.tape.will_assign(self, "_grad")
        self._grad = value

    __array_ufunc__ = _UfuncHook()

    __torch_function__ = _TorchHook()

    def __add__(self, other: Any) -> Array:
        return _elementwise.add(self, other)

    def __radd__(self, other: Any) -> Array:
        return _elementwise.add(other, self)

    def __sub__(self, other: Any) -> Array:
        return _elementwise.subtract(self, other)

    def __rsub__(self, other: Any) -> Array:
        return _elementwise.subtract(other, self)

    def __mul__(self, other: Any) -> Array:
        return _elementwise.multiply(self, other)

    def __rmul__(self, other: Any) -> Array:
        return _elementwise.multiply(other, self)

    def __truediv__(self, other: Any) -> Array:
        return _elementwise.divide(self, other)

    def __rtruediv__(self, other: Any) -> Array:
        return _elementwise.divide(other, self)

    def __pow__(self, other: Any) -> Array:
        return _elementwise.power(self, other)

    def __rpow__(self, other: Any) -> Array:
        return _elementwise.power(other, self)

    def __lt__(self, other: Any) -> Array:
        return _elementwise.less(self, other)

    def __gt__(self, other: Any) -> Array:
        return _elementwise.less(other, self)

    def __le__(self, other: Any) -> Array:
        return _elementwise.less_equal(self, other)

    def __ge__(self, other: Any) -> Array:
        return _elementwise.less_equal(other, self)

    def __eq__(self, other: object) -> Any:
        return _elementwise.compare(self, other, True)

    def __ne__(self, other: object) -> Any:
        return _elementwise.compare(self, other, False)

    __hash__ = object.__hash__

    def __setitem__(self, index: Any, values: Any) -> None:
        _in_place.assign(self, index, values)

    def __iadd__(self, other: Any) -> Any:
        return _in_place.update(self, "add", other)

    def __isub__(self, other: Any) -> Any:
        return _in_place.update(self, "sub", other)

    def __imul__(self, other: Any) -> Any:
        return _in_place.update(self, "mul", other)

    def __itruediv__(self, other: Any) -> Any:
        return _in_place.update(self, "truediv", other)

    def __ipow__(self, other: Any) -> Any:
        return _in_place.update_if_it_fits(self, self**other)

    def __imatmul__(self, other: Any) -> Any:
        return _in_place.update_if_it_fits(self, self @ other)

    def __neg__(self) -> Array:
        return _elementwise.negative(self)

    def __abs__(self) -> Array:
        return _elementwise.absolute(self)

    def __matmul__(self, other: Any) -> Array:
        return _matmul.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return _matmul.matmul(other, self)

    def __getitem__(self, index: Any) -> Array:
        """Integers, slices, None and `...` give a view. An array of integers gathers rows."""
        return _indexing.item_at(self, index)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return _reductions.total(self, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return _reductions.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return _reductions.largest(self, axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return _reductions.smallest(self, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Array:
        """As int32. With no axis, the position in row-major order."""
        return _reductions.argmax(self, axis, keepdims)

    def reshape(self, *shape: Any) -> Array:
        """A view if the strides allow one, else a copy. One length may be -1."""
        return _shapes.reshape(self, _one_or_many(shape))

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, or else reversed, as in NumPy."""
        return _shapes.transpose(self, _one_or_many(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> Array:
        return _shapes.swapaxes(self, first, second)

    @property
    def T(self) -> Array:
        return self.transpose()

    def astype(self, dtype: Any) -> Array:
        """A row-major copy as float32 or int32."""
        return _elementwise.astype(self, dtype)

    def detach(self) -> Array:
        """The same memory, with no gradient flowing through it."""
        return _autograd.detach(self)
