"""Activation checkpointing: a function's graph is kept, and the values in it are computed again."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from .._array.array import Array, tensor_of
from .._array.autograd import Saved, rewrite_history, save
from .._array.modes import NoGrad, in_mode, mode, tracks_gradients
from .._base.errors import Error
from .._base.nests import leaves_of, map_nest
from .._base.tensor import Shape, Storage, Tensor


class _Placeholder(NamedTuple):
    """Takes the place of a saved value, by its number among those that the function saves."""

    call: "_FirstRun"
    number: int

    def is_intact(self) -> bool:
        return self.call.is_intact()

    def unpack(self) -> Array:
        return self.call.recomputed(self.number)


class _FirstRun:
    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function, self._outer = function, mode.checkpoint
        self._arguments = map_nest(lambda x: _Argument(x) if isinstance(x, Array) else x, arguments)
        self.shapes: list[Shape] = []  # of the values that it would have saved
        self.draws: list[Any] = []
        self.written: dict[int, weakref.ref[Storage]] = {}
        self._read: dict[int, tuple[weakref.ref[Storage], int]] = {}
        self._values: list[Any] | None = None

    def save(self, tensor: Tensor) -> _Placeholder:
        self.shapes.append(tensor.shape)
        return _Placeholder(self, len(self.shapes) - 1)

    def note_read(self, storage: Storage) -> None:
        self._read[id(storage)] = weakref.ref(storage), storage.version

    def skips_write(self, storage: Storage) -> bool:
        self.written[id(storage)] = weakref.ref(storage)
        return self._outer is not None and self._outer.skips_write(storage)

    def remembered(self, draw: Callable[[], Any]) -> Any:
        self.draws.append(draw() if self._outer is None else self._outer.remembered(draw))
        return self.draws[-1]

    def finish(self, own: Any) -> None:
        """Of what it has read, only what comes from elsewhere has to stay as it is."""
        skipped = {id(tensor_of(x).storage) for x in leaves_of(own) if isinstance(x, Array)}
        skipped |= self.written.keys()
        self._read = {key: x for key, x in self._read.items() if x[0]() and key not in skipped}

    def is_intact(self) -> bool:
        arguments = [x.saved for x in leaves_of(self._arguments) if isinstance(x, _Argument)]
        others = [(reference(), version) for reference, version in self._read.values()]
        return all(x.is_intact() for x in arguments) and all(
            not s or s.version == v for s, v in others
        )

    def recomputed(self, number: int) -> Array:
        if self._values is None:
            second = _SecondRun(self)
            args, kwargs = map_nest(
                lambda x: x.array() if isinstance(x, _Argument) else x, self._arguments
            )
            in_mode(partial(self._function, *args, **kwargs), checkpoint=second, no_grad=NoGrad())
            if self.shapes != second.shapes or second.draws:
                raise Error(_DIFFERS)
            self._values, self._arguments = second.values, None
        value, self._values[number] = self._values[number], None
        return cast(Array, value.unpack())


class _Argument:
    def __init__(self, array: Array) -> None:
        self.saved, self._has_gradient = save(array), array.requires_grad

    def array(self) -> Array:
        """It needs a history, so that the second run saves the same values as the first."""
        array: Array = self.saved.unpack()
        if self._has_gradient:
            rewrite_history(array)
        return array


class _SecondRun:
    """It has the first run's random numbers, and does not write to buffers again."""

    def __init__(self, first: _FirstRun) -> None:
        self._written, self.draws = first.written, deque(first.draws)
        self.values: list[Any] = []
        self.shapes: list[Shape] = []

    def save(self, tensor: Tensor) -> Saved:
        self.shapes.append(tensor.shape)
        self.values.append(saved := Saved(tensor))
        return saved

    def note_read(self, storage: Storage) -> None:
        pass

    def skips_write(self, storage: Storage) -> bool:
        return id(storage) in self._written and self._written[id(storage)]() is storage

    def remembered(self, draw: Callable[[], Any]) -> Any:
        if not self.draws:
            raise Error(_DIFFERS)
        return self.draws.popleft()


_DIFFERS = (
    "a checkpointed function did other work in backward() than before; leave its modules as they "
    "are, in train() or eval(), until then"
)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function(*args, **kwargs)`, and keep none of its intermediate results.

    `backward()` calls it again to get them, which trades time for memory. Dropout makes the same
    choices both times, and the gradients are those of a plain call.
    """
    if not tracks_gradients():
        return function(*args, **kwargs)
    first = _FirstRun(function, (args, kwargs))
    result = in_mode(partial(function, *args, **kwargs), checkpoint=first)
    first.finish((args, kwargs, result))
    return result
