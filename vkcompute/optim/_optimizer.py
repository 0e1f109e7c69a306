"""What all optimizers share. A subclass names its rule, its states and its scalars."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from .._array import prepare_move
from .._checks import flag
from .._compute import Compute
from .._devices import warn_once
from .._errors import Error
from .._interrupts import held
from .._lazy import LazyModule
from .._operators import Operators
from .._parameter import Parameter
from .._tape import local, refuse_reading
from ..learning._operands import check_type, check_weights
from ..learning._overlaps import Overlaps
from ..learning._placement import compute_for
from ..learning._updates import AnyRule, check_fit, check_rule
from . import _tensors
from ._captured import optimizers, prepare_capture
from ._groups import GroupReader
from ._loss_scale import LossScale
from ._options import Device, Options, requested_device
from ._parameters import Gradients, Parameters, Params, as_groups, normalized
from ._saving import config, state_dict
from ._settings import (
    CHECKS,
    COMMON,
    Checks,
    Settings,
    plain,
    refuse_disagreement,
)
from ._spelling import refuse_unknown_options
from ._state import Entry, Progress, State
from ._stepper import Stepper
from ._timeline import Timeline

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._saving import checkpoint
else:
    checkpoint = LazyModule("optim._saving.checkpoint")


class Peers(Protocol):
    """Parameters that other processes update, and that count in the norm."""

    def joined(
        self, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> tuple[list[Entry], list[Any]]:
        """The step's entries and gradients, with what stands for the others."""


