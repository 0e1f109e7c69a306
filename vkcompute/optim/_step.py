"""An optimizer's step: `Step` is one under way, and `PreparedStep` is the work that it reuses."""

import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import repeat
from math import inf, sqrt
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from .._array.backward import EarlyGradients
from .._array.modes import mode, no_grad, outside_capture, refuse_in_static, versions
from .._base.identities import identities
from .._base.interrupts import held, held_firmly
from .._engine.cache import Cache
from .._kernels.update.norms import combined
from .._kernels.update.rule import Clipping, Columns, CommonScalars, Hyperparameters, TensorFlags
from .._update import operands
from .._update.sparse import TouchedRows, as_sparse, drop_sparse, on_touched_rows, sparse_among
from .._update.update import Update, check_fit
from ._core import Core, GroupConfig
from ._parameters import weights_of
from ._settings import Settings, refuse_disagreement
from ._state import AVERAGE, Clock, Entry, Progress, codes_and_scales

_MOST_PREPARED = 4  # Some parameters may have a gradient only at times.
# In `minimize`, smaller gradients, such as those of biases, wait for others to share a dispatch.
_LEAST_ELEMENTS = 2**16


def average_rate(group: Settings, t: int) -> float:
    ema_decay: float = group["ema_decay"] or 0.0
    return 1 - (min(ema_decay, (1 + t) / (10 + t)) if group["ema_warmup"] else ema_decay)


def _advance(core: Core, group: Settings, before: Progress) -> tuple[Hyperparameters, Progress]:
    """The hyperparameters of the next step, and the progress after it."""
    rule, t, untouched = core.algorithm.rule, before.step + 1, before.untouched
    now: Any = SimpleNamespace(step=t, numbers=dict(before.numbers), untouched=untouched)
    scalars = core.algorithm.scalars(group, now)
    # A rule that takes the decay among its scalars applies it itself.
    decay = 0.0 if "weight_decay" in rule.scalars._fields else group.get("weight_decay", 0.0)
    is_decoupled = rule.decouples_decay or group.get("decoupled_weight_decay")
    factor = (-1 if group["maximize"] else 1) / (group["grad_scale"] or 1)
    l2, shrink = (0.0, 1 - group["lr"] * decay) if is_decoupled else (decay, 1.0)
    roots = sqrt(group["max_grad_norm"] or inf), sqrt(group["max_tensor_grad_norm"] or inf)
    average = average_rate(group, t) if group["ema_decay"] else 1.0, float(AVERAGE in untouched)
    max_value = group["max_grad_value"] or inf
    common = CommonScalars(factor, l2, shrink, *roots, max_value, *average, t % 2**24)
    return (common, scalars), Progress(t, untouched, (*now.numbers.items(),))


def _reaches_all_rows(config: GroupConfig) -> bool:
    """Whether even a sparse step moves all rows: for an average, a velocity or 8-bit scales."""
    average, *states = config.arrays
    has_codes = any(states) and config.state_dtype == "int8"
    return bool(average) or "momentum_buffer" in states or has_codes


def _check_sparsity(core: Core, groups: list[Settings], entry: Entry, is_sparse: bool) -> None:
    kind, group = core.algorithm.sparse_gradients, groups[entry.group]
    found = f"the gradient of {entry.label} is {'sparse' if is_sparse else 'dense'}"
    if kind == ("refused" if is_sparse else "needed"):
        advice = (
            "SparseAdam, SGD or Adagrad, or sparse=False"
            if is_sparse
            else "Adam, or an Embedding(sparse=True) that is not tied"
        )
        raise TypeError(f"{found}, which {core.algorithm.__name__} does not take; use {advice}")
    divides_by_zero = is_sparse and kind == "taken" and group.get("eps") == 0
    if divides_by_zero and _reaches_all_rows(core.configs_of(groups)[entry.group]):
        raise ValueError(f"{found}, and with eps=0 other rows would get NaN")
    if is_sparse and group.get("weight_decay"):
        raise ValueError(
            f"{found}, and weight_decay would change all its rows; put it in a group with "
            "weight_decay=0"
        )


