"""Static functions. Once two traces agree, the Python stops running, and the second is replayed."""

import gc
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import Error, warn_once
from .._base.nests import leaves_of, map_nest
from .._base.tensor import Layout, Storage, Tensor
from .._engine.backend import Backend
from .._engine.cache import Cache
from .._engine.recording import staging_among
from .._engine.trace import Trace, values_of
from .arguments import Arguments, identity_of
from .array import Array, tensor_of, wrap
from .capture import (
    MISSES_BEFORE_A_WARNING,
    MOST_RECORDINGS,
    CapturedFunction,
    PreparedCall,
    arrays_in,
)
from .modes import Capture, mode, tracks_gradients, versions
from .ranges import check_source

_MOST_DISAGREEMENTS = 4


@dataclass(frozen=True)
class _View:
    """Stands for a tensor, whose storage each replay finds or makes anew."""

    slot: int
    layout: Layout
    whole: bool

    def on(self, storages: dict[int, Storage]) -> Tensor:
        return Tensor(storages[self.slot], self.layout, self.whole)


def _view(trace: Trace, tensor: Tensor) -> _View:
    return _View(trace.slot(tensor.storage), tensor.layout, tensor.whole)


def _template(trace: Trace, nest: Any) -> Any:
    return map_nest(lambda x: _view(trace, tensor_of(x)) if type(x) is Array else x, nest)


def _filled_in(storages: dict[int, Storage], x: Any) -> Any:
    return wrap(x.on(storages)) if type(x) is _View else x


def _comparable(template: Any) -> Any:
    return map_nest(lambda x: x if type(x) is _View else identity_of(x), template)


def _form(x: Any) -> object:
    """All that a trace depends on, of one part of a gradient."""
    if type(x) is not Array:
        return identity_of(x)
    return tensor_of(x).layout, tensor_of(x).storage.nbytes, tensor_of(x).storage.backend


class _Gradients:
    """The `grad`s that a trace reads, which may be other arrays at each call, and those it sets."""

    def __init__(self, capture: Capture, trace: Trace) -> None:
        self._read: list[tuple[Any, object, list[int]]] = []  # an owner, a form, and the slots
        self.assigned: list[tuple[Any, Any]] = []  # an owner and a template
        self._is_steady = True  # whether it leaves those that it reads as they were
        for used in capture.gradients.values():
            if (owner := used.owner()) is None:
                continue
            if used.is_read:
                slots = [trace.slot(tensor_of(x).storage) for x in arrays_in(used.before)]
                self._read.append((owner, map_nest(_form, used.before), slots))
            if not used.is_read or owner._grad is not used.before:
                self.assigned.append((owner, _template(trace, owner._grad)))
                self._is_steady &= not used.is_read
        self.slots = {slot for _, _, slots in self._read for slot in slots}
        self.found: dict[int, weakref.ref[Storage]] = {}  # Replaced ones must not stay alive.
        self._version = -1

    def comparable(self) -> object:
        read = [(id(owner), form, slots) for owner, form, slots in self._read]
        return read, [(id(owner), _comparable(template)) for owner, template in self.assigned]

    def are_untouched(self) -> bool:
        """Whether no `grad` was used since the last replay, so that its own can be overwritten."""
        return self._version == versions.gradients

    def find(self, others: Iterable[Storage]) -> bool:
        """Whether those that it reads are like the traced ones, and apart from the others."""
        found: dict[int, Storage] = {}
        for owner, form, slots in self._read:
            if map_nest(_form, owner._grad) != form:
                return False
            for slot, x in zip(slots, arrays_in(owner._grad), strict=True):
                if found.setdefault(slot, tensor_of(x).storage) is not tensor_of(x).storage:
                    return False
        self.found = {slot: weakref.ref(storage) for slot, storage in found.items()}
        return not found or len({*found.values()}.difference(others)) == len(found)

    def drop(self) -> None:
        """Lets go of the gradients that a replay replaces, so that it can reuse their memory."""
        read = {id(owner) for owner, _, _ in self._read}
        for owner, _ in self.assigned:
            if id(owner) not in read:
                owner.grad = None

    def assign(self, storages: dict[int, Storage]) -> None:
        for owner, template in self.assigned:
            owner.grad = map_nest(partial(_filled_in, storages), template)
        self._version = versions.gradients if self._is_steady else -1


