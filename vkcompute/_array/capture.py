"""Captured functions: tracing one, finding a recording that fits a call, and replaying that."""

import copy
import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np

from .._base.dtypes import operand_values
from .._base.errors import Error, warn_once
from .._base.interrupts import held
from .._base.nests import leaves_of, map_nest
from .._base.tensor import Layout, Storage, Tensor, dense, empty, strided, strided_view
from .._engine.backend import Backend
from .._engine.cache import Cache
from .._engine.recording import Recording
from .._engine.trace import Trace, traced
from .._engine.vulkan import VulkanBackend
from .._engine.workspace import Workspace
from .array import Array, Operators, Parameter, describe, tensor_of, wrap
from .autograd import is_leaf
from .guards import Guards, Tracing
from .modes import CaptureContext, ValueCheck, in_mode, mode, settings, trace_hooks
from .operands import as_array, type_of
from .ranges import check_now

_MOST_RECORDINGS = 64
_MISSES_BEFORE_A_WARNING = 16


def _is_input(value: Any) -> bool:
    """An array whose gradient is wanted is used where it is, like a parameter."""
    if isinstance(value, Array):
        return not value.requires_grad
    return hasattr(value, "__array__") and not isinstance(value, Parameter | type | str)


def _signature(value: Any, inputs: list[Any], layouts: list[Layout]) -> object:
    """What two calls must have in common to share a recording. It collects the inputs."""
    if isinstance(value, list | tuple):
        return type(value), *[_signature(item, inputs, layouts) for item in value]
    if _is_input(value):
        values, type_ = (
            (tensor_of(value), type_of(value))
            if isinstance(value, Array)
            else operand_values(value)
        )
        inputs.append(values)
        layouts.append(dense(values.shape, type_))
        return layouts[-1]
    if isinstance(value, Mapping):
        return dict, *[(key, _signature(item, inputs, layouts)) for key, item in value.items()]
    if isinstance(value, int | float | str | slice | range):
        return type(value), repr(value)
    return id(value)  # The guards notice if it is gone.


@dataclass(frozen=True)
class _Made:
    """Stands for an array that each replay makes anew."""

    slot: int
    layout: Layout
    whole: bool


@dataclass(frozen=True)
class _Same:
    value: Any


