"""Time a training step of transformers' models on the device, with AdamW, on random weights.

`convert` has a static capture, and `on_device` has torch's own loop and optimizer. MiniLM and
ResNet-18 race the same model in torch, and GPT-2 races the one in `lm`.
"""

import argparse
import subprocess
import sys
import tempfile
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from timeit import timeit

import numpy as np
import torch
import transformers
from language import our_model
from torch_devices import is_software, same_card
from training import known, race, show

import vkcompute as vkc
from vkcompute import optim
from vkcompute.torch import convert, on_device

RATE = 1e-5


def built(kind, config):
    torch.manual_seed(0)
    return kind.from_config(config).train()


def minilm(small):
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, intermediate_size=1536, num_attention_heads=12
    )
    # Without dropout, the losses can be compared.
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    rng, shape = np.random.default_rng(0), (8 if small else 64, 128)
    lengths = rng.integers(64, 129, (shape[0], 1))
    return built(transformers.AutoModelForSequenceClassification, config), dict(
        input_ids=rng.integers(config.vocab_size, size=shape),
        attention_mask=(np.arange(128) < lengths).astype(np.int64),
        labels=rng.integers(2, size=shape[0]),
    )


def resnet(small):
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=1000
    )
    rng, batch = np.random.default_rng(0), 4 if small else 64
    return built(transformers.AutoModelForImageClassification, config), dict(
        pixel_values=rng.standard_normal((batch, 3, 224, 224), np.float32),
        labels=rng.integers(1000, size=batch),
    )


def gpt2(small):
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    ids = np.random.default_rng(0).integers(50257, size=(1, 256) if small else (8, 1024))
    return built(transformers.AutoModelForCausalLM, config), dict(input_ids=ids, labels=ids)


MODELS = {"MiniLM": minilm, "ResNet-18": resnet, "GPT-2": gpt2}


def stepping(optimizer, loss_of):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def captured(gpu, model, loss_of, batch):
    step = gpu.capture(stepping(optim.AdamW(model.parameters(), RATE), loss_of), static=True)
    return lambda: known(float(step(batch)))


def converted_step(gpu, original, batch):
    model = convert(original, gpu)
    return captured(gpu, model, lambda batch: model(**batch).loss, batch)


def lm_step(gpu, original, batch):
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        model = our_model(gpu.device, folder).train()
    return captured(gpu, model, lambda batch: model.loss(*batch.values()), batch)


def torch_step(device, original, batch, gpu=None):
    if device == "vulkan":
        import torchvulkan  # noqa: F401
    model = deepcopy(original).to(device)
    model = on_device(model, gpu) if gpu else model
    form = dict(foreach=True) if device == "vulkan" else dict(fused=True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, **form)
    step = stepping(optimizer, lambda batch: model(**batch).loss)
    return lambda: known(step({k: torch.from_numpy(x).to(device) for k, x in batch.items()}).item())


def contenders(gpu, name, peer):
    rival = {f"torch {peer}": partial(torch_step, peer)}
    rival = {"vkcompute.lm": partial(lm_step, gpu)} if name == "GPT-2" else rival
    ours = {"vkcompute": partial(converted_step, gpu)}
    return ours | {"vkcompute on_device": partial(torch_step, "cpu", gpu=gpu)} | rival


def growth_of_the_process(make, task):
    """In bytes, over three steps. A software driver's memory counts too."""
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = make(*task)
    step(), step(), step()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def tiny_lstm():
    class Tagger(torch.nn.LSTM):
        def forward(self, x):
            return transformers.modeling_outputs.TokenClassifierOutput(
                loss=super().forward(x)[0].square().mean()
            )

    return Tagger(8, 8, 2), dict(x=np.ones((20, 4, 8), np.float32))


def tiny_llama():
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    config, ids = transformers.LlamaConfig(vocab_size=100, **sizes), np.ones((4, 20), np.int64)
    return built(transformers.AutoModelForCausalLM, config), dict(input_ids=ids, labels=ids)


def show_first_steps(gpu):
    for name, task in dict(LSTM=tiny_lstm, Llama=tiny_llama).items():
        step = converted_step(gpu, *task())
        first, second = (timeit(step, number=1) for _ in range(2))
        print(f"A tiny {name}, converted: {first:.2f} s for its first step, then {second:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="of a process for each contender")
    parser.add_argument("--first", action="store_true", help="time the first steps of tiny models")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpu = vkc.Compute(arguments.device)
    if arguments.first:
        return show_first_steps(gpu)
    peer = gpu.backend == "vulkan" and (same_card(gpu) or (find_spec("torchvulkan") and "vulkan"))
    for name in [arguments.model] if arguments.model else MODELS:
        task = MODELS[name](small=gpu.backend == "cpu" or is_software(gpu))
        own = contenders(gpu, name, peer or "cpu")
        title = f"{name} step on {gpu.name}, input {next(iter(task[1].values())).shape}"
        if arguments.alone:
            print(f"{growth_of_the_process(own[arguments.alone], task) / 1e6:10.0f} MB")
        elif arguments.memory:
            print(f"\n{title}")
            for contender in own:
                print(f"  {contender:28}", end="", flush=True)
                command = [sys.executable, *sys.argv, "--model", name, "--alone", contender]
                subprocess.run(command, check=True)
        else:
            show(title, race(own, task, arguments.rounds, turns=3))


if __name__ == "__main__":
    main()
