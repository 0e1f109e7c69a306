"""Fit a damped wave, with gradients from the `autograd` package.

It needs: pip install . autograd
"""

import autograd.numpy as np
from autograd import grad

from vkcompute import optim


def wave(params, t):
    return params["height"] * np.exp(-params["damping"] * t) * np.sin(params["frequency"] * t)


t = np.linspace(0, 3, 100)
observed = wave(dict(height=2.0, damping=0.5, frequency=3.0), t)
gradients = grad(lambda params: np.mean((wave(params, t) - observed) ** 2))

params = {name: np.array(2.5, np.float32) for name in ("height", "damping", "frequency")}
optimizer = optim.Adam(params, lr=optim.schedules.cosine(0.1, 400))
for _ in range(400):
    optimizer.step(gradients=gradients(params))
print(", ".join(f"{name} {value:.2f}" for name, value in params.items()))
