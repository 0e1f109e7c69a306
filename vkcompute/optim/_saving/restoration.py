"""Checks a snapshot against an optimizer, and then puts it in place."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from ..._array.compute import backend_behind
from ..._base.checks import count
from ..._base.errors import CheckpointError, OutOfMemoryError
from ..._base.interrupts import held_firmly
from ..._engine.backend import Backend
from ...learning._packed import StateArray, write_state_parts, zeroed_states
from .._core import OptimizerCore
from .._loss_scale import LossScale
from .._outside_steps import weights_of
from .._settings import COMMON, Settings, is_scheduled, plain, refuse_disagreement
from .._state import Clock, Entry, Progress, checked_number
from .._state_arrays import Form, form_of, state_forms
from .encoding import Decoder
from .snapshot import MASK, Document, class_name, extras
from .sources import Source, with_codes_unpacked

_BOOL = np.dtype(bool)
_LARGEST_COUNT = 2**53


@contextmanager
def as_checkpoint_error(what: str, details: Callable[[], str] = str) -> Iterator[None]:
    """For code that reads saved data, in which any part may be missing or of the wrong type."""

    def refusal(reason: object) -> CheckpointError:
        return CheckpointError(f"cannot load {what}: {reason}. {details()}".removesuffix(". "))

    try:
        yield
    except (LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise refusal(f"it is malformed ({error!r})") from error
    except (TypeError, ValueError) as error:
        raise refusal(error) from error


class _Saved(NamedTuple):
    group: int
    name: str | None
    progress: Progress
    sources: dict[str, Source]


class Restoration:
    """Making one checks a snapshot against an optimizer, and changes nothing.

    A document with no optimizer's name is torch's, which says nothing about masks.
    """

    def __init__(
        self, optimizer: OptimizerCore, document: Document, sources: Mapping[str, Source]
    ) -> None:
        self._optimizer = optimizer
        self._entries = optimizer._entries()
        self._ours = document["optimizer"] is not None
        if self._ours and document["optimizer"] != class_name(optimizer):
            raise ValueError(f"it is {document['optimizer']}'s, not {class_name(optimizer)}'s")
        self._counts = [_count(key, document[key]) for key in ("steps_taken", "skipped_steps")]
        self._saved = self._matched(list(_saved_parameters(document, sources)))
        self._decoder = Decoder(optimizer._timeline)
        self._groups = [
            self._group(group, document["groups"][saved])
            for group, saved in zip(
                optimizer.param_groups, self._matched_groups(len(document["groups"])), strict=True
            )
        ]
        refuse_disagreement(group["skip_nonfinite"] for group in self._groups)
        defaults = self._decoder.settings(document["defaults"], optimizer.defaults)
        _drop_what_is_kept(defaults, optimizer.defaults)
        self._defaults = optimizer._new_reader().checked(optimizer.defaults | defaults)
        self._forms = [
            state_forms(optimizer, weights, self._groups[entry.group]["state_dtype"])
            | {MASK: (weights.shape, _BOOL)}
            for entry, weights in zip(self._entries, weights_of(self._entries), strict=True)
        ]
        for entry, saved, forms in zip(self._entries, self._saved, self._forms, strict=True):
            further = optimizer._further_forms(entry, saved.progress, saved.sources.keys())
            if missing := sorted(further.keys() - saved.sources.keys()):
                raise ValueError(f"it lacks {missing[0]} of {entry.label}")
            forms |= further
            self._check_state(entry, saved, forms)

    def _matched(self, saved: list[_Saved]) -> list[_Saved]:
        """In the order of the optimizer's entries."""
        names, by_name = [entry.name for entry in self._entries], {s.name: s for s in saved}
        if None not in names and None not in by_name:
            bare = {_unwrapped(s.name): s for s in saved}
            if len(bare) == len(saved) == len(names) and bare.keys() == {*map(_unwrapped, names)}:
                return [bare[_unwrapped(name)] for name in names]
            if missing := [name for name in names if name not in by_name]:
                raise ValueError(f"it has no parameter {missing[0]!r}")
            if len(saved) != len(names):
                raise ValueError(
                    f"it has more parameters: {sorted(map(str, by_name.keys() - names))}"
                )
            return [by_name[name] for name in names]
        if len(saved) != len(names):
            raise ValueError(f"it has {len(saved)} parameters, and this optimizer has {len(names)}")
        return saved

    def _matched_groups(self, saved_count: int) -> list[int]:
        """For each of the optimizer's groups, the saved one that has its parameters."""
        own_count = len(self._optimizer.param_groups)
        pairs = {(e.group, s.group) for e, s in zip(self._entries, self._saved, strict=True)}
        found = dict(pairs)
        if saved_count != own_count or not len(pairs) == len(found) == len(set(found.values())):
            raise ValueError("its parameters are grouped differently")
        empty = iter(sorted(set(range(saved_count)) - set(found.values())))
        return [found[index] if index in found else next(empty) for index in range(own_count)]

    def _group(self, current: Settings, saved: Document) -> Settings:
        optimizer = self._optimizer
        # torch added decoupled_weight_decay to its groups late.
        required = optimizer.defaults.keys() - {*COMMON, "decoupled_weight_decay"}
        foreign = saved["settings"].keys() - optimizer.defaults.keys()
        if odd := sorted(foreign | (required - saved["settings"].keys())):
            raise ValueError(f"it is not {class_name(optimizer)}'s; the settings differ in {odd}")
        current = current | optimizer._new_reader().checked(current)
        group = current | extras(saved["extras"], optimizer.defaults)
        settings = self._decoder.settings(saved["settings"], current)
        if not self._ours:  # torch keeps its schedules outside the dict.
            settings = {k: v for k, v in settings.items() if not is_scheduled(k, current[k])}
        _drop_what_is_kept(settings, current)
        group |= settings | optimizer._fixed
        return group | optimizer._new_reader().checked(group)

    def _check_state(self, entry: Entry, saved: _Saved, forms: dict[str, Form]) -> None:
        owner, states = class_name(self._optimizer), dict(self._optimizer._states)
        numbers = [name for name, _ in saved.progress.numbers]
        wanted = list(self._optimizer._numbers)
        if numbers != wanted and (numbers or saved.sources.keys() & states):
            raise ValueError(
                f"{owner} keeps {wanted} beside the step of {entry.label}, not {numbers}"
            )
        for name, source in saved.sources.items():
            if name not in forms:
                raise ValueError(f"{owner} has no state {name!r} for {entry.label}")
            if source.shape != (shape := forms[name][0]):
                raise ValueError(f"{name} has shape {source.shape}, and {entry.label} has {shape}")
        if saved.progress.step or saved.sources.keys() & states:
            needed = [name for name, switch in states.items() if not switch and name in forms]
            if missing := [name for name in needed if name not in saved.sources]:
                raise ValueError(f"it lacks {missing[0]} of {entry.label}")

    def apply(self) -> None:
        """Writes into the arrays that exist, so that there is never a second copy of the state."""
        optimizer, backend = self._optimizer, backend_behind(self._optimizer.compute)
        targets, missing = self._targets()
        for (index, name), state in zip(
            missing, zeroed_states(backend, [*missing.values()]), strict=True
        ):
            targets[index][name] = state
        with held_firmly:
            for entry, saved, arrays in zip(self._entries, self._saved, targets, strict=True):
                for name, source in saved.sources.items():
                    _overwrite(arrays[name], source, backend)
                entry.mask = arrays.pop(MASK, None if self._ours else entry.mask)
                entry.arrays, entry.clock = arrays, Clock(saved.progress)
            for group, settings in zip(optimizer.param_groups, self._groups, strict=True):
                group.update(plain(settings))
            optimizer.defaults.update(plain(self._defaults))
            for change in self._decoder.changes:
                change()
            timeline = optimizer._timeline
            timeline.steps_taken, timeline.skipped_steps = self._counts
            timeline.read_norm, optimizer._readers = None, []
            optimizer._parameters.version += 1
            optimizer._join_loss_scales()

    def _targets(self) -> tuple[list[dict[str, Any]], dict[tuple[int, str], Form]]:
        """The arrays that can be reused, and the shape and type of those that must be made."""
        targets: list[dict[str, Any]] = [{} for _ in self._entries]
        missing = {}
        for index, (entry, forms) in enumerate(zip(self._entries, self._forms, strict=True)):
            for name in self._saved[index].sources:
                array = entry.mask if name == MASK else entry.arrays.get(name)
                if array is not None and form_of(array) == forms[name]:
                    targets[index][name] = array
                else:
                    missing[index, name] = forms[name]
        return targets, missing


