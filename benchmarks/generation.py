"""Time generated tokens beside torch or llama.cpp, and a batch beside single prompts.

Each figure is the median of the rounds, in which the contenders take turns.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from vkcompute import lm

PROMPT, FEW, MANY = "One, two, three,", 4, 36


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def for_a_token(generate):
    """The difference leaves out the prompt, and the setting up."""
    return (seconds(generate, MANY) - seconds(generate, FEW)) / (MANY - FEW)


def torch_peer(source, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = tokenizer(PROMPT, return_tensors="pt")

    def generate(count):
        model.generate(**tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    return partial(for_a_token, generate)


def llama_cpp(program, path):
    """Its Vulkan backend takes a software driver only if that is named."""
    command = [program, "-m", path, "-p", "0", "-n", str(MANY - FEW), "-r", "1", "-o", "json"]
    environment = {"GGML_VK_VISIBLE_DEVICES": "0", **os.environ}
    printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    (result,) = json.loads(printed)
    if "Vulkan" not in result["backends"]:
        raise SystemExit(f"{program} has no Vulkan backend")
    return 1 / result["avg_ts"]


def race(title, contenders, rounds):
    """The first round warms up."""
    times = np.array([[run() for run in contenders.values()] for _ in range(1 + rounds)])[1:]
    print(title)
    for name, own in zip(contenders, times.T, strict=True):
        print(f"  {name:20}{np.median(own) * 1e3:9.1f} ms {np.median(own / times[:, 0]):6.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="llama.cpp's, built with Vulkan")
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    model, tokenizer = lm.load(arguments.model, arguments.device)
    generate, compute = partial(lm.generate, model, tokenizer), model.compute
    print(compute.name)
    contenders = {"vkcompute": partial(for_a_token, partial(generate, PROMPT))}
    with tempfile.TemporaryDirectory() as folder:
        if compute.backend == "cpu":
            contenders["torch, float32"] = torch_peer(arguments.model, tokenizer)
        elif arguments.llama_bench:
            lm.save_gguf(model, tokenizer, path := Path(folder, "model.gguf"))
            contenders["llama.cpp, Vulkan"] = partial(llama_cpp, arguments.llama_bench, path)
        race("A generated token", contenders, arguments.rounds)
    if compute.backend == "vulkan":
        counts = [compute.stats().dispatches]
        for tokens in (3, 4):
            generate(PROMPT, tokens)
            counts.append(compute.stats().dispatches)
        print(f"It takes {np.diff(counts, 2)[0]} dispatches.")
    prompts = [PROMPT + " four, five, six,"[: 6 * (i % 3)] for i in range(16)]
    ways = {
        "in a batch": partial(seconds, lm.generate_batch, model, tokenizer, prompts, 32),
        "one at a time": partial(seconds, lambda: [generate(x, 32) for x in prompts]),
    }
    race("16 prompts, with 32 new tokens each", ways, 1)


if __name__ == "__main__":
    main()
