"""The fused options, done one after another in float64 around a reference optimizer."""

import numpy as np
import pytest
import torch
from helpers import assert_close, joined, normal, snapshot
from references import TABLE, richest

from vkcompute import Parameter, optim


class Recipe:
    def __init__(self, make_optimizer, weights, masks, options):
        self.weights = weights
        self.optimizer = make_optimizer(weights)
        self.masks = [torch.tensor(True if m is None else m != 0) for m in masks]
        self.options = options
        self.averages = [w.clone() for w in weights]
        self.steps = self.skipped = 0
        self.norm = None
        for group in self.optimizer.param_groups:
            group["lr"] *= options.get("lr_scale", 1)

    def step(self, gradients):
        option = self.options.get
        for w, g, mask in zip(self.weights, gradients, self.masks, strict=True):
            w.grad = torch.where(mask, torch.tensor(g).double() / option("grad_scale", 1), 0)
        self.norm = float(torch.nn.utils.get_total_norm([w.grad for w in self.weights]))
        if option("skip_nonfinite") and not all(w.grad.isfinite().all() for w in self.weights):
            self.skipped += 1
            return
        if option("max_grad_norm"):
            torch.nn.utils.clip_grad_norm_(self.weights, option("max_grad_norm"))
        if option("max_tensor_grad_norm"):
            for w in self.weights:
                torch.nn.utils.clip_grad_norm_(w, option("max_tensor_grad_norm"))
        if option("max_grad_value"):
            torch.nn.utils.clip_grad_value_(self.weights, option("max_grad_value"))

        before = [w.clone() for w in self.weights]
        self.optimizer.step()
        self.steps += 1
        decay = option("ema_decay", 0)
        if option("ema_warmup"):
            decay = min(decay, (1 + self.steps) / (10 + self.steps))
        for w, old, mask, mean in zip(self.weights, before, self.masks, self.averages, strict=True):
            w[...] = torch.where(mask, w, old)
            mean[...] = decay * mean + (1 - decay) * w


SHAPES = [(), (3,), (0, 2), (33, 31), (17_001,)]


def check_recipe(name, compute, place, options, masked, steps):
    starts = [normal(shape, seed) for seed, shape in enumerate(SHAPES)]
    masks = [normal(s, 99) > 0 if masked and i % 2 else None for i, s in enumerate(SHAPES)]
    params = [Parameter(place(start), mask=mask) for start, mask in zip(starts, masks, strict=True)]
    optimizer = getattr(optim, name)(params, device=compute, **richest(name), **options)
    recipe = Recipe(
        lambda weights: TABLE[name][0](weights, **richest(name)),
        [torch.tensor(start).double() for start in starts],
        masks,
        options,
    )
    for step in range(steps):
        # Some steps are above the limits on the norms, and some below.
        size = np.float32([2, 0.1, 0.6][step % 3])
        gradients = [np.asarray(size * normal(s, (step, i))) for i, s in enumerate(SHAPES)]
        if options.get("skip_nonfinite") and step % 4 == 0:
            gradients[-1][step] = [np.inf, np.nan][step % 8 // 4]
        if masked:
            gradients[3][~masks[3]] = np.nan
        recipe.step(gradients)
        placed = [place(gradient) for gradient in gradients]
        optimizer.step(gradients=placed)
        expected = joined(gradients)
        np.testing.assert_array_equal(joined(placed), 0 if options.get("clear_grad") else expected)
        if options.keys() & {"max_grad_norm", "max_tensor_grad_norm", "skip_nonfinite"}:
            assert optimizer.grad_norm == pytest.approx(recipe.norm, 1e-5, nan_ok=True)
        else:
            assert optimizer.grad_norm is None

    assert (optimizer.steps_taken, optimizer.skipped_steps) == (recipe.steps, recipe.skipped)
    assert_close(joined(p.data for p in params), joined(recipe.weights))
    if masked:
        np.testing.assert_array_equal(np.asarray(params[3].data)[~masks[3]], starts[3][~masks[3]])
    if "ema_decay" in options:
        before = snapshot(optimizer)
        with optimizer.averaged():
            assert_close(joined(p.data for p in params), joined(recipe.averages))
        assert snapshot(optimizer) == before
