"""Captured functions: a bounded cache of recordings, and the passing of arguments and results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from copy import copy
from functools import wraps
from typing import TYPE_CHECKING, Any

from ._array import Array
from ._devices import warn_once
from ._dtypes import FLOAT32, INT32, DType, operand_values
from ._interrupts import held
from ._parameter import Parameter
from ._tape import Tape, local, setting, trace_checks

if TYPE_CHECKING:
    from ._compute import Compute

_MOST_RECORDINGS = 8


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """The same nest of tuples, lists and dicts, with everything else converted."""
    if isinstance(value, Mapping):
        return {key: _mapped(convert, item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return convert(value)
    items = [_mapped(convert, item) for item in value]
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)


def _is_input(value: Any) -> bool:
    """An array whose gradient is wanted is used where it is, like a parameter."""
    if isinstance(value, Array):
        return not value.requires_grad
    return hasattr(value, "__array__") and not isinstance(value, Parameter | type | str)


def _slot_dtype(values: Any) -> DType:
    """A view is copied in by an operation, which writes only these two types."""
    if isinstance(values, Array) and type(values) is not Array:
        return INT32 if values.dtype.kind in "biu" else FLOAT32
    dtype: DType = values.dtype
    return dtype


def _signature(value: Any, inputs: list[Any]) -> object:
    """What two calls must have in common to share a recording. Collects the inputs."""
    if _is_input(value):
        inputs.append(value if isinstance(value, Array) else operand_values(value))
        return inputs[-1].shape, _slot_dtype(inputs[-1])
    if isinstance(value, list | tuple):
        return type(value), *(_signature(item, inputs) for item in value)
    if isinstance(value, Mapping):
        return dict, *((key, _signature(item, inputs)) for key, item in value.items())
    if isinstance(value, int | float | str | slice | range):
        return type(value), repr(value)
    return id(value)  # The recording keeps the object alive.


class _Recording:
    def __init__(self, compute: Compute, signature: object, given: list[Any], tape: Tape) -> None:
        self.signature = signature
        self.tape = tape
        self._compute = compute
        self._inputs = [Array(compute, tape.backend.empty(x.shape, _slot_dtype(x))) for x in given]
        tape.inputs += [own._contents for own in self._inputs]

    def trace(self, function: Callable[..., Any], arguments: Any) -> None:
        inputs = iter(self._inputs)
        self._arguments = _mapped(lambda x: next(inputs) if _is_input(x) else x, arguments)
        args, kwargs = _mapped(lambda x: x, self._arguments)
        checks = [begin(self.tape) for begin in trace_checks]
        try:
            with setting(capturing=True, tape=self.tape):
                self._results = _mapped(_row_major, function(*args, **kwargs))
        finally:
            self.tape.end()
        for check in checks:
            check()

    def _refuse_aliases(self, given: list[Any]) -> None:
        """An argument is a copy, so a write to it, or to its original, would go unseen."""
        capture = self.tape.capture
        pairs = [(o, x) for o, x in zip(self._inputs, given, strict=True) if isinstance(x, Array)]
        for own, values in pairs:
            memory, written = values._strided.memory, capture.writes_to(own._memory)
            twice = sum(other._contents is values._contents for _, other in pairs) > 1
            if capture.writes_to(memory) or (written and (twice or capture.uses(memory))):
                raise ValueError(
                    f"the captured function writes to {values}, and reaches it both as this "
                    "argument and in another way"
                )

    def replay(self, given: list[Any]) -> Any:
        tape, copies = self.tape, []
        self._refuse_aliases(given)
        for own, values in zip(self._inputs, given, strict=True):
            if isinstance(values, Array):
                own[...] = values
                own._contents.extremes = values._contents.extremes
            else:
                own.write(values)
        for action in tape.before:
            action()

        def fresh(result: Any) -> Any:
            if not isinstance(result, Array):
                return result
            copies.append((result._memory, tape.backend.empty(result.shape, result.dtype)))
            return Array(self._compute, copies[-1][1])

        results = _mapped(fresh, self._results)
        with held:
            tape.capture.replay(copies)
            tape.replayed()
            for own, values in zip(self._inputs, given, strict=True):
                if isinstance(values, Array) and tape.capture.writes_to(own._memory):
                    values[...] = own
        for check in tape.checks:
            check()
        return results


def _row_major(result: Any) -> Any:
    if not isinstance(result, Array):
        inside = () if callable(result) else getattr(result, "__dict__", {}).values()
        if not isinstance(result, Parameter) and any(isinstance(x, Array) for x in inside):
            raise TypeError(
                f"a captured function returns arrays in tuples, lists or dicts, not in a "
                f"{type(result).__name__}"
            )
        return result
    return result.detach() if type(result) is Array else copy(result)


def _run_directly(compute: Compute, function: Callable[..., Any], arguments: Any) -> Any:
    """Under the same rules as a recording, so that a program moves between backends."""

    def placed(value: Any) -> Any:
        is_host = _is_input(value) and not isinstance(value, Array)
        return compute.array(operand_values(value)) if is_host else value

    args, kwargs = _mapped(placed, arguments)
    with setting(capturing=True):
        return _mapped(lambda x: copy(x) if isinstance(x, Array) else x, function(*args, **kwargs))


def captured(compute: Compute, function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, Array | Parameter):
        raise TypeError(f"capture takes a function, not {type(function).__name__}")
    backend, lock, misses = compute._backend, threading.Lock(), 0
    recordings: list[_Recording] = []  # the most recently used first

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal misses
        if local.capturing:
            return function(*args, **kwargs)
        given: list[Any] = []
        signature = _signature((args, kwargs), given), local.tracks_gradients
        for values in given:
            if isinstance(values, Array) and values._compute._backend is not backend:
                raise ValueError(f"{values} is not on {compute.device}, the capture's device")
        with lock:
            fitting = (r for r in recordings if r.signature == signature and r.tape.is_valid())
            if (recording := next(fitting, None)) is not None:
                recordings.remove(recording)
                misses = 0
            elif (capture := backend.begin_capture()) is not None:
                alive = [r for r in recordings if not any(dead() for dead in r.tape.obituaries)]
                recordings[:] = alive[: _MOST_RECORDINGS - 1]
                recording = _Recording(compute, signature, given, Tape(backend, capture))
                recording.trace(function, (args, kwargs))
                if (misses := misses + 1) == 2 * _MOST_RECORDINGS:
                    warn_once(
                        f"{getattr(function, '__name__', function)} is recorded anew at every "
                        "call. Keep its shapes and modules fixed, and pass what changes as arrays."
                    )
            if recording is not None:
                recordings.insert(0, recording)
                return recording.replay(given)
        return _run_directly(compute, function, (args, kwargs))

    return call
