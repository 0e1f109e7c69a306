"""One step: from settings and gradients to a run of the prepared update."""

from functools import partial
from typing import Any

from .._array.compute import backend_behind
from .._array.modes import mode, outside_capture
from .._base.interrupts import held, held_firmly
from .._base.tensor import Tensor
from .._engine.backend import Backend
from .._engine.cache import Cache
from .._engine.trace import local
from .._kernels.update.rule import Columns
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
from ._core import OptimizerCore
from ._parts import StepInParts
from ._prepared import PreparedStep, check_sparsity, config_of, reaches_all_rows
from ._settings import Settings
from ._state import Entry
from ._state_arrays import GroupConfig

_MOST_PREPARED = 4  # Some parameters may have a gradient only at times.


class Steppers:
    """One for whole steps, and one for each part of those that `minimize` takes.

    They hold only what can be made again, and share one workspace.
    """

    def __init__(self) -> None:
        self._all: list[Stepper] = []
        self._latest: Stepper | None = None
        self._version = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Steppers, ()

    def for_whole(self, step: StepInParts) -> "Stepper":
        return self._get(step.optimizer, 0)

    def for_next_part(self, step: StepInParts) -> "Stepper":
        return self._get(step.optimizer, 1 + step.part_count)

    def _get(self, optimizer: OptimizerCore, number: int) -> "Stepper":
        while len(self._all) <= number:
            workspace = self._all[0].cache.workspace if self._all else None
            cache = backend_behind(optimizer.compute).new_cache(_MOST_PREPARED, workspace)
            self._all.append(Stepper(cache))
        if self._version != optimizer._parameters.version:
            self._version = optimizer._parameters.version
            for stepper in self._all:  # Their steps would keep old state alive.
                stepper.cache.discard(lambda _: True)
                stepper.latest = None
        if (stepper := self._all[number]) is not self._latest:
            self._latest, stepper.latest = stepper, None  # Another may have taken its clocks.
        return stepper


class Stepper:
    """It finds or prepares the update for some gradients, and adds it to a step."""

    def __init__(self, cache: Cache[PreparedStep]) -> None:
        self.cache = cache
        self.latest: PreparedStep | None = None
        self._overlaps = Overlaps()
        self._entries: list[Entry] = []
        self._labels: list[str] = []
        self._version = -1
        self._addresses: list[bytes] = []  # that were last found to be apart
        self._groups: list[Settings] = []
        self._configs: list[GroupConfig] = []

    def apply(
        self, step: StepInParts, entries: list[Entry], given: list[Any], is_last: bool = True
    ) -> None:
        optimizer, groups = step.optimizer, step.groups
        backend = backend_behind(optimizer.compute)
        version = optimizer._parameters.version
        if entries != self._entries or version != self._version:
            labels = [entry.label for entry in entries]
            self._entries, self._labels, self._version = entries, labels, version
        if groups != self._groups:
            self._configs, self._groups = [config_of(optimizer, group) for group in groups], groups

        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        to_clear: list[Any] = []
        sparse: dict[int, TouchedRows] = {}
        found = resident(given + values) if local.trace is None and self.cache.workspace else None
        if found is not None and self._are_apart(backend, found[0], found[2]):
            tensors, own_layouts, addresses = found
            given = gradients = tensors[: len(entries)]
            values = weights = tensors[len(entries) :]
        else:
            if sparse := self._touched_rows(step, backend, values, given):
                given = [sparse[i].gradient if i in sparse else x for i, x in enumerate(given)]
            weights, gradients, to_clear = self._operands(backend, values, given)
            own_layouts, addresses = layouts(backend, gradients + weights), None
        prepared = self._prepared(optimizer, weights, gradients, own_layouts, sparse)

        columns = prepared.columns(weights, gradients)
        with held:
            if sparse:
                self._add_sparse(step, prepared, columns, sparse)
            else:
                step.add(prepared, columns, addresses)
            if is_last:
                step.finish()
            note_changes(values + given if prepared.clears_gradients else values)
            for gradient in to_clear:
                with held_firmly:
                    clear(gradient)

    def _prepared(
        self,
        optimizer: OptimizerCore,
        weights: list[Any],
        gradients: list[Any],
        own_layouts: list[object],
        sparse: dict[int, TouchedRows],
    ) -> PreparedStep:
        cache, entries, configs = self.cache, self._entries, self._configs
        forms = {i: rows.is_compact for i, rows in sparse.items()}
        key = entries, configs, own_layouts, forms, mode.autocast
        if (prepared := cache.find(key, self._is_current)) is None:
            make = partial(
                PreparedStep, optimizer, cache, configs, entries, weights, gradients, forms
            )
            # New state is zeroed once, not by every replay.
            prepared = cache.add(key, partial(outside_capture, make))
            cache.discard(lambda other: not other.has_its_clocks())
        self.latest = prepared
        return prepared

    def _touched_rows(
        self, step: StepInParts, backend: Backend, values: list[Any], given: list[Any]
    ) -> dict[int, TouchedRows]:
        """Of the tensors whose gradients are sparse."""
        found, marks_rows = {}, step.optimizer._sparse_gradients == "needed"
        for i, gradient in sparse_among(given).items():
            entry = self._entries[i]
            check_sparsity(step.optimizer, step.groups[entry.group], entry, True)
            (weights,) = weight_operands([values[i]], [entry.label])
            is_compact = not reaches_all_rows(self._configs[entry.group])
            label = f"the gradient of {entry.label}"
            found[i] = TouchedRows(backend, gradient, weights, label, is_compact, marks_rows)
        return found

    def _add_sparse(
        self,
        step: StepInParts,
        prepared: PreparedStep,
        columns: Columns,
        sparse: dict[int, TouchedRows],
    ) -> None:
        with held_firmly:
            on_touched_rows(sparse, columns, partial(step.add, prepared))
            for entry in map(self._entries.__getitem__, sparse):
                if self._configs[entry.group].clear_grad:
                    drop_sparse(entry.parameter)

    def _is_current(self, prepared: PreparedStep) -> bool:
        return prepared is self.latest or prepared.has_its_clocks()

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
        weights = weight_operands(values, self._labels)
        gradients = gradient_operands(given, self._labels)
        if backend.current_trace() is not None:
            check_capturable(weights + gradients)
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
