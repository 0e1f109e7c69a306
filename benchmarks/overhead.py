"""Measure small calls' host time, steps' memory, products or whole-tensor rules, beside a release.

The release is taken from git. The two versions take turns, each in processes of its own. Host time
is the processor time of the calling thread, so it has the recording and submitting of commands,
but not their execution.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import transformer

import vkcompute as vkc
from vkcompute import nn, optim

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "69a1db5"
DISTILGPT2 = transformer.Size(layers=6, width=768, heads=12, batch=1, length=128, vocabulary=50257)


def microseconds(gpu, action, calls, clock=time.thread_time, before=lambda: None, samples=None):
    def once():
        before()
        gpu.synchronize()
        start = clock()
        for _ in range(calls):
            action()
        gpu.synchronize()
        return 1e6 * (clock() - start) / calls

    return median([once() for _ in range(samples or 10 + 200 // calls)][5:])


def steps_with_gradients(gpu, sizes, moving):
    """If `moving`, no gradient is ever where it was in the step before."""
    optimizer, turn = optim.Adam([gpu.zeros(n) for n in sizes]), count()
    gradients, kept = [], []

    def renew():
        if moving or not gradients:
            kept.append(gpu.zeros(64 * (1 + next(turn) % 7)))
            gradients[:] = [gpu.zeros(n) for n in sizes]

    return microseconds(gpu, lambda: optimizer.step(gradients=gradients), 1, before=renew)


def times(gpu):
    x, y, m, v = (gpu.zeros(64) for _ in range(4))
    results = {
        "x + y": microseconds(gpu, lambda: x + y, 200),
        "adam_update": microseconds(gpu, lambda: gpu.learning.adam_update(x, y, m, v, step=1), 20),
    }
    for tensors in (4, 148, 1000):
        for name, moving in (("steady", False), ("moved", True)):
            results[f"step of {tensors} tensors, {name}"] = steps_with_gradients(
                gpu, [256] * tensors, moving
            )
    return results


def products(gpu):
    """These are times on the clock, with the wait for the result."""
    rng, results = np.random.default_rng(0), {}
    for m, k, n in [(512, 512, 512), (256, 768, 3072), (256, 3072, 768), (1, 768, 3072)]:
        a, b = (gpu.array(rng.standard_normal(s, np.float32)) for s in ((m, k), (n, k)))
        name, b = ("512^3", b) if m == 512 else (f"x @ W.T, {m} x {k} by {n}", b.T)
        results[name] = microseconds(gpu, lambda a=a, b=b: a @ b, 1, time.perf_counter, samples=40)
    return results


def rules(gpu):
    """On GPT-2 small's tensors, with the wait. Muon takes the matrices of its first two blocks."""
    rng, results = np.random.default_rng(0), {}
    for name in ("LAMB", "Adafactor", "Muon"):
        shapes = transformer.GPT2_MATRICES[:8] if name == "Muon" else transformer.GPT2_SHAPES
        weights, gradients = (
            [gpu.array(rng.standard_normal(s, "f4")) for s in shapes] for _ in "wg"
        )
        step, seconds = partial(optim.get(name, weights).step, gradients=gradients), []
        for _ in range(3 if name == "Muon" else 6):
            start = time.perf_counter()
            step(), gpu.synchronize()
            seconds.append(time.perf_counter() - start)
        results[name] = 1e6 * median(seconds[1:])
    return results


def memory(gpu, size):
    """In megabytes."""
    results = {}
    for name, captured, lengths in [
        ("eager", False, [size.length]),
        ("captured", True, [size.length]),
        ("captured at 8 lengths", True, range(size.length - 7, size.length + 1)),
    ]:
        try:
            held, peak = trained(gpu, size, captured, lengths)
        except vkc.OutOfMemoryError:
            continue
        finally:
            vkc.Compute(gpu.device).close()
        results |= {f"{name}, held": held / 1e6, f"{name}, peak": peak / 1e6}
    return results


def trained(gpu, size, captured, lengths):
    model = transformer.model(nn, size)
    model.head[1].weight = model.tokens.weight
    optimizer = optim.AdamW(model.to(gpu).parameters(), max_grad_norm=1.0)

    def step(tokens):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(tokens), tokens.reshape(-1))
        loss.backward()
        optimizer.step()
        return loss

    step = gpu.capture(step) if captured else step
    gpu.reset_peak()
    for length in [lengths[0], *lengths]:
        assert np.isfinite(float(step(np.zeros((size.batch, length), int))))
    stats = gpu.stats()
    return stats.bytes_allocated, stats.peak_bytes


@contextmanager
def checked_out(commit):
    """A folder with the package as it was then."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "vkcompute"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        yield folder


def measured_in(folder, arguments, script=__file__):
    command = [sys.executable, script, "--here", *arguments]
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder)})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--against", default=RELEASE, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--memory", action="store_true", help="of distilgpt2's shape, instead of times"
    )
    parser.add_argument("--products", action="store_true", help="time matrix products instead")
    parser.add_argument("--rules", action="store_true", help="time LAMB, Adafactor and Muon")
    parser.add_argument("--here", action="store_true", help="measure only the importable version")
    arguments = parser.parse_args()
    if arguments.here:
        gpu = vkc.Compute(arguments.device)
        timed = products if arguments.products else rules if arguments.rules else times
        return print(json.dumps(memory(gpu, DISTILGPT2) if arguments.memory else timed(gpu)))
    with checked_out(arguments.against) as release:
        rounds = range(1 if arguments.memory else arguments.rounds)
        runs = [[measured_in(folder, sys.argv[1:]) for folder in (ROOT, release)] for _ in rounds]
    print(f"{'MB' if arguments.memory else 'µs':36}{'now':>12}{arguments.against:>12}")
    for name in runs[0][0]:
        figures = (
            f"{median(r[name] for r in own):12.1f}" if name in own[0] else f"{'-':>12}"
            for own in zip(*runs, strict=True)
        )
        print(f"{name:36}{''.join(figures)}")


if __name__ == "__main__":
    main()
