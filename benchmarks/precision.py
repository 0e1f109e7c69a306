"""Compare float32, bfloat16 and int8 optimizer state: the loss reached, the memory and the time.

The model is the transformer of examples/characters.py. Its final loss is on held-out text.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import contenders
import numpy as np
import torch
from compare import LARGE, race

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute.optim import schedules
from vkcompute.torch import AdamW

EXAMPLE = runpy.run_path(Path(__file__).parents[1] / "examples/characters.py")
PRECISIONS = ("float32", "bfloat16", "int8")


def windows(tokens, rng, count):
    length = EXAMPLE["CONTEXT"] + 1
    return tokens[rng.integers(len(tokens) - length, size=(count, 1)) + np.arange(length)]


def final_loss(compute, state_dtype, seed, steps):
    alphabet, tokens = np.unique(list("".join(topics.values())), return_inverse=True)
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    nn.manual_seed(seed)
    model, rng = EXAMPLE["Model"](len(alphabet)).to(compute), np.random.default_rng(seed)
    rate = schedules.warmup(schedules.cosine(0.01, steps - steps // 10), steps // 10)
    optimizer = optim.AdamW(
        model.parameters(), rate, max_grad_norm=1, state_dtype=state_dtype, seed=seed
    )

    def loss(batch):
        return nn.cross_entropy(model(batch[:, :-1]), batch[:, 1:])

    @compute.capture
    def step(batch):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()

    for _ in range(steps):
        step(windows(training, rng, EXAMPLE["BATCH"]))
    model.eval()
    with nn.no_grad():
        return float(loss(windows(held_out, np.random.default_rng(0), 1024)))


def bytes_per_parameter(compute, state_dtype):
    """All that the first step allocates."""
    weights, gradient = compute.zeros(LARGE), compute.zeros(LARGE)
    optimizer, before = optim.AdamW([weights], state_dtype=state_dtype), compute.stats()
    optimizer.step(gradients=[gradient])
    return (compute.stats().bytes_allocated - before.bytes_allocated) / weights.size


def recorded_gradients(steps):
    """Of the model's larger tensors, along a run in float32."""
    alphabet, tokens = np.unique(list("".join(topics.values())), return_inverse=True)
    nn.manual_seed(0)
    model, rng = EXAMPLE["Model"](len(alphabet)), np.random.default_rng(0)
    optimizer = optim.AdamW(model.parameters(), 0.003)
    for _ in range(steps):
        batch = windows(tokens, rng, EXAMPLE["BATCH"])
        optimizer.zero_grad()
        nn.cross_entropy(model(batch[:, :-1]), batch[:, 1:]).backward()
        optimizer.step()
        yield [p.grad.numpy() for p in model.parameters() if p.size >= 4096 and p.size % 256 == 0]


def path_of(make, gradients, dtype=torch.float32):
    """All the weights after each step, from 0."""
    params = [torch.zeros(g.shape, dtype=dtype, requires_grad=True) for g in gradients[0]]
    optimizer, path = make(params, lr=1e-3, weight_decay=0), []
    for own in gradients:
        for p, g in zip(params, own, strict=True):
            p.grad = torch.tensor(g, dtype=dtype)
        optimizer.step()
        path.append(torch.cat([p.detach().flatten() for p in params]).double().numpy())
    return np.array(path)


def show_errors(device, steps):
    """Every optimizer gets the same gradients, and is compared with AdamW in float64."""
    import bitsandbytes
    import torchao.optim

    gradients = [*recorded_gradients(steps)]
    exact, norm = path_of(torch.optim.AdamW, gradients, torch.float64), np.linalg.norm
    makers = {p: partial(AdamW, device=device, state_dtype=p) for p in PRECISIONS}
    makers |= {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "torchao": torchao.optim.AdamW8bit}
    print(f"{exact.shape[1]:,} weights\n{'':14}{'a step':>9}{'the end':>9}{'worst, in lr':>14}")
    for name, make in makers.items():
        with torch.compiler.set_stance("force_eager"):  # torchao would compile its step.
            error = path_of(make, gradients) - exact
        moves = np.diff(error, axis=0)
        each, end = norm(moves) / norm(np.diff(exact, axis=0)), norm(error[-1]) / norm(exact[-1])
        print(f"{name:14}{each:9.2%}{end:9.2%}{abs(moves).max() / 1e-3:14.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--seeds", type=int, default=5, help="0 leaves out the training")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--errors", action="store_true", help="beside other 8-bit optimizers")
    arguments = parser.parse_args()
    compute = vkc.Compute(arguments.device)
    if arguments.errors:
        return show_errors(compute, arguments.steps)
    steps = {f"~{p}": partial(contenders.ours, compute.device, state_dtype=p) for p in PRECISIONS}
    seconds = race(
        {name.replace("~float", "float"): s for name, s in steps.items()}, LARGE, arguments.rounds
    )
    print(f"{compute.name}\n{'state':10}{'bytes':>7}{'ms, 2^24':>10}{'ratio':>7}   final loss")
    for precision, time in zip(PRECISIONS, seconds.values(), strict=True):
        losses = [
            final_loss(compute, precision, seed, arguments.steps) for seed in range(arguments.seeds)
        ]
        print(
            f"{precision:10}{bytes_per_parameter(compute, precision):7.2f}{1000 * time:10.1f}"
            f"{time / seconds['float32']:7.2f}",
            f"  {np.mean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})" if losses else "",
            flush=True,
        )


if __name__ == "__main__":
    main()
