"""The races of the hardware report, each beside torch on the same card.

hardware.py runs this. It prints one line of JSON for each race, as soon as that is over.
"""

import argparse
import gc
import json
import time
import traceback
from functools import partial

import compare
import contenders as c
import gpt2
import numpy as np
import torch
import training
from torch_devices import is_software, name_of, same_card

import vkcompute as vkc
from vkcompute._cli.bench import GPT2_SMALL, RECIPE

ROUNDS = 7
SECONDS_A_RACE = 6  # after which it starts no further round


def workloads(gpu, peer):
    """Each is a title, a function that gives the contenders' seconds, and the work in a step.

    They are in order of importance, since a slow device may not get to the last.
    """
    software, ours = is_software(gpu), partial(c.ours, gpu.device)

    def optimizers(contenders, sizes, bytes_an_element):
        run = partial(compare.race, contenders, sizes, ROUNDS, not software, SECONDS_A_RACE)
        return run, (bytes_an_element * sum(sizes), "GB/s")

    def steps(task):
        contenders = training.our_steps(gpu.device) | training.torch_steps(peer)
        return lambda: training.race(contenders, [task()], ROUNDS, SECONDS_A_RACE), None

    adams = {"vkcompute": ours} | c.torch_adams(peer)
    also = {
        "vkcompute, adam_update": partial(c.direct_calls, gpu.device),
        "vkcompute, NumPy arrays": partial(ours, resident=False),
    }
    yield "Adam, one tensor of 2^24", *optimizers(adams | also, compare.LARGE, 28)
    yield "Adam, 1,000 tensors of 256", *optimizers(adams, compare.MANY, 28)
    yield "Adam, 4 tensors of 64", optimizers(adams, [64] * 4, 28)[0], None

    name, sizes = ("one tensor of 2^24", compare.LARGE) if software else ("GPT-2 small", GPT2_SMALL)
    if not software:
        yield f"Adam, {name}", *optimizers(adams, sizes, 28)
    recipes = {"vkcompute": partial(ours, name="AdamW", **RECIPE)} | c.torch_recipes(peer)
    yield f"Clip, AdamW, average and clear, {name}", *optimizers(recipes, sizes, 44)

    n = 512 if software else 4096
    products = {"vkcompute": partial(training.our_product, gpu.device)}
    products |= training.torch_products(peer)
    yield (
        f"Matrix product, {n}^3",
        lambda: training.race(products, training.matrices(n), ROUNDS, SECONDS_A_RACE),
        (2 * n**3, "GFLOP/s"),
    )
    if not software:  # torch rounds its result to float16, so that is not compared.
        halves = {"vkcompute": products["vkcompute"], f"~torch {peer}": products[f"torch {peer}"]}
        halves |= training.peak_products(gpu)
        yield (
            f"Matrix product in float16, {n}^3",
            lambda: training.race(halves, training.matrices(n, np.float16), ROUNDS, SECONDS_A_RACE),
            (2 * n**3, "GFLOP/s"),
        )
    for rows in (256, 1):
        shapes = (rows, 768), (3072 if software else 8192, 768)
        linear = {
            "vkcompute": partial(training.our_product, gpu.device),
            f"torch {peer}": partial(training.torch_product, peer),
        }
        x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
        run = partial(training.race, linear, [x, w.T], ROUNDS, SECONDS_A_RACE)
        yield f"x @ W.T, {rows} x 768 by {len(w):,}", run, (2 * rows * w.size, "GFLOP/s")
    for title, shape in training.MLPS.items():
        yield f"MLP step, {title}", *steps(partial(training.mlp_task, *shape))
    size = training.SMALL_TRANSFORMER if software else training.TRANSFORMER
    yield f"Transformer step, {size}", *steps(partial(training.transformer_task, size))

    def gpt2_steps(size, float16):
        contenders = gpt2.contenders(gpu, peer, float16)
        return training.race(contenders, [gpt2.task(size)], ROUNDS, SECONDS_A_RACE, turns=3)

    # torch's float16 on the CPU is too slow to wait for.
    size = (
        training.SMALL_TRANSFORMER
        if software
        else gpt2.DISTILGPT2
        if peer == "cpu"
        else gpt2.GPT2_SMALL
    )
    for kind in ("float32", "float16")[: 1 + (peer != "cpu")]:
        yield f"GPT-2 step in {kind}, {size}", partial(gpt2_steps, size, kind == "float16"), None

    def lora_steps():
        import language  # transformers takes seconds to import.

        shape, length = (language.SMALL, 64) if peer == "cpu" else (language.SMOLLM2_1_7B, 1024)
        return language.random_lora_race(gpu, peer, shape, length, ROUNDS, SECONDS_A_RACE)

    name = "a tiny Llama, 1 x 64" if peer == "cpu" else "a 1.7B Llama in float16, 1 x 1,024"
    yield f"LoRA step of {name}", lora_steps, None

    def converted_steps(name):
        import converted

        task, contenders = converted.MODELS[name](software), converted.contenders(gpu, name, peer)
        return training.race(contenders, task, ROUNDS, SECONDS_A_RACE, turns=3)

    for name in () if software else ("MiniLM", "ResNet-18"):
        yield f"Step of a converted {name}, batch 64", partial(converted_steps, name), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=180, help="start no race after this")
    parser.add_argument("--only", default="", help="run the races whose title contains this")
    arguments = parser.parse_args()
    deadline, gpu = time.monotonic() + arguments.seconds, vkc.Compute(arguments.device)
    peer = same_card(gpu) or "cpu"
    races = [race for race in workloads(gpu, peer) if arguments.only.lower() in race[0].lower()]
    peer_name = f"torch {torch.__version__} on {name_of(peer)}"
    print(json.dumps(dict(peer=peer_name, titles=[title for title, *_ in races])), flush=True)
    for title, run, work in races:
        if time.monotonic() > deadline:
            break
        try:
            outcome = dict(seconds=run(), work=work)
        except (vkc.OutOfMemoryError, torch.OutOfMemoryError) as error:
            outcome = dict(skipped=f"it does not fit: {error}")
        except (vkc.Error, AssertionError, RuntimeError):  # It goes into the report as a failure.
            outcome = dict(error=traceback.format_exc(-3))
        print(json.dumps(dict(title=title) | outcome), flush=True)
        # Both libraries keep what a race has freed, and the next needs the room.
        gc.collect()
        vkc.Compute(gpu.device).close()
        if peer != "cpu":
            getattr(torch, peer).empty_cache()


if __name__ == "__main__":
    main()
