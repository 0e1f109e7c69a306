"""Tiny models train as they do in torch, by both routes."""

import copy
from collections import namedtuple

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import counted
from torch import nn as tnn
from torch_models import Made, close, same_gradients, same_state

from vkcompute import optim
from vkcompute.torch import convert, on_device
from vkcompute.torch._convert import fusions

Output = namedtuple("Output", "loss logits")
RNG = np.random.default_rng(0)
IDS = RNG.integers(3, 50, size=(3, 7))
MASK = (np.arange(7) < np.array([[7], [5], [3]])).astype(np.int64)
TEXT = dict(input_ids=IDS, attention_mask=MASK, labels=np.where(MASK, IDS, -100))
CLASSES = np.array([0, 1, 1])
IMAGES = dict(pixel_values=RNG.standard_normal((3, 3, 32, 32), np.float32), labels=CLASSES)
SPEECH = dict(input_features=RNG.standard_normal((3, 6, 20), np.float32), labels=IDS)
TOKENS = dict(vocab_size=50, bos_token_id=1, eos_token_id=2, pad_token_id=0)
LAYER = dict(hidden_size=16, intermediate_size=24, num_attention_heads=4, num_hidden_layers=1)
ENCODER = LAYER | dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
DECODER = LAYER | TOKENS | dict(num_key_value_heads=2, head_dim=8, num_hidden_layers=2)
WINDOWED = ["sliding_attention", "full_attention"]
SIDES = dict(layers=1, attention_heads=2, ffn_dim=24)
MODELS = {
    "gpt2": (
        "CausalLM",
        dict(n_embd=16, n_head=2, n_layer=1, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        | TOKENS,
        dict(input_ids=IDS, labels=IDS),
    ),
    "llama": ("CausalLM", LAYER | TOKENS | dict(num_key_value_heads=2), TEXT),
    "gemma3_text": ("CausalLM", DECODER | dict(sliding_window=4, layer_types=WINDOWED), TEXT),
    "qwen3_moe": (
        "CausalLM",
        DECODER | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
        TEXT,
    ),
    "qwen3_5_text": (
        "CausalLM",
        DECODER
        | dict(layer_types=["linear_attention", "full_attention"], head_dim=16)
        | dict(linear_key_head_dim=4, linear_value_head_dim=4)
        | dict(linear_num_key_heads=2, linear_num_value_heads=4),
        TEXT,
    ),
    "bert": ("SequenceClassification", ENCODER | TOKENS, TEXT | dict(labels=CLASSES)),
    "t5": (
        "Seq2SeqLM",
        dict(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0)
        | dict(decoder_start_token_id=0, **TOKENS),
        TEXT,
    ),
    "vit": ("ImageClassification", ENCODER | dict(image_size=32, patch_size=8), IMAGES),
    "whisper": (
        "SpeechSeq2Seq",
        {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIDES.items()}
        | dict(d_model=16, num_mel_bins=6, max_source_positions=10, decoder_start_token_id=1)
        | dict(begin_suppress_tokens=None, **TOKENS),
        SPEECH,
    ),
    "resnet": (
        "ImageClassification",
        dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        IMAGES,
    ),
}
# What transformers spells out, and would still be right but slower if it changed its spelling.
FUSED = {
    "gpt2": ["gelu"],
    "llama": ["rms_norm", "rope", "swiglu"],
    "t5": ["rms_norm"],
}


def lstm():
    def function(m, input_ids, labels):
        logits = m.head(m.lstm(m.embedding(input_ids))[0])
        return Output(F.cross_entropy(logits.transpose(1, 2), labels), logits)

    layers = dict(lstm=tnn.LSTM(8, 8, 2, batch_first=True), head=tnn.Linear(8, 50))
    return Made(function, embedding=tnn.Embedding(50, 8), **layers), dict(input_ids=IDS, labels=IDS)


def unet():
    def function(m, pixel_values, labels):
        skip = m.down(pixel_values)
        pooled, positions = F.max_pool2d(skip, 2, return_indices=True)
        low = m.middle(pooled)
        ups = m.up(low), F.max_unpool2d(low, positions, 2), F.interpolate(low, scale_factor=2.0)
        logits = m.out(torch.cat([skip, *ups], 1))
        return Output(F.cross_entropy(logits, labels), logits)

    model = Made(
        function,
        down=tnn.Sequential(tnn.Conv2d(3, 4, 3, padding=1), tnn.BatchNorm2d(4), tnn.ReLU(True)),
        middle=tnn.Sequential(tnn.Conv2d(4, 4, 3, padding=1), tnn.GroupNorm(2, 4), tnn.SiLU()),
        up=tnn.ConvTranspose2d(4, 4, 2, 2),
        out=tnn.Conv2d(16, 2, 1),
    )
    return model, IMAGES | dict(labels=(IMAGES["pixel_values"][:, 0] > 0).astype(np.int64))


def tiny(name):
    torch.manual_seed(0)
    if name not in MODELS:
        return {"lstm": lstm, "unet": unet}[name]()
    task, settings, batch = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if name == "llama":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    for parameter in model.parameters():  # Zeros and ones would hide mistakes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train(), batch


def stepping(model, optimizer_class):
    optimizer = optimizer_class(model.parameters(), 0.02, momentum=0.9)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.vulkan_only
@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, "lstm", "unet"])
def test_a_model_has_torchs_loss_and_gradients_and_then_its_weights(
    name, compute, monkeypatch, caplog
):
    theirs, batch = tiny(name)
    tensors, found, real = {key: torch.tensor(x) for key, x in batch.items()}, set(), fusions.fused
    monkeypatch.setattr(fusions, "fused", lambda *args: found.add(args[1].__name__) or real(*args))
    converted, placed = convert(theirs, compute), on_device(copy.deepcopy(theirs), compute)
    assert [*dict(converted.named_parameters())] == [*dict(theirs.named_parameters())]
    eager = stepping(converted, optim.SGD)
    static = compute.capture(eager, static=True)
    their_step, placed_step = (stepping(model, torch.optim.SGD) for model in (theirs, placed))
    for count in range(5):
        losses, expected = (
            [(static if count else eager)(batch), placed_step(tensors)],
            their_step(tensors),
        )
        for ours, loss in zip((converted, placed), losses, strict=True):
            close(loss, expected, "the loss")
            if not count:
                same_gradients(ours, theirs)
    smaller = {key: (x[:2, :5] if x.ndim == 2 else x[:2]).clone() for key, x in tensors.items()}
    for ours in (converted, placed):
        same_state(ours, theirs)
    expected = theirs(**smaller).logits
    for ours in (converted, placed):
        close(ours(**smaller).logits, expected, "the logits", 1e-3)
    assert {*FUSED.get(name, ())} <= found and "on the host" not in caplog.text


