"""What an optimizer knows. Its steps, its state and its checkpoints are all built on this."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, Literal

from .._array.array import Parameter
from .._array.compute import Compute, backend_behind, reopened
from .._base.errors import Error
from ..learning._operands import check_weights
from ..learning._overlaps import Overlaps
from ..learning._step import AnyRule
from ..learning._update import check_fit
from ._groups import GroupReader
from ._loss_scale import LossScale
from ._outside_steps import set_mask, weights_of, without_frozen_integers
from ._parameters import Parameters
from ._settings import CHECKS, Checks, Settings
from ._state import Entry, Progress
from ._timeline import Timeline


class OptimizerCore:
    _rule: AnyRule
    # The rule's states in order, each with the setting that switches it on, if any.
    _states: ClassVar[tuple[tuple[str, str | None], ...]]
    _fixed: ClassVar[Settings] = {}  # settings that are no argument, and that no loading changes
    # Weight decay is as the settings say, always decoupled, or left to the rule.
    _decay_kind: ClassVar[Literal["as set", "decoupled", "own"]] = "as set"
    # What torch's class assumes where a saved group lacks a setting.
    _if_unsaved: ClassVar[Settings] = {}
    _checks: ClassVar[Checks] = CHECKS
    _numbers: ClassVar[tuple[str, ...]] = ()  # that `_advance` keeps on the host
    _structure: ClassVar[tuple[str, ...]] = ()  # settings that decide a composite rule's work
    _lags: ClassVar[bool] = False  # whether a step uses the numbers that the one before has left
    _plain_in_torch: ClassVar[tuple[str, ...]] = ()  # numbers that torch does not keep as tensors
    _further_states: ClassVar[tuple[str, ...]] = ()  # that are not the rule's
    _sparse_gradients: ClassVar[Literal["refused", "taken", "needed"]] = "refused"
    _starting_as_weights: ClassVar[tuple[str, ...]] = ()  # states

    defaults: Settings
    _compute: Compute
    _parameters: Parameters
    _readers: list[GroupReader]
    _timeline: Timeline
    _averaging: int  # the depth of `averaged()` blocks

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        """The rule's scalars for step number `now.step`, counted from 1."""
        raise NotImplementedError

    def _advance(self, group: Settings, before: Progress) -> Progress:
        return Progress(before.step + 1, before.untouched)

    def _shown(self, state: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state as torch has it, from its numbers and arrays by name."""
        return state

    def _stored(self, state: dict[str, Any]) -> dict[str, Any]:
        """The reverse of `_shown`."""
        return state

    def _further_forms(
        self, entry: Entry, progress: Progress, names: Collection[str]
    ) -> dict[str, Any]:
        """The shape and type of each further state that a saved one with these names must have."""
        return {}

    @staticmethod
    def _check_together(group: Settings) -> None:
        """Refuse settings that are each valid but do not go together."""

    @property
    def compute(self) -> Compute:
        """The device that runs the steps and holds the state."""
        self._compute = reopened(self._compute)
        return self._compute

    @property
    def param_groups(self) -> list[Settings]:
        """The groups, each a dict of its parameters and settings. Edits apply to the next step."""
        return self._parameters.groups

    def _new_reader(self) -> GroupReader:
        return GroupReader(self.defaults, self._checks, self._check_together)

    def _group_readers(self) -> Iterator[tuple[GroupReader, Settings]]:
        groups = self._parameters.groups
        while len(self._readers) < len(groups):
            self._readers.append(self._new_reader())
        return zip(self._readers, groups, strict=False)

    def _current_settings(self) -> list[Settings]:
        self._timeline.settle()
        values: dict[int, Any] = {}
        return [reader.current(g, self._timeline, values) for reader, g in self._group_readers()]

    def _entries(self) -> list[Entry]:
        """All of them, up to date."""
        self._refresh()
        self._timeline.settle()
        return self._parameters.entries

    def _entry(self, key: Any) -> Entry | None:
        if self._parameters.find(key) is None:
            self._refresh()
        return self._parameters.find(key)

    def _refresh(self) -> None:
        if self._parameters.were_edited():
            self._parameters.adopt(self.param_groups, self._accept)

    def _join_loss_scales(self) -> None:
        for group in self.param_groups:
            if isinstance(scale := group.get("grad_scale"), LossScale):
                scale._join(self._timeline)

    def _accept(self, entries: Sequence[Entry]) -> None:
        weights = weights_of(entries)
        for entry, memory in without_frozen_integers(entries, weights):
            check_weights(backend_behind(self.compute), memory, entry.label)
            check_fit(self._rule, memory.shape, entry.label)
        Overlaps().aliased_gradients(weights, [entry.label for entry in entries])
        for entry in entries:
            p = entry.parameter
            if isinstance(p, Parameter) and p.mask is not None and not self._parameters.find(p):
                set_mask(backend_behind(self.compute), entry, p.mask)

    def _refuse_while_averaged(self, call: str) -> None:
        if self._averaging:
            raise Error(f"{call} cannot be used inside `with optimizer.averaged()`")
