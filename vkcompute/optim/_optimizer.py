"""What all optimizers share. A subclass names its rule, its states and its scalars."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from .._array.array import Operators
from .._array.compute import backend_behind, prepare_move
from .._array.modes import refuse_in_static, refuse_reading
from .._base.checks import flag
from .._base.errors import warn_once
from .._base.interrupts import held
from ..learning._operands import check_type, compute_for
from ..learning._update import check_rule
from ._captured import begin_step, depend_on_parameters
from ._core import OptimizerCore
from ._groups import GroupReader
from ._options import Device, Options, refuse_unknown_options, requested_device
from ._outside_steps import (
    averages_swapped_in,
    held_by,
    set_mask,
    weights_of,
    without_frozen_integers,
    zero_gradients,
)
from ._parameters import Gradients, Parameters, Params, as_groups, normalized
from ._saving import config, state_dict
from ._settings import (
    COMMON,
    Settings,
    plain,
    refuse_disagreement,
)
from ._state import Entry
from ._state_view import State
from ._step import Steppers
from ._timeline import Timeline

if TYPE_CHECKING:
    from typing_extensions import Self


class Peers(Protocol):
    """Parameters that other processes update, and that count in the norm."""

    def joined(
        self, groups: list[Settings], entries: list[Entry], given: list[Any]
    ) -> tuple[list[Entry], list[Any]]:
        """The step's entries and gradients, with what stands for the others."""


class Optimizer(OptimizerCore):
    """The base of all optimizers.

    `params` is an iterable of parameters, of (name, parameter) pairs or of group dicts, or a dict
    of names. A parameter is a NumPy array, a device array, or an object with `.data` and `.grad`.
    Its array is updated in place, and the optimizer's state stays on the device.
    """

    _other_shards: Peers | None = None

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
        self._steppers = Steppers()
        self._averaging = 0
        groups = self._checked_groups(as_groups(params))
        self._parameters.adopt(groups, partial(self._choose_device_and_accept, device))
        self.param_groups.extend(groups)
        self._join_loss_scales()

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
        refuse_in_static("read steps_taken")
        self._timeline.settle()
        return self._timeline.steps_taken

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        refuse_in_static("read skipped_steps")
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
        refuse_in_static("read an optimizer's settings")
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
        step = begin_step(self)
        entries, given = self._parameters.with_gradients(gradients)
        if self._other_shards is not None:
            entries, given = self._other_shards.joined(step.groups, entries, given)
        if entries:
            self._steppers.for_whole(step).apply(step, entries, given)
            return result
        if gradients is None and not self._parameters.can_hold_gradients():
            warn_once("step() did nothing: plain arrays have no .grad. Use step(gradients=[...]).")
        step.finish()
        return result

    def minimize(self, loss: Any) -> None:
        """`loss.backward()`, `step()` and `zero_grad()` in one pass, with the same bits.

        Each gradient is applied and freed as soon as it is complete, so they are never all in
        memory. It refuses `max_grad_norm` and `skip_nonfinite`, which need them all first.
        """
        from ._minimize import minimize

        minimize(self, self._steppers, loss)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each parameter's `.grad`, or with `set_to_none=False` fill it with zeros."""
        self._refresh()
        depend_on_parameters(self)
        entries = self._parameters.entries
        if set_to_none:
            # A static function has to see the assignment, even where there is no gradient yet.
            for parameter in [entry.parameter for entry in entries]:
                if isinstance(parameter, Operators) or getattr(parameter, "grad", None) is not None:
                    parameter.grad = None
            return
        entries = [e for e in entries if getattr(e.parameter, "grad", None) is not None]
        zero_gradients(entries)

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
                set_mask(backend_behind(self.compute), entry, mask)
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
            with averages_swapped_in(entries):
                yield
        finally:
            self._averaging -= 1

    def to(self, device: Device) -> Self:
        """Move to another device. Parameters and gradients that are device arrays move too."""
        self._refuse_while_averaged("to()")
        entries = self._entries()
        weights = weights_of(entries)
        compute = compute_for((), [memory.dtype for memory in weights], device)
        check_rule(backend_behind(compute), self._rule)
        for entry, memory in without_frozen_integers(entries, weights):
            check_type(backend_behind(compute), memory, entry.label)
        moving = backend_behind(compute) is not backend_behind(self.compute)
        move = prepare_move(held_by(entries) if moving else (), compute)
        with held:
            move()
            self._compute, self._steppers = compute, Steppers()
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
        from ._saving import checkpoint  # It is slow to import.

        checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take what `save` wrote. The whole file is checked before anything changes."""
        from ._saving import checkpoint

        self._refuse_while_averaged("load()")
        checkpoint.load(self, path)

    def get_config(self) -> dict[str, Any]:
        """The class and its settings as plain JSON data, for `optim.from_config`."""
        return config.export(self)

    def __getstate__(self) -> dict[str, Any]:
        self._timeline.settle()
        return {"_compute": self._compute} | vars(self)  # First, for its clear refusal of pickle.

    def __repr__(self) -> str:
        shown = {name: v for name, v in self.defaults.items() if v is not COMMON.get(name, ...)}
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({settings}, device={self._compute.device!r})"

    def _checked_groups(self, given: Sequence[Mapping[str, Any]]) -> list[Settings]:
        groups = [
            group | plain(self._new_reader().checked(group)) for group in map(normalized, given)
        ]
        together = [*self.param_groups[:1], *groups]
        refuse_disagreement(bool(group.get("skip_nonfinite")) for group in together)
        return groups

    def _choose_device_and_accept(self, device: Device | None, entries: Sequence[Entry]) -> None:
        dtypes = [weights.dtype for weights in weights_of(entries)]
        self._compute = compute_for([entry.data for entry in entries], dtypes, device)
        check_rule(backend_behind(self.compute), self._rule)
        self._accept(entries)
