"""Time a LoRA step of a language model beside torch with peft, or measure its memory.

Both train rank 16 on all linear layers with AdamW, from the same adapter. torch has its weights in
float32 where that is its faster form, and else both use float16.
"""

import argparse
import gc
import json
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import peft
import torch
import transformers
from torch_devices import same_card
from training import known, race, show

import vkcompute as vkc
from vkcompute import lm, optim
from vkcompute._cli.main import main as command
from vkcompute.lm._loading import fill, outline
from vkcompute.lm._machine import describe_machine
from vkcompute.lm._models.llama import Llama
from vkcompute.lm._training.memory import Memory
from vkcompute.lm._training.settings import Plan, Settings

LOSS_SCALE = 1024.0
SMOLLM2_1_7B = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24)
SMOLLM2_1_7B |= dict(num_attention_heads=32, vocab_size=49152, tie_word_embeddings=True)
SMALL = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
SMALL |= dict(vocab_size=1024)


def our_model(device, source, quantize=None, float16=False):
    """A model with random weights has no tokenizer, so this leaves that out."""
    model = outline(source)
    fill(model, vkc.Compute(device), quantize, np.float16 if float16 else None)
    return model


def stepping(model, tokens, float16=False):
    scale = LOSS_SCALE if float16 else 1.0
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = optim.AdamW(trained, 1e-4, grad_scale=scale)

    @model.compute.capture(static=True)
    def step(tokens):
        optimizer.zero_grad()
        with vkc.autocast("float16", enabled=float16):
            loss = model.loss(tokens, tokens)
        loss.backward(scale)
        optimizer.step()
        return loss

    return lambda: known(float(step(tokens)))


def our_step(device, source, adapter, tokens, float16):
    """It saves its new adapter, for the peer to start from."""
    model = lm.add_lora(our_model(device, source, float16=float16))
    lm.save_adapter(model, adapter)
    return stepping(model, tokens, float16)


