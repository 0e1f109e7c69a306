"""The arguments of a captured function. It works on row-major copies of the arrays among them.

So one recording serves wherever they lie. What it changes in place is then written back.
"""

from collections.abc import Container, Iterable, Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from .._base.dtypes import is_real, operand_values, refuse_rounding
from .._base.nests import items_of, leaves_of, map_nest, walk
from .._base.tensor import Layout, Storage, Tensor, dense, empty, strided_view
from .._engine.backend import Backend
from .._engine.trace import local
from .array import Array, Parameter, describe, tensor_of, wrap
from .numpy_results import NumpyResult

_BY_VALUE = (int, float, str, bytes, slice, range)
_NO_INPUTS = (Parameter, NumpyResult, type, str)


def identity_of(value: Any) -> object:
    """Equal for two values only if one can take the other's place. The value must stay alive."""
    return (type(value), repr(value)) if isinstance(value, _BY_VALUE) else id(value)


class Arguments:
    """The arguments of one call. Its inputs, the arrays, take the first slots of a trace."""

    def __init__(
        self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any], is_static: bool
    ) -> None:
        self._backend, self._args, self._kwargs = backend, args, kwargs
        self._is_static = is_static
        self._inputs: list[Any] = []
        self._layouts: list[Layout] = []
        self.values: list[Any] = []  # of each input: a Tensor, or a NumPy array
        self.others: list[Any] = []
        # All that matters of them, but for the inputs' values.
        self.kind = map_nest(self._add, (*args, kwargs) if kwargs else args), bool(kwargs)
        self.changed: dict[int, Tensor] = {}  # the copies that were written to, by their number
        self.exact: set[tuple[int, Layout]] = set()  # views of inputs that must not be rounded
        self._numbers: dict[int, int] = {}  # by the serial numbers of their copies

    def _is_input(self, value: Any) -> bool:
        if type(value) is Array:  # One whose gradient is wanted is used where it is.
            return not value.requires_grad
        if isinstance(value, np.ndarray | np.generic) and not is_real(value.dtype):
            return False
        if isinstance(value, np.generic):  # A static function has no other way to see a new number.
            return self._is_static
        return hasattr(value, "__array__") and not isinstance(value, _NO_INPUTS)

    def _add(self, value: Any) -> object:
        is_batch = type(value) is np.ndarray and value.dtype.kind in "fi"  # the usual case
        if not (is_batch or self._is_input(value)):
            self.others.append(value)
            return identity_of(value)
        if type(value) is Array:
            values: Any = tensor_of(value)
            if values.storage.backend is not self._backend:
                raise ValueError(
                    f"{describe(value)} is not on {self._backend.label}, the capture's device"
                )
            layout = dense(values.layout.shape, values.layout.type)
        else:
            values, type_ = operand_values(value)
            layout = dense(values.shape, type_)
        self._inputs.append(value)
        self._layouts.append(layout)
        self.values.append(values)
        return len(self.values), layout

    def _copy(self, given: Any, values: Any, layout: Layout) -> Array:
        if type(values) is not Tensor:
            return wrap(self._backend.upload(values, layout.type))
        if local.trace is None:  # The CPU needs none.
            return given  # type: ignore[no-any-return]
        return wrap(local.trace.feed(empty(self._backend, layout.shape, layout.type), values))

    def pass_to(self, function: Any) -> Any:
        copies = [*map(self._copy, self._inputs, self.values, self._layouts)]
        self._numbers = {tensor_of(x).storage.serial_number: i for i, x in enumerate(copies)}
        remaining, containers = iter(copies), list[tuple[Any, Any, list[Any]]]()

        def with_copies(argument: Any) -> Any:
            if self._is_input(argument):
                return next(remaining)
            if not any(map(self._is_input, leaves_of(argument))):
                return argument
            nest = map_nest(lambda x: next(remaining) if self._is_input(x) else x, argument)
            for (_, original), (_, rebuilt) in zip(walk(argument), walk(nest), strict=True):
                if (
                    isinstance(rebuilt, MutableSequence | MutableMapping)
                    and rebuilt is not original
                ):
                    containers.append((original, rebuilt, [*items_of(rebuilt)]))
            return nest

        args = [*map(with_copies, self._args)]
        kwargs = dict(zip(self._kwargs, map(with_copies, self._kwargs.values()), strict=True))
        try:
            return function(*args, **kwargs)
        finally:
            for number, copy in enumerate(copies):
                if tensor_of(copy).storage.version and copy is not self._inputs[number]:
                    self.changed[number] = tensor_of(copy)
            if containers:
                _update_containers(
                    containers, dict(zip(map(id, copies), self._inputs, strict=True))
                )

    def exact_original(self, array: Array) -> Any:
        """The argument that it is copied from, or else itself. Rounded float64s are refused."""
        tensor = tensor_of(array)
        if (number := self._numbers.get(tensor.storage.serial_number)) is None:
            return array
        self.exact.add((number, tensor.layout))
        self.check_exact([(number, tensor.layout)])
        return given if type(given := self._inputs[number]) is Array else np.asarray(given)

    def check_exact(self, views: Iterable[tuple[int, Layout]]) -> None:
        for number, layout in views:
            given = self._inputs[number]
            if type(given) is not Array and np.asarray(given).dtype == np.float64:
                refuse_rounding(strided_view(np.ascontiguousarray(np.asarray(given)), layout))

    def refuse_aliases(self, externals: Container[Storage], written: Container[Storage]) -> None:
        """A write to a copy, or to its original, would go unseen by the other."""
        for number, values in enumerate(self.values):
            storage: Any = values.storage if type(values) is Tensor else None
            if storage in written or (
                number in self.changed and (storage in externals or self._is_given_twice(number))
            ):
                raise ValueError(
                    f"the captured function writes to its argument of shape {values.shape}, and "
                    "also reaches that array in another way"
                )

    def _is_given_twice(self, number: int) -> bool:
        given, others = self._inputs[number], self._inputs[:number] + self._inputs[number + 1 :]
        if type(given) is Array:
            storages = [tensor_of(x).storage for x in others if type(x) is Array]
            return tensor_of(given).storage in storages
        return any(np.shares_memory(given, x) for x in others if type(x) is not Array)

    def write_back(self) -> None:
        """Call once the copies have their values."""
        for number, copy in self.changed.items():
            given, before = self._inputs[number], self.values[number]
            if type(before) is Tensor:
                self._backend.copy(copy, before)
                before.storage.changed()
            elif (target := np.asarray(given)).flags.writeable:
                # The other elements keep the digits that a copy in float32 has lost.
                after = self._backend.download(copy)
                np.copyto(target, after, "unsafe", after != before)


def _update_containers(
    containers: list[tuple[Any, Any, list[Any]]], originals: dict[int, Any]
) -> None:
    """Each has the caller's list or dict, the function's copy of it, and the copy's old items."""
    originals |= {id(copy): container for container, copy, _ in containers}
    for container, copy, before in containers:
        after = [*items_of(copy)]
        if [(key, id(x)) for key, x in after] == [(key, id(x)) for key, x in before]:
            continue
        if not isinstance(container, MutableMapping | MutableSequence):
            raise TypeError(f"a {type(container).__name__} cannot be changed")
        items = {key: originals.get(id(x), x) for key, x in after}
        container.clear()
        if isinstance(container, Mapping):
            container.update(items)
        else:
            container.extend(items.values())
