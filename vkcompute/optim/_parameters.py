"""The parameters of an optimizer, in every form that they and their gradients may be given."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from .._array.array import Array, Parameter, gradient_of
from .._array.modes import mode
from .._base.identities import identities
from .._update.operands import Extents, weight_operands
from ._settings import Settings
from ._state import Entry

Params = Iterable[Any] | Mapping[str, Any]
Gradients = Iterable[Any] | Mapping[Any, Any]


def weights_of(entries: Sequence[Entry]) -> list[Any]:
    return weight_operands([e.data for e in entries], [e.label for e in entries])


def is_parameter(value: Any) -> bool:
    return isinstance(value, np.ndarray | Array) or (
        hasattr(value, "data") and hasattr(value, "grad")
    )


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Mapping):
        return list(params.items())
    if isinstance(params, set | frozenset):
        raise TypeError("parameters need a fixed order, which a set lacks; use a list")
    if isinstance(params, str) or not isinstance(params, Iterable):
        raise TypeError(f"params must be an iterable of parameters, not {type(params).__name__}")
    return list(params)


def as_groups(params: Params) -> list[Mapping[str, Any]]:
    if is_parameter(params):
        raise TypeError("params must be an iterable of parameters; put a single one in a list")
    items = _listed(params)
    if not items:
        raise ValueError("the optimizer got no parameters")
    are_groups = [isinstance(item, Mapping) for item in items]
    if any(are_groups) and not all(are_groups):
        raise TypeError("params mixes group dicts with parameters; use one or the other")
    return items if are_groups[0] else [{"params": items}]


def normalized(group: Mapping[str, Any]) -> Settings:
    """A copy with a plain list under "params", and any names under "param_names" as in torch."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group must be a dict, not {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params'; this one has {list(group)}")
    items = [group["params"]] if is_parameter(group["params"]) else _listed(group["params"])
    pairs = [
        item if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) else None
        for item in items
    ]
    result = {**group, "params": items}
    if any(pairs):
        result["params"] = [pair[1] if pair else i for pair, i in zip(pairs, items, strict=True)]
        result["param_names"] = [pair[0] if pair else None for pair in pairs]
    return result


