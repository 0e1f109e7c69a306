"""What a traced function read and assigned in Python, so that a replay can stand in for it.

Modules, parameters and arrays report each attribute that is read or set. From the values there,
and from the function's outer variables, the guards follow containers, functions and plain objects.
Every place that they reach is compared before a replay.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.nests import leaves_of
from .._base.tensor import Storage
from .._engine.trace import Trace
from .array import Array, Operators, tensor_of
from .autograd import history_of
from .modes import mode

MISSING: Any = object()
Names = frozenset[str] | None
_PLAIN = (bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, MethodType)
# Anything larger is taken for data that the function only looks up, and is compared by identity.
_MOST_ITEMS, _MOST_BYTES, _MOST_DEPTH = 1024, 2**24, 8


class Watched:
    """The base of classes that report their own attributes."""

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if mode.capture is not None:
                mode.capture.guards.read(self, name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            if mode.capture is not None:
                mode.capture.guards.write(self, name)
            object.__setattr__(self, name, value)

        def __delattr__(self, name):
            if mode.capture is not None:
                mode.capture.guards.write(self, name)
            object.__delattr__(self, name)


def attributes_of(owner: object) -> dict[str, Any]:
    """As `vars`, unseen by the guards."""
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes


def guarded(owner: object, derive: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Returns `derive(owner)`. A capture then depends on that, rather than on all that it read."""
    if mode.capture is not None:
        mode.capture.guards.derived(owner, derive)
    return derive(owner)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b) and (a != 0 or repr(a) == repr(b))