class _CapturedCall:
    """One trace of a function: its recording, its guards, and what it returned and assigned."""

    def __init__(self, backend: VulkanBackend, checks: bool) -> None:
        self._backend, self._trace = backend, Trace(backend)
        self._trace.checksums = {} if checks else None

    def trace(
        self,
        function: Callable[..., Any],
        arguments: Any,
        layouts: Sequence[Layout],
        workspace: Workspace,
    ) -> tuple[dict[int, Storage], dict[int, Storage]]:
        """Returns the externals on which it is to run first, and the results that have escaped."""
        trace = self._trace
        try:
            self._run_python(function, arguments, layouts)
            if trace.survivors().keys() & trace.written and not self.guards.is_spent:
                gc.collect()
            escaped = {slot: s for slot, s in trace.survivors().items() if s.nbytes}
        finally:
            trace.close()
        if escaped.keys() & trace.written and not self.guards.is_spent:
            # Only the function's Python can put further results where these are.
            self.guards.changed, self.guards.is_spent = "the place where it keeps a result", True
        self._written, self._sizes, self._constants = trace.written, trace.sizes, trace.constants
        self._changed_inputs = [slot for slot in self._changeable if slot in trace.written]
        made = [
            (place.is_gradient, x) for place, value in self._assignments for x in leaves_of(value)
        ]
        made += [(False, x) for x in leaves_of(self._results)]
        slots = [
            (kept, x.slot)
            for kept, x in made
            if isinstance(x, _Made) and x.slot in trace.temporaries
        ]
        self._kept = [*dict.fromkeys(slot for kept, slot in slots if kept)]
        self._copied = [
            *dict.fromkeys([slot for kept, slot in slots if not kept] + self._changed_inputs)
        ]
        self._copied += [slot for slot in escaped if slot not in self._copied]
        self._recording = Recording(
            self._backend, trace, workspace, self._inputs, self._copied, self._kept
        )
        self.fingerprint = None if trace.checksums is None else self._fingerprint()
        del self._trace
        return trace.externals, escaped

    def _run_python(
        self, function: Callable[..., Any], arguments: Any, layouts: Sequence[Layout]
    ) -> None:
        trace, tracing = self._trace, Tracing(self._trace)
        self._context = context = CaptureContext(trace, tracing)
        inputs = [wrap(empty(self._backend, layout.shape, layout.type)) for layout in layouts]
        self._inputs, remaining = [trace.slot(tensor_of(x).storage) for x in inputs], iter(inputs)
        objects = [x for x in leaves_of(arguments) if not _is_input(x)]
        args, kwargs = map_nest(lambda x: next(remaining) if _is_input(x) else x, arguments)
        tracing.follow(function, getattr(function, "__name__", "the function"))
        for value in objects:
            tracing.follow(value, "an argument")
        endings = [begin(context) for begin in trace_hooks]

        def call() -> Any:
            return map_nest(self._result, function(*args, **kwargs))

        try:
            self._results = traced(trace, lambda: in_mode(call, capturing=True, capture=context))
            for ending in endings:
                ending()
        finally:
            assignments = tracing.take_back_assignments()
        # The caller's array could not take a gradient, so it does not take those values either.
        self._changeable = [
            slot for slot, x in zip(self._inputs, inputs, strict=True) if not x.requires_grad
        ]
        self._assignments = [
            (place, self._assigned(value, tracing)) for place, value in assignments
        ]
        self.guards = Guards(tracing, objects)
        for place, _ in assignments:
            place.first = None
        del context.trace, context.guards
        vars(tracing).clear()  # It is in a cycle, and would keep arrays until a collection.

    def _assigned(self, value: Any, tracing: Tracing) -> Any:
        """A nest that each replay makes anew, or else the very object, inside a `_Same`."""
        is_new = type(value) in (list, dict) and id(value) not in tracing.followed
        if is_new or any(map(_is_made, leaves_of(value))):
            return map_nest(self._stand_in, value)
        return _Same(value)

    def _stand_in(self, value: Any) -> Any:
        if not _is_made(value):
            return value
        tensor = tensor_of(value)
        return _Made(self._trace.slot(tensor.storage), tensor.layout, tensor.whole)

    def _result(self, value: Any) -> Any:
        if not isinstance(value, Array):
            return _refusing_hidden_arrays(value)
        tensor = tensor_of(value)
        is_own = tensor.whole and self._trace.is_temporary(tensor.storage)
        return self._stand_in(wrap(tensor) if is_own else copy.copy(value))

    def _fingerprint(self) -> list[tuple[str, object]]:
        """All that a replay does, as comparable data, each part with words for it."""
        trace = self._trace

        def plain(values: Any) -> list[Any]:
            return [repr(x) if isinstance(x, float | np.ndarray) else x for x in values]

        calls = [
            (f"operation {i}, {type(op).__name__}", (type(op), op, outputs, plain(inputs)))
            for i, (op, outputs, inputs) in enumerate(trace.calls)
        ]
        assigned = [
            (place.label, plain(leaves_of(x.value if isinstance(x, _Same) else x)))
            for place, x in self._assignments
        ]
        return [
            *calls,
            ("the number of operations", len(calls)),
            ("a host array or a list that it uses", trace.checksums),
            ("its result", plain(leaves_of(self._results))),
            *((f"what it assigns to {label}", value) for label, value in assigned),
            ("what it assigns", len(assigned)),
        ]

    def is_obsolete(self) -> bool:
        return self.guards.can_never_hold() or any(x() for x in self._context.invalidations)

    def externals_now(self) -> dict[int, Storage] | None:
        """None if a replay would not equal the eager run."""
        externals = self.guards.storages()
        if externals is None:
            return None
        return externals if all(holds() for holds in self._context.conditions) else None

    def replay(
        self, inputs: Sequence[Any], externals: dict[int, Storage], escaped: dict[int, Storage]
    ) -> Any:
        backend, context = self._backend, self._context
        self._refuse_aliases(inputs, externals)
        for (slot, layout), check in context.input_checks:
            if (storage := externals.get(slot) or self._constants.get(slot)) is not None:
                check_now(Tensor(storage, layout).at(layout), check)
            else:
                _check_input(inputs[slot], layout, check)
        for action in context.before:
            action()
        copied, kept = (
            {s: escaped.get(s) or Storage(backend, self._sizes[s]) for s in own}
            for own in (self._copied, self._kept)
        )

        def maker(storages: dict[int, Storage]) -> Callable[[Any], Any]:
            def make(x: Any) -> Any:
                if not isinstance(x, _Made):
                    return x
                storage = storages.get(x.slot) or externals.get(x.slot) or self._constants[x.slot]
                return wrap(Tensor(storage, x.layout, x.whole))

            return make

        values = [*inputs, *self._recording.values_to_feed()]
        for place, _ in self._assignments:
            if place.is_gradient and not place.is_read:
                place.put(None)  # Its memory is free for the new one.
        self._recording.replay([*externals.values()], values, [*copied.values()], [*kept.values()])
        for slot, storage in externals.items():
            if slot in self._written:
                storage.changed()
        make, make_kept = maker(copied), maker(kept)
        for place, value in self._assignments:
            convert = make_kept if place.is_gradient else make
            place.put(value.value if isinstance(value, _Same) else map_nest(convert, value))
        for action in context.after:
            action()
        for slot in self._changed_inputs:
            if type(given := inputs[slot]) is Tensor:
                backend.copy(Tensor(copied[slot], dense(given.shape, given.layout.type)), given)
                given.storage.changed()
        for tensor, check in context.later_checks:
            check.verify(backend.download(tensor))
        return map_nest(make, self._results)

    def _refuse_aliases(self, inputs: Sequence[Any], externals: dict[int, Storage]) -> None:
        """An argument is a copy, so a write to it, or to its original, would go unseen."""
        slots: dict[Storage, list[int]] = {}
        for slot, given in enumerate(inputs):
            if type(given) is Tensor:
                slots.setdefault(given.storage, []).append(slot)
        for slot, storage in externals.items() if slots else ():
            slots.get(storage, []).append(slot)
        for own in slots.values():
            if len(own) > 1 and not self._written.isdisjoint(own):
                raise ValueError(
                    f"the captured function writes to {describe(wrap(inputs[own[0]]))}, and "
                    "reaches it both as this argument and in another way"
                )


