"""Measure what the host adds to an optimizer's step and to a transfer, beside a release.

The device is described as a card, and its submits and waits are stubbed out, so that a software
driver will do. Each step includes its wait. The versions take turns, each in a new process.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
from capture import python_calls
from overhead import RELEASE, ROOT, checked_out, measured_in

import vkcompute as vkc
from vkcompute import optim

TRANSFER_BYTES = 128 * 2**20


def stubbed_card(device):
    sys.path.append(str(ROOT / "tests/support"))
    from shapes import discrete

    from vkcompute._array.compute import compute_on
    from vkcompute._engine.vulkan import VulkanBackend

    real = vkc.Compute(device)._backend.device
    card = compute_on(
        VulkanBackend(real.vk, replace(real.description, **discrete(real.description)))
    )
    for name in ("vkQueueSubmit", "vkWaitForFences", "vkGetFenceStatus", "vkResetFences"):
        setattr(real.vk, name, lambda *arguments: 0)
    return card


def waited_steps(gpu):
    def adam(count, passed):
        params = [vkc.Parameter(gpu.zeros(64)) for _ in range(count)]
        gradients, optimizer = [gpu.ones(64) for _ in params], optim.Adam(params)
        for parameter, gradient in zip(params, gradients, strict=True):
            parameter.grad = None if passed else gradient
        return partial(optimizer.step, gradients=gradients if passed else None)

    w, g, m, v = (gpu.zeros(64) for _ in range(4))
    steps = {
        "Adam, 4 tensors": adam(4, False),
        "Adam, 1,000 tensors": adam(1000, False),
        "The same with gradients=": adam(1000, True),
        "adam_update": lambda: gpu.learning.adam_update(w, g, m, v, step=1),
    }
    return {name: lambda step=step: (step(), gpu.synchronize()) for name, step in steps.items()}


def seconds(action, calls, samples=15):
    def once():
        start = time.perf_counter()
        for _ in range(calls):
            action()
        return (time.perf_counter() - start) / calls

    return min(once() for _ in range(samples))


def figures(device):
    results = {}
    for name, step in waited_steps(vkc.Compute(device)).items():
        results[f"{name}, Python calls"] = python_calls(step)
    card = stubbed_card(device)
    for name, step in waited_steps(card).items():
        results[f"{name}, µs"] = 1e6 * seconds(step, 100)
    source, target = (np.ones(TRANSFER_BYTES // 4, np.float32) for _ in range(2))
    x = card.array(source)
    transfers = {"Upload": partial(x.write, source), "Download": x.numpy}
    if "out" in vkc.Array.numpy.__annotations__:
        transfers["Download with out="] = partial(x.numpy, out=target)
    copying = seconds(partial(np.copyto, target, source), 1)
    return results | {
        f"{name}, in memcpys": copying / seconds(f, 1) for name, f in transfers.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--against", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--here", action="store_true", help="measure only the importable version")
    arguments = parser.parse_args()
    if arguments.here:
        return print(json.dumps(figures(arguments.device)))
    with checked_out(arguments.against) as release:
        runs = [
            [measured_in(folder, sys.argv[1:], __file__) for folder in (ROOT, release)]
            for _ in range(arguments.rounds)
        ]
    print(f"{'':42}{'now':>10}{arguments.against:>10}")
    for name in runs[0][0]:
        columns = zip(*runs, strict=True)
        cells = [f"{median(r[name] for r in x):.2f}" if name in x[0] else "-" for x in columns]
        print(f"{name:42}{cells[0]:>10}{cells[1]:>10}")


if __name__ == "__main__":
    main()
