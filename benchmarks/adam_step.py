"""Time one Adam step beside torch's fused CPU Adam and a plain shader on the same driver.

Contenders take turns within one run. Each time includes waiting for the step to finish, and at
the end all must have the same weights.
"""

import argparse
import time
from functools import partial
from math import sqrt
from pathlib import Path

import numpy as np
import torch

import vkcompute as vkc

WORKLOADS = {"1 tensor of 2^24": [2**24], "1,000 tensors of 256": [256] * 1000}


def ours(compute, place, weights, gradients):
    params = [place(w) for w in weights]
    gradients = [place(g) for g in gradients]
    optimizer = vkc.optim.Adam(params, device=compute)

    def step():
        optimizer.step(gradients=gradients)
        compute.synchronize()

    return step, params


def plain_shader(gpu, weights, gradients):
    kernel = gpu.kernel(Path(__file__).with_name("plain_adam.comp"))
    tensors = [
        (gpu.array(w), gpu.array(g), gpu.zeros(w.shape), gpu.zeros(w.shape))
        for w, g in zip(weights, gradients, strict=True)
    ]
    t = 0

    def step():
        nonlocal t
        t += 1
        root = sqrt(1 - 0.999**t)
        scalars = dict(step_size=1e-3 * root / (1 - 0.9**t), epsilon=1e-8 * root)
        for arrays in tensors:
            workgroups = -(-arrays[0].size // 256)
            groups = min(workgroups, 1024), -(-workgroups // 1024)
            kernel(*arrays, groups=groups, n=arrays[0].size, **scalars)
        gpu.synchronize()

    return step, [arrays[0] for arrays in tensors]


def torch_fused(weights, gradients):
    params = [torch.tensor(w) for w in weights]
    for p, g in zip(params, gradients, strict=True):
        p.grad = torch.tensor(g)
    return torch.optim.Adam(params, fused=True).step, params


def measure(contenders, sizes, rounds):
    """The median seconds of each contender."""
    rng = np.random.default_rng(0)
    weights, gradients = ([rng.standard_normal(n, np.float32) for n in sizes] for _ in range(2))
    running = {name: make(weights, gradients) for name, make in contenders.items()}
    seconds = {name: [] for name in running}
    for _ in range(2 + rounds):
        for name, (step, _) in running.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    results = (np.concatenate([np.asarray(p) for p in params]) for _, params in running.values())
    first = next(results)
    for result in results:
        np.testing.assert_allclose(result, first, rtol=1e-5, atol=1e-5)
    return {name: float(np.median(times[2:])) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    gpu = vkc.Compute(arguments.device)
    contenders = {
        "vkcompute, device arrays": partial(ours, gpu, gpu.array),
        "vkcompute, NumPy arrays on Vulkan": partial(ours, gpu, np.copy),
        "vkcompute, CPU": partial(ours, vkc.Compute("cpu"), np.copy),
        "plain shader": partial(plain_shader, gpu),
        "torch, fused, CPU": torch_fused,
    }
    print(f"{gpu.name}; torch {torch.__version__} on {torch.get_num_threads()} threads")
    for workload, sizes in WORKLOADS.items():
        print(f"\n{workload}")
        medians = measure(contenders, sizes, arguments.rounds)
        for name, median in medians.items():
            ratio = median / next(iter(medians.values()))
            print(f"  {name:36}{1000 * median:9.2f} ms{ratio:8.2f}x")


if __name__ == "__main__":
    main()