class Optimizer:
    """The base of all optimizers.

    `params` is an iterable of parameters, of (name, parameter) pairs or of group dicts, or a dict
    of names. A parameter is a NumPy array, a device array, or an object with `.data` and `.grad`.
    Its array is updated in place, and the optimizer's state stays on the device.
    """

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
    _starting_as_weights: ClassVar[tuple[str, ...]] = ()  # states
    _other_shards: Peers | None = None
    _compute: Compute

    def __init__(self, params: Params, settings: Settings, options: Options) -> None:
        given: Settings = dict(options)
        refuse_unknown_options(type(self).__name__, given, (*settings, *Options.__annotations__))
        device = requested_device(
            given.pop("device", None), flag("use_gpu", given.pop("use_gpu", True))
        )
        self.defaults = settings | COMMON | given
        self.defaults = plain(self._new_reader().checked(self.defaults))
        self._parameters = Parameters()
        self._readers: list[GroupReader] = []
        self._timeline = Timeline()
        self._stepper = Stepper()
        self._averaging = 0
        groups = self._checked_groups(as_groups(params))
        self._parameters.adopt(groups, partial(self._choose_device_and_accept, device))
        self.param_groups.extend(groups)
        self._join_loss_scales()
        optimizers.add(self)

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        """The rule's scalars for step number `now.step`, counted from 1."""
        raise NotImplementedError

    def _advance(self, group: Settings, before: Progress) -> Progress:
        return Progress(before.step + 1, before.untouched)

    @staticmethod
    def _check_together(group: Settings) -> None:
        """Refuse settings that are each valid but do not go together."""

    @property
    def compute(self) -> Compute:
        """The device that runs the steps and holds the state."""
        self._compute = self._compute._reopened()
        return self._compute

    @property
    def param_groups(self) -> list[Settings]:
        """The groups, each a dict of its parameters and settings. Edits apply to the next step."""
        return self._parameters.groups

    @property
    def state(self) -> State:
        """`state[p]` or `state[id(p)]` maps "step", "exp_avg" and so on to their values."""
        return State(self)

    @property
    def state_nbytes(self) -> int:
        """The memory that the state holds now, averages included. The first step makes it."""
        return sum(state.nbytes for entry in self._entries() for state in entry.arrays.values())

    @property
    def steps_taken(self) -> int:
        """The count that schedules follow. Skipped steps are not in it."""
        refuse_reading("steps_taken")
        self._timeline.settle()
        return self._timeline.steps_taken

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        refuse_reading("skipped_steps")
        self._timeline.settle()
        return self._timeline.skipped_steps

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's gradients, unscaled and masked but not yet clipped.

        It is None unless that step had a limit on a norm, or `skip_nonfinite`.
        """
        refuse_reading("grad_norm")
        read = self._timeline.read_norm
        return None if read is None else read()

    def settings(self, group: int = 0) -> Settings:
        """A group's settings for the next step, as numbers, with `lr_scale` applied to `lr`."""
        self._timeline.settle()
        index = range(len(self.param_groups))[group]
        reader = self._readers[index] if index < len(self._readers) else self._new_reader()
        return dict(reader.current(self.param_groups[index], self._timeline, {}))

    def step(
        self, closure: Callable[[], Any] | None = None, gradients: Gradients | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's value.

        `gradients` takes the place of the parameters' `.grad`: a list in their order, or a dict
        keyed by name or by id. None skips a parameter. On any wrong argument nothing changes.
        """
        if closure is not None and not callable(closure):
            raise TypeError("closure must be callable; pass gradients as step(gradients=...)")
        self._refuse_while_averaged("step()")
        result = None if closure is None else closure()
        self._refresh()
        if local.tape is not None:
            prepare_capture(local.tape, self)
        groups = self._current_settings()
        entries, given = self._parameters.with_gradients(gradients)
        if self._other_shards is not None:
            entries, given = self._other_shards.joined(groups, entries, given)
        if entries:
            self._stepper.step(self, groups, entries, given)
            return result
        if gradients is None and not self._parameters.can_hold_gradients():
            warn_once("step() did nothing: plain arrays have no .grad. Use step(gradients=[...]).")
        if local.tape is None:
            self._count_empty_step()
        else:
            local.tape.after.append(self._count_empty_step)
        return result

    def _count_empty_step(self) -> None:
        self._timeline.settle()
        self._timeline.record((), None, may_skip=False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each parameter's `.grad`, or with `set_to_none=False` fill it with zeros."""
        self._refresh()
        entries = self._parameters.entries
        if set_to_none:
            # A capture has to see the assignment, even where there is no gradient yet.
            for parameter in (entry.parameter for entry in entries):
                if isinstance(parameter, Operators) or getattr(parameter, "grad", None) is not None:
                    parameter.grad = None
            return
        entries = [e for e in entries if getattr(e.parameter, "grad", None) is not None]
        _tensors.zero_gradients(self._compute, entries)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters. Settings that the dict lacks come from the optimizer's defaults."""
        (group,) = self._checked_groups([param_group])
        self._parameters.append(group, self._accept)

    def set_mask(self, parameter: Any, mask: Any) -> None:
        """Freeze the entries where `mask` is 0. The mask is copied; None removes it."""
        entry = self._entry(parameter)
        if entry is None:
            raise ValueError("that is not a parameter of this optimizer, nor the id or name of one")
        before = entry.mask
        with held:
            if mask is None:
                entry.mask = None
            else:
                _tensors.set_mask(self._compute, entry, mask)
            self._parameters.version += entry.mask is not before

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the parameters hold their averages. It keeps a copy to put back."""
        refuse_reading("the average")
        entries = self._entries()
        if all(group.get("ema_decay") is None for group in self.param_groups):
            raise ValueError("averaged() needs the option ema_decay")
        self._averaging += 1
        try:
            with _tensors.averages_swapped_in(entries):
                yield
        finally:
            self._averaging -= 1

    def to(self, device: Device) -> Self:
        """Move to another device. Parameters and gradients that are device arrays move too."""
        self._refuse_while_averaged("to()")
        entries = self._entries()
        weights = _tensors.weights_of(entries)
        compute = compute_for((), [memory.dtype for memory in weights], device)
        check_rule(compute._backend, self._rule)
        for entry, memory in _tensors.without_frozen_integers(entries, weights):
            check_type(compute._backend, memory, entry.label)
        moving = compute._backend is not self._compute._backend
        move = prepare_move(_tensors.held_by(entries) if moving else (), compute)
        with held:
            move()
            self._compute, self._stepper = compute, Stepper()
            self._parameters.version += 1
        return self

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in torch's layout, with NumPy arrays in the place of tensors."""
        return state_dict.export(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state and settings of a `state_dict()`, ours or torch's."""
        self._refuse_while_averaged("load_state_dict()")
        state_dict.restore(self, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and settings, but not the weights, to a safetensors file, atomically."""
        checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take what `save` wrote. The whole file is checked before anything changes."""
        self._refuse_while_averaged("load()")
        checkpoint.load(self, path)

    def get_config(self) -> dict[str, Any]:
        """The class and its settings as plain JSON data, for `optim.from_config`."""
        return config.export(self)

    def __getstate__(self) -> dict[str, Any]:
        self._timeline.settle()
        return {"_compute": self._compute} | vars(self)  # First, for its clear refusal of pickle.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        optimizers.add(self)

    def __repr__(self) -> str:
        shown = {name: v for name, v in self.defaults.items() if v is not COMMON.get(name, ...)}
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({settings}, device={self._compute.device!r})"

    def _new_reader(self) -> GroupReader:
        return GroupReader(self.defaults, self._checks, self._check_together)

    def _group_readers(self) -> Iterator[tuple[GroupReader, Settings]]:
        while len(self._readers) < len(self.param_groups):
            self._readers.append(self._new_reader())
        return zip(self._readers, self.param_groups, strict=False)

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

    def _checked_groups(self, given: Sequence[Mapping[str, Any]]) -> list[Settings]:
        groups = [
            group | plain(self._new_reader().checked(group)) for group in map(normalized, given)
        ]
        together = [*self.param_groups[:1], *groups]
        refuse_disagreement(bool(group.get("skip_nonfinite")) for group in together)
        return groups

    def _join_loss_scales(self) -> None:
        for group in self.param_groups:
            if isinstance(scale := group.get("grad_scale"), LossScale):
                scale._join(self._timeline)

    def _choose_device_and_accept(self, device: Device | None, entries: Sequence[Entry]) -> None:
        dtypes = [weights.dtype for weights in _tensors.weights_of(entries)]
        self._compute = compute_for([entry.data for entry in entries], dtypes, device)
        check_rule(self._compute._backend, self._rule)
        self._accept(entries)

    def _accept(self, entries: Sequence[Entry]) -> None:
        weights = _tensors.weights_of(entries)
        for entry, memory in _tensors.without_frozen_integers(entries, weights):
            check_weights(self._compute._backend, memory, entry.label)
            check_fit(self._rule, memory.shape, entry.label)
        Overlaps().endangered_gradients(weights, [entry.label for entry in entries])
        for entry in entries:
            p = entry.parameter
            if isinstance(p, Parameter) and p.mask is not None and not self._parameters.find(p):
                _tensors.set_mask(self._compute, entry, p.mask)

    def _refuse_while_averaged(self, call: str) -> None:
        if self._averaging:
            raise Error(f"{call} cannot be used inside `with optimizer.averaged()`")
