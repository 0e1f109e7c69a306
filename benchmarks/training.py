"""Time matrix products and whole training steps beside the peers.

The contenders take turns on the same random data, and must give the same results. A training step
includes sending its batch and reading its loss.
"""

import argparse
import time
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import vkcompute as vkc
from vkcompute import nn, optim

MLPS = {
    "64-128-10, batch 64": ([64, 128, 10], 64),
    "784-512-256-10, batch 128": ([784, 512, 256, 10], 128),
}


def finishing(work, wait):
    """Returns what reads the result, so that reading is not timed."""

    def run():
        result = work()
        wait()
        return lambda: result.cpu().numpy() if torch.is_tensor(result) else result.numpy()

    return run


def our_product(device, a, b):
    gpu = vkc.Compute(device)
    a, b = gpu.array(a), gpu.array(b)
    return finishing(lambda: a @ b, gpu.synchronize)


def plain_product(device, a, b):
    gpu, n = vkc.Compute(device), len(a)
    kernel = gpu.kernel(Path(__file__).with_name("plain_matmul.comp"))
    arrays = gpu.array(a), gpu.array(b), gpu.zeros(a.shape)
    return finishing(
        lambda: kernel(*arrays, groups=(n // 16, n // 16), n=n) or arrays[2], gpu.synchronize
    )


def torch_product(device, a, b):
    a, b = torch.tensor(a).to(device), torch.tensor(b).to(device)
    wait = (lambda: None) if device == "cpu" else getattr(torch, device).synchronize
    return finishing(lambda: a @ b, wait)


def computeml_product(a, b):
    import computeml as cml

    context = cml.Context()
    a, b = context.asarray(a), context.asarray(b)
    return finishing(lambda: cml.ops.matmul(a, b), context.flush)


def mlp(m, weights):
    layers = [(m.Linear(*w.shape[::-1]), m.ReLU()) for w, _ in weights]
    model = m.Sequential(*[layer for pair in layers for layer in pair][:-1])
    arrays = (torch.tensor(array) for pair in weights for array in pair)
    model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
    return model


def stepping(model, optimizer, cross_entropy):
    def step(x, labels):
        loss = cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def known(loss):
    return lambda: loss


def our_step(device, weights, x, labels, captured=True):
    gpu = vkc.Compute(device)
    model = mlp(nn, weights).to(gpu)
    step = stepping(model, optim.AdamW(model.parameters()), nn.cross_entropy)
    step = gpu.capture(step) if captured else step
    return lambda: known(float(step(x, labels)))


def torch_step(device, weights, x, labels):
    model = mlp(torch.nn, weights).to(device)
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True)
    optimizer = torch.optim.AdamW(model.parameters(), **form)
    step = stepping(model, optimizer, torch.nn.functional.cross_entropy)
    return lambda: known(step(*(torch.from_numpy(a).to(device) for a in (x, labels))).item())


def computeml_step(weights, x, labels):
    import computeml as cml

    context = cml.Context()
    layers = [(cml.nn.Linear.from_numpy(context, *pair), cml.ops.relu) for pair in weights]
    model = cml.nn.Sequential(*[layer for pair in layers for layer in pair][:-1]).requires_grad_()
    optimizer = cml.optim.AdamW(model.parameters(), weight_decay=0.01)
    step = context.capture(stepping(model, optimizer, cml.ops.cross_entropy))
    labels = labels.astype(np.float32)
    return lambda: known(step(x, labels).numpy().item())


def race(title, contenders, data, rounds, flop=None):
    running = {name: make(*data) for name, make in contenders.items()}
    seconds, results = {name: [] for name in running}, {}
    for _ in range(rounds):
        for name, run in running.items():
            time.sleep(0.02)
            for turn in range(4):
                start = time.perf_counter()
                read = run()
                seconds[name] += [time.perf_counter() - start] * (turn > 0)
            results.setdefault(name, read())
    print(f"\n{title}")
    for name, times in seconds.items():
        error = np.abs(results[name] - results["vkcompute"]).max()
        # On lavapipe, computeml's loss differs from torch's. It is timed all the same.
        assert error < 1e-3 or "computeml" in name, f"{name} is off by {error}"
        median = np.median(times)
        rate = f"{flop / median / 1e9:9.1f} GFLOP/s" if flop else ""
        remark = f"  (off by {error:.2g})" if error >= 1e-3 else ""
        ratio = median / np.median(seconds["vkcompute"])
        print(f"  {name:24}{1000 * median:10.3f} ms{ratio:8.2f}x{rate}{remark}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=512, help="of the matrices; a multiple of 16")
    arguments = parser.parse_args()
    gpu, rng, n = vkc.Compute(arguments.device), np.random.default_rng(0), arguments.size
    print(gpu.name)
    products = {
        "vkcompute": partial(our_product, gpu.device),
        "plain shader": partial(plain_product, gpu.device),
    }
    steps = {
        "vkcompute": partial(our_step, gpu.device),
        "vkcompute, eager": partial(our_step, gpu.device, captured=False),
        "vkcompute, CPU": partial(our_step, "cpu"),
    }
    if find_spec("computeml"):
        products["computeml"], steps["computeml, captured"] = computeml_product, computeml_step
    devices = {"torch, CPU": "cpu"} | ({"torch, CUDA": "cuda"} if torch.cuda.is_available() else {})
    if find_spec("torchvulkan"):
        import torchvulkan  # noqa: F401

        devices["torchvulkan"] = "vulkan"
    for name, device in devices.items():
        products[name], steps[name] = partial(torch_product, device), partial(torch_step, device)

    matrices = rng.standard_normal((2, n, n), np.float32)
    race(f"matmul, {n}^3", products, matrices, arguments.rounds, flop=2 * n**3)
    for title, (widths, batch) in MLPS.items():
        weights = [
            (rng.standard_normal((out, n), np.float32) / n**0.5, np.zeros(out, np.float32))
            for n, out in pairwise(widths)
        ]
        x, labels = (
            rng.standard_normal((batch, widths[0]), np.float32),
            rng.integers(10, size=batch),
        )
        race(f"MLP step, {title}", steps, (weights, x, labels), arguments.rounds)


if __name__ == "__main__":
    main()
