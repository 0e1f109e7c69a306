"""torch's optimizer interface over one of ours. The two share their parameter groups."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ClassVar

import torch

from .. import optim
from .._base.checks import flag, number
from .._base.errors import Error
from .._stored import iterators_of_0_1_0
from ..optim._core import algorithm_of
from ..optim._optimizer import core_of
from ..optim._settings import NOT_FOR_GROUPS, is_schedule
from ..optim._timeline import Drawn
from . import _distributed_checkpoint
from ._compiling import untraced
from ._shards import enclosing_shards
from ._state import State, plain_numbers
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


def _rate_of(group: dict[str, Any]) -> float | None:
    """None for a schedule, or if the group has the default."""
    lr = group.get("lr")
    return None if lr is None or is_schedule(lr) else number("lr", lr)


class Optimizer(torch.optim.Optimizer):
    """The base of the classes in `vkcompute.torch`."""

    _inner_class: ClassVar[Any]

    @untraced
    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        if options.pop("differentiable", False):
            raise ValueError("differentiable=True is not supported: autograd cannot see a step")
        options = {name: value for name, value in options.items() if name not in _IGNORED}
        applies = options.pop("apply_lr_scale", None)
        self._apply_lr_scale = None if applies is None else flag("apply_lr_scale", applies)
        if isinstance(options.get("device"), torch.device):
            options["device"] = str(options["device"])
        super().__init__(params, {})  # It checks the parameters, and puts them in groups.
        self._drop_device_keys()
        self._inner: optim.Optimizer = self._inner_class(self.param_groups, *args, **options)
        self._shards = core_of(self._inner).other_shards = enclosing_shards()
        core_of(self._inner).applies_lr_scale = self._apply_lr_scale is not False
        self._given_rates: dict[int, object] = {}  # by the group's id
        if isinstance(lr := args[0] if args else options.get("lr"), torch.Tensor):
            self._inner.defaults["lr"] = lr
        for index, group in enumerate(self.param_groups):
            self._keep_callers_objects(index, group)
        self.defaults, self.param_groups = self._inner.defaults, self._inner.param_groups
        self.state = self._state = State(self._inner)  # type: ignore[assignment]

    @untraced
    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self._inner, name)
        return untraced(value) if callable(value) else value

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "_inner" not in vars(self):
            return self.param_groups.append(self._checked_by_torch(param_group))
        self._share_groups()
        group = self._checked_by_torch(param_group)
        self._inner.add_param_group({k: v for k, v in group.items() if k not in NOT_FOR_GROUPS})
        self._keep_callers_objects(-1, group)

    def _checked_by_torch(self, group: dict[str, Any]) -> dict[str, Any]:
        """torch would go through all the parameters for repeats, which ours finds sooner."""
        groups = self.param_groups
        self.param_groups = [{**first, "params": []} for first in groups[:1]]
        try:
            super().add_param_group(group)
            return self.param_groups[-1]
        finally:
            self.param_groups = groups

    def _keep_callers_objects(self, index: int, group: dict[str, Any]) -> None:
        """As in torch, the caller may go on editing their own dict, or a rate that is a tensor."""
        lr = group.get("lr", self._inner.defaults["lr"])
        checked = self._inner.param_groups[index]
        group |= checked
        group["lr"] = lr if isinstance(lr, torch.Tensor) else group["lr"]
        self._inner.param_groups[index] = group
        self._given_rates[id(group)] = _rate_of(group)

    def _refuse_unclear_rates(self) -> None:
        """timm's loops multiply `lr` by a group's `lr_scale`, which we would do again."""
        for index, group in enumerate(self.param_groups if self._apply_lr_scale is None else ()):
            scale = group.get("lr_scale", 1)
            if is_schedule(scale) or scale == 1:
                continue
            if (lr := _rate_of(group)) not in (None, self._given_rates.get(id(group))):
                raise ValueError(
                    f"group {index} has lr_scale={scale}, and its lr has been set to {lr}. Make "
                    "the optimizer with apply_lr_scale=False if that rate is scaled already, as in "
                    "timm's loops, or with apply_lr_scale=True if the optimizer is to scale it"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @untraced
    def _update(self) -> None:
        self._catch_up()
        self._refuse_unclear_rates()
        changed = []
        for group in self.param_groups:
            own = [p for p in group["params"] if p.grad is not None]
            changed += own + [p.grad for p in own] if group.get("clear_grad") else own
        self._inner.step()
        if self._shards is not None:
            self._shards.note_counts(self._inner)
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
            stack.enter_context(self._inner.averaged())
            return stack.pop_all()

    @untraced
    def state_dict(self) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._catch_up()
        self._refuse_unclear_rates()
        snapshot = self._inner.state_dict()
        plain = plain_numbers(self._inner)
        snapshot["state"] = {key: as_tensors(x, plain) for key, x in snapshot["state"].items()}
        for group in snapshot["param_groups"]:
            group["vkcompute"]["masks"] = as_tensors(group["vkcompute"]["masks"])
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            snapshot = post_hook(self, snapshot) or snapshot
        if self._shards is not None:  # The wrapper asks, and makes a state dict of its own.
            return snapshot
        return _distributed_checkpoint.for_the_caller(snapshot, self._inner)

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._catch_up()
        self._inner.load_state_dict(_distributed_checkpoint.unpacked(state_dict, self._inner))
        self._given_rates = {id(group): _rate_of(group) for group in self.param_groups}
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        """Device memory cannot be pickled, so the state goes as a state dict."""
        self._catch_up()
        self._refuse_unclear_rates()
        own: dict[str, Any] = {"groups": self.param_groups, "defaults": self.defaults}
        own |= {"saved": self._inner.state_dict(), "device": self._inner.compute.device}
        own["apply_lr_scale"] = self._apply_lr_scale
        return own | {"drawn": core_of(self._inner).timeline.all_drawn()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" not in state:  # The idiom for replacing the state or the groups.
            return vars(self).update(state)
        fixed = algorithm_of(self._inner_class).fixed
        defaults = {name: value for name, value in state["defaults"].items() if name not in fixed}
        defaults |= {"device": state["device"], "apply_lr_scale": state.get("apply_lr_scale", True)}
        Optimizer.__init__(self, state["groups"], **defaults)
        self.load_state_dict(state["saved"])
        core_of(self._inner).timeline.continue_from(
            state["drawn"] if "drawn" in state else self._drawn_in_0_1_0(state["saved"])
        )

    def _drawn_in_0_1_0(self, saved: dict[str, Any]) -> Iterator[Drawn]:
        groups = self.param_groups, saved["param_groups"]
        for iterator, value in iterators_of_0_1_0(*groups, self.defaults):
            drawn = Drawn(iterator, [value])
            drawn.start = self._inner.steps_taken
            yield drawn

    def _share_groups(self) -> None:
        if self.param_groups is not self._inner.param_groups:
            self._inner.param_groups[:] = self.param_groups
            self.param_groups = self._inner.param_groups

    def _catch_up(self) -> None:
        """With what torch's tools may have done to the attributes."""
        self._share_groups()
        self._drop_device_keys()
        if self.state is not self._state:
            self._state.clear()
            self._state.update(self.state)
            self.state = self._state  # type: ignore[assignment]
        if self._shards is not None:
            self._shards.take_over_loaded_groups(self._inner)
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
    _inner: optim.ScheduleFreeAdamW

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
                self._inner.train() if training else self._inner.eval()


class _Evaluating(Optimizer):
    @untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate, and return the closure's first value."""

        def evaluate() -> Any:
            with torch.enable_grad(), self._changing_weights():
                return closure and closure()

        self._catch_up()
        self._refuse_unclear_rates()
        with self._changing_weights():
            return self._inner.step(evaluate if callable(closure) else closure)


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
        "_inner_class": cls,
        "__doc__": cls.__doc__,
        "__module__": sys._getframe(1).f_globals.get("__name__", "__main__"),  # for pickle
        "__init__": initialize,
    }
    adapted = type(cls.__name__, (base,), members)
    _bases.setdefault(cls, adapted)
    return adapted