def torch_step(device, source, adapter, tokens, float16):
    dtype, kind = torch.float16 if float16 else torch.float32, torch.device(device).type
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, torch_device="cpu")
    model = model.to(device)
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, **form)
    scaler = torch.amp.GradScaler(kind, LOSS_SCALE, enabled=float16)

    def step():
        optimizer.zero_grad()
        ids = torch.from_numpy(tokens).to(device)
        with torch.autocast(kind if float16 else "cpu", torch.float16, enabled=float16):
            loss = model(ids, labels=ids, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return known(loss.item())

    return step


def lora_race(gpu, peer, source, length, *limits):
    float16 = peer not in ("cpu", "vulkan")
    contenders = {
        "vkcompute": partial(our_step, gpu.device),
        f"{'~' * float16}torch {peer}, peft": partial(torch_step, peer),
    }
    tokens = np.random.default_rng(0).integers(1024, size=(1, length))
    with tempfile.TemporaryDirectory() as adapter:
        return race(contenders, [source, adapter, tokens, float16], *limits, turns=3)


def random_lora_race(gpu, peer, shape, length, *limits):
    """For the hardware report, which downloads nothing."""
    transformers.utils.logging.disable_progress_bar()
    config = transformers.LlamaConfig(**shape)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(peer):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        del model
        return lora_race(gpu, peer, Path(folder), length, *limits)


def show_costs(gpu, source):
    model, _ = lm.load(source, gpu)
    step = stepping(lm.add_lora(model), np.arange(256)[None])
    step()
    with gpu.profile() as times:
        step()
    share = times["elementwise"].seconds / sum(x.seconds for x in times.values())
    print(f"Elementwise kernels take {share:.1%} of a step.")


def show_memory(gpu, source, quantize, length=1024):
    """The text is the manual that comes with Python."""
    gc.collect()
    gpu.reset_peak()
    model, tokenizer = lm.load(source, gpu, quantize)
    tokens = np.array([tokenizer(topics["specialnames"][:20_000]).input_ids[:length]])
    model.gradient_checkpointing = True
    loss = stepping(lm.add_lora(model), tokens)()()
    settings = Settings(batch_size=1, quantize=quantize)
    machine = describe_machine(gpu, None, "float32")
    estimate = Memory(outline(source), settings, machine, [length]).estimate(Plan(length, True))
    print(
        f"{quantize or 'As stored'}, 1 x {length:,} with checkpointing: a peak of "
        f"{gpu.stats().peak_bytes / 1e6:.0f} MB, estimated at {estimate.total / 1e6:.0f} MB. "
        f"The loss before training is {loss:.3f}."
    )


def show_agreement(gpu, source, length=64):
    model, tokenizer = lm.load(source, gpu)
    tokens = np.array([tokenizer(topics["specialnames"][:2000]).input_ids[:length]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    logits = theirs(torch.from_numpy(tokens)).logits.detach().numpy()
    print(f"The logits differ by at most {np.abs(model(tokens).numpy() - logits).max():.1e}.")
    with tempfile.TemporaryDirectory() as adapter:
        data = source, adapter, tokens, False
        steps = our_step(gpu.device, *data), torch_step("cpu", *data)
    own, peers = np.array([[step()() for _ in range(10)] for step in steps])
    print(
        f"Over ten LoRA steps the loss goes from {own[0]:.3f} to {own[-1]:.3f}, and differs from "
        f"peft's by at most {np.abs(own - peers).max():.1e}."
    )


def show_precisions(gpu, source):
    """Fifty steps of the command in each precision, on the manual that comes with Python."""
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        training, held_out = Path(folder, "training.txt"), Path(folder, "held-out.txt")
        training.write_text(topics["compound"], "utf-8")
        held_out.write_text(topics["assignment"][:4000], "utf-8")
        for precision in ("float32", "float16"):
            out = Path(folder, precision)
            files = [source, training, "--held-out", held_out, "--out", out]
            flags = f"--steps 50 --batch-size 2 --max-length 64 --precision {precision}"
            command(["finetune", *map(str, files), *flags.split(), "--device", gpu.device])
            losses[precision] = json.loads((out / "run.json").read_text())["held_out_loss_after"]
    change = losses["float16"] / losses["float32"] - 1
    print(f"The held-out loss in float16 differs from float32's by {change:+.3%}.")


def show_data(source, count=200_000):
    """The time to make examples of chat rows, which are cut from Python's manual."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "rows.jsonl")).open("w") as file:
            for starts in rng.integers(len(words) - 40, size=(count, 2)):
                turns = zip(("user", "assistant"), starts, (20, 40), strict=True)
                messages = [
                    dict(role=x, content=" ".join(words[at : at + n])) for x, at, n in turns
                ]
                print(json.dumps(dict(messages=messages)), file=file)
        began = time.perf_counter()
        tokens = sum(len(x.tokens) for x in lm.read_examples(path, tokenizer))
    print(
        f"{count:,} rows of {tokens / count:.0f} tokens take {time.perf_counter() - began:.0f} s."
    )


def show_autocast(gpu):
    """Of a small Llama with LoRA, in a captured step."""
    model = Llama(transformers.LlamaConfig(**SMALL | dict(num_hidden_layers=6)))
    model.compute, found = gpu, []
    for parameter in model.parameters():
        parameter.data = gpu.zeros(parameter.shape, np.float16)
    for parameter in lm.add_lora(model).parameters():
        parameter.grad = gpu.zeros(parameter.shape) if parameter.requires_grad else None

    def add_gradients(float16, tokens):
        with vkc.autocast(enabled=float16):
            model.loss(tokens, tokens).backward()

    for float16 in (False, True):
        step, before = gpu.capture(partial(add_gradients, float16)), gpu.stats()
        step(np.arange(256).reshape(2, -1))
        after = gpu.stats()
        found.append(
            (after.dispatches - before.dispatches, after.bytes_allocated - before.bytes_allocated)
        )
        del step
        gc.collect()
    dispatches, activations = np.divide(found[1], found[0])
    print(
        f"Autocast takes {dispatches:.2f} of the dispatches, {activations:.2f} of the activations."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length", type=int, default=256, help="of the timed step")
    parser.add_argument("--memory", action="store_true", help="instead of the time")
    parser.add_argument("--agreement", action="store_true", help="with transformers and peft")
    parser.add_argument("--precisions", action="store_true", help="float16 beside float32")
    parser.add_argument("--data", action="store_true", help="the time to read and tokenize")
    arguments = parser.parse_args()
    if arguments.data:
        show_data("HuggingFaceTB/SmolLM2-135M-Instruct")
        return
    gpu, source = vkc.Compute(arguments.device), arguments.model
    print(gpu.name)
    if arguments.agreement:
        show_agreement(gpu, source)
        return
    if arguments.precisions:
        if gpu.backend == "vulkan":
            show_autocast(gpu)
        show_precisions(gpu, source)
        return
    if arguments.memory:
        for quantize in (None, "nf4"):
            show_memory(gpu, source, quantize)
        return
    peer = gpu.backend == "vulkan" and same_card(gpu)
    if gpu.backend == "vulkan":
        show_costs(gpu, source)
        if not peer and find_spec("torchvulkan"):
            import torchvulkan  # noqa: F401

            peer = "vulkan"
    seconds = lora_race(gpu, peer or "cpu", source, arguments.length, arguments.rounds)
    show(f"LoRA step of {source}, 1 x {arguments.length}", seconds)


if __name__ == "__main__":
    main()
