"""One step: from settings and gradients to a run of the prepared update."""

from functools import partial
from typing import Any

from .._array.compute import backend_behind
from .._array.modes import mode, outside_capture
from .._base.interrupts import held, held_firmly
from .._base.tensor import Tensor
from .._engine.backend import Backend
from .._engine.cache import Cache
from ..learning._operands import (
    check_capturable,
    check_gradient,
    clear,
    gradient_operands,
    layouts,
    note_changes,
    resident,
    set_aside,
    weight_operands,
)
from ..learning._overlaps import Overlaps, plainly_apart
from ..learning._sparse import TouchedRows, drop_sparse, on_touched_rows, sparse_among
from ._prepared import EagerStep, PreparedStep, check_sparsity, config_of
from ._settings import Settings
from ._state import Entry
from ._state_arrays import GroupConfig

_MOST_PREPARED = 4  # Some parameters may have a gradient only at times.


class Stepper:
    """Holds only what can be made again: the latest few prepared steps."""

    def __init__(self, cache: Cache[PreparedStep] | None = None) -> None:
        self._cache = cache
        self._parts: list[Stepper] = []
        self._latest: PreparedStep | None = None
        self._overlaps = Overlaps()
        self._entries: list[Entry] = []
        self._labels: list[str] = []
        self._version = -1
        self._addresses: list[bytes] = []  # that were last found to be apart
        self._groups: list[Settings] = []
        self._configs: list[GroupConfig] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()

    def part(self, step: EagerStep) -> "Stepper":
        """The one for the next part of a step that is taken in several. They share a workspace."""
        backend = backend_behind(step.optimizer.compute)
        self._cache = self._cache or backend.new_cache(_MOST_PREPARED)
        if step.part_count == len(self._parts):
            self._parts.append(Stepper(backend.new_cache(_MOST_PREPARED, self._cache.workspace)))
        part = self._parts[step.part_count]
        self._latest = part._latest = None  # Each may have taken the other's clocks.
        return part

    def apply(
        self, step: EagerStep, entries: list[Entry], given: list[Any], is_last: bool = True
    ) -> None:
        optimizer, groups = step.optimizer, step.groups
        backend, capture = backend_behind(optimizer.compute), mode.capture
        version = optimizer._parameters.version
        if entries != self._entries or version != self._version:
            labels = [entry.label for entry in entries]
            self._entries, self._labels, self._version = entries, labels, version
        if groups != self._groups:
            self._configs, self._groups = [config_of(optimizer, group) for group in groups], groups

        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        to_clear: list[Any]
        sparse: dict[int, TouchedRows] = {}
        cache, count = self._cache or backend.new_cache(_MOST_PREPARED), len(entries)
        found = resident(given + values) if capture is None and cache.workspace else None
        if found is not None and self._are_apart(backend, found[0], found[2]):
            tensors, own_layouts, addresses = found
            gradients, weights, to_clear = tensors[:count], tensors[count:], []
            given, values = gradients, weights
        else:
            sparse = self._touched_rows(step, backend, values, given)
            to_drop = [
                entries[i].parameter for i in sparse if self._configs[entries[i].group].clear_grad
            ]
            given = (
                [sparse[i].gradient if i in sparse else x for i, x in enumerate(given)]
                if sparse
                else given
            )
            weights, gradients, to_clear = self._operands(backend, values, given)
            own_layouts, addresses = layouts(backend, gradients + weights), None
        forms = {i: rows.is_compact for i, rows in sparse.items()}
        self._cache, key = (
            cache,
            (version, self._entries, self._configs, own_layouts, forms, mode.autocast),
        )
        if (prepared := cache.find(key, self._is_current)) is None:
            make = partial(
                PreparedStep, optimizer, cache, self._configs, entries, weights, gradients, forms
            )
            # New state is zeroed once, not by every replay.
            prepared = cache.add(key, partial(outside_capture, make))
            cache.discard(lambda other: other.version != version or not other.has_its_clocks())
        self._latest = prepared

        columns = prepared.columns(weights, gradients)
        with held:
            if sparse:
                with held_firmly:
                    on_touched_rows(sparse, columns, partial(step.add, prepared))
                    for parameter in to_drop:
                        drop_sparse(parameter)
            else:
                step.add(prepared, columns, addresses)
            if is_last:
                step.finish()
            note_changes(values + given if prepared.clears_gradients else values)
            for gradient in to_clear:
                with held_firmly:
                    clear(gradient)

    def _touched_rows(
        self, step: EagerStep, backend: Backend, values: list[Any], given: list[Any]
    ) -> dict[int, TouchedRows]:
        """Of the tensors whose gradients are sparse."""
        found, marks_rows = {}, step.optimizer._sparse_gradients == "needed"
        for i, gradient in sparse_among(given).items():
            entry = self._entries[i]
            check_sparsity(step.optimizer, step.groups[entry.group], entry, True)
            config = self._configs[entry.group]
            average, *states = config.arrays
            # An average or a velocity moves every row, and rows share the scales of 8-bit codes.
            has_codes = any(states) and config.state_dtype == "int8"
            is_compact = not (average or "momentum_buffer" in states or has_codes)
            (weights,), label = (
                weight_operands([values[i]], [entry.label]),
                f"the gradient of {entry.label}",
            )
            found[i] = TouchedRows(backend, gradient, weights, label, is_compact, marks_rows)
        return found

    def _is_current(self, prepared: PreparedStep) -> bool:
        return prepared is self._latest or prepared.has_its_clocks()

    def _are_apart(self, backend: Backend, tensors: list[Tensor], addresses: list[bytes]) -> bool:
        """Whether the tensors are distinct and all on this device. It remembers their addresses."""
        if addresses != self._addresses:
            storages = {x.storage for x in tensors if x.storage.backend is backend}
            if len(storages) < len(tensors):
                return False
            self._addresses = addresses
        return True

    def _operands(
        self, backend: Backend, values: list[Any], given: list[Any]
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """The weights, the gradients, and those to clear that were replaced by copies."""
        weights, gradients = (
            weight_operands(values, self._labels),
            gradient_operands(given, self._labels),
        )
        if mode.capture is not None:
            backend.current_trace()
            check_capturable(weights + gradients)
            for value in values + given:
                mode.capture.guards.use(value)
        if plainly_apart(weights + gradients):
            return weights, gradients, []
        cleared = [self._configs[entry.group].clear_grad for entry in self._entries]
        to_clear = []
        for i in self._overlaps.aliased_gradients(weights, self._labels, gradients, cleared):
            check_gradient(backend, gradients[i], weights[i], self._labels[i], cleared[i])
            if cleared[i]:
                to_clear.append(gradients[i])
            gradients[i] = set_aside(backend, gradients[i])
        return weights, gradients, to_clear
