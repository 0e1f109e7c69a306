"""torch's optimizer interface over one of ours. The two share their parameter groups."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ClassVar

import torch

from .. import optim
from .._base.errors import Error
from ..optim._options import NOT_FOR_GROUPS
from . import _distributed_checkpoint
from ._compiling import untraced
from ._copies import continue_iterators
from ._shards import enclosing_shards
from ._state import State
from ._tensors import as_tensors

# A step is always fused, so these change nothing.
_IGNORED = ("foreach", "fused", "capturable")
_FORWARDED = {
    "compute",
    "grad_norm",
    "set_mask",
    "settings",
    "skipped_steps",
    "state_nbytes",
    "steps_taken",
}


class Optimizer(torch.optim.Optimizer):
    """The base of the classes in `vkcompute.torch`."""

    _core_class: ClassVar[Any]

    @untraced
    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        if options.pop("differentiable", False):
            raise ValueError("differentiable=True is not supported: autograd cannot see a step")
        options = {name: value for name, value in options.items() if name not in _IGNORED}
        if isinstance(options.get("device"), torch.device):
            options["device"] = str(options["device"])
        super().__init__(params, {})  # It checks the parameters, and puts them in groups.
        self._drop_device_keys()
        self._core: optim.Optimizer = self._core_class(self.param_groups, *args, **options)
        self._shards = self._core._other_shards = enclosing_shards()
        if isinstance(lr := args[0] if args else options.get("lr"), torch.Tensor):
            self._core.defaults["lr"] = lr
        for index, group in enumerate(self.param_groups):
            self._keep_callers_objects(index, group)
        self.defaults, self.param_groups = self._core.defaults, self._core.param_groups
        self.state = self._state = State(self._core)  # type: ignore[assignment]

    @untraced
    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self._core, name)
        return untraced(value) if callable(value) else value

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "_core" not in vars(self):
            return self.param_groups.append(self._checked_by_torch(param_group))
        self._share_groups()
        group = self._checked_by_torch(param_group)
        self._core.add_param_group({k: v for k, v in group.items() if k not in NOT_FOR_GROUPS})
        self._keep_callers_objects(-1, group)

    def _checked_by_torch(self, group: dict[str, Any]) -> dict[str, Any]:
        """torch would go through all the parameters for repeats, which the core finds sooner."""
        groups = self.param_groups
        self.param_groups = [{**first, "params": []} for first in groups[:1]]
        try:
            super().add_param_group(group)
            return self.param_groups[-1]
        finally:
            self.param_groups = groups

    def _keep_callers_objects(self, index: int, group: dict[str, Any]) -> None:
        """As in torch, the caller may go on editing their own dict, or a rate that is a tensor."""
        lr = group.get("lr", self._core.defaults["lr"])
        checked = self._core.param_groups[index]
        group |= checked
        group["lr"] = lr if isinstance(lr, torch.Tensor) else group["lr"]
        self._core.param_groups[index] = group

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @untraced
    def _update(self) -> None:
        self._catch_up()
        changed = []
        for group in self.param_groups:
            own = [p for p in group["params"] if p.grad is not None]
            changed += own + [p.grad for p in own] if group.get("clear_grad") else own
        self._core.step()
        if self._shards is not None:
            self._shards.note_counts(self._core)
        torch.autograd.graph.increment_version(changed)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this block the parameters hold their averages."""
        stack = self._enter_averaged()
        try:
            yield
        finally:
            untraced(stack.close)()

    @untraced
    def _enter_averaged(self) -> ExitStack:
        self._catch_up()
        with ExitStack() as stack:
            stack.enter_context(self._changing_weights())
            stack.enter_context(self._core.averaged())
            return stack.pop_all()

    @untraced
    def state_dict(self) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._catch_up()
        snapshot = self._core.state_dict()
        plain = self._core._plain_in_torch
        snapshot["state"] = {key: as_tensors(x, plain) for key, x in snapshot["state"].items()}
        for group in snapshot["param_groups"]:
            group["vkcompute"]["masks"] = as_tensors(group["vkcompute"]["masks"])
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            snapshot = post_hook(self, snapshot) or snapshot
        if self._shards is not None:  # The wrapper asks, and makes a state dict of its own.
            return snapshot
        return _distributed_checkpoint.for_the_caller(snapshot, self._core)

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._catch_up()
        self._core.load_state_dict(_distributed_checkpoint.unpacked(state_dict, self._core))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        """Device memory cannot be pickled, so the state goes as a state dict."""
        self._catch_up()
        own: dict[str, Any] = {"groups": self.param_groups, "defaults": self.defaults}
        own |= {"saved": self._core.state_dict(), "device": self._core.compute.device}
        return own | {"drawn": self._core._timeline.all_drawn()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" not in state:  # The idiom for replacing the state or the groups.
            return vars(self).update(state)
        fixed = self._core_class._fixed
        defaults = {name: value for name, value in state["defaults"].items() if name not in fixed}
        Optimizer.__init__(self, state["groups"], device=state["device"], **defaults)
        self.load_state_dict(state["saved"])
        continue_iterators(self._core, state)

    def _share_groups(self) -> None:
        if self.param_groups is not self._core.param_groups:
            self._core.param_groups[:] = self.param_groups
            self.param_groups = self._core.param_groups

    def _catch_up(self) -> None:
        """With what torch's tools may have done to the attributes."""
        self._share_groups()
        self._drop_device_keys()
        if self.state is not self._state:
            self._state.clear()
            self._state.update(self.state)
            self.state = self._state  # type: ignore[assignment]
        if self._shards is not None:
            self._shards.take_over_loaded_groups(self._core)
        self._state.take_back()

    def _drop_device_keys(self) -> None:
        """ZeroRedundancyOptimizer copies all its keywords into the groups."""
        for group in self.param_groups:
            for key in NOT_FOR_GROUPS:
                group.pop(key, None)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        if self._shards is not None:
            raise Error("under ZeroRedundancyOptimizer this would change only one rank's weights")
        params = [p for group in self.param_groups for p in group["params"]]
        torch.autograd.graph.increment_version(params)
        try:
            yield
        finally:
            torch.autograd.graph.increment_version(params)


class _WithModes(Optimizer):
    _core: optim.ScheduleFreeAdamW

    def train(self) -> None:
        """Put the point at which gradients are taken back in the parameters."""
        self._switch(True)

    def eval(self) -> None:
        """Put the average in the parameters, to evaluate or to keep."""
        self._switch(False)

    @untraced
    def _switch(self, training: bool) -> None:
        # Trainers call train() between the forward and backward passes of every step.
        if any(group["train_mode"] != training for group in self.param_groups):
            self._catch_up()
            with self._changing_weights():
                self._core.train() if training else self._core.eval()


class _Evaluating(Optimizer):
    @untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate, and return the closure's first value."""

        def evaluate() -> Any:
            with torch.enable_grad(), self._changing_weights():
                return closure and closure()

        self._catch_up()
        with self._changing_weights():
            return self._core.step(evaluate if callable(closure) else closure)


# Adapted classes inherit as ours do, so that AdamW is an Adam.
_bases: dict[type, type[Optimizer]] = {
    optim.Optimizer: Optimizer,
    optim.LBFGS: _Evaluating,
    optim.ScheduleFreeAdamW: _WithModes,
}


def adapt(cls: type[optim.Optimizer]) -> type[Optimizer]:
    """The torch class for one of ours, such as one that `optim.define` has made."""
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise TypeError(f"adapt takes a class of vkcompute.optim, not {cls!r}")
    base = next(_bases[parent] for parent in cls.__mro__ if parent in _bases)

    @wraps(cls.__init__, assigned=())  # for its signature
    def initialize(self: Optimizer, *args: Any, **options: Any) -> None:
        Optimizer.__init__(self, *args, **options)

    members = {
        "_core_class": cls,
        "__doc__": cls.__doc__,
        "__module__": sys._getframe(1).f_globals.get("__name__", "__main__"),  # for pickle
        "__init__": initialize,
    }
    adapted = type(cls.__name__, (base,), members)
    _bases.setdefault(cls, adapted)
    return adapted
