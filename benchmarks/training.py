"""Time matrix products and whole training steps beside the peers.

The contenders take turns on the same random data, and must give the same results. A training step
includes sending its batch and reading its loss.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformer
from torch_devices import graphed, has_graphs, is_software, same_card, waiter

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute._array.compute import backend_behind
from vkcompute._kernels.matrix_units import units_for

MLPS = {
    "64-128-10, batch 64": ([64, 128, 10], 64),
    "784-512-256-10, batch 128": ([784, 512, 256, 10], 128),
}
TRANSFORMER = transformer.Size(layers=6, width=384, heads=6, batch=64, length=256, vocabulary=65)
SMALL_TRANSFORMER = TRANSFORMER._replace(layers=2, width=96, batch=4, length=64)


def finishing(work, wait):
    """Returns what reads the result, so that reading is not timed."""

    def run():
        result = work()
        wait()
        return lambda: result.cpu().numpy() if torch.is_tensor(result) else result.numpy()

    return run


def our_product(device, a, b):
    gpu = vkc.Compute(device)
    a, b = gpu.array(a), gpu.array(b) if b.flags.c_contiguous else gpu.array(b.T).T
    return finishing(lambda: a @ b, gpu.synchronize)


def plain_product(device, a, b):
    gpu, n = vkc.Compute(device), len(a)
    kernel = gpu.kernel(Path(__file__).with_name("plain_matmul.comp"))
    arrays = gpu.array(a), gpu.array(b), gpu.zeros(a.shape)
    return finishing(
        lambda: kernel(*arrays, groups=(n // 16, n // 16), n=n) or arrays[2], gpu.synchronize
    )


def peak_products(gpu):
    """It does a product's FLOPs and moves nothing, so its ratio is our share of the peak.

    There is none without matrix units, or with a glslang that is too old for them.
    """
    units = units_for(backend_behind(gpu).description, "float16")
    if units is None or units.variant != "float16":
        return {}
    macros = dict(M=units.m, N=units.n, K=units.k, LANES=units.lanes)
    try:
        kernel = gpu.kernel(Path(__file__).with_name("peak_matmul.comp"), defines=macros)
    except vkc.ShaderError as error:
        print(f"The matrix units' peak is not measured: {error}", file=sys.stderr)
        return {}

    def make(a, _):
        groups = min(8192, a.size // (8 * units.m * units.n))
        turns = len(a) ** 3 // (8 * groups * units.m * units.n * units.k)
        arrays = gpu.array(a[:16, :16]), gpu.zeros((groups, units.m, units.n))
        return finishing(
            lambda: kernel(*arrays, groups=groups, turns=turns) or arrays[1], gpu.synchronize
        )

    return {"~the matrix units alone": make}


def torch_product(device, a, b):
    a, b = torch.tensor(a).to(device), torch.tensor(b).to(device)
    return finishing(lambda: a @ b, waiter(device))


def computeml_product(a, b):
    import computeml as cml

    context = cml.Context()
    a, b = context.asarray(a), context.asarray(b)
    return finishing(lambda: cml.ops.matmul(a, b), context.flush)


def mlp(m, widths):
    layers = [(m.Linear(*pair), m.ReLU()) for pair in pairwise(widths)]
    return m.Sequential(*[layer for pair in layers for layer in pair][:-1])


class Task(NamedTuple):
    """A model, as a function of either library's `nn`, with its first weights and its batch."""

    build: Callable
    weights: dict
    x: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, build, x, labels):
        torch.manual_seed(0)
        return cls(build, build(torch.nn).state_dict(), x, labels)

    def model(self, m):
        model = self.build(m)
        model.load_state_dict(self.weights)
        return model


def mlp_task(widths, batch):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((batch, widths[0]), np.float32), rng.integers(10, size=batch)
    return Task.of(partial(mlp, widths=widths), x, labels)


def transformer_task(size):
    text = np.random.default_rng(0).integers(size.vocabulary, size=(size.batch, size.length + 1))
    return Task.of(partial(transformer.model, size=size), text[:, :-1].copy(), text[:, 1:].ravel())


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


def our_step(device, task, captured=True):
    gpu = vkc.Compute(device)
    model = task.model(nn).to(gpu)
    step = stepping(model, optim.AdamW(model.parameters()), nn.cross_entropy)
    step = gpu.capture(step, static=True) if captured else step
    return lambda: known(float(step(task.x, task.labels)))


def torch_step(device, task, graph=False):
    model = task.model(torch.nn).to(device)
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True, capturable=graph)
    optimizer = torch.optim.AdamW(model.parameters(), **form)
    step = stepping(model, optimizer, torch.nn.functional.cross_entropy)
    batch = [torch.from_numpy(a) for a in (task.x, task.labels)]
    if not graph:
        return lambda: known(step(*(a.to(device) for a in batch)).item())
    inputs = [a.to(device) for a in batch]
    replay = graphed(lambda: step(*inputs).detach())

    def send_and_replay():
        for target, values in zip(inputs, batch, strict=True):
            target.copy_(values)
        return known(replay().item())

    return send_and_replay