class Parameters:
    """Follows the lists in `param_groups`, which the caller may edit at any time."""

    def __init__(self) -> None:
        self.groups: list[Settings] = []
        self.entries: list[Entry] = []
        self.by_id: dict[int, Entry] = {}
        self._by_name: dict[str, Entry] = {}
        self._extents = Extents()  # of the first entries; it catches up when it is needed
        self.version = 0  # Changes whenever a prepared step would be out of date.
        self._lists: list[bytes] = []  # the identities of each group's parameters
        self.assignments_are_counted = True  # as for Array and Parameter, in versions.operands

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's parameters have other ids."""
        vars(self).update(state)
        self._index(self.entries)
        self._lists = []

    def find(self, key: Any) -> Entry | None:
        if isinstance(key, str):
            return self._by_name.get(key)
        return self.by_id.get(key if isinstance(key, int) else id(key))

    def were_edited(self) -> bool:
        lists = []
        for group in self.groups:
            if type(params := group["params"]) is not list and isinstance(params, Iterator):
                raise TypeError("a group's params must be a list, since an iterator gets used up")
            lists.append(identities(params))
        return lists != self._lists

    def adopt(self, groups: Sequence[Settings], check: Callable[[list[Entry]], None]) -> None:
        """Take these groups' parameters, or raise and change nothing."""
        entries = self._describe(groups)
        check(entries)
        for index, entry in enumerate(entries):
            if (known := self.by_id.get(id(entry.parameter))) is not None:
                known.group, known.label = entry.group, entry.label
                entries[index] = known
        self._index(entries)
        self._lists = [identities(group["params"]) for group in groups]
        self.version += 1
        for group in groups:
            self._update_names(group)

    def append(self, group: Settings, check: Callable[[list[Entry]], None]) -> None:
        """Add a group, or raise and change nothing. The cost follows that group's size alone."""
        all_new = len(self._lists) == len(self.groups) and not self._has_any_of(group)
        entries = self._describe([group], len(self.groups), len(self.entries)) if all_new else []
        neighbours = self._neighbours(entries)
        # A clash with a known parameter is none if the caller has since taken that off its list.
        if not all_new or (neighbours and self.were_edited()):
            self.adopt([*self.groups, group], check)
        else:
            check(neighbours + entries)
            self._extend(entries)
            self._lists.append(identities(group["params"]))
            self.version += 1
            self._update_names(group)
        self.groups.append(group)

    def _has_any_of(self, group: Settings) -> bool:
        return any(id(p) in self.by_id for p in group["params"]) or any(
            name in self._by_name for name in group.get("param_names", ())
        )

    def _neighbours(self, entries: list[Entry]) -> list[Entry]:
        """The known entries whose memory may overlap that of these."""
        for memory in weights_of(self.entries[self._extents.count :]):
            self._extents.append(memory)
        near = {index for memory in weights_of(entries) for index in self._extents.near(memory)}
        return [self.entries[index] for index in sorted(near)]

    def _update_names(self, group: Settings) -> None:
        if "param_names" in group:
            group["param_names"] = [self.by_id[id(p)].name for p in group["params"]]

    def _index(self, entries: list[Entry]) -> None:
        self.entries, self.by_id, self._by_name, self.assignments_are_counted = [], {}, {}, True
        self._extents = Extents()
        self._extend(entries)

    def _extend(self, entries: list[Entry]) -> None:
        self.entries += entries
        self.by_id |= {id(entry.parameter): entry for entry in entries}
        self._by_name |= {entry.name: entry for entry in entries if entry.name is not None}
        types = {type(entry.parameter) for entry in entries}
        self.assignments_are_counted &= types <= {Array, Parameter}

    def _describe(
        self, groups: Sequence[Settings], first_group: int = 0, first_entry: int = 0
    ) -> list[Entry]:
        entries: list[Entry] = []
        seen: dict[int | str, Entry] = {}
        for index, group in enumerate(groups, first_group):
            # Once a group is in use, edits to its list leave its names out of step.
            in_use = any(group is known for known in self.groups[index : index + 1])
            names = () if in_use else group.get("param_names", ())
            for position, parameter in enumerate(group["params"]):
                entry = Entry(parameter)
                entry.group = index
                if id(parameter) in self.by_id:
                    entry.name = self.by_id[id(parameter)].name
                elif len(names) == len(group["params"]):
                    entry.name = names[position]
                number = first_entry + len(entries)
                entry.label = f"parameter {number if entry.name is None else entry.name!r}"
                if not is_parameter(parameter):
                    raise TypeError(
                        f"{entry.label} is of type {type(parameter).__name__}; a parameter is a "
                        "NumPy array, a device array or an object with .data and .grad"
                    )
                if (first := seen.setdefault(id(parameter), entry)) is not entry:
                    raise ValueError(f"{first.label} and {entry.label} are the same object")
                if entry.name is not None and seen.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"two parameters have the name {entry.name!r}")
                entries.append(entry)
        return entries

    def can_hold_gradients(self) -> bool:
        return not all(type(entry.parameter) is np.ndarray for entry in self.entries)

    def with_gradients(self, given: Gradients | None) -> tuple[list[Entry], list[Any]]:
        """The entries that have a gradient, and those gradients."""
        gradients = self._gradients(given)
        present = [*map(is_not, gradients, repeat(None))]
        if False not in present:
            return self.entries[:], gradients  # A prepared step keeps it, and this list may grow.
        return list(compress(self.entries, present)), list(compress(gradients, present))

    def _gradients(self, given: Gradients | None) -> list[Any]:
        if given is None and self.assignments_are_counted and mode.capture is None:
            return [*map(gradient_of, map(attrgetter("parameter"), self.entries))]
        if given is None:
            return [getattr(entry.parameter, "grad", None) for entry in self.entries]
        if isinstance(given, Mapping):
            return self._by_key(given)
        if isinstance(given, np.ndarray | Array | Set) or not isinstance(given, Iterable):
            raise TypeError(
                "gradients must be a list with one for each parameter, or a dict; "
                f"got {type(given).__name__}"
            )
        gradients, wanted = list(given), len(self.entries)
        if len(gradients) != wanted:
            lack = "".join(f"; {e.label} has none" for e in self.entries[len(gradients) :][:1])
            raise ValueError(f"got {len(gradients)} gradients for {wanted} parameters{lack}")
        return gradients

    def _by_key(self, given: Mapping[Any, Any]) -> list[Any]:
        positions: dict[Any, int] = {id(e.parameter): i for i, e in enumerate(self.entries)}
        positions |= {e.name: i for i, e in enumerate(self.entries) if e.name is not None}
        gradients: list[Any] = [None] * len(self.entries)
        for key, gradient in given.items():
            position = positions.get(key if isinstance(key, int | str) else id(key))
            if position is None:
                raise ValueError(f"the gradient key {key!r} is no parameter's name or id")
            if gradients[position] is not None:
                raise ValueError(f"{self.entries[position].label} was given two gradients")
            gradients[position] = gradient
        return gradients