class PreparedStep:
    """The update of some parameters, with their state. It serves while their layouts stay the same.

    Making one checks everything, and changes nothing that a caller can see.
    """

    def __init__(
        self,
        core: Core,
        groups: list[Settings],
        entries: Sequence[Entry],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        sparse: Collection[int],
    ) -> None:
        backend, rule, configs = core.backend, core.algorithm.rule, core.configs_of(groups)
        refuse_disagreement(config.clipping.skip_nonfinite for config in configs)
        self.configs, self._sparse_entries = configs, [entries[i] for i in sparse]
        self.clears_gradients = any(config.clear_grad for config in configs)
        for i, (entry, memory) in enumerate(zip(entries, weights, strict=True)):
            operands.check_weights(backend, memory, entry.label)
            if i not in sparse:
                _check_sparsity(core, groups, entry, False)
                clears = configs[entry.group].clear_grad
                operands.check_gradient(backend, gradients[i], memory, entry.label, clears)
            check_fit(rule, memory.shape, entry.label)
            if entry.mask is not None:
                operands.check_shape(entry.mask, memory, f"the mask of {entry.label}")

        created = core.new_states(configs, entries, weights)
        arrays = [entry.arrays | new for entry, new in zip(entries, created, strict=True)]
        self._masks = [operands.operand_of(entry.mask) for entry in entries]
        self._states = _state_columns([configs[entry.group] for entry in entries], arrays)

        # Parameters of one group that have come equally far are a cohort, with one row of scalars.
        cohorts: dict[tuple[int, Progress], tuple[int, list[Entry]]] = {}
        flags = []
        for entry, new in zip(entries, created, strict=True):
            progress, config = entry.clock.progress, configs[entry.group]
            if untouched := new.keys() - entry.arrays.keys():
                progress = progress._replace(untouched=progress.untouched | untouched)
            row, members = cohorts.setdefault((entry.group, progress), (len(cohorts), []))
            members.append(entry)
            # By name where there is one, so that a resume in another order is exact too.
            noise = zlib.crc32(f"{config.seed} {entry.label}".encode()) >> 1
            flags.append(TensorFlags(row, config.clear_grad, config.stochastic_rounding, noise))
        clipping = Clipping(*map(any, zip(*(config.clipping for config in configs), strict=True)))
        structures = [configs[entry.group].structure for entry in entries]
        workspace = core.prepared[0].workspace
        # With sparse gradients the columns are known only as it runs, and all of them vary.
        self.update = Update(backend, workspace, rule, flags, clipping, structures, not sparse)
        if workspace is None and not sparse:
            self.update.prepare(self.columns(weights, gradients))
        with held:
            self._clocks = [
                (group, _clock_for(members, progress, is_new=any(created)))
                for (group, progress), (_, members) in cohorts.items()
            ]
            for entry, states in zip(entries, arrays, strict=True):
                entry.arrays = states

    def is_current(self) -> bool:
        """False once a step that was prepared later has given its parameters other clocks."""
        return all(clock.members for _, clock in self._clocks)

    def columns(self, weights: Sequence[Any], gradients: Sequence[Any]) -> Columns:
        return [gradients, self._masks, weights, *self._states]

    def next_rows(
        self, core: Core, groups: list[Settings]
    ) -> tuple[list[Hyperparameters], list[tuple[Clock, Progress]]]:
        """The hyperparameters of the next step, and where each clock will stand after it."""
        for entry in self._sparse_entries:
            _check_sparsity(core, groups, entry, True)
        rows, advances = [], []
        for group, clock in self._clocks:
            row, after = _advance(core, groups[group], clock.progress)
            if after.untouched:
                after = after._replace(untouched=after.untouched - {*self.configs[group].arrays})
            rows.append(row)
            advances.append((clock, after))
        return rows, advances


def _state_columns(configs: Sequence[GroupConfig], arrays: Sequence[dict[str, Any]]) -> Columns:
    """The averages, each of the rule's states and then, if any tensor has them, their scales."""
    codes, scales = [], []
    for config, states in zip(configs, arrays, strict=True):
        pairs = [codes_and_scales(states.get(name or "")) for name in config.arrays]  # type: ignore[arg-type]
        codes.append([operands.operand_of(x) for x, _ in pairs])
        scales.append([operands.operand_of(x) for _, x in pairs[1:]])
    has_scales = any(x is not None for row in scales for x in row)
    return [*zip(*codes, strict=True), *(zip(*scales, strict=True) if has_scales else ())]