def _is_made(value: Any) -> bool:
    return isinstance(value, Array) and not is_leaf(value)


def _check_input(given: Any, layout: Layout, check: ValueCheck) -> None:
    """`layout` is that of the checked values in the argument's row-major copy."""
    if type(given) is Tensor:
        if given.layout.contiguous:
            offset = given.layout.offset + layout.offset
            return check_now(
                given.at(strided(layout.shape, layout.strides, offset, layout.type)), check
            )
        if given.storage.bounds is not None and check.fit(given.storage.bounds):
            return None
        given = given.storage.backend.download(given)
    return check.verify(strided_view(np.ascontiguousarray(given), layout))


def _refusing_hidden_arrays(result: Any) -> Any:
    inside = () if callable(result) else getattr(result, "__dict__", {}).values()
    if not isinstance(result, Parameter) and any(isinstance(x, Array) for x in inside):
        raise TypeError(
            "a captured function returns arrays in tuples, lists or dicts, not in a "
            + type(result).__name__
        )
    return result


def _run_directly(backend: Backend, function: Callable[..., Any], arguments: Any) -> Any:
    """On the CPU, under the same rules as a recording, so that a program moves between backends."""

    def call() -> Any:
        return map_nest(
            lambda x: copy.copy(x) if isinstance(x, Array) else x, function(*args, **kwargs)
        )

    args, kwargs = map_nest(
        lambda x: as_array(backend, x) if _is_input(x) and not isinstance(x, Array) else x,
        arguments,
    )
    return in_mode(call, capturing=True)


class _Captured:
    def __init__(self, backend: Backend, function: Callable[..., Any], checks: bool) -> None:
        self._backend, self._function, self._checks = backend, function, checks
        self._name = getattr(function, "__name__", type(function).__name__)
        self._cache: Cache[_CapturedCall] = backend.new_cache(_MOST_RECORDINGS)
        self._lock, self._misses = threading.Lock(), 0

    def call(self, arguments: Any) -> Any:
        backend, cache = self._backend, self._cache
        inputs: list[Any] = []
        layouts: list[Layout] = []
        key = _signature(arguments, inputs, layouts), settings()
        for given in inputs:
            if type(given) is Tensor and given.storage.backend is not backend:
                raise ValueError(
                    f"{describe(wrap(given))} is not on {backend.label}, the capture's device"
                )
        if not isinstance(backend, VulkanBackend) or cache.workspace is None:
            return _run_directly(backend, self._function, arguments)
        externals: Any = None
        reason = "its arguments' shapes or values"

        def fits(call: _CapturedCall) -> bool:
            nonlocal externals, reason
            externals = call.externals_now()
            reason = call.guards.changed or "something that it reads"
            return externals is not None

        with self._lock:
            if (found := cache.find(key, fits)) is not None and not self._checks:
                self._misses = 0
                return found.replay(inputs, externals, {})
            cache.discard(_CapturedCall.is_obsolete)
            call = _CapturedCall(backend, self._checks)
            traced_on, escaped = call.trace(self._function, arguments, layouts, cache.workspace)
            if found is not None:
                self._compare(found, externals, call, traced_on)
                cache.discard(lambda other: other is found)
            self._misses = 0 if found else self._misses + 1
            if self._misses == _MISSES_BEFORE_A_WARNING and found is None:
                warn_once(
                    f"{self._name} is recorded anew at every call, because of a change to "
                    f"{reason}, which it can read. Keep that fixed, or hold it in a device array."
                )
            return cache.add(key, lambda: call).replay(inputs, traced_on, escaped)

    def _compare(
        self, old: _CapturedCall, old_externals: object, new: _CapturedCall, externals: object
    ) -> None:
        before, now = old.fingerprint or [], new.fingerprint or []
        differing = (
            what for (what, a), (_, b) in zip(now, before, strict=False) if not _equal(a, b)
        )
        what = next(
            differing, None if old_externals == externals else "a device array that it uses"
        )
        if what is not None:
            raise Error(
                f"a replay of {self._name} would have differed from its eager run, first in "
                f"{what}. It depends on something that a capture cannot see; make that an argument."
            )


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):  # which may hold parameters
        return len(a) == len(b) and all(
            x is y or (not isinstance(x, Operators) and x == y) for x, y in zip(a, b, strict=True)
        )
    return bool(a == b)


def captured(backend: Backend, function: Callable[..., Any], checks: bool) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, Operators):
        raise TypeError(f"capture takes a function, not {type(function).__name__}")
    state = _Captured(backend, function, checks)

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.capturing:
            return function(*args, **kwargs)
        with held:
            return state.call((args, kwargs))

    return call