class _Operands(NamedTuple):
    """The externals of a replay."""

    by_slot: dict[int, Storage]
    written: set[Storage]
    addresses: list[bytes]


class _FrozenCall:
    """One trace, with all that the host has to do around each of its replays."""

    def __init__(self, capture: Capture, trace: Trace, arguments: Arguments, results: Any) -> None:
        self.agrees, self.disagreements = False, 0  # with the traces before it
        self.settings, self._conditions = [*capture.settings.values()], capture.conditions
        self._after, self._input_checks = capture.after, capture.input_checks
        self._backend, self._input_count = trace.backend, len(arguments.values)
        self._arguments = arguments.others  # The key has their ids.
        self._exact = arguments.exact
        self._results, self._gradients = _template(trace, results), _Gradients(capture, trace)
        self._changed = {number: _view(trace, x) for number, x in arguments.changed.items()}
        self._may_set_flag = bool(capture.device_checks)
        templates = [self._results, self._changed]
        templates += [template for _, template in self._gradients.assigned]
        self._made = {x.slot for x in leaves_of(templates) if type(x) is _View}
        if trace.survivors().keys() - self._made:
            gc.collect()
        self.leaks_arrays = bool(trace.survivors().keys() - self._made)
        fed = [*trace.feeds.values()][self._input_count :]
        externals = [x for slot, x in trace.externals.items() if slot not in self._gradients.slots]
        self.fingerprint = {
            "its operations": (trace.sizes.copy(), trace.calls),
            "a number": repr((trace.numbers, capture.hyperparameters)),
            "a host array": [zlib.crc32(x.tobytes()) for x in fed if type(x) is np.ndarray],
            "which device arrays it uses": [storage.serial_number for storage in externals],
            "its results": _comparable(self._results),
            "which gradients it uses": self._gradients.comparable(),
        }

    def attach_recording(self, replay: PreparedCall, trace: Trace) -> None:
        self._recording, self._feeds = replay.recording, replay.feeds[self._input_count :]
        self._sources = {slot: x for slot, x in trace.feeds.items() if slot >= self._input_count}
        self._sizes, self._copied, self._kept = trace.sizes, [*replay.results], [*replay.kept]
        self._empty = [slot for slot in self._made if not trace.sizes[slot]]
        self._externals: dict[int, Any] = {
            slot: None if slot in self._gradients.slots else storage
            for slot, storage in trace.externals.items()
        }
        self._written = [slot for slot in trace.externals if slot in trace.written]
        self._hold = staging_among(trace.externals.values())
        # Gradients are found anew at each call, and must not be kept alive.
        self._operands = None if self._gradients.slots else self._operands_with({})

    def _operands_with(self, gradients: dict[int, Any]) -> _Operands:
        storages = self._externals | {slot: reference() for slot, reference in gradients.items()}
        addresses = [x.memory.addresses for x in storages.values() if x.nbytes]
        return _Operands(storages, {storages[slot] for slot in self._written}, addresses)

    def fits(self) -> bool:
        """Whether all that a static function sees is as it was. If so, it is ready to replay."""
        gradients = self._gradients
        if not (gradients.are_untouched() or gradients.find(self._externals.values())):
            return False
        # All of them are asked, since each also prepares its part of the replay.
        return False not in [holds() for holds in self._conditions]

    def replay(self, arguments: Arguments) -> Any:
        backend, gradients, recording = self._backend, self._gradients, self._recording
        externals, written, addresses = self._operands or self._operands_with(gradients.found)
        made = {slot: Storage(backend, self._sizes[slot]) for slot in (*self._copied, *self._empty)}
        for number, view in self._changed.items():
            arguments.changed[number] = view.on(made)
        arguments.refuse_aliases(externals.values(), written)
        arguments.check_exact(self._exact)
        values = arguments.values
        for slot, layout, check in self._input_checks:
            source = values[slot] if slot < len(values) else self._sources.get(slot)
            check_source(externals[slot] if source is None else source, layout, check)

        values, results = values + values_of(self._feeds), [*map(made.__getitem__, self._copied)]
        if not (
            gradients.are_untouched() and recording.repeat(addresses, values, results, self._hold)
        ):
            gradients.drop()
            kept = {slot: Storage(backend, self._sizes[slot]) for slot in self._kept}
            storages = externals.values()
            recording.replay(storages, values, results, [*kept.values()], self._hold, addresses)
            gradients.assign(externals | made | kept)
        for storage in written:  # As Storage.changed, which would be a call for each.
            storage.version += 1
            storage.bounds = None
        for action in self._after:
            action()
        if self._may_set_flag:
            backend.flag.may_be_set = True
        return map_nest(partial(_filled_in, made), self._results)


