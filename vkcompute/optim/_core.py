"""What an optimizer knows: its algorithm, parameters, settings and state. Steps work on this."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from .._array.array import Array, Parameter, backend_of, tensor_of, wrap
from .._array.compute import Compute, backend_behind, reopened
from .._base.checks import real_array
from .._base.dtypes import maths_dtype
from .._base.errors import Error
from .._engine.backend import Backend
from .._engine.cache import Cache
from .._kernels.update.rule import Clipping, Rule
from .._update.operands import Overlaps, check_shape, check_type, check_weights
from .._update.update import AnyRule, check_fit, state_layout
from . import _state
from ._parameters import Parameters, weights_of
from ._schedule import LossScale
from ._settings import CHECKS, Checks, GroupReader, Settings
from ._state import AVERAGE, Entry, Form, Progress, StateArray
from ._timeline import Timeline

_ALL = slice(None)


class State(NamedTuple):
    """An array that an algorithm keeps for each parameter. It starts from zeros."""

    name: str
    if_set: str | None = None  # the setting that switches it on
    starts_as_weights: bool = False  # The rule copies them into it in the first step.


class StepState(Protocol):
    """Where some parameters stand, in the step that is being taken."""

    step: int  # counted from 1
    numbers: dict[str, float]  # as the last step left them; `scalars` brings them up to date
    untouched: frozenset[str]  # the states that no step has written yet


class Algorithm:
    """What a class says about itself. Most give only `rule`, `states` and `scalars`."""

    rule: AnyRule
    states: ClassVar[tuple[State, ...]]  # in the rule's order
    numbers: ClassVar[tuple[str, ...]] = ()  # the state that stays on the host
    checks: ClassVar[Checks] = {}  # of the settings that are its own
    fixed: ClassVar[Settings] = {}  # settings that are no argument, and that no loading changes
    sparse_gradients: ClassVar[Literal["refused", "taken", "needed"]] = "refused"

    @staticmethod
    def scalars(group: Settings, now: StepState) -> tuple[float, ...]:
        """The numbers that the rule gets in this step."""
        raise NotImplementedError

    @staticmethod
    def check_together(group: Settings) -> None:
        """Refuses settings that are each valid but do not go together."""

    # The rest is for LBFGS, whose state has lists.

    @staticmethod
    def to_torch_state(state: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state as torch has it, from its numbers and arrays by name."""
        return state

    from_torch_state = to_torch_state  # the reverse

    @staticmethod
    def further_forms(
        entries: Sequence[Entry], entry: Entry, progress: Progress, names: Collection[str]
    ) -> dict[str, Form]:
        """The shape and type of each further state that a saved one with these names must have."""
        return {}


