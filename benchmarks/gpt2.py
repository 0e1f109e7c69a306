"""Time a training step of GPT-2 beside torch, with clipping and AdamW, on random weights.

Each library uses its own fused operations. It also prints our dispatches and peak memory.
"""

import argparse
import gc
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch_devices import is_software, same_card
from training import Task, known, race, show
from transformer import Size

import vkcompute as vkc
from vkcompute import nn, ops, optim

DISTILGPT2 = Size(layers=6, width=768, heads=12, batch=1, length=256, vocabulary=50257)
GPT2_SMALL = DISTILGPT2._replace(layers=12, batch=8, length=1024)
LOSS_SCALE = 1024.0


def model(m, size):
    """`m` is either library's `nn`. Calling the model gives the loss."""
    width, is_ours = size.width, m is nn
    attend = (nn if is_ours else F).scaled_dot_product_attention

    def added(residual, layer, x):
        return layer(x, residual) if is_ours else residual + layer(x)

    class Block(m.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = m.LayerNorm(width), m.Linear(width, 3 * width)
            self.out, self.mlp_norm = m.Linear(width, width), m.LayerNorm(width)
            self.up, self.gelu = m.Linear(width, 4 * width), m.GELU("tanh")
            self.down = m.Linear(4 * width, width)

        def forward(self, x):
            qkv = self.qkv(self.norm(x))
            parts = ops.split(qkv, 3, -1) if is_ours else qkv.split(width, -1)
            q, k, v = (z.reshape(*x.shape[:2], size.heads, -1).swapaxes(1, 2) for z in parts)
            x = added(x, self.out, attend(q, k, v, is_causal=True).swapaxes(1, 2).reshape(x.shape))
            return added(x, self.down, self.gelu(self.up(self.mlp_norm(x))))

    class GPT2(m.Module):
        def __init__(self):
            super().__init__()
            self.tokens = m.Embedding(size.vocabulary, width)
            self.positions = m.Embedding(size.length, width)
            self.blocks = m.Sequential(*(Block() for _ in range(size.layers)))
            self.norm = m.LayerNorm(width)

        def forward(self, tokens, labels):
            x = self.norm(self.blocks(self.tokens(tokens) + self.positions.weight))
            if is_ours:
                return nn.linear_cross_entropy(x, self.tokens.weight, labels)
            return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), labels.flatten())

    return GPT2()


def task(size):
    text = np.random.default_rng(0).integers(size.vocabulary, size=(size.batch, size.length + 1))
    made = Task.of(partial(model, size=size), text[:, :-1].copy(), text[:, 1:].copy())
    for name in ("tokens", "positions"):
        made.weights[f"{name}.weight"] *= 0.02  # as GPT-2 starts
    return made


def our_step(device, task, float16=False):
    gpu, scale = vkc.Compute(device), LOSS_SCALE if float16 else 1.0
    net = task.model(nn).to(gpu)
    optimizer = optim.AdamW(net.parameters(), 1e-4, max_grad_norm=1.0, grad_scale=scale)

    @gpu.capture(static=True)
    def step(tokens, labels):
        optimizer.zero_grad()
        with vkc.autocast("float16", enabled=float16):
            loss = net(tokens, labels)
        loss.backward(scale)
        optimizer.step()
        return loss

    return lambda: known(float(step(task.x, task.labels)))


def torch_step(device, task, float16=False):
    net, kind = task.model(torch.nn).to(device), torch.device(device).type
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, **form)
    scaler = torch.amp.GradScaler(kind, LOSS_SCALE, enabled=float16)

    def step():
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16) if float16 else nullcontext():
            loss = net(*(torch.from_numpy(a).to(device) for a in (task.x, task.labels)))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return known(loss.item())

    return step


def contenders(gpu, peer, float16=False):
    """In float16 the libraries round at different places, so their losses are not compared."""
    return {
        "vkcompute": partial(our_step, gpu.device, float16=float16),
        f"{'~' * float16}torch {peer}": partial(torch_step, peer, float16=float16),
    }


def show_cost(gpu, task):
    step = our_step(gpu.device, task)
    gpu.reset_peak()
    step(), step()
    before = gpu.stats().dispatches
    step()
    stats, needed = gpu.stats(), 4 * sum(x.nbytes for x in task.weights.values())
    print(
        f"{stats.dispatches - before} dispatches. The peak is {stats.peak_bytes / 1e6:.0f} MB, or "
        f"{stats.peak_bytes / needed:.2f} times the weights, gradients and state."
    )


def peak_of_training(gpu, task, minimizes, state_dtype):
    gc.collect()
    net = task.model(nn).to(gpu)
    optimizer = optim.AdamW(net.parameters(), 1e-4, state_dtype=state_dtype)

    @gpu.capture
    def step(tokens, labels):
        optimizer.zero_grad()
        loss = net(tokens, labels)
        optimizer.minimize(loss) if minimizes else (loss.backward(), optimizer.step())
        return loss

    gpu.reset_peak()
    losses = [float(step(task.x, task.labels)) for _ in range(2)]
    assert losses[1] < losses[0]
    return gpu.stats().peak_bytes


def show_peaks(gpu):
    made = task(DISTILGPT2._replace(length=64))
    for minimizes, state_dtype in [(False, "float32"), (False, "int8"), (True, "int8")]:
        peak = peak_of_training(gpu, made, minimizes, state_dtype)
        print(f"1 x 64, {'minimize' if minimizes else 'step'}, {state_dtype}: {peak / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="with and without minimize")
    arguments = parser.parse_args()
    gpu = vkc.Compute(arguments.device)
    if arguments.memory:
        return show_peaks(gpu)
    size = DISTILGPT2 if gpu.backend == "cpu" or is_software(gpu) else GPT2_SMALL
    made, peer = task(size), gpu.backend == "vulkan" and same_card(gpu)
    if not peer and gpu.backend == "vulkan" and find_spec("torchvulkan"):
        import torchvulkan  # noqa: F401

        peer = "vulkan"
    print(gpu.name)
    show_cost(gpu, made)
    for float16 in (False, True)[: 1 + (size is GPT2_SMALL and bool(same_card(gpu)))]:
        seconds = race(contenders(gpu, peer or "cpu", float16), [made], arguments.rounds, turns=3)
        show(f"GPT-2 step in {'float16' if float16 else 'float32'}, {size}", seconds)


if __name__ == "__main__":
    main()
