"""An optimizer's whole state as a JSON document and named tensors; docs/checkpoints.md has both.

Files and state dicts are two spellings of this. One is checked whole before it is put in place.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._array.array import Array
from ..._base.checks import count
from ..._base.dtypes import INT32, DType, HostArray
from ..._base.errors import CheckpointError, OutOfMemoryError
from ..._base.interrupts import held_firmly
from ..._base.tensor import Shape
from ..._engine.backend import Backend
from ..._kernels.update.formats import TOP_LEVEL, scale_for
from ..._kernels.update.numpy_formats import unpacked
from .. import _state
from .._core import Core
from .._parameters import weights_of
from .._schedule import LossScale
from .._settings import COMMON, Settings, is_scheduled, plain, refuse_disagreement
from .._state import CODES, SCALES, Clock, Entry, Form, Packed, Progress, StateArray
from .encoding import Decoder, Encoder

Document = dict[str, Any]
MASK = "mask"
_LARGEST_COUNT = 2**53


def extras(group: Settings, settings: Settings) -> Settings:
    return {k: v for k, v in group.items() if k not in (*settings, "params", "param_names")}


def json_only(items: Settings) -> Settings:
    """The items that JSON brings back unchanged."""

    def survives(item: Settings) -> bool:
        try:
            return bool(json.loads(json.dumps(item, allow_nan=False)) == item)
        except (TypeError, ValueError):
            return False

    return {key: value for key, value in items.items() if survives({key: value})}


def take(core: Core) -> tuple[Document, dict[str, Array]]:
    entries, timeline = core.entries(), core.timeline
    encoder = Encoder(timeline)
    groups: list[Document] = []
    for group in core.parameters.groups:
        settings = encoder.settings(core.new_reader().checked(group))
        groups.append({"settings": settings, "extras": extras(group, settings), "parameters": []})
    tensors: dict[str, Array] = {}
    for index, entry in enumerate(entries):
        state = entry.visible_state() | ({} if entry.mask is None else {MASK: entry.mask})
        arrays = {
            name + suffix: array
            for name, value in state.items()
            if isinstance(value, Array | Packed)
            for suffix, array in _state.stored_arrays(value).items()
        }
        tensors |= {f"{index}.{name}": array for name, array in arrays.items()}
        step, _, numbers = entry.clock.progress
        groups[entry.group]["parameters"].append(
            {"name": entry.name, "step": step, "numbers": dict(numbers), "tensors": list(arrays)}
        )
    counts = {"steps_taken": timeline.steps_taken, "skipped_steps": timeline.skipped_steps}
    settings = {
        "defaults": encoder.settings(core.new_reader().checked(core.defaults)),
        "groups": groups,
    }
    return {"optimizer": core.algorithm.__name__, **counts, **settings}, tensors


class Source(NamedTuple):
    """A saved tensor. `parts` gives its elements in order, a bounded piece at a time."""

    shape: Shape
    parts: Callable[[], Iterable[HostArray]]


def _values(codes: Source, dtype: DType, scales: HostArray | None) -> Iterator[HostArray]:
    start = 0
    for part in codes.parts():
        yield unpacked(np.ascontiguousarray(part, dtype).reshape(-1), scales, start)
        start += part.size


def _checked_scales(source: Source, codes: Source, signed: bool, name: str) -> HostArray:
    scales = np.concatenate([[], *(part.reshape(-1) for part in source.parts())])
    valid = (scales >= 0) & (scales <= scale_for(TOP_LEVEL, signed))
    if source.shape != _state.scales_shape(codes.shape) or not valid.all():
        raise ValueError(f"the scales of {name} do not fit its codes")
    return scales.astype(INT32.dtype)


def with_codes_unpacked(saved: Mapping[str, Source]) -> dict[str, Source]:
    """Each state as floats. Packing those again in the same format gives the same codes."""
    sources, left = {}, dict(saved)
    for key in saved:
        name, _, stored_as = key.partition(".")
        if stored_as in CODES:
            codes, dtype, scales = left.pop(key), CODES[stored_as], None
            if dtype.itemsize == 1:
                own = left.pop(f"{name}.{SCALES}")
                scales = _checked_scales(own, codes, dtype.kind == "i", name)
            sources[name] = Source(codes.shape, partial(_values, codes, dtype, scales))
    return sources | left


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

    def __init__(self, core: Core, document: Document, sources: Mapping[str, Source]) -> None:
        self._core = core
        self._entries = core.entries()
        self._ours = document["optimizer"] is not None
        if self._ours and document["optimizer"] != core.algorithm.__name__:
            raise ValueError(f"it is {document['optimizer']}'s, not {core.algorithm.__name__}'s")
        self._counts = [_count(key, document[key]) for key in ("steps_taken", "skipped_steps")]
        self._saved = self._matched(list(_saved_parameters(document, sources)))
        self._decoder = Decoder(core.timeline)
        self._groups = [
            self._group(group, document["groups"][saved])
            for group, saved in zip(
                core.parameters.groups, self._matched_groups(len(document["groups"])), strict=True
            )
        ]
        refuse_disagreement(group["skip_nonfinite"] for group in self._groups)
        defaults = self._decoder.settings(document["defaults"], core.defaults)
        _drop_what_is_kept(defaults, core.defaults)
        self._defaults = core.new_reader().checked(core.defaults | defaults)
        self._forms = [
            core.state_forms(weights, self._groups[entry.group]["state_dtype"])
            | {MASK: (weights.shape, np.dtype(bool))}
            for entry, weights in zip(self._entries, weights_of(self._entries), strict=True)
        ]
        for entry, saved, forms in zip(self._entries, self._saved, self._forms, strict=True):
            further = core.algorithm.further_forms(
                self._entries, entry, saved.progress, saved.sources
            )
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
        own_count = len(self._core.parameters.groups)
        pairs = {(e.group, s.group) for e, s in zip(self._entries, self._saved, strict=True)}
        found = dict(pairs)
        if saved_count != own_count or not len(pairs) == len(found) == len(set(found.values())):
            raise ValueError("its parameters are grouped differently")
        empty = iter(sorted(set(range(saved_count)) - set(found.values())))
        return [found[index] if index in found else next(empty) for index in range(own_count)]

    def _group(self, current: Settings, saved: Document) -> Settings:
        core = self._core
        # torch added decoupled_weight_decay to its groups late.
        required = core.defaults.keys() - {*COMMON, "decoupled_weight_decay"}
        foreign = saved["settings"].keys() - core.defaults.keys()
        if odd := sorted(foreign | (required - saved["settings"].keys())):
            raise ValueError(f"it is not {core.algorithm.__name__}'s; the settings differ in {odd}")
        current = current | core.new_reader().checked(current)
        group = current | extras(saved["extras"], core.defaults)
        settings = self._decoder.settings(saved["settings"], current)
        if not self._ours:  # torch keeps its schedules outside the dict.
            settings = {k: v for k, v in settings.items() if not is_scheduled(k, current[k])}
        _drop_what_is_kept(settings, current)
        group |= settings | core.algorithm.fixed
        return group | core.new_reader().checked(group)

    def _check_state(self, entry: Entry, saved: _Saved, forms: dict[str, Form]) -> None:
        owner = self._core.algorithm.__name__
        states = {state.name: state.if_set for state in self._core.algorithm.states}
        numbers = [name for name, _ in saved.progress.numbers]
        wanted = list(self._core.algorithm.numbers)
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
        core, backend = self._core, self._core.backend
        targets, missing = self._targets()
        for (index, name), state in zip(
            missing, _state.zeroed_states(backend, [*missing.values()]), strict=True
        ):
            targets[index][name] = state
        with held_firmly:
            for entry, saved, arrays in zip(self._entries, self._saved, targets, strict=True):
                for name, source in saved.sources.items():
                    _overwrite(arrays[name], source, backend)
                entry.mask = arrays.pop(MASK, None if self._ours else entry.mask)
                entry.arrays, entry.clock = arrays, Clock(saved.progress)
            for group, settings in zip(core.parameters.groups, self._groups, strict=True):
                group.update(plain(settings))
            core.defaults.update(plain(self._defaults))
            for change in self._decoder.changes:
                change()
            timeline = core.timeline
            timeline.steps_taken, timeline.skipped_steps = self._counts
            timeline.read_norm, core.readers = None, []
            core.parameters.version += 1
            core.join_loss_scales()

    def _targets(self) -> tuple[list[dict[str, Any]], dict[tuple[int, str], Form]]:
        """The arrays that can be reused, and the shape and type of those that must be made."""
        targets: list[dict[str, Any]] = [{} for _ in self._entries]
        missing = {}
        for index, (entry, forms) in enumerate(zip(self._entries, self._forms, strict=True)):
            for name in self._saved[index].sources:
                array = entry.mask if name == MASK else entry.arrays.get(name)
                if array is not None and _state.form_of(array) == forms[name]:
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
        saved.pop("grad_scale", None)
        saved.pop("skip_nonfinite", None)


def _overwrite(array: StateArray, source: Source, backend: Backend) -> None:
    """Loads one state. There is no way back, so a shortage of staging memory gets a second try."""
    with suppress(OutOfMemoryError):
        return _state.write_state_parts(array, source.parts())
    try:
        backend.release_spare_memory()
        _state.write_state_parts(array, source.parts())
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"the state is half loaded; load it again ({error})") from error


def _count(name: str, value: Any) -> int:
    if (number := count(name, value)) > _LARGEST_COUNT:
        raise ValueError(f"{name} is impossibly large")
    return number


def _saved_parameters(document: Document, sources: Mapping[str, Source]) -> Iterator[_Saved]:
    index = 0
    for group, saved_group in enumerate(document["groups"]):
        for saved in saved_group["parameters"]:
            numbers = tuple((k, _state.checked_number(k, v)) for k, v in saved["numbers"].items())
            progress = Progress(_count("step", saved["step"]), numbers=numbers)
            own = {name: sources[f"{index}.{name}"] for name in saved["tensors"]}
            yield _Saved(group, saved["name"], progress, with_codes_unpacked(own))
            index += 1