@pytest.mark.slow
def test_a_capture_finds_the_causal_mask_that_transformers_spells_out(gpu):
    ours = convert(tiny("gpt2")[0], gpu)
    forward = gpu.capture(lambda ids: ours(ids).logits)
    ids = np.ones((1, 200), int)
    assert counted(gpu, lambda: forward(ids)).bytes_uploaded < 200**2


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_lora_step_sends_only_the_batch_the_adapter_and_its_gradients(gpu, checkpoints):
    model, batch = tiny("llama")
    if checkpoints:
        model.activation_checkpointing_enable()
    step = stepping(on_device(model, gpu), torch.optim.SGD)
    tensors = {key: torch.tensor(x) for key, x in batch.items()}
    step(tensors)
    work = counted(gpu, lambda: step(tensors))
    adapter = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    # The mask goes up with a row for each token.
    assert adapter < work.bytes_uploaded <= adapter * (1 + checkpoints) + 4 * IDS.size * 12
    assert adapter < work.bytes_downloaded <= adapter + 64


@pytest.mark.slow
@pytest.mark.vulkan_only
@pytest.mark.parametrize("name", ["llama", "t5", "qwen3_5_text"])
def test_generate_gives_torchs_tokens(compute, name):
    theirs = tiny(name)[0].eval()
    ours, prompts = on_device(copy.deepcopy(theirs), compute), torch.tensor(IDS[:2])
    for options in [{}, dict(num_beams=2), dict(do_sample=True)]:
        tokens = []
        for model in (ours, theirs):
            torch.manual_seed(0)
            tokens.append(model.generate(input_ids=prompts, max_new_tokens=5, **options).tolist())
        assert tokens[0] == tokens[1], options