def _unwrapped(name: str | None) -> str:
    """Without the prefixes that DistributedDataParallel and torch.compile give a model's names."""
    return re.sub(r"^(module\.|_orig_mod\.)+", "", str(name))


def _drop_what_is_kept(saved: Settings, current: Settings) -> None:
    saved.pop("state_dtype", None)  # The saved state is converted to the optimizer's own.
    # The caller goes on multiplying the loss by it.
    if (
        isinstance(current["grad_scale"], LossScale)
        and saved.get("grad_scale") is not current["grad_scale"]
    ):
        saved.pop("grad_scale", None), saved.pop("skip_nonfinite", None)


def _overwrite(array: StateArray, source: Source, backend: Backend) -> None:
    """There is no way back from here, so a shortage of staging memory gets a second try."""
    with suppress(OutOfMemoryError):
        return write_state_parts(array, source.parts())
    try:
        backend.release_spare_memory()
        write_state_parts(array, source.parts())
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"the state is half loaded; load it again ({error})") from error


def _count(name: str, value: Any) -> int:
    if count(name, value) > _LARGEST_COUNT:
        raise ValueError(f"{name} is impossibly large")
    return count(name, value)


def _saved_parameters(document: Document, sources: Mapping[str, Source]) -> Iterator[_Saved]:
    index = 0
    for group, saved_group in enumerate(document["groups"]):
        for saved in saved_group["parameters"]:
            numbers = tuple((k, checked_number(k, v)) for k, v in saved["numbers"].items())
            progress = Progress(_count("step", saved["step"]), numbers=numbers)
            own = {name: sources[f"{index}.{name}"] for name in saved["tensors"]}
            yield _Saved(group, saved["name"], progress, with_codes_unpacked(own))
            index += 1
