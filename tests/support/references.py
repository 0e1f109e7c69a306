"""The table that drives the tests of all optimizers: settings to try, and an outside reference."""

import lion_pytorch
import schedulefree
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


class LambFormula(torch.optim.Optimizer):
    """Algorithm 2 of the paper, with φ the identity."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def step(self):
        (group,) = self.param_groups
        beta1, beta2 = group["betas"]
        for w in (w for w in group["params"] if w.grad is not None):
            state = self.state[w]
            t = state["step"] = state.get("step", 0) + 1
            m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * w.grad
            v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * w.grad**2
            u = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
            u += group["weight_decay"] * w
            w -= group["lr"] * u * (w.norm() / u.norm() if w.norm() and u.norm() else 1)


def schedule_free(params, **settings):
    optimizer = schedulefree.AdamWScheduleFree(params, **settings)
    optimizer.train()
    return optimizer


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
    "ASGD": (torch.optim.ASGD, [dict(lr=0.05, lambd=0.1, alpha=1.5, t0=3, weight_decay=0.1)]),
    "Rprop": (torch.optim.Rprop, [dict(lr=0.05, etas=(0.4, 1.5), step_sizes=(0.01, 0.1))]),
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
# These need a whole tensor or have modes, so the tests that are common to the rest do not fit them.
SPECIAL_TABLE = {
    "LAMB": (LambFormula, dict(lr=0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)),
    "Adafactor": (
        torch.optim.Adafactor,
        dict(lr=0.5, beta2_decay=-0.5, eps=(1e-3, 0.9), d=1.1, weight_decay=0.1),
    ),
    "Muon": (
        torch.optim.Muon,
        dict(
            lr=0.05,
            momentum=0.8,
            nesterov=False,
            ns_coefficients=(1.5, -0.5, 0.1),
            ns_steps=3,
            adjust_lr_fn="match_rms_adamw",
        ),
    ),
    "ScheduleFreeAdamW": (
        schedule_free,
        dict(lr=0.05, betas=(0.8, 0.9), weight_decay=0.1, warmup_steps=3, r=0.5, weight_lr_power=1),
    ),
}
SPECIAL = list(SPECIAL_TABLE)
# These take other gradients, or a closure: see test_sparse.py and test_lbfgs.py.
WITH_OWN_FILES = ["SparseAdam", "LBFGS"]
# Found, not listed: a new optimizer fails here until it has a row above.
NAMES = [
    name
    for name, value in vars(optim).items()
    if isinstance(value, type)
    and issubclass(value, optim.Optimizer)
    and name not in ("Optimizer", *SPECIAL, *WITH_OWN_FILES)
]
CASES = [
    (name, settings)
    for name in NAMES
    for settings in ({}, *TABLE[name][1], TABLE[name][1][-1] | {"maximize": True})
]


def richest(name):
    return TABLE[name][1][-1]
