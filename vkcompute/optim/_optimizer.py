"""The base of all optimizers, as users see it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .._array.array import Array, Operators, backend_of, tensor_of
from .._array.backward import EarlyGradients
from .._array.compute import Compute, backend_behind, prepare_move, reopened
from .._array.modes import mode, refuse_in_static, refuse_reading
from .._array.operands import store
from .._base.checks import count, flag
from .._base.errors import warn_once
from .._base.interrupts import held, held_firmly
from .._engine.devices import device_name
from .._update import operands
from .._update.sparse import drop_sparse, sparse_among
from ._core import Algorithm, Core, algorithm_of
from ._parameters import Gradients, Params, as_groups, normalized, weights_of
from ._saving import config, state_dict
from ._settings import (
    COMMON,
    Device,
    Options,
    Settings,
    plain,
    refuse_disagreement,
    refuse_unknown_options,
)
from ._state import AVERAGE, Clock, Entry, Packed, checked_number, stored_arrays
from ._step import Step

if TYPE_CHECKING:
    from typing_extensions import Self


class Optimizer(Algorithm):
    """The base of all optimizers.

    `params` is an iterable of parameters, of (name, parameter) pairs or of group dicts, or a dict
    of names. A parameter is a NumPy array, a device array, or an object with `.data` and `.grad`.
    Its array is updated in place, and the optimizer's state stays on the device.
    """

    def __init__(self, params: Params, settings: Settings, options: Mapping[str, Any]) -> None:
        given: Settings = dict(options)
        refuse_unknown_options(type(self).__name__, given, (*settings, *Options.__annotations__))
        use_gpu = flag("use_gpu", given.pop("use_gpu", True))
        device = _requested_device(given.pop("device", None), use_gpu)
        core = self._core = Core(algorithm_of(type(self)), settings | COMMON | given)
        self.defaults = core.defaults = plain(core.new_reader().checked(core.defaults))

        def choose_device_and_accept(entries: Sequence[Entry]) -> None:
            dtypes = [weights.dtype for weights in weights_of(entries)]
            core.compute = operands.compute_for([entry.data for entry in entries], dtypes, device)
            core.check_device(core.backend, entries)
            core.accept(entries)

        groups = self._checked_groups(as_groups(params))
        core.parameters.adopt(groups, choose_device_and_accept)
        self.param_groups.extend(groups)
        core.join_loss_scales()

    @property
    def compute(self) -> Compute:
        """The device that runs the steps and holds the state."""
        self._core.compute = reopened(self._core.compute)
        return self._core.compute

    @property
    def param_groups(self) -> list[Settings]:
        """The groups, each a dict of its parameters and settings. Edits apply to the next step."""
        return self._core.parameters.groups

    @property
    def state(self) -> StateView:
        """`state[p]` or `state[id(p)]` maps "step", "exp_avg" and so on to their values."""
        return StateView(self._core)

    @property
    def state_nbytes(self) -> int:
        """The memory that the state holds now, averages included. The first step makes it."""
        return sum(
            state.nbytes for entry in self._core.entries() for state in entry.arrays.values()
        )

    @property
    def steps_taken(self) -> int:
        """The count that schedules follow. Skipped steps are not in it."""
        refuse_in_static("read steps_taken")
        self._core.timeline.settle()
        return self._core.timeline.steps_taken

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        refuse_in_static("read skipped_steps")
        self._core.timeline.settle()
        return self._core.timeline.skipped_steps

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's gradients, unscaled and masked but not yet clipped.

        It is None unless that step had a limit on a norm, or `skip_nonfinite`.
        """
        refuse_reading("grad_norm")
        read = self._core.timeline.read_norm
        return None if read is None else read()

    def settings(self, group: int = 0) -> Settings:
        """A group's settings for the next step, as numbers, with `lr_scale` applied to `lr`."""
        refuse_in_static("read an optimizer's settings")
        index = range(len(self.param_groups))[group]
        return dict(self._core.current_settings(only=slice(index, index + 1))[0])

    def step(
        self, closure: Callable[[], Any] | None = None, gradients: Gradients | None = None
    ) -> Any:
        """Update every parameter that has a gradient, and return the closure's value.

        `gradients` takes the place of the parameters' `.grad`: a list in their order, or a dict
        keyed by name or by id. None skips a parameter. On any wrong argument nothing changes.
        """
        if closure is not None and not callable(closure):
            raise TypeError("closure must be callable; pass gradients as step(gradients=...)")
        core = self._core
        if core.averaging:
            core.refuse_while_averaged("step()")
        result = None if closure is None else closure()
        if core.parameters.were_edited():
            core.refresh()
        step = Step(core)
        if step.repeat_last(gradients):
            return result
        entries, given = core.parameters.with_gradients(gradients)
        if core.other_shards is not None:
            entries, given = core.other_shards.joined(step.groups, entries, given)
        if entries:
            step.take(entries, given, gradients)
            return result
        if gradients is None and not core.parameters.can_hold_gradients():
            warn_once("step() did nothing: plain arrays have no .grad. Use step(gradients=[...]).")
        step.finish()
        return result

    def minimize(self, loss: Any) -> None:
        """`loss.backward()`, `step()` and `zero_grad()` in one pass, with the same bits.

        Each gradient is applied and freed as soon as it is complete, so they are never all in
        memory. It refuses `max_grad_norm` and `skip_nonfinite`, which need them all first.
        """
        if not isinstance(loss, Array):
            raise TypeError(f"minimize takes the loss as a device array, not {type(loss).__name__}")
        self._core.refuse_while_averaged("minimize()")
        self._core.refresh()
        backward = EarlyGradients(loss)
        # The rest of the pass may share a gradient, so none is cleared.
        Step(self._core, may_clear=False).take_during(backward)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each parameter's `.grad`, or with `set_to_none=False` fill it with zeros."""
        self._core.refresh()
        parameters, version = self._core.parameters, self._core.parameters.version
        if mode.capture is not None and mode.capture.is_static:
            mode.capture.conditions.append(
                lambda: parameters.version == version and not parameters.were_edited()
            )
        entries = parameters.entries
        if set_to_none:
            # A static function has to see the assignment, even where there is no gradient yet.
            for parameter in [entry.parameter for entry in entries]:
                if isinstance(parameter, Operators) or getattr(parameter, "grad", None) is not None:
                    parameter.grad = None
            return
        entries = [e for e in entries if getattr(e.parameter, "grad", None) is not None]
        sparse = sparse_among([entry.parameter.grad for entry in entries])
        dense = [entry for i, entry in enumerate(entries) if i not in sparse]
        gradients = [entry.parameter.grad for entry in dense]
        labels = [f"the gradient of {entry.label}" for entry in dense]
        memories = operands.weight_operands(gradients, labels)
        for memory, label in zip(memories, labels, strict=True):
            operands.check_writable(memory, label)
        for memory in memories:
            operands.clear(memory)
        operands.note_changes(gradients)
        for i in sparse:
            drop_sparse(entries[i].parameter)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters. Settings that the dict lacks come from the optimizer's defaults."""
        (group,) = self._checked_groups([param_group])
        self._core.parameters.append(group, self._core.accept)

    def set_mask(self, parameter: Any, mask: Any) -> None:
        """Freeze the entries where `mask` is 0. The mask is copied; None removes it."""
        entry = self._core.entry(parameter, ValueError)
        before = entry.mask
        with held:
            if mask is None:
                entry.mask = None
            else:
                self._core.set_mask(entry, mask)
            if entry.mask is not before:
                self._core.parameters.version += 1

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the parameters hold their averages. It keeps a copy to put back."""
        refuse_reading("the average")
        entries = [entry for entry in self._core.entries() if AVERAGE in entry.visible_state()]
        if all(group.get("ema_decay") is None for group in self.param_groups):
            raise ValueError("averaged() needs the option ema_decay")
        targets = []
        for entry, weights in zip(entries, weights_of(entries), strict=True):
            operands.check_writable(weights, entry.label)
            operands.check_shape(entry.arrays[AVERAGE], weights, f"the average of {entry.label}")
            targets.append(entry.data if isinstance(entry.data, Array) else weights)
        backups = [copy.copy(target) for target in targets]
        self._core.averaging += 1
        try:
            for target, entry in zip(targets, entries, strict=True):
                _assign(target, entry.arrays[AVERAGE])
            yield
        finally:
            with held_firmly:
                self._core.averaging -= 1
                for target, backup in zip(targets, backups, strict=True):
                    _assign(target, backup)

    def to(self, device: Device) -> Self:
        """Move to another device. Parameters and gradients that are device arrays move too."""
        core = self._core
        core.refuse_while_averaged("to()")
        entries, arrays = core.entries(), []
        compute = operands.compute_for((), [x.dtype for x in weights_of(entries)], device)
        core.check_device(backend_behind(compute), entries)
        for entry in entries if backend_behind(compute) is not core.backend else ():
            arrays += [entry.data, getattr(entry.parameter, "grad", None), entry.mask]
            arrays += map(stored_arrays, entry.arrays.values())
        move = prepare_move(arrays, compute)
        with held:
            move()
            core.compute = compute
            core.parameters.version += 1
            core.forget_prepared_steps()
        return self

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in torch's layout, with NumPy arrays in the place of tensors."""
        return state_dict.export(self._core)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state and settings of a `state_dict()`, ours or torch's."""
        self._core.refuse_while_averaged("load_state_dict()")
        state_dict.restore(self._core, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and settings, but not the weights, to a safetensors file, atomically."""
        from ._saving import checkpoint  # It is slow to import.

        checkpoint.save(self._core, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take what `save` wrote. The whole file is checked before anything changes."""
        from ._saving import checkpoint

        self._core.refuse_while_averaged("load()")
        checkpoint.load(self._core, path)

    def get_config(self) -> dict[str, Any]:
        """The class and its settings as plain JSON data, for `optim.from_config`."""
        return config.export(self._core)

    def __repr__(self) -> str:
        shown = {name: v for name, v in self.defaults.items() if v is not COMMON.get(name, ...)}
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({settings}, device={self._core.compute.device!r})"

    def _checked_groups(self, given: Sequence[Mapping[str, Any]]) -> list[Settings]:
        groups = [
            group | plain(self._core.new_reader().checked(group))
            for group in map(normalized, given)
        ]
        together = [*self.param_groups[:1], *groups]
        refuse_disagreement(bool(group.get("skip_nonfinite")) for group in together)
        return groups


core_of: Callable[[Optimizer], Core] = attrgetter("_core")


def _requested_device(device: Device | None, use_gpu: bool) -> Device | None:
    if use_gpu:
        return device
    name = device.device if isinstance(device, Compute) else device_name(device or "cpu", "")
    if name not in ("auto", "cpu"):
        raise ValueError(f"use_gpu=False contradicts device={device!r}")
    return "cpu"


def _assign(target: Any, source: Any) -> None:
    if not isinstance(target, Array):
        target[...] = source
    elif (
        backend_of(source) is backend_of(target) and target.dtype.itemsize <= source.dtype.itemsize
    ):
        store(tensor_of(target), source)
        operands.note_changes([target])
    else:
        target.write(source)


class ParameterState(Mapping[str, Any]):
    """One parameter's state. Assigning to a key copies the value into it."""

    def __init__(self, core: Core, entry: Entry) -> None:
        self._core, self._entry = core, entry

    def _items(self) -> dict[str, Any]:
        self._core.timeline.settle()
        return self._core.algorithm.to_torch_state(self._entry.visible_state())

    def __getitem__(self, key: str) -> Any:
        items = self._items()
        if key not in items:
            held = f"only {list(items)}" if items else "no state before its first step"
            raise KeyError(f"{key}: {self._entry.label} has {held}")
        return items[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self[key], Array | Packed):
            self[key].write(value)
            return
        if isinstance(self[key], list):
            raise TypeError(f"{key} is a list, so it can be changed only through load_state_dict")
        progress = self._entry.clock.progress
        if key == "step":
            progress = progress._replace(step=count(key, value))
        else:
            numbers = dict(progress.numbers) | {key: checked_number(key, value)}
            progress = progress._replace(numbers=tuple(numbers.items()))
        self._entry.clock = Clock(progress)
        self._core.parameters.version += 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __repr__(self) -> str:
        return repr(self._items())


class StateView(MutableMapping[Any, ParameterState]):
    """Keyed by a parameter, its id or its name. It lists those that have been stepped.

    Deleting a key starts that parameter afresh.
    """

    def __init__(self, core: Core) -> None:
        self._core = core

    def __getitem__(self, key: Any) -> ParameterState:
        return ParameterState(self._core, self._core.entry(key))

    def __contains__(self, key: Any) -> bool:
        return bool(self.get(key))

    def __setitem__(self, key: Any, value: ParameterState) -> None:
        raise TypeError("assign to one key of a parameter's state, as in state[p]['step'] = 0")

    def __delitem__(self, key: Any) -> None:
        self[key]._entry.reset()
        self._core.parameters.version += 1

    def __iter__(self) -> Iterator[Any]:
        return iter([e.parameter for e in self._core.entries() if e.visible_state()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]