def algorithm_of(cls: type) -> type[Algorithm]:
    """The class of ours that a user's subclass extends, whose own attributes may have any names."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("vkcompute."))


class GroupConfig(NamedTuple):
    """The settings of a group that decide which work is done, rather than its numbers."""

    arrays: tuple[str | None, ...]  # the average and the rule's states, None where off
    initial_value: float  # of the rule's states
    clear_grad: bool
    clipping: Clipping
    state_dtype: str
    stochastic_rounding: bool
    seed: int
    structure: tuple[Any, ...]  # of a composite rule


def clipping_of(group: Settings) -> Clipping:
    return Clipping(
        group["max_grad_norm"] is not None,
        group["max_tensor_grad_norm"] is not None,
        group["max_grad_value"] is not None,
        group["skip_nonfinite"],
    )


class Core:
    """The state of one optimizer, which its public methods, its steps and its checkpoints share."""

    compute: Compute

    def __init__(self, algorithm: type[Algorithm], defaults: Settings) -> None:
        self.algorithm, self.defaults = algorithm, defaults
        self.parameters, self.timeline = Parameters(), Timeline()
        self.readers: list[GroupReader] = []
        self.averaging = 0  # the depth of `averaged()` blocks
        self.applies_lr_scale = True
        self.other_shards: Any = None  # under ZeroRedundancyOptimizer; they count in the norm
        self.forget_prepared_steps()

    def forget_prepared_steps(self) -> None:
        # One for whole steps, and one for each part of those that `minimize` takes.
        self.prepared: list[Cache[Any]] = []
        self.prepared_version = self.parameters.version
        self.last_step: Any = None  # if the next may repeat it
        self.overlaps = Overlaps()
        self.configured: tuple[list[Settings], list[GroupConfig]] = [], []

    def __getstate__(self) -> dict[str, Any]:
        self.timeline.settle()
        # The device comes first, for its clear refusal of pickle.
        return {"compute": self.compute} | vars(self) | {"prepared": [], "last_step": None}

    @property
    def backend(self) -> Backend:
        self.compute = reopened(self.compute)
        return backend_behind(self.compute)

    def new_reader(self) -> GroupReader:
        algorithm = self.algorithm
        return GroupReader(self.defaults, {**CHECKS, **algorithm.checks}, algorithm.check_together)

    def current_settings(self, may_clear: bool = True, only: slice = _ALL) -> list[Settings]:
        """Each group's numbers for the next step, with the rate scaled."""
        timeline, given = self.timeline, self.parameters.groups
        if timeline.read_norm is not None:
            timeline.settle()
        while len(self.readers) < len(given):
            self.readers.append(self.new_reader())
        asked: dict[int, Any] = {}
        groups = []
        for reader, group in zip(self.readers[only], given[only]):  # noqa: B905
            numbers = reader.current(group, timeline, asked)
            if numbers["lr_scale"] != 1 and self.applies_lr_scale:
                numbers = numbers | {"lr": numbers["lr"] * numbers["lr_scale"]}
            groups.append(numbers if may_clear else numbers | {"clear_grad": False})
        return groups

    def configs_of(self, groups: list[Settings]) -> list[GroupConfig]:
        if groups != self.configured[0]:
            self.configured = groups, [*map(self._config_of, groups)]
        return self.configured[1]

    def _config_of(self, group: Settings) -> GroupConfig:
        rule = self.algorithm.rule
        states = [
            x.name if not x.if_set or group[x.if_set] else None for x in self.algorithm.states
        ]
        states += [None] * (len(rule.states) - len(states))
        return GroupConfig(
            arrays=(None if group["ema_decay"] is None else AVERAGE, *states),
            initial_value=group.get("initial_accumulator_value", 0.0),
            clear_grad=group["clear_grad"],
            clipping=clipping_of(group),
            state_dtype=group["state_dtype"],
            stochastic_rounding=group["stochastic_rounding"],
            seed=group["seed"],
            structure=tuple(map(group.get, getattr(rule, "structure", ()))),
        )

    def entries(self) -> list[Entry]:
        """The parameters' entries, after any edit of the groups, and with the last step counted."""
        self.refresh()
        self.timeline.settle()
        return self.parameters.entries

    def entry(self, key: Any, error: type[Exception] = KeyError) -> Entry:
        if self.parameters.find(key) is None:
            self.refresh()
        if (entry := self.parameters.find(key)) is None:
            raise error("that is not a parameter of this optimizer, nor the id or name of one")
        return entry

    def refresh(self) -> None:
        if self.parameters.were_edited():
            self.parameters.adopt(self.parameters.groups, self.accept)

    def join_loss_scales(self) -> None:
        for group in self.parameters.groups:
            if isinstance(scale := group.get("grad_scale"), LossScale):
                scale._join(self.timeline)

    def check_device(self, backend: Backend, entries: Sequence[Entry]) -> None:
        rule = self.algorithm.rule
        if isinstance(rule, Rule) and rule.function is None and backend.cache.workspace is None:
            raise Error(f"{rule.shader} has no Python rule, so it needs a Vulkan device")
        for entry, weights in _without_frozen_integers(entries):
            check_type(backend, weights, entry.label)

    def accept(self, entries: Sequence[Entry]) -> None:
        for entry, weights in _without_frozen_integers(entries):
            check_weights(self.backend, weights, entry.label)
            check_fit(self.algorithm.rule, weights.shape, entry.label)
        Overlaps().aliased_gradients(weights_of(entries), [entry.label for entry in entries])
        for entry in entries:
            p = entry.parameter
            if isinstance(p, Parameter) and p.mask is not None and not self.parameters.find(p):
                self.set_mask(entry, p.mask)

    def refuse_while_averaged(self, call: str) -> None:
        if self.averaging:
            raise Error(f"{call} cannot be used inside `with optimizer.averaged()`")

    def set_mask(self, entry: Entry, mask: Any) -> None:
        label = f"the mask of {entry.label}"
        values = real_array(label, mask)
        check_shape(values, weights_of([entry])[0], label)
        trained = np.asarray(values != 0)
        if entry.mask is not None and entry.mask.shape == trained.shape:
            entry.mask.write(trained)
        else:
            entry.mask = wrap(self.backend.upload(trained))

    def state_forms(self, weights: Any, state_dtype: str) -> dict[str, Form]:
        """Of every state that such weights can have, and of their average."""
        rule = self.algorithm.rule
        shapes, full = state_layout(rule, weights)
        forms: dict[str, Form] = {AVERAGE: (weights.shape, maths_dtype(weights.dtype))}
        for state, kind, shape in zip(self.algorithm.states, rule.states, shapes, strict=False):
            if shape is not None:
                forms[state.name] = shape, _state.storage_dtype(kind, state_dtype, shape, full)
        return forms

    def new_states(
        self, configs: Sequence[GroupConfig], entries: Sequence[Entry], weights: Sequence[Any]
    ) -> list[dict[str, StateArray]]:
        """For each entry, the states that it lacks, and copies of those in the wrong type."""
        backend, missing = self.backend, dict[tuple[int, str], Form]()
        for index, (entry, memory) in enumerate(zip(entries, weights, strict=True)):
            forms = self.state_forms(memory, configs[entry.group].state_dtype)
            for name, state in entry.arrays.items():
                label = f"{name} of {entry.label}"
                if name not in forms or state.shape != forms[name][0]:
                    raise ValueError(
                        f"{label} has shape {state.shape}, and the weights have {memory.shape}"
                    )
                if backend_of(_state.codes_and_scales(state)[0]) is not backend:
                    raise ValueError(f"{label} is on another device")
            for name, form in forms.items():
                old = entry.arrays.get(name)
                if name in configs[entry.group].arrays and (
                    old is None or _state.form_of(old) != form
                ):
                    missing[index, name] = form

        created: list[dict[str, StateArray]] = [{} for _ in entries]
        by_value, zeros = defaultdict(list), _state.zeroed_states(backend, [*missing.values()])
        for (index, name), state in zip(missing, zeros, strict=True):
            created[index][name], entry = state, entries[index]
            value = configs[entry.group].initial_value
            if name in entry.arrays:
                _state.write_state_parts(
                    state, (part for _, part in _state.state_parts(entry.arrays[name]))
                )
            elif value and isinstance(state, Array):
                by_value[value].append(tensor_of(state))
            elif value:
                state.write(value)
        for value, alike in by_value.items():
            backend.fill(alike, value)
        # The rule starts these from the weights itself, but not where they are frozen.
        for name in [state.name for state in self.algorithm.states if state.starts_as_weights]:
            for entry, new in zip(entries, created, strict=True):
                if entry.mask is not None and name not in entry.visible_state():
                    (entry.arrays | new)[name].write(entry.data)
        return created


def _without_frozen_integers(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Any]]:
    """Each entry with its weights, but for frozen integers, which a quantized model has."""
    for entry, weights in zip(entries, weights_of(entries), strict=True):
        frozen = not entry.is_array and getattr(entry.parameter, "requires_grad", True) is False
        if not (frozen and weights.dtype.kind in "biu"):
            yield entry, weights
