"""What all optimizers share. A subclass names its rule, its states and its scalars."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict

from .._array import Array
from .._backend import DeviceInfo, Operands, Row, Rule
from .._compute import Compute
from .._devices import device_name, warn_once
from ..learning import _operands
from ..learning._numbers import flag
from ..learning._overlaps import Overlaps, clear, set_aside
from ..learning._placement import compute_for
from ..learning._rules import decay
from ._parameters import Gradients, Parameters, Params, as_groups, normalized
from ._plan import Plan, Switches
from ._settings import CHECKS, COMMON, Settings, refuse_misspelt_keys, refuse_unknown_options
from ._state import Entry, Progress, State


class Options(TypedDict, total=False):
    """The keyword options of every optimizer."""

    device: str | DeviceInfo | Compute | None
    use_gpu: bool
    maximize: bool
    clear_grad: bool


class Optimizer:
    """The base of all optimizers.

    `params` is an iterable of parameters, of (name, parameter) pairs or of group dicts, or a dict
    of names. A parameter is a NumPy array, a device array, or an object with `.data` and `.grad`.
    Its array is updated in place, and the optimizer's state stays on the device.
    """

    _rule: ClassVar[Rule]

    def __init__(self, params: Params, settings: Settings, options: Options) -> None:
        given: Settings = dict(options)
        device, use_gpu = given.pop("device", None), given.pop("use_gpu", True)
        known = (*settings, *COMMON, "device", "use_gpu")
        refuse_unknown_options(type(self).__name__, given, known)
        self.defaults = settings | COMMON | given
        self._keys = ("params", "param_names", *self.defaults)
        self.defaults = self._checked(self.defaults)
        self._device = _requested_device(device, flag("use_gpu", use_gpu))
        self._compute: Compute | None = None
        self._parameters = Parameters()
        self._overlaps = Overlaps()
        self._plan: Plan | None = None
        self._plan_key: object = None
        self._add_groups(as_groups(params))

    def _states(self, group: Settings) -> tuple[str | None, ...]:
        """The names of the rule's states, with None for one that is switched off."""
        raise NotImplementedError

    def _scalars(self, group: Settings, now: Progress) -> tuple[float, ...]:
        """The rule's scalars for step number `now.step`, counted from 1."""
        raise NotImplementedError

    def _check_together(self, group: Settings) -> None:
        """Refuse settings that are each valid but do not go together."""

    @property
    def compute(self) -> Compute:
        """The device that runs the steps and holds the state."""
        assert self._compute is not None
        return self._compute

    @property
    def param_groups(self) -> list[Settings]:
        """The groups, each a dict of its parameters and settings. Edits apply to the next step."""
        return self._parameters.groups

    @property
    def state(self) -> State:
        """`state[p]` or `state[id(p)]` maps "step", "exp_avg" and so on to their values."""
        return State(self._parameters, self._refresh)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters. Settings that the dict lacks come from the optimizer's defaults."""
        self._add_groups([param_group])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each parameter's `.grad`, or with `set_to_none=False` fill it with zeros."""
        self._refresh()
        entries = self._parameters.entries
        held = [e for e in entries if getattr(e.parameter, "grad", None) is not None]
        if set_to_none:
            for entry in held:
                entry.parameter.grad = None
            return
        gradients = [entry.parameter.grad for entry in held]
        labels = [f"the gradient of {entry.label}" for entry in held]
        memories = _operands.weight_memories(gradients, labels)
        for memory, label in zip(memories, labels, strict=True):
            _operands.check_writable(memory, label)
        for gradient, memory in zip(gradients, memories, strict=True):
            owner = gradient._compute if isinstance(gradient, Array) else self.compute
            clear(owner._backend, memory)

    def step(
        self, closure: Callable[[], Any] | None = None, gradients: Gradients | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's value.

        `gradients` takes the place of the parameters' `.grad`: a list in their order, or a dict
        keyed by name or by id. None skips a parameter. On any wrong argument nothing changes.
        """
        if closure is not None and not callable(closure):
            raise TypeError("closure must be callable; pass gradients as step(gradients=...)")
        result = None if closure is None else closure()
        self._refresh()
        groups = [self._checked(group) for group in self._parameters.groups]
        entries, given = self._parameters.with_gradients(gradients)
        if entries:
            self._update(groups, entries, given)
        elif gradients is None and not self._parameters.can_hold_gradients():
            warn_once("step() did nothing: plain arrays have no .grad. Use step(gradients=[...]).")
        return result

    def _update(self, groups: list[Settings], entries: list[Entry], given: list[Any]) -> None:
        backend = self.compute._backend
        labels = [entry.label for entry in entries]
        weights = _operands.weight_memories([entry.data for entry in entries], labels)
        gradients = _operands.gradient_memories(given, labels)
        switches = [Switches(self._states(group), group["clear_grad"]) for group in groups]
        cleared = [switches[entry.group].clear_grad for entry in entries]
        to_clear = []
        for i in self._overlaps.endangered_gradients(weights, labels, gradients, cleared):
            _operands.check_gradient(backend, gradients[i], weights[i], labels[i], cleared[i])
            if cleared[i]:
                to_clear.append(gradients[i])
            gradients[i] = set_aside(backend, gradients[i])

        key = (self._parameters.version, switches, entries, _operands.layouts(weights + gradients))
        if self._plan is None or key != self._plan_key:
            self._plan = None  # Its memory is free for the next one.
            self._plan = Plan(self.compute, self._rule, switches, entries, weights, gradients)
            self._plan_key = key
        plan = self._plan

        rows = [self._row(groups[group], clock.progress) for group, clock in plan.cohorts]
        plan.update.run(Operands(weights, gradients, plan.states), rows)
        for _, clock in plan.cohorts:
            clock.progress = Progress(clock.progress.step + 1)
        for gradient in to_clear:
            clear(backend, gradient)

    def _row(self, group: Settings, before: Progress) -> Row:
        sign = -1.0 if group["maximize"] else 1.0
        decoupled = group.get("decoupled_weight_decay", False)
        around = decay(group["lr"], group["weight_decay"], decoupled, sign)
        return around, self._scalars(group, Progress(before.step + 1, before.untouched))

    def _checked(self, group: Settings) -> Settings:
        """The group's settings in their plain form. One that it lacks has its default."""
        refuse_misspelt_keys(group, self._keys)
        settings = {
            name: CHECKS[name](name, group.get(name, default))
            for name, default in self.defaults.items()
        }
        self._check_together(settings)
        return settings

    def _add_groups(self, given: Sequence[Mapping[str, Any]]) -> None:
        groups = [group | self._checked(group) for group in map(normalized, given)]
        self._parameters.adopt([*self.param_groups, *groups], self._check_parameters)
        self.param_groups.extend(groups)

    def _refresh(self) -> None:
        if self._parameters.were_edited():
            self._parameters.adopt(self.param_groups, self._check_parameters)

    def _check_parameters(self, entries: Sequence[Entry]) -> None:
        """The first parameters also choose the device, once and for all."""
        values, labels = [entry.data for entry in entries], [entry.label for entry in entries]
        weights = _operands.weight_memories(values, labels)
        compute = self._compute or compute_for(values, [w.dtype for w in weights], self._device)
        for memory, label in zip(weights, labels, strict=True):
            _operands.check_weights(compute._backend, memory, label)
        Overlaps().endangered_gradients(weights, labels)
        self._compute = compute

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.defaults.items())
        return f"{type(self).__name__}({settings}, device={self.compute.device!r})"


def _requested_device(device: Any, use_gpu: bool) -> Any:
    if use_gpu:
        return device
    name = device.device if isinstance(device, Compute) else device_name(device or "cpu", "")
    if name not in ("auto", "cpu"):
        raise ValueError(f"use_gpu=False contradicts device={device!r}")
    return "cpu"