def _put_item(items: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        items.pop(key, None)
    else:
        items[key] = value


def _list_item(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else MISSING


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _contents(values: Any) -> tuple[Any, ...]:
    array = np.asarray(values)
    return array.shape, array.dtype, array.tobytes()


def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return frozenset(code.co_names).union(*nested)


class Place:
    """Somewhere that holds a value: an attribute, an item or a variable."""

    def __init__(self, label: str, get: Callable[[], Any], put: Any) -> None:
        self.label, self.get, self.put = label, get, put
        self.first = get()  # its value before the trace
        self.is_read = self.is_gradient = False
        self.outer: Any = MISSING  # For what no module leads to: the container that this is about.


class _ArrayGuard(NamedTuple):
    """A place with an array. A replay works on whatever array of that layout it finds there."""

    get: Callable[[], Any]
    slot: int | None
    form: object
    label: str


def _form(value: Any) -> object:
    if not isinstance(value, Array):
        return None
    tensor = tensor_of(value)
    return tensor.layout, tensor.storage.nbytes, tensor.storage.backend, history_of(value)


class Guards:
    def __init__(self, trace: Trace) -> None:
        self._trace: Any = trace
        self._places: dict[object, Place] = {}
        self._followed: dict[object, object] = {}
        self._used: dict[int, Array] = {}
        self._generators: list[tuple[Any, object, str]] = []
        self._values: list[
            tuple[Callable[[], Any], Any, str]
        ] = []  # a getter, its value and a label
        self._arrays: list[_ArrayGuard] = []
        self.changed = ""  # the label of what has last ruled out a replay
        self.is_spent = False  # if the function itself has changed what it depends on

    def _place(
        self, key: object, label: str, get: Any, put: Any, outer: Any = MISSING
    ) -> Place | None:
        """None if it is known already."""
        if key in self._places:
            return None
        place = self._places[key] = Place(label, get, put)
        place.outer = outer
        return place

    def _attribute(self, owner: object, name: str) -> Place | None:
        label = f"{type(owner).__name__}.{name}"
        if (
            name == "_grad"
            or not hasattr(type(owner), "__dict__")
            or not type(owner).__dictoffset__
        ):
            get, put = partial(getattr, owner, name, MISSING), partial(setattr, owner, name)
            if (place := self._place((id(owner), name), label, get, put)) is not None:
                place.is_gradient = name == "_grad"
            return place
        items = attributes_of(owner)
        return self._place(
            (id(items), name),
            label,
            partial(items.get, name, MISSING),
            partial(_put_item, items, name),
        )

    def read(self, owner: object, name: str) -> None:
        if name == "__dict__":
            return self._follow(attributes_of(owner), type(owner).__name__, None, 0)
        if (place := self._attribute(owner, name)) is not None:
            if place.first is MISSING and not name.startswith("__"):
                get = partial(getattr, type(owner), name, MISSING)
                self._watch(self._place((type(owner), name), place.label, get, None), None, 0)
            self._watch(place, None, 0)

    def write(self, owner: object, name: str) -> None:
        # A property's setter reports what it sets.
        if isinstance(owner, Operators) or not isinstance(
            getattr(type(owner), name, None), property
        ):
            self._attribute(owner, name)

    def derived(self, owner: object, derive: Callable[[Any], object]) -> None:
        """The work depends on a tuple that this function derives from the owner."""
        place = self._place((id(owner), derive), type(owner).__name__, partial(derive, owner), None)
        if place is not None:
            place.is_read = True

    def use(self, array: Array) -> None:
        if not self._trace.is_temporary(tensor_of(array).storage):
            self._used[id(array)] = array
            self._followed.setdefault(("form", id(array)), _form(array))

    def follow(self, value: object, label: str, names: Names = None) -> None:
        """Such as the captured function, or an argument that is passed as it is."""
        self._follow(value, label, names, 0)

    def _watch(self, place: Place | None, names: Names, depth: int) -> None:
        if place is not None:
            place.is_read = True
            self._follow(place.first, place.label, names, depth + 1)

    def _follow(self, value: Any, label: str, names: Names, depth: int) -> None:
        """`names` are all that the code can ask of outer objects. None stands for any name."""
        key: object = id(value), names
        if value is None or depth > _MOST_DEPTH or key in self._followed:
            return
        self._followed[key] = value, names
        outer = MISSING if names is None else value

        def watch(key: object, get: Any, put: Any = None, label: str = label) -> None:
            self._watch(self._place(key, label, get, put, outer), names, depth)

        if isinstance(value, MethodType | FunctionType):
            self._follow_function(value, depth)
        elif isinstance(value, partial):
            self._follow((value.func, value.args, value.keywords), label, names, depth)
        elif isinstance(value, np.random.Generator):
            self._generators.append((value, value.bit_generator.state, label))
        elif isinstance(value, (*_PLAIN, Operators, Watched, type)) or _is_ours(type(value)):
            return
        elif isinstance(value, dict | list | tuple | set | deque) and len(value) <= _MOST_ITEMS:
            if isinstance(value, dict):
                for item in value:
                    watch(
                        (id(value), item),
                        partial(value.get, item, MISSING),
                        partial(_put_item, value, item),
                    )
            elif isinstance(value, list):
                for i in range(len(value)):
                    watch(
                        (id(value), i), partial(_list_item, value, i), partial(_put_item, value, i)
                    )
            else:
                for item in value:
                    self._follow(item, label, names, depth + 1)
            watch(
                (id(value), len), partial(len if isinstance(value, list | tuple) else tuple, value)
            )
        elif isinstance(value, dict | list | set | deque):
            watch((id(value), len), partial(len, value))
        elif hasattr(type(value), "__array__"):
            with suppress(TypeError, RuntimeError):  # A tensor of torch's may refuse.
                if getattr(value, "nbytes", inf) <= _MOST_BYTES:
                    watch((id(value), len), partial(_contents, value))
        else:
            slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
            for name in [*getattr(value, "__dict__", ()), *slots]:
                if (name in names) if names is not None else not isinstance(value, ModuleType):
                    get, put = partial(getattr, value, name, MISSING), partial(setattr, value, name)
                    watch((id(value), name), get, put, f"{label}.{name}")
            for name in ("__call__", *(names or ())):
                if isinstance(method := getattr(type(value), name, None), FunctionType):
                    self._follow_function(MethodType(method, value), depth + 1)

    def _follow_function(self, given: Any, depth: int) -> None:
        """Its outer variables, if it is the program's own and not a library's."""
        function = getattr(given, "__func__", given)
        if isinstance(function, FunctionType) and "__wrapped__" in vars(function):
            self._follow(vars(function)["__wrapped__"], function.__name__, frozenset(), depth)
        key: object = id(function), id(getattr(given, "__self__", None)), "code"
        if not isinstance(function, FunctionType) or _is_library(function) or key in self._followed:
            return
        self._followed[key] = given
        code, variables = function.__code__, function.__globals__
        names = _names_in(code)
        self._follow(getattr(given, "__self__", None), "self", names, depth)
        self._follow(function.__defaults__, function.__name__, names, depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            get, put = partial(_cell_contents, cell), partial(setattr, cell, "cell_contents")
            self._watch_variable(
                self._place(id(cell), name, get, put, None), id(cell), names, depth
            )
        for name in names & variables.keys():
            get, put = partial(variables.get, name, MISSING), partial(_put_item, variables, name)
            key = id(variables), name
            self._watch_variable(self._place(key, name, get, put, None), key, names, depth)

    def _watch_variable(
        self, new: Place | None, key: object, names: frozenset[str], depth: int
    ) -> None:
        """Each function that names it may ask other things of it."""
        self._watch(new or self._places[key], names, depth)

    def take_back_assignments(self) -> list[tuple[Place, Any]]:
        """After the trace. Nothing has run yet, and each replay makes them anew.

        An outer variable that is given a plain value, such as a counter, is left as it is.
        """
        assignments = []
        for place in self._places.values():
            if place.put is not None and not (place.is_read and _same(place.get(), place.first)):
                value = place.get()
                if place.outer is MISSING or any(isinstance(x, Array) for x in leaves_of(value)):
                    assignments.append((place, value))
                    place.put(place.first)
                else:
                    place.is_read = False
        return assignments

    def finish(self) -> None:
        """Turns the places into guards, and lets go of the arrays in them."""
        trace = self._trace
        for place in self._places.values():
            if place.is_read and place.put is None and not _same(place.get(), place.first):
                # Only the trace can add to a container, so one that gathers results needs it again.
                computed = (x for x in leaves_of(place.outer) if isinstance(x, Array))
                if place.outer is MISSING or any(
                    trace.find(tensor_of(x).storage) in trace.written for x in computed
                ):
                    self.changed, self.is_spent = place.label, True
            elif place.is_read and isinstance(first := place.first, Array):
                form = self._followed.get(("form", id(first))) or _form(first)
                self._arrays.append(
                    _ArrayGuard(place.get, trace.find(tensor_of(first).storage), form, place.label)
                )
            elif place.is_read:
                self._values.append((place.get, place.first, place.label))
            place.first = place.outer = None
        for generator, state, label in self._generators:
            if repr(generator.bit_generator.state) != repr(state):
                self.changed, self.is_spent = label, True
        self._getters = [get for get, _, _ in self._values]
        self._expected = [value for _, value, _ in self._values]
        self._forms = [
            (weakref.ref(x), self._followed["form", key]) for key, x in self._used.items()
        ]
        self._storages = {slot: weakref.ref(storage) for slot, storage in trace.externals.items()}
        self._unplaced = self._storages.keys() - {guard.slot for guard in self._arrays}
        del self._trace, self._places, self._followed, self._used, self._generators

    def can_never_hold(self) -> bool:
        return self.is_spent or any(self._storages[slot]() is None for slot in self._unplaced)

    def storages(self) -> dict[int, Storage] | None:
        """What the trace's externals are now, by slot, or None if a replay would be stale."""
        now = [get() for get in self._getters]
        if not all(map(is_, now, self._expected)):
            for value, (_, expected, label) in zip(now, self._values, strict=True):
                if not _same(value, expected):
                    self.changed = label
                    return None
        traced = {slot: reference() for slot, reference in self._storages.items()}
        found: dict[int, Any] = traced.copy()
        for get, slot, form, label in self._arrays:
            # Another array may take its place once the traced one is gone. Until then the function
            # might also reach that in some other way.
            fits = _form(value := get()) == form
            if fits and slot in found and found[slot] is None:
                found[slot] = tensor_of(value).storage
            if not fits or (slot in found and found[slot] is not tensor_of(value).storage):
                self.changed = label
                return None
        for reference, form in self._forms:
            if (array := reference()) is not None and _form(array) != form:
                return None
        distinct = {*map(id, found.values())} - {id(None)}
        return found if len(distinct) == len(found) and not self.is_spent else None


def _is_ours(cls: type) -> bool:
    return any(base.__module__.startswith("vkcompute.") for base in cls.__mro__)


def _is_library(function: FunctionType) -> bool:
    top = str(function.__globals__.get("__name__")).partition(".")[0]
    return top in ("vkcompute", "numpy", "torch") or top in sys.stdlib_module_names
