"""Time a training step of ResNet-18 beside torch, with SGD and momentum, on random weights.

It also prints our dispatches, and the peak memory of a process that trains with each library.
"""

import argparse
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch_devices import is_software, same_card
from training import Task, known, race, show, stepping

import vkcompute as vkc
from vkcompute import nn, optim

SGD = dict(lr=1e-3, momentum=0.9)


def model(m):
    """`m` is either library's `nn`."""

    def normalized(inputs, outputs, size, stride):
        convolution = m.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return m.Sequential(convolution, m.BatchNorm2d(outputs))

    class Block(m.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride, self.relu = outputs // inputs, m.ReLU()
            self.first = normalized(inputs, outputs, 3, stride)
            self.second = normalized(outputs, outputs, 3, 1)
            self.shortcut = m.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

        def forward(self, x):
            return self.relu(self.second(self.relu(self.first(x))) + self.shortcut(x))

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    return m.Sequential(
        *(normalized(3, 64, 7, 2), m.ReLU(), m.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(m.AdaptiveAvgPool2d(1), m.Flatten(), m.Linear(512, 1000)),
    )


def task(batch, size):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch, 3, size, size), np.float32)
    return Task.of(model, images, rng.integers(1000, size=batch))


def our_step(device, task):
    gpu = vkc.Compute(device)
    net = task.model(nn).to(gpu)
    step = gpu.capture(stepping(net, optim.SGD(net.parameters(), **SGD), nn.cross_entropy))
    return lambda: known(float(step(task.x, task.labels)))


def torch_step(device, task):
    if device == "vulkan":
        import torchvulkan  # noqa: F401
    net = task.model(torch.nn).to(device)
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True)
    step = stepping(net, torch.optim.SGD(net.parameters(), **SGD, **form), F.cross_entropy)
    batch = [torch.from_numpy(a) for a in (task.x, task.labels)]
    return lambda: known(step(*(a.to(device) for a in batch)).item())


def peak_of_a_process(contender):
    """In bytes, beyond what it has before it makes the model. A software driver's count too."""
    command = [sys.executable, *sys.argv, "--alone", contender]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


def train_alone(make, made):
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = make(made)
    step(), step(), step()
    unit = 1 if sys.platform == "darwin" else 1024
    print(unit * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))


def show_cost(gpu, made):
    step = our_step(gpu.device, made)
    gpu.reset_peak()
    step(), step()
    before = gpu.stats().dispatches
    step()
    stats = gpu.stats()
    print(f"{stats.dispatches - before} dispatches. The peak is {stats.peak_bytes / 1e6:.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, help="4 on a processor, and else 64")
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--memory", action="store_true", help="of a process for each library")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    gpu = vkc.Compute(arguments.device)
    batch = arguments.batch or (4 if gpu.backend == "cpu" or is_software(gpu) else 64)
    made, peer = task(batch, arguments.size), gpu.backend == "vulkan" and same_card(gpu)
    peer = peer or ("vulkan" if gpu.backend == "vulkan" and find_spec("torchvulkan") else "cpu")
    contenders = {
        "vkcompute": partial(our_step, gpu.device),
        f"torch {peer}": partial(torch_step, peer),
    }
    if arguments.alone:
        return train_alone(contenders[arguments.alone], made)
    print(gpu.name)
    if arguments.memory:
        for name in contenders:
            print(f"  {name:28}{peak_of_a_process(name) / 1e6:10.0f} MB")
        return None
    show_cost(gpu, made)
    seconds = race(contenders, [made], arguments.rounds, turns=3)
    return show(f"ResNet-18 step, {batch} images of {arguments.size} pixels square", seconds)


if __name__ == "__main__":
    main()
