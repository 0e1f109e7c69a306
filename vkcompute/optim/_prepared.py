"""A step prepared for one set of tensors. It serves for as long as their layout stays the same."""

import zlib
from collections.abc import Sequence
from math import inf, sqrt
from operator import attrgetter
from typing import Any

from .._array.compute import backend_behind
from .._base.interrupts import held
from .._engine.cache import Cache
from .._kernels.update.rule import Clipping, Columns, CommonScalars, Hyperparameters, TensorFlags
from ..learning._direct_calls import decay
from ..learning._operands import check_gradient, check_shape, check_weights, operand_of
from ..learning._packed import StateArray, codes_and_scales
from ..learning._step import Step
from ..learning._update import Update, check_fit
from ._core import OptimizerCore
from ._settings import Settings, refuse_disagreement
from ._state import AVERAGE, Clock, Entry, Progress
from ._state_arrays import GroupConfig, new_states
from ._timeline import Advances


def clipping_of(group: Settings) -> Clipping:
    return Clipping(
        group["max_grad_norm"] is not None,
        group["max_tensor_grad_norm"] is not None,
        group["max_grad_value"] is not None,
        group["skip_nonfinite"],
    )


def config_of(optimizer: OptimizerCore, group: Settings) -> GroupConfig:
    states = [name if not switch or group[switch] else None for name, switch in optimizer._states]
    states += [None] * (len(optimizer._rule.states) - len(states))
    return GroupConfig(
        (None if group["ema_decay"] is None else AVERAGE, *states),
        group.get("initial_accumulator_value", 0.0),
        group["clear_grad"],
        clipping_of(group),
        group["state_dtype"],
        group["stochastic_rounding"],
        group["seed"],
        tuple(group[name] for name in optimizer._structure),
    )


def _decay(optimizer: OptimizerCore, group: Settings) -> tuple[float, float]:
    if optimizer._decay_kind == "own":
        return 0.0, 1.0
    decoupled = optimizer._decay_kind == "decoupled" or group.get("decoupled_weight_decay", False)
    return decay(group["lr"], group["weight_decay"], decoupled)


def reaches_all_rows(config: GroupConfig) -> bool:
    """An average or a velocity moves every row, and rows share the scales of 8-bit codes."""
    average, *states = config.arrays
    has_codes = any(states) and config.state_dtype == "int8"
    return bool(average) or "momentum_buffer" in states or has_codes


def check_sparsity(
    optimizer: OptimizerCore, group: Settings, entry: Entry, is_sparse: bool
) -> None:
    kind, name = optimizer._sparse_gradients, type(optimizer).__name__
    if kind == ("refused" if is_sparse else "needed"):
        advice = (
            "SparseAdam, SGD or Adagrad, or sparse=False"
            if is_sparse
            else "Adam, or an Embedding(sparse=True) that is not tied"
        )
        found = "sparse" if is_sparse else "dense"
        raise TypeError(
            f"the gradient of {entry.label} is {found}, which {name} does not take; use {advice}"
        )
    if (
        is_sparse
        and kind == "taken"
        and group.get("eps") == 0
        and reaches_all_rows(config_of(optimizer, group))
    ):
        raise ValueError(
            f"the gradient of {entry.label} is sparse, and with eps=0 other rows would get NaN"
        )
    if is_sparse and group.get("weight_decay"):
        raise ValueError(
            f"the gradient of {entry.label} is sparse, and weight_decay would change all its rows; "
            "put it in a group with weight_decay=0"
        )


def average_rate(group: Settings, t: int) -> float:
    ema_decay: float = group["ema_decay"] or 0.0
    return 1 - (min(ema_decay, (1 + t) / (10 + t)) if group["ema_warmup"] else ema_decay)


def _common_scalars(optimizer: OptimizerCore, group: Settings, now: Progress) -> CommonScalars:
    return CommonScalars(
        (-1 if group["maximize"] else 1) / (group["grad_scale"] or 1),
        *_decay(optimizer, group),
        sqrt(group["max_grad_norm"] or inf),
        sqrt(group["max_tensor_grad_norm"] or inf),
        group["max_grad_value"] or inf,
        average_rate(group, now.step),
        float(AVERAGE in now.untouched),
        now.step % 2**24,
    )