class StaticFunction(CapturedFunction):
    is_static = True

    def __init__(self, backend: Backend, function: Callable[..., Any], checks: bool) -> None:
        super().__init__(backend, function)
        workspace = self._recordings.workspace
        self._calls: Cache[_FrozenCall] = backend.new_cache(MOST_RECORDINGS, workspace)
        self._checks, self._version, self._traces_in_a_row = checks, versions.assignments, 0
        # These describe the call that is under way.
        self._key: object = None
        self._previous: _FrozenCall | None = None
        self._settings_before: list[object] = []

    def _run_on_device(self, arguments: Arguments) -> Any:
        if self._version != versions.assignments:
            self._version = versions.assignments
            self._calls.discard(lambda _: True)
        self._key = arguments.kind, tracks_gradients(), mode.autocast
        self._previous = found = self._calls.find(self._key, _FrozenCall.fits)
        try:
            if found is not None and found.agrees and not self._checks:
                self._traces_in_a_row = 0
                return found.replay(arguments)
            self._traces_in_a_row = 0 if self._checks else self._traces_in_a_row + 1
            if self._traces_in_a_row == 4 * MISSES_BEFORE_A_WARNING:
                warn_once(
                    f"{self._name} is static, but its Python runs at every call, since it keeps "
                    "getting other kinds of arguments, or modules keep being assigned to."
                )
            versions.unseen.clear()
            self._settings_before = [read() for read in found.settings] if found else []
            return super()._run_on_device(arguments)
        finally:
            self._previous = None

    def _prepare(
        self, capture: Capture, trace: Trace, arguments: Arguments, results: Any
    ) -> PreparedCall:
        call, previous = _FrozenCall(capture, trace, arguments, results), self._previous
        if previous is not None:
            self._compare(call, previous)
            self._calls.discard(lambda other: other is previous)
        trace.upload_constants(but=[*range(len(arguments.values)), *trace.survivors()])
        replay = super()._prepare(capture, trace, arguments, results)
        call.attach_recording(replay, trace)
        self._calls.add(self._key, lambda: call)
        return replay

    def _compare(self, call: _FrozenCall, previous: _FrozenCall) -> None:
        if [read() for read in previous.settings] != self._settings_before:
            raise Error(
                "a static function cannot edit param_groups, since its Python stops running. Do "
                "that outside it, or give the optimizer a schedule."
            )
        differing = [
            what for what, x in call.fingerprint.items() if x != previous.fingerprint[what]
        ]
        if call.leaks_arrays:
            differing.append("an array that it keeps elsewhere than in its results or a grad")
        call.agrees = not differing
        call.disagreements = previous.disagreements + 1 if differing else 0
        if differing and previous.agrees:
            raise Error(
                f"a static replay of {self._name} would have differed from its eager run, in "
                f"{differing[0]}. Make what changes an argument, or capture it without static=True."
            )
        if call.disagreements >= _MOST_DISAGREEMENTS:
            raise Error(
                f"{self._name} cannot be static: each call differs from the one before, in "
                f"{differing[0]}. Make what changes an argument, or capture it without static=True."
            )
