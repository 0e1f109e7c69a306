"""Guards: a recording is replayed only while each place that its function read holds the same."""

import weakref
from collections.abc import Callable
from functools import partial
from operator import getitem
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .._base.tensor import Storage
from .._engine.trace import Trace
from .array import Array, tensor_of
from .autograd import history_of
from .places import PLAIN, Place, Survey, put_item

_BY_VALUE = (*PLAIN, MethodType)


class _AnyArray(NamedTuple):
    """Matches an array of this form. A replay works on whichever it finds there."""

    slot: int | None
    form: object


class _Items(NamedTuple):
    """Matches a tuple, item by item."""

    type: type
    patterns: list[Any]


def _form(array: Array) -> object:
    tensor = tensor_of(array)
    return tensor.layout, tensor.storage.nbytes, tensor.storage.backend, history_of(array)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _BY_VALUE) and bool(a == b) and (a != 0 or repr(a) == repr(b))


def _matches(value: Any, pattern: Any, storages: dict[int, Any]) -> bool:
    """It enters the storage of each array that has taken the place of one that is gone."""
    kind = type(pattern)
    if kind is weakref.ref:
        return value is pattern or (value is not None and value is pattern())
    if kind is _AnyArray:
        if not isinstance(value, Array) or _form(value) != pattern.form:
            return False
        if pattern.slot not in storages:
            return True
        # While the traced one lives, the function might also reach it in some other way.
        storage = storages[pattern.slot] = storages[pattern.slot] or tensor_of(value).storage
        return storage is tensor_of(value).storage
    if kind is _Items:
        return (
            type(value) is pattern.type
            and len(value) == len(pattern.patterns)
            and all(
                x is own or _matches(x, own, storages)
                for x, own in zip(value, pattern.patterns, strict=True)
            )
        )
    return _same(value, pattern)


class Tracing(Survey):
    """What the guards are made from, while the function runs."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.forms: dict[int, tuple[Array, object]] = {}  # of the arrays from outside, at first use

    def use(self, array: Array) -> None:
        if id(array) not in self.forms and not self.trace.is_temporary(tensor_of(array).storage):
            self.forms[id(array)] = array, _form(array)

    def take_back_assignments(self) -> list[tuple[Place, Any]]:
        """After the trace. Nothing has run yet, and each replay makes them anew."""
        assignments = []
        for place in self.places.values():
            if place.is_tally and not place.is_read:
                continue
            for own in _replaced_items(place) if place.put is None else [place]:
                if not _same(value := own.get(), own.first) or own.is_assigned:
                    assignments.append((own, value))
                    own.put(own.first)
                else:  # It may or may not have been given the value that it had.
                    own.is_read = True
        return assignments


def _replaced_items(contents: Place) -> list[Place]:
    """Of a list or a dict whose keys are as they were."""
    items, before, places = contents.container, contents.first, []
    if items is None or not isinstance(before, tuple):
        return []
    keys = tuple(items if isinstance(items, dict) else range(len(items)))
    if not _same(
        keys, before[: len(before) // 2] if isinstance(items, dict) else (*range(len(before)),)
    ):
        return []
    for key, first in zip(keys, before[len(before) - len(keys) :], strict=True):
        if not _same(items[key], first):
            get, put = partial(getitem, items, key), partial(put_item, items, key)
            places.append(place := Place(contents.label, get, put))
            place.first = first
    return places


class Guards:
    """They keep no array or module alive."""

    def __init__(self, tracing: Tracing, arguments: list[Any]) -> None:
        """`arguments` are those that the call's signature has by their identity."""
        self.changed = ""  # the label of what has last ruled out a replay
        self.is_spent = False  # if the function itself has changed what it depends on
        self._checks: list[tuple[Callable[[], Any], Any, str]] = []
        self._objects: list[weakref.ref[Any]] = []
        self._storages = {slot: weakref.ref(s) for slot, s in tracing.trace.externals.items()}
        self._unplaced = set(self._storages)
        self._forms = [(weakref.ref(array), form) for array, form in tracing.forms.values()]
        self._arguments = [self._pattern(value, tracing) for value in arguments]
        for place in tracing.generators:
            if place.get() != place.first:
                self.changed, self.is_spent = place.label, True
        for place in tracing.places.values():
            if place.is_read and place.put is None and not _same(place.get(), place.first):
                self.changed, self.is_spent = place.label, True
            elif place.is_read:
                self._checks.append((place.get, self._pattern(place.first, tracing), place.label))
            place.first = place.container = None

    def _pattern(self, value: Any, tracing: Tracing) -> Any:
        if isinstance(value, Array):
            slot = tracing.trace.find(tensor_of(value).storage)
            self._unplaced.discard(slot)
            return _AnyArray(slot, tracing.forms.get(id(value), (value, _form(value)))[1])
        if isinstance(value, tuple):
            patterns = [self._pattern(item, tracing) for item in value]
            is_plain = all(a is b for a, b in zip(value, patterns, strict=True))
            return value if is_plain else _Items(type(value), patterns)
        if type(value).__weakrefoffset__ and not isinstance(
            value, (*_BY_VALUE, FunctionType, type, ModuleType)
        ):
            self._objects.append(reference := weakref.ref(value))
            return reference
        return value

    def can_never_hold(self) -> bool:
        needed = (*self._objects, *[self._storages[slot] for slot in self._unplaced])
        return self.is_spent or any(reference() is None for reference in needed)

    def storages(self) -> dict[int, Storage] | None:
        """What the trace's externals are now, by slot, or None if a replay would be stale."""
        found: dict[int, Any] = {slot: reference() for slot, reference in self._storages.items()}
        for get, pattern, label in self._checks:
            if (value := get()) is not pattern and not _matches(value, pattern, found):
                self.changed = label
                return None
        for reference, form in self._forms:
            if (array := reference()) is not None and _form(array) != form:
                return None
        if self.is_spent or any(type(x) is weakref.ref and x() is None for x in self._arguments):
            return None
        return found if len({*map(id, found.values())} - {id(None)}) == len(found) else None
