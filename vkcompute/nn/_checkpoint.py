"""Activation checkpointing: a function's graph is kept, and the values in it are computed again.

The second run starts from what the first started from. So the buffers and attributes that the
function changes are set back for it, and set forward again afterwards.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from .._array.array import Array, tensor_of
from .._array.autograd import CHANGED, Saved, preserve_saved, rewrite_history, save
from .._array.modes import Checkpointed, NoGrad, in_mode, mode, tracks_gradients, versions
from .._base.errors import Error
from .._base.interrupts import held
from .._base.nests import leaves_of, map_nest
from .._base.tensor import Shape, Storage, Tensor, dense, serial_numbers

_DIFFERS = (
    "a checkpointed function did other work in backward() than before; leave its modules as they "
    "are, in train() or eval() and with the same arrays, until then"
)
_OTHER_VALUES = (
    "a checkpointed function used other numbers or host arrays in backward() than before. Draw "
    "random ones outside it, and pass them as arguments"
)
_MISSING = object()


def _put(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def _checksum(values: object) -> int:
    return zlib.crc32(values.tobytes() if isinstance(values, np.ndarray) else repr(values).encode())


class _Placeholder(NamedTuple):
    """Takes the place of a saved value, by its number among those that the function saves."""

    call: "_FirstRun"
    number: int

    def is_intact(self) -> bool:
        return self.call.is_intact()

    def unpack(self) -> Array:
        return self.call.recomputed(self.number)

    def storages(self) -> list[int]:
        return self.call.storages()


class _FirstRun(Checkpointed):
    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function, self.outer, self._autocast = function, mode.checkpoint, mode.autocast
        self._arguments = map_nest(_kept, arguments)
        self._given = {
            id(tensor_of(x).storage) for x in leaves_of(arguments) if isinstance(x, Array)
        }
        self.shapes: list[Shape] = []  # of the values that it would have saved
        self.draws: list[Any] = []
        self._checksums: list[int] = []  # of all that it has taken from the host
        self.made = range(next(serial_numbers), 2**63)  # the serial numbers of its own storages
        self.read: dict[int, tuple[weakref.ref[Storage], int]] = {}  # the others, with versions
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}
        self._assigned: dict[object, tuple[dict[str, Any], str, Any]] = {}
        self._values: list[Any] | None = None

    def save(self, tensor: Tensor) -> _Placeholder:
        self.shapes.append(tensor.shape)
        return _Placeholder(self, len(self.shapes) - 1)

    def _is_from_elsewhere(self, storage: Storage) -> bool:
        return storage.serial_number not in self.made and id(storage) not in self._given

    def note_read(self, storage: Storage) -> None:
        if self._is_from_elsewhere(storage):
            self.read.setdefault(storage.serial_number, (weakref.ref(storage), storage.version))
            versions.operands += 1  # The next step must raise the version that is noted here.
        super().note_read(storage)

    def note_write(self, target: Tensor) -> None:
        storage, type_ = target.storage, target.layout.type
        if self._is_from_elsewhere(storage) and storage.serial_number not in self._overwritten:
            whole = target.at(dense((storage.nbytes // type_.itemsize,), type_))
            self._overwritten[storage.serial_number] = whole, storage.backend.copy(whole)
        super().note_write(target)

    def note_assignment(self, attributes: dict[str, Any], name: str) -> None:
        before = attributes, name, attributes.get(name, _MISSING)
        self._assigned.setdefault((id(attributes), name), before)
        super().note_assignment(attributes, name)

    def note_host_values(self, values: object) -> None:
        self._checksums.append(_checksum(values))
        super().note_host_values(values)

    def remembered(self, draw: Callable[[], Any]) -> Any:
        self.draws.append(super().remembered(draw))
        return self.draws[-1]

    def is_intact(self) -> bool:
        arguments = [x.saved for x in leaves_of(self._arguments) if isinstance(x, _Argument)]
        for number, (reference, version) in self.read.items():
            if (storage := reference()) is None:
                raise Error(_DIFFERS)
            if storage.version != version and number not in self._overwritten:
                return False
        return all(x.is_intact() for x in arguments)

    def storages(self) -> list[int]:
        """The serial numbers of those that the second run reads."""
        arguments = [x.saved for x in leaves_of(self._arguments) if isinstance(x, _Argument)]
        return [*self.read, *(number for x in arguments for number in x.storages())]

    def recomputed(self, number: int) -> Array:
        if self._values is None:
            self._values = self._run_again()
            self._arguments, self.read, self._overwritten, self._assigned = None, {}, {}, {}
        value, self._values[number] = self._values[number], None
        return cast(Array, value.unpack())

    def _run_again(self) -> list[Any]:
        args, kwargs = map_nest(
            lambda x: x.array() if isinstance(x, _Argument) else x, self._arguments
        )
        with held, ExitStack() as afterwards:
            for attributes, name, before in self._assigned.values():
                afterwards.callback(_put, attributes, name, attributes.get(name, _MISSING))
                _put(attributes, name, before)
            for whole, earlier in self._overwritten.values():
                afterwards.callback(_set_back(whole, earlier))
            second = _SecondRun(self, (args, kwargs))
            in_mode(
                partial(self._function, *args, **kwargs),
                checkpoint=second,
                no_grad=NoGrad(),
                autocast=self._autocast,
            )
            if self.shapes != second.shapes or second.draws or not second.has_read_the_same():
                raise Error(_DIFFERS)
            first = iter(self._checksums)  # It may have more, from filling a cache.
            if not all(checksum in first for checksum in second.checksums):
                raise Error(_OTHER_VALUES)
            if not all(saved.is_intact() for saved in second.values):
                raise Error(CHANGED)
        return second.values


def _set_back(whole: Tensor, before: Tensor) -> Callable[[], None]:
    """Gives it its earlier contents, and returns what undoes that and all later writes."""
    storage, backend = whole.storage, whole.storage.backend
    now, known = backend.copy(whole), (storage.version, storage.saved, storage.bounds)
    backend.copy(before, whole)
    storage.saved = storage.bounds = None

    def set_forward() -> None:
        preserve_saved(storage)
        backend.copy(now, whole)
        storage.version, storage.saved, storage.bounds = known

    return set_forward


class _Argument:
    def __init__(self, array: Array) -> None:
        self.saved, self._has_gradient = save(array), array.requires_grad

    def array(self) -> Array:
        """The argument again, with a history if it had one, so that both runs save the same."""
        array: Array = self.saved.unpack()
        if self._has_gradient:
            rewrite_history(array)
        return array


def _kept(argument: Any) -> Any:
    if isinstance(argument, Array):
        return _Argument(argument)
    return argument.copy() if isinstance(argument, np.ndarray) else argument


class _SecondRun(Checkpointed):
    """The run in `backward()`, which really saves. It reuses the first run's random numbers."""

    def __init__(self, first: _FirstRun, arguments: Any) -> None:
        given = [tensor_of(x).storage for x in leaves_of(arguments) if isinstance(x, Array)]
        self._given = {storage.serial_number for storage in given}
        self._first, self._start = first, next(serial_numbers)
        self._read: set[int] = set()
        self.draws = deque(first.draws)
        self.values: list[Saved] = []
        self.checksums: list[int] = []
        self.shapes: list[Shape] = []

    def save(self, tensor: Tensor) -> Saved:
        self.shapes.append(tensor.shape)
        self.values.append(saved := Saved(tensor))
        return saved

    def note_read(self, storage: Storage) -> None:
        if storage.serial_number < self._start:
            self._read.add(storage.serial_number)

    def has_read_the_same(self) -> bool:
        """It may also read what the first run has made, and left in some cache."""
        older = {number for number in self._read - self._given if number not in self._first.made}
        return older == self._first.read.keys() - self._given

    def note_host_values(self, values: object) -> None:
        self.checksums.append(_checksum(values))

    def remembered(self, draw: Callable[[], Any]) -> Any:
        if not self.draws:
            raise Error(_DIFFERS)
        return self.draws.popleft()


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function(*args, **kwargs)`, and keep none of its intermediate results.

    `backward()` calls it again to get them, which trades time for memory. Dropout makes the same
    choices both times, and the gradients are those of a plain call.
    """
    if not tracks_gradients():
        return function(*args, **kwargs)
    first = _FirstRun(function, (args, kwargs))
    result = in_mode(partial(function, *args, **kwargs), checkpoint=first)
    first.made = range(first.made.start, next(serial_numbers))
    return result
