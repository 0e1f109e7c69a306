"""Measure what capturing costs the host, beside a release: Python calls, and times.

The step is of an MLP, 64-128-10 with AdamW, on a batch of 32, and its loss is read. With --model,
it is the host time of a generated token instead. The versions take turns, each in a new process.
"""

import argparse
import json
import sys
import time
from statistics import median
from unittest import mock

import numpy as np
from overhead import RELEASE, ROOT, checked_out, measured_in, microseconds

import vkcompute as vkc
from vkcompute import nn, optim


def python_calls(action):
    """Comprehensions count too, before Python 3.12."""
    events = []
    for _ in range(70):  # By then each slot of the queue has its command buffers.
        action()
    # A wait wakes often to look for Ctrl-C, and those calls would measure the device's speed.
    with mock.patch("vkcompute._vulkan.queue._WAIT_NANOSECONDS", 60 * 10**9):
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            action()
        finally:
            sys.setprofile(None)
    return events.count("call") - 1


def mlp_step(gpu, hidden_layers=1, **options):
    more = [layer for _ in range(hidden_layers - 1) for layer in (nn.Linear(128, 128), nn.ReLU())]
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), *more, nn.Linear(128, 10)).to(gpu)
    optimizer, rng = optim.AdamW(model.parameters()), np.random.default_rng(0)
    x, labels = rng.standard_normal((32, 64), np.float32), rng.integers(10, size=32)

    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    captured = gpu.capture(step, **options)
    return lambda: float(captured(x, labels))


def steps(gpu, options):
    step, x, y = mlp_step(gpu, **options), gpu.ones(64), gpu.ones(64)
    return {
        "A step, µs on the clock": microseconds(gpu, step, 50, time.perf_counter),
        "A step, µs of host time": microseconds(gpu, step, 50),
        "A step, Python calls": python_calls(step),
        "Eager x + y, µs of host time": microseconds(gpu, lambda: x + y, 200),
        "Eager x + y, Python calls": python_calls(lambda: x + y),
    }


def tokens(gpu, name):
    from vkcompute import lm

    (model, tokenizer), marks = lm.load(name, gpu), []
    lm.generate(
        model, tokenizer, "1, 2, 3,", 40, on_text=lambda _: marks.append(time.thread_time())
    )
    return {"A token, µs of host time": 1e6 * median(np.diff(marks))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--against", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--static", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--here", action="store_true", help="measure only the importable version")
    arguments = parser.parse_args()
    if arguments.here:
        gpu, options = vkc.Compute(arguments.device), dict(static=True) if arguments.static else {}
        figures = tokens(gpu, arguments.model) if arguments.model else steps(gpu, options)
        return print(json.dumps(figures))
    with checked_out(arguments.against) as release:
        columns = {arguments.against: (release, []), "now": (ROOT, [])}
        columns |= {} if arguments.model else {"static": (ROOT, ["--static"])}
        runs = [
            [measured_in(at, sys.argv[1:] + more, __file__) for at, more in columns.values()]
            for _ in range(arguments.rounds)
        ]
    print(f"{'':32}", *(f"{title:>10}" for title in columns))
    for name in runs[0][0]:
        medians = (median(run[name] for run in own) for own in zip(*runs, strict=True))
        print(f"{name:32}", *(f"{figure:10.0f}" for figure in medians))


if __name__ == "__main__":
    main()
