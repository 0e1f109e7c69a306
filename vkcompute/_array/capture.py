"""Captured functions. Each call is traced, and replays the recording of an equal trace."""

import array
import copy
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple, cast

from .._base.errors import DeviceLostError, OutOfMemoryError, warn_once
from .._base.interrupts import held
from .._base.nests import leaves_of, map_nest
from .._base.tensor import UNALLOCATED, Storage
from .._engine.backend import Backend
from .._engine.cache import Cache
from .._engine.recording import Recording, staging_among
from .._engine.trace import Trace, traced, values_of
from .._engine.vulkan import VulkanBackend
from .arguments import Arguments
from .array import Array, Operators, tensor_of, wrap
from .modes import Capture, UsedGradient, in_mode, mode

MOST_RECORDINGS = 64
MISSES_BEFORE_A_WARNING = 16


class _Recorded(NamedTuple):
    recording: Recording
    numbers: list[int]  # the bits of its trace's
    varying: set[int]  # the positions of those that have changed between calls, and so are fed


class PreparedCall(NamedTuple):
    """All that it takes to run one trace."""

    recording: Recording
    feeds: list[Any]
    results: dict[int, Storage]  # by slot
    kept: dict[int, Storage]


def arrays_in(nest: Any) -> list[Array]:
    return [nest] if type(nest) is Array else [x for x in leaves_of(nest) if type(x) is Array]


def _gradient_storages(capture: Capture) -> set[Storage]:
    """The storages of the gradients that the call has left. A sparse gradient has two."""
    storages = set()
    for used in capture.gradients.values():
        if (gradient := getattr(used.owner(), "_grad", None)) is not None:
            for x in arrays_in(gradient):
                storages.add(tensor_of(x).storage)
    return storages


def _as_result(gradients: Collection[Storage], value: Any) -> Any:
    """An array is returned with no history, and shares no memory with older ones or a `grad`."""
    if type(value) is not Array:
        return value
    tensor = tensor_of(value)
    is_new = tensor.storage.memory is UNALLOCATED and tensor.storage not in gradients
    return wrap(tensor) if is_new and tensor.whole else copy.copy(value)


class CapturedFunction:
    is_static = False

    def __init__(self, backend: Backend, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, Operators):
            raise TypeError(f"capture takes a function, not {type(function).__name__}")
        self._backend, self._function = backend, function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._recordings: Cache[_Recorded] = backend.new_cache(MOST_RECORDINGS)
        self._lock, self._misses = threading.Lock(), 0

    def wrapper(self) -> Callable[..., Any]:
        @wraps(self._function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if mode.capture is not None:
                return self._function(*args, **kwargs)
            arguments = Arguments(self._backend, args, kwargs, self.is_static)
            with held:
                if self._recordings.workspace is None:
                    results = self._run_python(arguments, Capture(None, self.is_static, arguments))
                else:
                    with self._lock:
                        results = self._run_on_device(arguments)
                if arguments.changed:
                    arguments.write_back()
            return results

        return call

    def _run_python(self, arguments: Arguments, capture: Capture) -> Any:
        def run() -> Any:
            results = arguments.pass_to(self._function)
            if not arrays_in(results):
                return results
            return map_nest(partial(_as_result, _gradient_storages(capture)), results)

        return traced(capture.trace, partial(in_mode, run, capture=capture))

    def _run_on_device(self, arguments: Arguments) -> Any:
        trace = Trace(self._backend)
        capture = Capture(trace, self.is_static, arguments)
        try:
            results = self._run_python(arguments, capture)
            for refuse in capture.refusals:
                refuse()
            externals = trace.externals
            written = {externals[slot] for slot in trace.written if slot in externals}
            arguments.refuse_aliases(externals.values(), written)
            replay = self._prepare(capture, trace, arguments, results)
            _forget_replaced_gradients(capture, trace)
            _run(replay, trace)
        except BaseException:
            self._abandon(capture, trace)
            raise
        if capture.device_checks:
            self._backend.flag.may_be_set = True
        return results

    def _prepare(
        self, capture: Capture, trace: Trace, arguments: Arguments, results: Any
    ) -> PreparedCall:
        """Gradients stay in the workspace. All else that outlives the call is copied out of it."""
        gradients = _gradient_storages(capture)
        for tensor in arguments.changed.values():
            gradients.discard(tensor.storage)
        copied, kept = dict[int, Storage](), dict[int, Storage]()
        for slot, storage in trace.survivors().items():
            (kept if storage in gradients else copied)[slot] = storage
        key = trace.sizes, trace.calls, [*trace.feeds], [*trace.externals], [*copied], [*kept]
        numbers = array.array("q", array.array("d", trace.numbers).tobytes()).tolist()
        found, varying = self._recordings.find(key), set[int]()
        if found is not None and found.numbers != numbers:
            varying = {i for i, bits in enumerate(numbers) if bits != found.numbers[i]}
            if not varying <= found.varying:
                outdated, varying, found = found, varying | found.varying, None
                self._recordings.discard(lambda other: other is outdated)
        self._misses = 0 if found is not None else self._misses + 1
        if found is None:
            if self._misses == MISSES_BEFORE_A_WARNING:
                warn_once(
                    f"{self._name} does other work at every call, and so is always recorded anew. "
                    "Pad its arrays to fewer shapes, and take slices that move outside it."
                )
            record = partial(self._record, trace, [*copied], [*kept], varying)
            found = self._recordings.add(key, lambda: _Recorded(record(), numbers, varying))
        feeds = [*trace.feeds.values(), *found.recording.numbers_to_feed(trace.numbers)]
        return PreparedCall(found.recording, feeds, copied, kept)

    def _record(self, trace: Trace, *slots: Any) -> Recording:
        workspace: Any = self._recordings.workspace
        return Recording(cast(VulkanBackend, self._backend), trace, workspace, *slots)

    def _abandon(self, capture: Capture, trace: Trace) -> None:
        """No older array, `grad` or optimizer changes. New arrays still in use get values."""
        for undo in reversed(capture.undo):
            undo()
        for used in capture.gradients.values():
            if (owner := used.owner()) is not None:
                owner.grad = used.before
        if survivors := trace.survivors():
            trace.drop_effects()
            with suppress(OutOfMemoryError, DeviceLostError):  # Then they say that they have none.
                recording = self._record(trace, [*survivors])
                _run(PreparedCall(recording, [*trace.feeds.values()], survivors, {}), trace)


def _forget_replaced_gradients(capture: Capture, trace: Trace) -> None:
    """Lets go of the gradients from before the call, so that the new ones can use their memory."""
    for key, used in capture.gradients.items():
        is_replaced = used.before is not getattr(used.owner(), "_grad", None)
        storage = tensor_of(used.before).storage if type(used.before) is Array else None
        if is_replaced and storage is not None and storage.serial_number not in trace.slots:
            capture.gradients[key] = UsedGradient(used.owner, None, used.is_read)


def _run(replay: PreparedCall, trace: Trace) -> None:
    externals = trace.externals.values()
    results, kept = [*replay.results.values()], [*replay.kept.values()]
    values, hold = values_of(replay.feeds), staging_among(externals)
    replay.recording.replay(externals, values, results, kept, hold)
