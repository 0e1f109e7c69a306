"""The fused options, done one after another in float64 around a reference optimizer."""

import torch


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
