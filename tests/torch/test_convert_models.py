"""Tiny models from transformers train as they do in torch."""

import numpy as np
import peft
import pytest
import torch
import transformers

from vkcompute import optim
from vkcompute.torch import convert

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
SIDES = dict(layers=1, attention_heads=2, ffn_dim=24)
MODELS = {
    "gpt2": (
        "CausalLM",
        dict(n_embd=16, n_head=2, n_layer=1, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        | TOKENS,
        dict(input_ids=IDS, labels=IDS),
    ),
    "llama": ("CausalLM", LAYER | TOKENS | dict(num_key_value_heads=2), TEXT),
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
    "gpt2": ["gelu", "_attention_with_known_mask"],
    "llama": ["rms_norm", "rope", "swiglu", "linear"],
    "t5": ["rms_norm"],
}


def tiny(name):
    task, settings, batch = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if name == "llama":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    for parameter in model.parameters():  # Zeros and ones would hide mistakes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train(), batch


def assert_close(ours, theirs, name, tolerance=1e-4):
    scale = max(1e-2, theirs.abs().max().item())
    np.testing.assert_allclose(ours, theirs.detach(), 0, tolerance * scale, err_msg=name)


@pytest.mark.vulkan_only
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_torchs_loss_and_gradients_and_then_its_weights(name, compute, exports, caplog):
    theirs, batch = tiny(name)
    ours, tensors = convert(theirs, compute), {key: torch.tensor(x) for key, x in batch.items()}
    assert [*dict(ours.named_parameters())] == [*dict(theirs.named_parameters())]
    our_optimizer = optim.SGD(ours.parameters(), 0.02, momentum=0.9)
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.02, momentum=0.9)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    captured = compute.capture(lambda batch: step(ours, our_optimizer, batch))
    for count in range(5):
        loss = captured(batch) if count else step(ours, our_optimizer, batch)
        assert_close(loss, step(theirs, their_optimizer, tensors), "the loss")
        for (key, p), q in zip(theirs.named_parameters(), ours.parameters(), strict=True):
            assert (q.requires_grad, q.grad is None) == (p.requires_grad, p.grad is None), key
            if p.grad is not None and not count:
                assert_close(q.grad, p.grad, key)
    state = ours.state_dict()
    assert [*state] == [*theirs.state_dict()]
    for key, weights in theirs.state_dict().items():
        assert_close(state[key], weights, key)

    smaller = {key: x[:2, :5] if x.ndim == 2 else x[:2] for key, x in tensors.items()}
    smaller = {key: x.contiguous() for key, x in smaller.items()}
    assert_close(ours(**smaller).logits, theirs(**smaller).logits, "the logits", 1e-3)
    assert len(exports) == 1 and "forward pass changes" not in caplog.text
    steps = ours._source._traces[0].program._steps
    assert {*FUSED.get(name, ())} <= {step.node.target.__name__ for step in steps}
