"""The places in Python that a traced function can read or assign.

Modules, parameters and arrays report each attribute that is touched. From their values, and from
the function itself, a `Survey` follows outer variables, containers, objects and other functions.
Of a plain object or a class it takes the attributes that any of that code names.
"""

import pickle
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.nests import leaves_of
from .array import Array, Operators, Parameter
from .bytecode import Use, Uses, uses_of
from .modes import mode

MISSING: Any = object()
PLAIN = (bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_CONTAINERS = (dict, list, set, deque)
# Of anything larger only the identity and the length are guarded, to keep a replay quick.
_MOST_ITEMS, _MOST_BYTES, _MOST_DEPTH = 1024, 2**24, 8
# Code that names one of these can read any attribute.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "fset", "func", "args", "keywords")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NOT_OPERATORS = (
    *_CONSTRUCTORS,
    "__repr__",
    "__eq__",
    "__hash__",
    "__replace__",
    "__annotate_func__",
)


class Watched:
    """The base of classes that report their own attributes."""

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if mode.capture is not None:
                mode.capture.guards.read(self, name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            _before_assignment(self, name)
            object.__setattr__(self, name, value)

        def __delattr__(self, name):
            _before_assignment(self, name)
            object.__delattr__(self, name)


def _before_assignment(owner: Watched, name: str) -> None:
    if mode.capture is not None:
        mode.capture.guards.write(owner, name)
    if mode.checkpoint is not None:
        mode.checkpoint.note_assignment(attributes_of(owner), name)


def attributes_of(owner: object) -> dict[str, Any]:
    """As `vars`, but not reported."""
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes


def guarded(owner: object, derive: Callable[[dict[str, Any]], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Returns `derive(vars(owner))`. A capture depends on that, rather than on all that it read."""
    if mode.capture is not None:
        mode.capture.guards.derived(owner, derive)
    return derive(attributes_of(owner))


def put_item(items: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        items.pop(key, None)
    else:
        items[key] = value


class Place:
    """An attribute, an item, a variable, or the contents of something."""

    def __init__(self, label: str, get: Callable[[], Any], put: Any = None) -> None:
        self.label, self.get, self.put = label, get, put
        self.first = get()  # its value before the function could change it
        self.is_read = self.is_assigned = self.is_tally = self.is_gradient = False
        self.container: Any = None  # a list or a dict, if these are its contents


class Survey:
    def __init__(self) -> None:
        self.places: dict[object, Place] = {}
        self.generators: list[Place] = []  # They matter only if the function draws from them.
        self.followed: dict[object, object] = {}  # It keeps them alive, so that ids stay unique.
        self._attributes: set[str] = set()
        self._methods: set[str] = set()
        self._counters: set[str] = set()
        self._reads_any_attribute = False
        self._unnamed = defaultdict[str, list[Callable[[], None]]](list)  # see _when_named
        self._work: deque[Callable[[], None]] = deque()  # in the place of recursion

    def read(self, owner: object, name: str) -> None:
        if name == "__dict__":
            return self.follow(attributes_of(owner), type(owner).__name__)
        place = self._reported(owner, name)
        if not (place.is_read or place.is_assigned):  # What it has assigned itself is no input.
            self._watch(place, 0)
            self._follow_class(type(owner), 0)
            if place.first is MISSING and not name.startswith("__"):
                get = partial(getattr, type(owner), name, MISSING)
                self._watch(self._place((type(owner), name), place.label, get), 0)
            self._drain()

    def write(self, owner: object, name: str) -> None:
        # A property's setter reports what it sets.
        if isinstance(owner, Operators) or not isinstance(getattr(type(owner), name, 0), property):
            self._reported(owner, name).is_assigned = True

    def derived(self, owner: object, derive: Callable[[Any], object]) -> None:
        get = partial(derive, attributes_of(owner))
        self.followed[id(owner), derive] = owner
        self._place((id(owner), derive), type(owner).__name__, get).is_read = True

    def follow(self, value: object, label: str, attributes: Iterable[str] = ()) -> None:
        """Such as the captured function. `attributes` are those that our own code will read."""
        self._name(Uses(frozenset(), frozenset(attributes), frozenset(), frozenset()))
        self._follow(value, label, 0)
        self._drain()

    def _drain(self) -> None:
        while self._work:
            self._work.popleft()()

    def _place(self, key: object, label: str, get: Any, put: Any = None) -> Place:
        if key not in self.places:
            self.places[key] = Place(label, get, put)
        return self.places[key]

    def _item(self, items: Any, key: object, label: str) -> Place:
        get, put = partial(items.get, key, MISSING), partial(put_item, items, key)
        return self._place((id(items), key), label, get, put)

    def _attribute(self, owner: object, name: str, label: str) -> Place:
        get = partial(getattr, owner, name, MISSING)
        return self._place((id(owner), name), label, get, partial(setattr, owner, name))

    def _reported(self, owner: object, name: str) -> Place:
        label = f"{type(owner).__name__}.{name}"
        if name != "_grad":
            return self._item(attributes_of(owner), name, label)
        place = self._attribute(owner, name, label)
        place.is_gradient = True
        return place

    def _watch(self, place: Place, depth: int) -> None:
        place.is_read = True
        self._work.append(partial(self._follow, place.first, place.label, depth + 1))

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self.followed
        self.followed[key] = value
        return is_new

    def _follow(self, value: Any, label: str, depth: int) -> None:
        if value is None or isinstance(value, (*PLAIN, Array, Watched)) or depth > _MOST_DEPTH:
            return
        if not self._is_new(id(value), value):
            return
        if isinstance(value, tuple):
            for item in value if len(value) <= _MOST_ITEMS else ():
                self._follow(item, label, depth + 1)
        elif isinstance(value, _CONTAINERS):
            self._watch(self._contents(value, label), depth - 1)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.generators.append(Place(label, partial(_random_state, value)))
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, type):
            self._follow_class(value, depth)
            self._follow(tuple(getattr(value, name, None) for name in _CONSTRUCTORS), label, depth)
        elif isinstance(value, MethodType | BuiltinMethodType | property | partial) or (
            hasattr(type(value), "__get__") and _is_library(type(value).__module__)
        ):
            for name in _WRAPPED:
                self._follow(getattr(value, name, None), label, depth)
        elif hasattr(type(value), "__array__") and not isinstance(value, Parameter):
            with suppress(TypeError, RuntimeError):  # A tensor of torch's may refuse.
                if getattr(value, "nbytes", inf) <= _MOST_BYTES:
                    self._place((id(value), len), label, partial(_bytes_of, value)).is_read = True
        else:
            self._follow_object(value, label, depth)
        self._follow_class(type(value), depth)

    def _contents(self, items: Any, label: str) -> Place:
        place = self._place((id(items), len), label, partial(_snapshot, items))
        place.container = items if isinstance(items, list | dict) else None
        return place

    def _follow_object(self, value: Any, label: str, depth: int) -> None:
        cls, items = type(value), getattr(value, "__dict__", {})
        is_ours = any(base.__module__.startswith("vkcompute.") for base in cls.__mro__)
        is_module = isinstance(value, ModuleType)
        for name in [name for name in items if not (is_ours and name.startswith("_"))]:
            make = partial(self._item, items, name, f"{label}.{name}")
            self._when_named(name, make, items[name], not is_module, depth, cls is SimpleNamespace)
        slots = [name for base in cls.__mro__ for name in getattr(base, "__slots__", ())]
        for name in getattr(cls, "_guarded_properties", ()) if is_ours else slots:
            make = partial(self._attribute, value, name, f"{label}.{name}")
            self._when_named(name, make, getattr(value, name, None), not is_ours, depth)
        if hasattr(value, "__dict__") and not is_ours and not is_module:  # It may gain attributes.
            self._place((id(items), "size"), label, partial(len, items)).is_read = True

    def _follow_class(self, cls: type, depth: int) -> None:
        for base in cls.__mro__:
            if _is_library(base.__module__) or not self._is_new((base, "members"), base):
                continue
            size = partial(len, vars(base))  # A new member may hide one of its bases'.
            self._place((id(base), "size"), base.__name__, size).is_read = True
            for name, member in [*vars(base).items()]:
                make = partial(self._class_member, base, name)
                if not (name.startswith("__") and name.endswith("__")):
                    self._when_named(name, make, member, not _is_callable(member), depth)
                elif isinstance(member, FunctionType) and name not in _NOT_OPERATORS:
                    self._watch(make(), depth)

    def _class_member(self, cls: type, name: str) -> Place:
        get, put = partial(vars(cls).get, name, MISSING), partial(setattr, cls, name)
        return self._place((id(cls), name), f"{cls.__name__}.{name}", get, put)

    def _when_named(
        self,
        name: str,
        make: Callable[[], Place],
        value: object,
        is_data: bool,
        depth: int,
        is_variable: bool = False,
    ) -> None:
        """Watches an attribute once some code names it. Until then nothing can have changed it."""
        is_counted = name in self._counters
        is_tally = is_counted and is_variable and isinstance(value, int | float)
        if (
            name in self._attributes
            or (is_counted and not is_tally)
            or (name in self._methods and _is_callable(value))
            or (is_data and self._reads_any_attribute and not is_tally)
        ):
            return self._watch(make(), depth)
        if is_tally:
            make().is_tally = True
        again = partial(self._when_named, name, make, value, is_data, depth, is_variable)
        self._unnamed[name].append(again)

    def _name(self, uses: Uses) -> None:
        self._attributes |= uses.attributes
        self._methods |= uses.methods
        self._counters |= uses.counters
        names = {*uses.attributes, *uses.methods, *uses.counters}
        if not _REFLECTION.isdisjoint(names | {name for name, _, _ in uses.variables}):
            self._reads_any_attribute, names = True, {*self._unnamed}
        for name in names & self._unnamed.keys():
            self._work += self._unnamed.pop(name)

    def _follow_function(self, function: FunctionType) -> None:
        self._follow(vars(function).get("__wrapped__"), function.__name__, 0)
        if _is_library(str(function.__globals__.get("__name__"))):
            return
        code, variables = function.__code__, function.__globals__
        uses = uses_of(code)
        self._name(uses)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._follow(defaults, function.__name__, 0)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, is_global, use in uses.variables:
            if is_global and (name in variables or use is Use.ASSIGNMENT):
                self._use_variable(self._item(variables, name, name), use)
            elif not is_global and name in cells and name != "__class__":
                get, put = partial(_in_cell, cells[name]), partial(_put_in_cell, cells[name])
                self._use_variable(self._place(id(cells[name]), name, get, put), use)

    def _use_variable(self, place: Place, use: Use) -> None:
        value, is_sized = place.first, isinstance(place.first, (*_CONTAINERS, np.ndarray))
        if (use is Use.LOG and is_sized) or (use is Use.COUNT and _is_numbers(value)):
            # A tally matters only if other code turns out to read it.
            (self._contents(value, place.label) if is_sized else place).is_tally = True
        elif use is Use.SIZE and is_sized:
            place.is_read = True
            self._place((id(value), Use), place.label, partial(_size_of, value)).is_read = True
        elif use is not Use.ASSIGNMENT:
            self._watch(place, -1)


def _is_callable(member: object) -> bool:
    return callable(member) or hasattr(type(member), "__get__")


def _is_numbers(value: Any) -> bool:
    return all(isinstance(x, int | float) for x in islice(leaves_of(value), _MOST_ITEMS))


def _snapshot(items: Any) -> Any:
    if len(items) > _MOST_ITEMS:
        return len(items)
    return (*items, *items.values()) if isinstance(items, dict) else tuple(items)


def _size_of(value: Any) -> object:
    return value.shape if isinstance(value, np.ndarray) else len(value)


def _bytes_of(values: Any) -> tuple[Any, ...]:
    array = np.asarray(values)
    return array.shape, array.dtype, array.tobytes()


def _random_state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return object()  # It has none, and never repeats.
    return pickle.dumps(generator)


def _in_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _put_in_cell(cell: Any, value: Any) -> None:
    cell.cell_contents = value
    if value is MISSING:
        del cell.cell_contents


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    return top in ("vkcompute", "numpy", "torch") or top in sys.stdlib_module_names