def _clock_for(cohort: Sequence[Entry], progress: Progress, is_new: bool) -> Clock:
    """The cohort keeps a clock that no other parameter shares. Otherwise it moves to a new one."""
    clock = cohort[0].clock
    is_theirs = clock.members == len(cohort) and all(entry.clock is clock for entry in cohort)
    if is_new or not is_theirs or clock.progress != progress:
        clock = Clock(progress, len(cohort))
        for entry in cohort:
            entry.clock.members, entry.clock = 0, clock
    return clock


class _LastStep(NamedTuple):
    """What is needed to repeat a step on device arrays without looking at its tensors."""

    prepared: Callable[[], PreparedStep | None]
    addresses: list[bytes]
    versions: tuple[object, ...]
    gradient_ids: bytes | None  # of those that were passed to `step`
    freed: list[object]  # It gets an item when one of those goes, and its id means nothing.
    watchers: list[object]  # the weak references that see to that


class Step:
    """`step()` takes it in one part, and `minimize()` in several. It counts once it is finished.

    Each part runs at once, or joins the trace of a captured function.
    """

    def __init__(self, core: Core, may_clear: bool = True) -> None:
        capture = mode.capture
        if capture is not None and capture.is_static:
            if core in capture.settings:
                refuse_in_static("take two steps of one optimizer")
            capture.settings[core] = partial(_given_settings, core)
        self._core, self._may_clear = core, may_clear
        self._capture = capture if capture is not None and capture.trace is not None else None
        self.groups = core.current_settings(may_clear)
        # Read before the gradients are, since a signal's handler or a thread may replace those.
        self._versions = versions.operands, core.parameters.version, mode.autocast, capture
        self._parts: list[PreparedStep] = []
        self._rows: list[list[Hyperparameters]] = []  # of each part
        self._advances: list[tuple[Clock, Progress]] = []

    def repeat_last(self, gradients: Any) -> bool:
        """Takes the whole step if counters show that it has the last one's arrays. Else False."""
        core, last = self._core, self._core.last_step
        if last is None or last.versions != self._versions or (prepared := last.prepared()) is None:
            return False
        if gradients is not None and type(gradients) not in (list, tuple):
            return False
        ids = None if gradients is None else identities(gradients)
        if (
            ids != last.gradient_ids
            or last.freed
            or core.configs_of(self.groups) != prepared.configs
        ):
            return False
        rows, advances = prepared.next_rows(core, self.groups)
        update = prepared.update
        with held:
            if is_done := update.repeat(last.addresses, rows):
                core.timeline.record(advances, update.read_norm, update.clipping.skip_nonfinite)
        return bool(is_done)

    def take(self, entries: list[Entry], given: list[Any], passed: Any) -> None:
        """The whole step. `passed` is what the caller gave as `gradients`."""
        core = self._core
        # A list's own items are compared next time, and they are these only if none was None.
        ids = None if passed is None else identities(given)
        addresses = self._take_part(0, entries, given)
        if (
            addresses
            and (ids is None or len(given) == len(core.parameters.entries))
            and core.parameters.assignments_are_counted
        ):
            freed: list[object] = []
            watchers: Any = ids and [*map(weakref.ref, given, repeat(freed.append))]
            prepared = weakref.ref(self._parts[0])
            core.last_step = _LastStep(prepared, addresses, self._versions, ids, freed, watchers)

    def _take_part(self, number: int, entries: list[Entry], given: list[Any]) -> list[bytes] | None:
        """Part 0 is a whole step. Returns the operands' addresses, if all are on the device."""
        core, backend, cache = self._core, self._core.backend, self._cache(number)
        configs, core.last_step = core.configs_of(self.groups), None
        values = [e.parameter if e.is_array else e.parameter.data for e in entries]
        to_clear: list[Any] = []
        sparse: dict[int, TouchedRows] = {}
        may_be_resident = self._capture is None and cache.workspace is not None
        if may_be_resident and (found := operands.resident(backend, given + values)):
            tensors, layouts, addresses = found
            gradients, weights = tensors[: len(entries)], tensors[len(entries) :]
        else:
            if sparse := self._touched_rows(entries, given):
                given = [sparse[i].gradient if i in sparse else x for i, x in enumerate(given)]
            weights, gradients, to_clear = self._operands(entries, values, given)
            layouts, addresses = operands.layouts(backend, gradients + weights), None
        compact = {i: rows.is_compact for i, rows in sparse.items()}
        key = entries, configs, layouts, compact, mode.autocast
        if (prepared := cache.find(key, PreparedStep.is_current)) is None:
            make = partial(PreparedStep, core, self.groups, entries, weights, gradients, sparse)
            # New state is zeroed once, not by every replay.
            prepared = cache.add(key, partial(outside_capture, make))
            cache.discard(lambda other: not other.is_current())
        columns = prepared.columns(weights, gradients)
        with held_firmly if sparse else held:
            on_touched_rows(sparse, columns, partial(self._add, prepared, addresses))
            if number == 0:
                self.finish()
            operands.note_changes(values + given if prepared.clears_gradients else values)
            with held_firmly:
                for gradient in to_clear:
                    operands.clear(gradient)
            for entry in [entries[i] for i in sparse if configs[entries[i].group].clear_grad]:
                drop_sparse(entry.parameter)
        return addresses

    def _cache(self, number: int) -> Cache[PreparedStep]:
        """All the caches of an optimizer share one workspace."""
        core, caches = self._core, self._core.prepared
        if core.prepared_version != core.parameters.version:
            core.prepared_version = core.parameters.version
            for cache in caches:  # Their steps would keep old state alive.
                cache.discard(lambda _: True)
        while len(caches) <= number:
            workspace = caches[0].workspace if caches else None
            caches.append(core.backend.new_cache(_MOST_PREPARED, workspace))
        return caches[number]

    def _touched_rows(self, entries: list[Entry], given: list[Any]) -> dict[int, TouchedRows]:
        """Of the tensors whose gradients are sparse."""
        core, found = self._core, {}
        marks_rows = core.algorithm.sparse_gradients == "needed"
        for i, gradient in sparse_among(given).items():
            entry, label = entries[i], f"the gradient of {entries[i].label}"
            _check_sparsity(core, self.groups, entry, True)
            (weights,) = weights_of([entry])
            is_compact = not _reaches_all_rows(core.configs_of(self.groups)[entry.group])
            found[i] = TouchedRows(core.backend, gradient, weights, label, is_compact, marks_rows)
        return found

    def _operands(
        self, entries: list[Entry], values: list[Any], given: list[Any]
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """The weights, the gradients, and those to clear that were replaced by copies."""
        backend, labels = self._core.backend, [*map(attrgetter("label"), entries)]
        weights = operands.weight_operands(values, labels)
        gradients = operands.gradient_operands(given, labels)
        if backend.current_trace() is not None:
            operands.check_capturable(weights + gradients)
        if operands.plainly_apart(weights + gradients):
            return weights, gradients, []
        clears, to_clear = [self.groups[entry.group]["clear_grad"] for entry in entries], []
        for i in self._core.overlaps.aliased_gradients(weights, labels, gradients, clears):
            operands.check_gradient(backend, gradients[i], weights[i], labels[i], clears[i])
            if clears[i]:
                to_clear.append(gradients[i])
            gradients[i] = operands.set_aside(backend, gradients[i])
        return weights, gradients, to_clear

    def _add(self, prepared: PreparedStep, addresses: list[bytes] | None, columns: Columns) -> None:
        rows, advances = prepared.next_rows(self._core, self.groups)
        if self._capture is None:
            prepared.update.run(columns, rows, addresses)
        else:  # A static replay asks for the rows again.
            number = len(self._parts)
            prepared.update.launch(columns, lambda _: self._rows[number])
        self._parts.append(prepared)
        self._rows.append(rows)
        self._advances += advances

    def finish(self) -> None:
        """A captured step counts at once too, and is taken back if the call fails."""
        core, capture, self._capture = self._core, self._capture, None
        if capture is not None:
            clocks = [(entry, entry.clock.progress) for entry in core.parameters.entries]
            capture.undo += [core.timeline.bookmark(), partial(_set_back, clocks)]
            if capture.is_static:
                capture.conditions.append(partial(self._begin_again, core.parameters.version))
                capture.after.append(self.finish)
        readers = [*filter(None, map(attrgetter("update.read_norm"), self._parts))]
        read = partial(_total_norm, readers) if len(readers) > 1 else next(iter(readers), None)
        may_skip = bool(readers) and self._parts[0].update.clipping.skip_nonfinite
        core.timeline.record(self._advances, read, may_skip)

    def _begin_again(self, version: int) -> bool:
        """For a static replay, derives the next hyperparameters, if the work is the same."""
        core = self._core
        if core.parameters.version != version or core.averaging or core.parameters.were_edited():
            return False
        self.groups, self._rows, self._advances = core.current_settings(self._may_clear), [], []
        configs = core.configs_of(self.groups)
        for part in self._parts:
            if part.configs != configs or not part.is_current():
                return False
            rows, advances = part.next_rows(core, self.groups)
            self._rows.append(rows)
            self._advances += advances
        return True

    def take_during(self, backward: EarlyGradients) -> None:
        """The whole step, in parts: each gradient is applied, and freed, once it is complete."""
        entries, waiting = self._checked_entries(backward), dict[Entry, Any]()

        def apply_waiting() -> None:
            self._take_part(1 + len(self._parts), [*waiting], [*waiting.values()])
            for entry in waiting:
                entry.parameter.grad = None
            waiting.clear()

        # Half a step cannot be taken back, so Ctrl-C waits. After an error, what is done counts.
        with held_firmly, no_grad():
            try:
                for leaf in backward.accumulate():
                    if (entry := entries.pop(id(leaf), None)) is not None:
                        waiting[entry] = leaf.grad
                        if sum(other.data.size for other in waiting) >= _LEAST_ELEMENTS:
                            apply_waiting()
                rest = [entry for entry in entries.values() if entry.parameter.grad is not None]
                waiting |= {entry: entry.parameter.grad for entry in rest}
                if waiting:
                    apply_waiting()
            except BaseException:
                if self._parts:
                    self.finish()
                raise
            self.finish()

    def _checked_entries(self, backward: EarlyGradients) -> dict[int, Entry]:
        """Those that have or will get a gradient, by their parameter's id."""
        for option, advice in (
            ("max_grad_norm", "use max_tensor_grad_norm, or "),
            ("skip_nonfinite", ""),
        ):
            if any(group[option] for group in self.groups):
                raise ValueError(
                    f"{option} needs all the gradients before any is applied, so minimize() cannot "
                    f"take it; {advice}call backward() and step()"
                )
        core, entries, found = self._core, self._core.parameters.entries, {}
        for entry, weights in zip(entries, weights_of(entries), strict=True):
            key, old = id(entry.parameter), getattr(entry.parameter, "grad", None)
            kinds = [backward.is_sparse[key]] if key in backward.is_sparse else []
            kinds += [] if old is None else [as_sparse(old) is not None]
            if kinds:
                operands.check_weights(core.backend, weights, entry.label)
                _check_sparsity(core, self.groups, entry, all(kinds))
                found[key] = entry
            if old is not None and not kinds[-1]:
                (gradient,) = operands.gradient_operands([old], [entry.label])
                operands.check_gradient(core.backend, gradient, weights, entry.label, False)
        for entry in {entry.group: entry for entry in found.values()}.values():
            _advance(core, self.groups[entry.group], entry.clock.progress)  # It may refuse.
        return found


def _given_settings(core: Core) -> list[list[Any]]:
    """Numbers by their values, and all else by its identity."""
    groups = core.parameters.groups
    return [[x if isinstance(x, int | float) else id(x) for x in g.values()] for g in groups]


def _set_back(clocks: Sequence[tuple[Entry, Progress]]) -> None:
    for entry, progress in clocks:
        entry.clock.progress = progress


def _total_norm(readers: Sequence[Callable[[], float]]) -> float:
    return combined([read() for read in readers])
