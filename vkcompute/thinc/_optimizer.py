"""Thinc's keyed call. Its differences from torch are all in the scalars."""

from math import sqrt
from typing import Any

import numpy as np
import thinc.optimizers

from .._backend import Guards, Memory, Operands, Row, Rule, Shared, Treatment, Update, one_tensor
from .._checks import below_one, finite, non_negative
from .._compute import named_compute
from .._interrupts import held
from ..learning import _operands, _rules
from ..learning._overlaps import Overlaps
from ._state import StateByKey

_STATES = ("mom1", "mom2", "averages")
_SLOWEST_AVERAGE = 0.9999


class Optimizer(thinc.optimizers.Optimizer):
    """Takes the arguments of Thinc's, and `device`. Schedules are Thinc's own."""

    __slots__ = ("_prepared", "compute")  # As in Thinc, a misspelt attribute is an error.

    mom1: Any
    mom2: Any
    averages: Any

    def __init__(self, learn_rate: Any, *, device: Any = None, **settings: Any) -> None:
        self.compute = named_compute(device)
        self._prepared: dict[Any, tuple[object, Update]] = {}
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
        self.compute, self._prepared = named_compute(state.pop("device")), {}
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
        moments = [] if rule is _rules.SGD else [self.mom1, self.mom2]
        states = [moment.memory(key, w.shape) for moment in moments]
        states += [None] * (len(rule.states) - len(states))
        average = None if self.averages is None else self.averages.memory(key, w.shape)
        around = Shared(
            shrink=shrink,
            root_max_tensor_norm=sqrt(self.grad_clip or np.inf),
            average_rate=1 - min((1 + t) / (10 + t), _SLOWEST_AVERAGE),
        )
        with held:
            if self.L2 and not self.L2_is_weight_decay:  # Thinc adds this before it clips.
                row = Shared(), _rules.plain_sgd(-self.L2)
                self._run((key, "L2"), _rules.SGD, one_tensor(w, g, None), row, False, Guards())
            operands = one_tensor(g, w, *states, average=average)
            guards = Guards(clip_tensor_norm=bool(self.grad_clip), bare_norms=True)
            self._run(key, rule, operands, (around, scalars), True, guards)
            _operands.note_changes([weights, gradient])
            self.nr_update[key] = t
        return weights, gradient

    def _check_settings(self) -> None:
        finite("learn_rate", self.learn_rate)  # Some of Thinc's schedules end below 0.
        for name in ("L2", "eps", "grad_clip"):
            non_negative(name, getattr(self, name) or 0.0)
        below_one("beta1", self.b1), below_one("beta2", self.b2)

    def _checked(self, label: str, weights: Any, gradient: Any) -> tuple[Memory, Memory]:
        self._check_settings()
        (w,), backend = _operands.weight_memories([weights], [label]), self.compute._backend
        (g,) = _operands.gradient_memories([gradient], [label])
        if w.dtype != np.float32 or g.dtype != np.float32:
            raise TypeError(
                f"{label} and its gradient must be float32, not {w.dtype} and {g.dtype}"
            )
        _operands.check_weights(backend, w, label)
        _operands.check_gradient(backend, g, w, label, cleared=True)
        Overlaps().endangered_gradients([w], [label], [g], [True])
        return w, g

    def _rule_and_scalars(self, t: int, lr: float, shrink: float) -> tuple[Rule, tuple[float, ...]]:
        if self.use_radam:  # It counts from 2, and ignores lr_scale.
            rate = self.learn_rate * shrink
            return _rules.RADAM, _rules.radam_scalars(rate, self.b1, self.b2, self.eps, t + 1)
        if not self.b2:
            return _rules.SGD, _rules.plain_sgd(lr * shrink)
        scalars = _rules.adam_scalars(lr * shrink, self.b1, self.b2, 0, self.b1**t, self.b2**t)
        return _rules.ADAM, scalars._replace(epsilon=self.eps)  # It gets no bias correction.

    def _run(
        self, key: Any, rule: Rule, operands: Operands, row: Row, clear: bool, guards: Guards
    ) -> None:
        layout = rule, guards, [m if m is None else _operands.layouts([m]) for (m,) in operands]
        if self._prepared.get(key, [None])[0] != layout:
            update = self.compute._backend.prepare(rule, operands, [Treatment(0, clear)], guards)
            self._prepared[key] = layout, update
        self._prepared[key][1].run(operands, [row])
