"""Thinc's keyed call. Its differences from torch are all in the scalars."""

from math import sqrt
from typing import Any

import numpy as np
import thinc.optimizers

from .._array.compute import backend_behind, named_compute, reopened
from .._base.checks import below_one, finite, non_negative
from .._base.interrupts import held
from .._engine.backend import Backend
from .._kernels.update.rule import (
    Clipping,
    Columns,
    CommonScalars,
    Hyperparameters,
    Rule,
    one_tensor,
)
from .._update.direct import cached_update
from .._update.operands import (
    Overlaps,
    check_gradient,
    check_weights,
    gradient_operands,
    note_changes,
    weight_operands,
)
from ..learning._adam import ADAM, adam_scalars
from ..learning._radam import RADAM, radam_scalars
from ..learning._sgd import SGD, plain_sgd
from ._state import StateByKey

_STATES = ("mom1", "mom2", "averages")
_SLOWEST_AVERAGE = 0.9999


class Optimizer(thinc.optimizers.Optimizer):
    """Takes the arguments of Thinc's, and `device`. Schedules are Thinc's own."""

    __slots__ = ("compute",)  # As in Thinc, a misspelt attribute is an error.

    mom1: Any
    mom2: Any
    averages: Any

    def __init__(self, learn_rate: Any, *, device: Any = None, **settings: Any) -> None:
        self.compute = named_compute(device)
        super().__init__(learn_rate, **settings)
        self._check_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STATES and isinstance(value, dict):
            state = StateByKey(self.compute, flat=name != "averages")
            state.update(value)
            value = state
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in thinc.optimizers.Optimizer.__slots__}
        on_host = {name: dict(state[name]) for name in _STATES if state[name] is not None}
        return state | on_host | {"device": self.compute.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.compute = named_compute(state.pop("device"))
        for name, value in state.items():
            setattr(self, name, value)

    def __call__(self, key: Any, weights: Any, gradient: Any, *, lr_scale: float = 1.0) -> Any:
        """Update the weights in place and zero the gradient. Returns both."""
        if len(gradient) < 1:
            return weights, gradient
        w, g = self._checked(f"parameter {key}", weights, gradient)
        t, lr = self.nr_update.get(key, 0) + 1, self.learn_rate * finite("lr_scale", lr_scale)
        # Thinc decays after the update, which thereby shrinks too.
        shrink = 1 - lr * self.L2 if self.L2_is_weight_decay else 1.0
        rule, scalars = self._rule_and_scalars(t, lr, shrink)
        moments = [] if rule is SGD else [self.mom1, self.mom2]
        states = [moment.operand(key, w.shape) for moment in moments]
        states += [None] * (len(rule.states) - len(states))
        average = None if self.averages is None else self.averages.operand(key, w.shape)
        common = CommonScalars(
            shrink=shrink,
            root_max_tensor_norm=sqrt(self.grad_clip or np.inf),
            average_rate=1 - min((1 + t) / (10 + t), _SLOWEST_AVERAGE),
        )
        with held:
            if self.L2 and not self.L2_is_weight_decay:  # Thinc adds this before it clips.
                row = CommonScalars(), plain_sgd(-self.L2)
                self._run(SGD, one_tensor(w, g, None), row, False, Clipping())
            columns = one_tensor(g, w, *states, average=average)
            clipping = Clipping(clip_tensor_norm=bool(self.grad_clip), bare_norms=True)
            self._run(rule, columns, (common, scalars), True, clipping)
            note_changes([weights, gradient])
            self.nr_update[key] = t
        return weights, gradient

    def _check_settings(self) -> None:
        finite("learn_rate", self.learn_rate)  # Some of Thinc's schedules end below 0.
        for name in ("L2", "eps", "grad_clip"):
            non_negative(name, getattr(self, name) or 0.0)
        below_one("beta1", self.b1)
        below_one("beta2", self.b2)

    def _checked(self, label: str, weights: Any, gradient: Any) -> tuple[Any, Any]:
        self._check_settings()
        (w,), backend = weight_operands([weights], [label]), self._backend()
        (g,) = gradient_operands([gradient], [label])
        if w.dtype != np.float32 or g.dtype != np.float32:
            raise TypeError(
                f"{label} and its gradient must be float32, not {w.dtype} and {g.dtype}"
            )
        check_weights(backend, w, label)
        check_gradient(backend, g, w, label, cleared=True)
        Overlaps().aliased_gradients([w], [label], [g], [True])
        return w, g

    def _rule_and_scalars(self, t: int, lr: float, shrink: float) -> tuple[Rule, tuple[float, ...]]:
        if self.use_radam:  # It counts from 2, and ignores lr_scale.
            rate = self.learn_rate * shrink
            return RADAM, radam_scalars(rate, self.b1, self.b2, self.eps, t + 1)
        if not self.b2:
            return SGD, plain_sgd(lr * shrink)
        scalars = adam_scalars(lr * shrink, self.b1, self.b2, 0, self.b1**t, self.b2**t)
        return ADAM, scalars._replace(epsilon=self.eps)  # It gets no bias correction.

    def _backend(self) -> Backend:
        return backend_behind(reopened(self.compute))

    def _run(
        self, rule: Rule, columns: Columns, row: Hyperparameters, clear: bool, clipping: Clipping
    ) -> None:
        cached_update(self._backend(), rule, columns, clear, clipping).run(columns, [row])