class PreparedStep:
    """Making one checks everything, and changes nothing that a caller can see."""

    def __init__(
        self,
        optimizer: OptimizerCore,
        cache: Cache[Any],
        configs: Sequence[GroupConfig],
        entries: Sequence[Entry],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        sparse: dict[int, bool],
    ) -> None:
        """`sparse` says of each tensor that has a sparse gradient whether that is kept compact."""
        backend, rule = backend_behind(optimizer.compute), optimizer._rule
        self.configs, self.version = configs, optimizer._parameters.version
        self.clipping = _any_clipping(configs)
        self.clears_gradients = any(group.clear_grad for group in configs)
        self._sparse_entries = [entries[i] for i in sparse]
        for i, (entry, memory) in enumerate(zip(entries, weights, strict=True)):
            check_weights(backend, memory, entry.label)
            if i not in sparse:
                check_sparsity(optimizer, {}, entry, False)
                clears = configs[entry.group].clear_grad
                check_gradient(backend, gradients[i], memory, entry.label, clears)
            check_fit(rule, memory.shape, entry.label)
            if entry.mask is not None:
                check_shape(entry.mask, memory, f"the mask of {entry.label}")

        created = new_states(optimizer, configs, entries, weights)
        arrays = [entry.arrays | new for entry, new in zip(entries, created, strict=True)]
        by_tensor = [
            [_operands(own.get(name or "")) for name in configs[entry.group].arrays]
            for entry, own in zip(entries, arrays, strict=True)
        ]
        pairs = [[*zip(*column, strict=True)] for column in zip(*by_tensor, strict=True)]
        scales = [column[1] for column in pairs[1:]]
        has_scales = any(memory is not None for column in scales for memory in column)
        self._arrays = [column[0] for column in pairs] + scales * has_scales
        self._masks = [None if entry.mask is None else operand_of(entry.mask) for entry in entries]

        # Parameters of one group that have come equally far share a row of scalars.
        rows: dict[tuple[int, Progress], int] = {}
        flags = []
        for entry, new in zip(entries, created, strict=True):
            progress = entry.clock.progress
            if untouched := new.keys() - entry.arrays.keys():
                progress = progress._replace(untouched=progress.untouched | untouched)
            row = rows.setdefault((entry.group, progress), len(rows))
            group = configs[entry.group]
            # By name where there is one, so that a resume in another order is exact too.
            noise = zlib.crc32(f"{group.seed} {entry.label}".encode()) >> 1
            flags.append(TensorFlags(row, group.clear_grad, group.stochastic_rounding, noise))
        columns = self.columns(weights, gradients)
        structures = [configs[entry.group].structure for entry in entries]
        step = Step(backend, rule, flags, self.clipping, structures)
        self.step, self._workspace = step, cache.workspace
        self._update = None if sparse else Update(step, cache.workspace, columns, keeps_state=True)

        members: list[list[Entry]] = [[] for _ in rows]
        for entry, own_flags in zip(entries, flags, strict=True):
            members[own_flags.row].append(entry)
        self.cohorts = [
            (group, Clock(progress, len(cohort)) if any(created) else _clock_for(cohort, progress))
            for (group, progress), cohort in zip(rows, members, strict=True)
        ]
        self._entries = entries
        self._clocks = [self.cohorts[own_flags.row][1] for own_flags in flags]
        with held:
            for entry, own, clock in zip(entries, arrays, self._clocks, strict=True):
                entry.arrays, entry.clock = own, clock

    def has_its_clocks(self) -> bool:
        """Whether it is still good, after other steps were prepared for the same parameters."""
        return [*map(attrgetter("clock"), self._entries)] == self._clocks

    def next_rows(
        self, optimizer: OptimizerCore, groups: list[Settings]
    ) -> tuple[list[Hyperparameters], Advances]:
        """The hyperparameters of the next step, and where each clock will stand after it."""
        for entry in self._sparse_entries:
            check_sparsity(optimizer, groups[entry.group], entry, True)
        rows, advances = [], []
        for index, clock in self.cohorts:
            group = groups[index]
            now = optimizer._advance(group, clock.progress)
            own = optimizer._scalars(group, clock.progress if optimizer._lags else now)
            rows.append((_common_scalars(optimizer, group, now), own))
            if now.untouched:
                now = now._replace(untouched=now.untouched.difference(self.configs[index].arrays))
            advances.append((clock, now))
        return rows, advances

    def columns(self, weights: Sequence[Any], gradients: Sequence[Any]) -> Columns:
        return [gradients, self._masks, weights, *self._arrays]

    def run(
        self,
        columns: Columns,
        rows: Sequence[Hyperparameters],
        addresses: list[bytes] | None = None,
    ) -> None:
        """With sparse gradients, the columns are known only now, and all of them vary."""
        self._update = self._update or Update(self.step, self._workspace, columns)
        self._update.run(columns, rows, addresses)


def _operands(state: StateArray | None) -> tuple[Any, ...]:
    parts = (None, None) if state is None else codes_and_scales(state)
    return tuple(None if x is None else operand_of(x) for x in parts)


def _clock_for(cohort: Sequence[Entry], progress: Progress) -> Clock:
    """The cohort's own clock, if no other parameter shares it. Other steps may be using it."""
    clock = cohort[0].clock
    shared = clock.members == len(cohort) and all(entry.clock is clock for entry in cohort)
    return clock if shared and clock.progress == progress else Clock(progress, len(cohort))


def _any_clipping(configs: Sequence[GroupConfig]) -> Clipping:
    refuse_disagreement(group.clipping.skip_nonfinite for group in configs)
    return Clipping(*map(any, zip(*(group.clipping for group in configs), strict=True)))
