"""Time optimizer steps beside the peers.

Within a race the contenders take turns on the same random data, and must end with the same weights.
The ratio is each one's time over the first's. Each race has a fresh process, since not every peer
gives its memory back.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from math import inf, prod
from pathlib import Path

import contenders as c
import numpy as np
import torch
from torch_devices import is_software, same_card
from transformer import GPT2_MATRICES, GPT2_SHAPES

import vkcompute as vkc
from vkcompute._cli.bench import GPT2_SMALL, RECIPE

LARGE, MANY = [2**24], [256] * 1000
WORKLOADS = {"2^24": LARGE, "1,000 x 256": MANY, "GPT-2": GPT2_SMALL}


def random_tensors(sizes):
    rng = np.random.default_rng(0)
    return [[rng.standard_normal(n, np.float32) for n in sizes] for _ in range(2)]


def race(contenders, sizes, rounds, on_a_gpu=False, time_limit=inf):
    """The median seconds of each. One whose name starts with "~" computes something else."""
    weights, gradients = random_tensors(sizes)
    running = {name: make(weights, gradients) for name, make in contenders.items()}
    # Short steps come in bursts, so that one contender's idling threads do not slow the next.
    burst = int(np.clip(2 ** (29 if on_a_gpu else 23) // (sum(sizes) + 1000 * len(sizes)), 1, 100))
    seconds, steps, deadline = {name: [] for name in running}, 0, time.monotonic() + time_limit
    for round_ in range(rounds):
        # The first steps of a turn are not timed: a system may unmap pages that lay idle for a
        # while, and some contenders record their work in their second step.
        untimed = 1 if round_ and sum(sizes) <= 2**25 else 2
        for name, contender in running.items():
            contender.load()
            time.sleep(0.02)
            for turn in range(untimed + burst):
                if turn and contender.clears_gradients:
                    contender.load()
                start = time.perf_counter()
                contender.step()
                seconds[name] += [time.perf_counter() - start] * (turn >= untimed)
        steps += untimed + burst
        if round_ and time.monotonic() > deadline:
            break
        # With a constant gradient, Adam moves alike whatever its moments hold.
        for gradient in gradients:
            np.multiply(np.roll(gradient, 1), 4 if round_ % 2 else 0.25, out=gradient)
    compared = [name for name in running if not name.startswith("~")]
    expected = np.concatenate([*running[compared[0]].weights()])
    for name in compared[1:]:
        error = np.abs(np.concatenate([*running[name].weights()]) - expected).max()
        # Peers that round the betas to float32 drift a little with every step.
        assert error < 1e-5 + 3e-7 * steps, f"{name} is off by {error}"
    return {name: float(np.median(times)) for name, times in seconds.items()}


def races(gpu):
    """Each is a title, its contenders and the sizes of its tensors."""
    vulkan, cpu = partial(c.ours, gpu.device), partial(c.ours, "cpu")
    on_cpu, recipe = partial(c.torch_optimizer, "cpu"), dict(name="AdamW", **RECIPE)
    fused, plain = partial(on_cpu, fused=True), partial(c.plain_shader, gpu.device)
    peers = {"plain shader": plain}
    for package, name, make in [
        ("wgpu", "wgpu", partial(c.wgpu_shader, gpu.name)),
        ("computeml", "computeml", c.computeml),
        ("computeml", "computeml, captured", partial(c.computeml, captured=True)),
        ("torchvulkan", "torchvulkan", partial(c.torch_optimizer, "vulkan", foreach=True)),
    ]:
        peers |= {name: make} if find_spec(package) else {}
    card = same_card(gpu)
    peers |= c.torch_adams(card) if card else {}

    for workload, sizes in WORKLOADS.items():
        title, ours = f"Vulkan, Adam, {workload}", {"vkcompute": vulkan}
        if sizes is GPT2_SMALL:  # All at once, they would need over 20 GB.
            yield from ((f"{title}, {name}", ours | {name: peers[name]}, sizes) for name in peers)
        else:
            yield (
                title,
                ours | peers | ({"torch, fused CPU": fused} if sizes is MANY else {}),
                sizes,
            )
        yield f"CPU, Adam, {workload}", {"vkcompute": cpu, **c.torch_adams("cpu")}, sizes
    for workload, sizes in WORKLOADS.items():
        if sizes is LARGE or (card and sizes is GPT2_SMALL):
            contenders = {"vkcompute": partial(vulkan, **recipe), "~plain Adam": vulkan}
            yield (
                f"Vulkan, recipe, {workload}",
                contenders | (c.torch_recipes(card) if card else {}),
                sizes,
            )
    yield (
        "CPU, recipe, 2^24",
        {"vkcompute": partial(cpu, **recipe), **c.torch_recipes("cpu")},
        LARGE,
    )
    for name in ("NAdam", "RAdam", "RMSprop"):
        forms = {
            f"torch, foreach={f}": partial(on_cpu, name=name, foreach=f) for f in (True, False)
        }
        yield f"CPU, {name}, 2^24", {"vkcompute": partial(cpu, name=name), **forms}, LARGE
    half = {"~vkcompute": partial(cpu, name="AdamW", state_dtype="bfloat16")}
    yield (
        "CPU, bfloat16 state, 2^26",
        half | {"torch, fused, float32": partial(fused, name="AdamW")},
        [2**26],
    )
    # torch ends elsewhere: its Muon is in bfloat16, and its norm of a large tensor is inexact.
    for name, shapes, forms in [
        (
            "Adafactor",
            GPT2_SHAPES,
            {f"~torch, foreach={f}": dict(foreach=f) for f in (True, False)},
        ),
        ("Muon", GPT2_MATRICES, {"~torch": {}}),
        ("LAMB", GPT2_SHAPES, {}),
    ]:
        makers = {"vkcompute": cpu} | {key: partial(on_cpu, **form) for key, form in forms.items()}
        contenders = {key: c.shaped(partial(x, name=name), shapes) for key, x in makers.items()}
        yield f"CPU, {name}, GPT-2", contenders, [*map(prod, shapes)]
    yield (
        "Vulkan, NumPy arrays, 2^24",
        {"resident": vulkan, "NumPy arrays": partial(vulkan, resident=False)},
        LARGE,
    )
    yield (
        "Vulkan, 4 x 64",
        {"~bare submit": partial(c.bare_submit, gpu.device), "vkcompute": vulkan},
        [64] * 4,
    )
    numpy_only = {"vkcompute": partial(cpu, numba=False), "whole arrays": c.whole_array_numpy}
    yield "NumPy alone, 2^24", numpy_only, LARGE

    def tenth(make, cut):
        return lambda weights, gradients: make(cut(weights), cut(gradients))

    for label, make in (("Vulkan", vulkan), ("CPU", cpu)):
        fewer, shorter = tenth(make, lambda a: a[:1000]), tenth(make, lambda a: [a[0][: 10**7]])
        yield f"{label}, growth in tensors", {"~1,000": fewer, "10,000": make}, MANY * 10
        yield f"{label}, growth in elements", {"~10^7": shorter, "10^8": make}, [10**8]
    sweep = {
        "vkcompute, Vulkan": vulkan,
        "plain shader": plain,
        "vkcompute, CPU": cpu,
        "torch, fused CPU": fused,
    }
    for power in range(10, 28):
        yield f"sweep, 2^{power}", sweep, [2**power]


def run_race(device, title, rounds):
    gpu = vkc.Compute(device)
    contenders, sizes = next(rest for name, *rest in races(gpu) if name == title)
    rounds = rounds if sum(sizes) <= 2**25 else max(2, -(-rounds // 3))
    return race(contenders, sizes, rounds, title.startswith("Vulkan") and not is_software(gpu))


START_UP = """
import time, numpy
start = time.perf_counter()
import vkcompute
imported = time.perf_counter()
compute = vkcompute.Compute({!r})
vkcompute.optim.Adam([compute.zeros(1000)]).step(gradients=[compute.zeros(1000)])
compute.synchronize()
print(imported - start, time.perf_counter() - imported)
"""


def start_up(device):
    """Seconds to import and to finish a first step, in fresh processes with warm caches."""
    command = [sys.executable, "-c", START_UP.format(device)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output(command, env=environment).split() for _ in range(6)]
    return dict(zip(("import", "first step"), np.median(np.float64(runs[1:]), axis=0), strict=True))


def numpy_temporaries():
    step = c.ours("cpu", *random_tensors(LARGE), numba=False).step
    step()
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def plot(results, title, path):
    from matplotlib.figure import Figure

    sweep = {2 ** int(key[9:]): row for key, row in results.items() if key.startswith("sweep")}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in next(iter(sweep.values())):
        axes.plot(
            list(sweep), [28 * n / row[name] / 1e9 for n, row in sweep.items()], ".-", label=name
        )
    axes.set_xscale("log", base=2)
    axes.set(xlabel="elements", ylabel="GB/s (28 bytes an element)", yscale="log", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--only", default="", help="run the races whose title contains this")
    parser.add_argument("--rounds", type=int, default=9, help="a third as many above 2^25 elements")
    parser.add_argument("--json", type=Path, help="also write the seconds here")
    parser.add_argument("--plot", type=Path, help="draw the sweep here")
    arguments = parser.parse_args()
    gpu, results = vkc.Compute(arguments.device), {}
    if gpu.backend == "cpu":
        parser.error("it needs a Vulkan device; the CPU's races are among that one's")
    print(f"{gpu.name}; torch {torch.__version__} on {torch.get_num_threads()} threads")

    def show(title, seconds):
        results[title] = seconds
        print(f"\n{title}")
        for name, value in seconds.items():
            ratio = value / next(iter(seconds.values()))
            print(f"  {name.lstrip('~'):34}{1000 * value:10.3f} ms{ratio:8.2f}x", flush=True)

    for title, *_ in races(gpu):
        if arguments.only in title:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    show(
                        title,
                        process.submit(run_race, gpu.device, title, arguments.rounds).result(),
                    )
                except vkc.OutOfMemoryError as error:
                    print(f"\n{title}\n  does not fit: {error}")
    for device in (gpu.device, "cpu"):
        if arguments.only in (title := f"start-up, {device}"):
            show(title, start_up(device))
    if arguments.only in "NumPy alone":
        print(f"\nNumPy alone, temporaries: {numpy_temporaries() / 1e6:.2f} MB")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))
    if arguments.plot:
        plot(results, f"One Adam step, {gpu.name}", arguments.plot)


if __name__ == "__main__":
    main()
