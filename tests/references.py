"""The table that drives the tests of all optimizers: settings to try, and an outside reference."""

import lion_pytorch
import torch

from vkcompute import optim


class MomentumFormula(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, beta=0.9, weight_decay=0.0, maximize=False):
        super().__init__(
            params, dict(lr=lr, beta=beta, weight_decay=weight_decay, maximize=maximize)
        )

    def step(self):
        for group in self.param_groups:
            for w in (w for w in group["params"] if w.grad is not None):
                g = (-w.grad if group["maximize"] else w.grad) + group["weight_decay"] * w
                v = self.state[w].setdefault("momentum_buffer", torch.zeros_like(w))
                v[...] = group["beta"] * v + (1 - group["beta"]) * g
                w -= group["lr"] * v


class ReferenceLion(lion_pytorch.Lion):
    def __init__(self, params, maximize=False, **settings):
        super().__init__(params, **settings)
        self.maximize = maximize

    def step(self):
        for group in self.param_groups:
            for w in (w for w in group["params"] if w.grad is not None):
                w.grad = -w.grad if group.get("maximize", self.maximize) else w.grad
        super().step()


ADAM_SETTINGS = [
    dict(lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
    dict(lr=0.01, betas=(0.0, 0.5), amsgrad=True),
]
DECOUPLED = dict(lr=0.01, weight_decay=0.1, decoupled_weight_decay=True)

# The last settings of each switch on as much as they can.
TABLE = {
    "Adam": (torch.optim.Adam, [DECOUPLED, *ADAM_SETTINGS]),
    "AdamW": (torch.optim.AdamW, ADAM_SETTINGS),
    "AffectAdam": (torch.optim.Adam, [DECOUPLED, *ADAM_SETTINGS]),
    "SGD": (
        torch.optim.SGD,
        [
            dict(lr=0.01, weight_decay=0.1),
            dict(lr=0.01, momentum=0.9, nesterov=True),
            dict(lr=0.01, momentum=0.9, dampening=0.3, weight_decay=0.1),
        ],
    ),
    "NAdam": (torch.optim.NAdam, [DECOUPLED, ADAM_SETTINGS[0] | dict(momentum_decay=0.1)]),
    "RAdam": (torch.optim.RAdam, [DECOUPLED, dict(betas=(0.9, 0.5)), ADAM_SETTINGS[0]]),
    "Adamax": (torch.optim.Adamax, ADAM_SETTINGS[:1]),
    "Adagrad": (
        torch.optim.Adagrad,
        [dict(lr=0.1, lr_decay=0.05, weight_decay=0.1, initial_accumulator_value=0.5, eps=1e-3)],
    ),
    "Adadelta": (torch.optim.Adadelta, [dict(lr=0.5, rho=0.8, eps=1e-4, weight_decay=0.1)]),
    "Lion": (ReferenceLion, [dict(lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)]),
    "Momentum": (MomentumFormula, [dict(lr=0.05, beta=0.5, weight_decay=0.1)]),
    "RMSprop": (
        torch.optim.RMSprop,
        [
            dict(alpha=0.9, eps=1e-3, weight_decay=0.1),
            dict(centered=True),
            dict(lr=1e-3, momentum=0.5),
            dict(lr=1e-3, centered=True, momentum=0.9, weight_decay=0.01),
        ],
    ),
}

# test_newer_optimizers.py has these, whose states or steps have a shape of their own.
NEWER = ["LAMB", "Adafactor", "Muon", "ScheduleFreeAdamW"]
# Found, not listed: a new optimizer fails here until it has a row above.
NAMES = [
    name
    for name, value in vars(optim).items()
    if isinstance(value, type)
    and issubclass(value, optim.Optimizer)
    and name not in ("Optimizer", *NEWER)
]
CASES = [
    (name, settings)
    for name in NAMES
    for settings in ({}, *TABLE[name][1], TABLE[name][1][-1] | {"maximize": True})
]


def richest(name):
    return TABLE[name][1][-1]