def with_tf32(make, *data):
    """NVIDIA's matrix units round float32 operands to 10 bits of fraction, if torch is asked."""
    run = make(*data)

    def rounding():
        torch.set_float32_matmul_precision("high")
        try:
            return run()
        finally:
            torch.set_float32_matmul_precision("highest")

    return rounding


def computeml_step(task):
    import computeml as cml

    context, arrays = cml.Context(), [tensor.numpy() for tensor in task.weights.values()]
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    layers = [(cml.nn.Linear.from_numpy(context, *pair), cml.ops.relu) for pair in pairs]
    model = cml.nn.Sequential(*[layer for pair in layers for layer in pair][:-1]).requires_grad_()
    optimizer = cml.optim.AdamW(model.parameters(), weight_decay=0.01)
    step = context.capture(stepping(model, optimizer, cml.ops.cross_entropy))
    labels = task.labels.astype(np.float32)
    return lambda: known(step(task.x, labels).numpy().item())


def our_steps(device):
    ours = partial(our_step, device)
    return {"vkcompute": ours, "vkcompute, eager": partial(ours, captured=False)}


def torch_products(device):
    forms = {f"torch {device}": partial(torch_product, device)}
    return forms | rounded(device, forms)


def torch_steps(device):
    forms = {f"torch {device}": partial(torch_step, device)}
    if has_graphs(device):
        forms[f"torch {device}, graph"] = partial(torch_step, device, graph=True)
    return forms | rounded(device, forms)


def rounded(device, forms):
    """The last form again with TF32, where there is such a thing."""
    name, make = list(forms.items())[-1]
    has_tf32 = device.startswith("cuda") and torch.version.hip is None
    return {f"~{name}, TF32": partial(with_tf32, make)} if has_tf32 else {}


def race(contenders, data, rounds, time_limit=inf, turns=4):
    """The median seconds of each. One whose name starts with "~" may give another result."""
    running = {name: make(*data) for name, make in contenders.items()}
    seconds, results, deadline = {name: [] for name in running}, {}, time.monotonic() + time_limit
    for round_ in range(rounds):
        for name, run in running.items():
            time.sleep(0.02)
            for turn in range(turns):
                start = time.perf_counter()
                read = run()
                seconds[name] += [time.perf_counter() - start] * (turn > (round_ == 0))
            if round_ == 0:
                results[name] = read()
        if time.monotonic() > deadline:
            break
    expected = results["vkcompute"]
    for name in (name for name in results if not name.startswith("~")):
        error = np.abs(results[name] - expected).max()
        assert error < 1e-3 * max(1, np.abs(expected).max() / 100), f"{name} is off by {error}"
    return {name: float(np.median(times)) for name, times in seconds.items()}


def matrices(n, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((2, n, n), np.float32).astype(dtype)


def show(title, seconds, flop=None):
    print(f"\n{title}")
    for name, median in seconds.items():
        rate = f"{flop / median / 1e9:9.1f} GFLOP/s" if flop else ""
        ratio = median / seconds["vkcompute"]
        print(f"  {name.lstrip('~'):28}{1000 * median:10.3f} ms{ratio:8.2f}x{rate}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=512, help="of the matrices; a multiple of 16")
    arguments = parser.parse_args()
    gpu, n, rounds = vkc.Compute(arguments.device), arguments.size, arguments.rounds
    print(gpu.name)
    products = {
        "vkcompute": partial(our_product, gpu.device),
        "plain shader": partial(plain_product, gpu.device),
    }
    steps = our_steps(gpu.device) | {"vkcompute, CPU": partial(our_step, "cpu")}
    if find_spec("computeml"):
        # On lavapipe, computeml's loss differs from torch's. It is timed all the same.
        products["computeml"], steps["~computeml, captured"] = computeml_product, computeml_step
    card = same_card(gpu)
    devices = ["cpu", *[card] * bool(card)]
    if find_spec("torchvulkan"):
        import torchvulkan  # noqa: F401

        devices.append("vulkan")
    for device in devices:
        products, steps = products | torch_products(device), steps | torch_steps(device)

    show(f"matmul, {n}^3", race(products, matrices(n), rounds), flop=2 * n**3)
    for title, shape in MLPS.items():
        show(f"MLP step, {title}", race(steps, [mlp_task(*shape)], rounds))
    size = SMALL_TRANSFORMER if is_software(gpu) else TRANSFORMER
    contenders = our_steps(gpu.device) | torch_steps(card or "cpu")
    show(f"Transformer step, {size}", race(contenders, [transformer_task(size)], rounds))


if __name__ == "__main__":
    main()
