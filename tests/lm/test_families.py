"""Every family, tiny and random, against transformers and peft."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_models as tiny
import torch
from autodiff import assert_near
from helpers import counted, slow
from safetensors.numpy import load_file
from shapes import SHAPES

from vkcompute import lm, nn, optim
from vkcompute._array.dry_run import DryRun
from vkcompute._engine.schedule import Schedule
from vkcompute.lm._adapters import _tensors
from vkcompute.lm._export.merged import _as_stored
from vkcompute.lm._loading import nf4_layers, outline
from vkcompute.lm._models import caches
from vkcompute.lm._models.lora import adapted_layers
from vkcompute.lm._training.memory import dry_model
from vkcompute.lm._training.settings import Plan, Settings
from vkcompute.lm._training.trainer import prepare

pytestmark = pytest.mark.any_driver
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMPTS = ["Good day to you", "Hi", "A longer one, of more than 16"]


@pytest.fixture
def folder(tmp_path_factory, family):
    return tiny.shared(tmp_path_factory, family)


def compare_gradients(ours, theirs):
    """Afterwards the trained weights of both hold their gradients."""
    ids = tiny.tokens()
    labels = np.where(ids % 3, ids, -100)
    ours.gradient_checkpointing = True
    loss = ours.loss(ids, labels)
    expected = theirs(input_ids=torch.tensor(ids), labels=torch.tensor(labels)).loss
    loss.backward(), expected.backward()
    assert_near(loss, expected.detach())
    for parameter in (*ours.parameters(), *theirs.parameters()):
        if parameter.requires_grad:
            parameter.data = parameter.grad


def greedy(model, tokenizer, prompt, count):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    new = model.generate(input_ids=ids, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)


@every_family
def test_logits_lora_gradients_and_greedy_tokens(compute, folder, tmp_path, monkeypatch):
    for module in (caches, lm._generation):  # Prompts then take pieces, and windows wrap around.
        monkeypatch.setattr(module, "PIECE", 14)
    (theirs := tiny.with_peft(folder)).save_pretrained(tmp_path)
    (ours, tokenizer), ids = lm.load(tmp_path, compute), tiny.tokens()
    assert_near(ours(ids), tiny.logits(theirs, ids), 1e-4)
    expected = [greedy(theirs, tokenizer, prompt, 6) for prompt in PROMPTS]
    assert lm.generate_batch(ours, tokenizer, PROMPTS, 6) == expected
    compare_gradients(ours, theirs)
    gradients = peft.get_peft_model_state_dict(theirs)
    for name, values in _tensors(ours, adapted_layers(ours)):
        assert_near(values, gradients.pop(name), 2e-4)
    assert not gradients


@every_family
def test_all_gradients(folder, tmp_path):
    (ours, _), theirs = lm.load(folder, "cpu"), tiny.theirs(folder)
    assert not ours.training
    compare_gradients(ours, theirs)
    theirs.save_pretrained(tmp_path)
    expected = load_file(tmp_path / "model.safetensors")
    for name, values in _as_stored(ours):
        assert_near(values, expected.pop(name), 2e-4)
    assert not expected


@pytest.mark.parametrize(
    ("family", "vision"),
    [*((x, False) for x in tiny.FAMILIES), *((x, True) for x in tiny.WITH_VISION)],
)
def test_an_adapter_on_4_bits_goes_to_peft_and_is_merged(family, vision, folder, tmp_path):
    folder, ids = (
        tiny.save(tmp_path / "base", family, vision=True) if vision else folder,
        tiny.tokens(),
    )
    model, tokenizer = lm.load(folder, "cpu", "nf4")
    lm.save_merged(model, tokenizer, tmp_path / "rounded")
    before, after = (load_file(x / "model.safetensors") for x in (folder, tmp_path / "rounded"))
    assert before.keys() == after.keys()
    assert any("vis" in name for name in after) == vision
    for name, values in before.items():
        if not np.array_equal(after[name], values):
            assert "vis" not in name
            values, rounded = (x.T if family == "gpt2" else x for x in (values, after[name]))
            expected = nn.LinearNF4(values.reshape(-1, values.shape[-1])).dequantize()
            np.testing.assert_array_equal(rounded, expected.reshape(values.shape))
    rng = np.random.default_rng(0)
    for parameter in lm.add_lora(model, rank=3).parameters():
        if parameter.requires_grad:
            parameter.data.write(rng.normal(0, 0.03, parameter.shape))
    lm.save_adapter(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(tiny.theirs(tmp_path / "rounded"), tmp_path / "adapter")
    assert_near(model(ids), expected := tiny.logits(theirs, ids), 1e-4)
    lm.save_merged(*lm.load(tmp_path / "adapter", "cpu"), tmp_path / "merged")
    assert_near(tiny.logits(tiny.theirs(tmp_path / "merged"), ids).numpy(), expected, 1e-4)


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_linear_attention_over_several_chunks(compute, folder, monkeypatch):
    tokens = tiny.tokens(length=150)
    monkeypatch.setattr(tiny, "tokens", lambda: tokens)
    (ours, _), theirs = lm.load(folder, compute), tiny.theirs(folder)
    compare_gradients(ours, theirs)
    gradients = dict(theirs.named_parameters())
    for name, parameter in ours.named_parameters():
        assert_near(parameter.numpy(), gradients[name], 2e-4)


def dry_step(folder, description, length):
    """The FLOPs of a step on all weights, and its working memory."""
    dry_run, tokens = DryRun(description), np.zeros((1, length), np.int32)
    model = dry_model(
        outline(folder), dry_run.compute, Settings(full=True), Plan(length, False), "float32"
    )
    prepare(model, Settings(full=True), Plan(length, False))
    loss, backend = partial(model.loss, tokens, tokens), dry_run.backend
    calls = Schedule(dry_run.trace(loss), backend.plan, backend.largest_binding).calls
    return sum(sum(plan.flop.values()) for plan, _ in calls), dry_run.working_bytes(loss)


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_the_memory_of_linear_attention_is_linear_in_the_length(folder, description, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    tiny.edit_json(copy / "config.json", layer_types=["linear_attention"] * 2)
    short, long = (dry_step(copy, description, length)[1] for length in (1024, 4096))
    assert long < 4.2 * short


@pytest.mark.parametrize("family", ["qwen3 moe"])
@pytest.mark.parametrize("shape", ["real", "discrete"])
def test_a_steps_flops_follow_the_active_experts(folder, narrowed, description, shape, tmp_path):
    description = narrowed(**SHAPES[shape](description))._backend.description
    copy, flops = shutil.copytree(folder, tmp_path / "model"), []
    sizes = dict(hidden_size=512, moe_intermediate_size=1024, num_attention_heads=8)
    for count in (8, 64):
        tiny.edit_json(copy / "config.json", num_local_experts=count, **sizes)
        flops.append(dry_step(copy, description, 1024)[0])
    assert 0 < flops[1] <= 1.5 * flops[0]


@pytest.mark.parametrize("family", ["qwen3 moe"])
def test_a_step_with_experts_is_one_recording_that_reads_nothing_back(gpu, folder, recordings):
    model = lm.add_lora(lm.load(folder, gpu)[0])
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

    @gpu.capture(static=True)
    def step(tokens):
        optimizer.zero_grad()
        (loss := model.loss(tokens, tokens)).backward()
        optimizer.step()
        return loss

    first, *_ = (float(step(tiny.tokens(seed=seed))) for seed in range(3))
    recordings.clear()
    cost = counted(gpu, lambda: [step(tiny.tokens(seed=seed)) for seed in range(9)])
    assert (cost.bytes_downloaded, recordings) == (0, [])
    assert float(step(tiny.tokens())) < first


@pytest.mark.parametrize("family", ["qwen3 moe"])
def test_experts_that_bitsandbytes_left_alone_are_planned_so(folder):
    model = outline(folder)
    assert any(".experts." in name for name in nf4_layers(model))
    model.stored_config["quantization_config"] = dict(load_in_4bit=True)
    assert nf4_layers(model)
    assert not any(".experts." in name for name in nf4_layers(model))


@pytest.mark.parametrize("family", ["qwen3 moe"])
def test_the_usual_targets_reach_both_weights_of_the_experts(folder):
    model = lm.add_lora(lm.load(folder, "cpu")[0], targets="gate_proj, up_proj,down_proj")
    assert {"gate_up_proj", "down_proj"} <= {x.split(".")[-1] for x in adapted_layers(model)}


def test_pefts_patterns_name_layers_of_the_whole_model(tmp_path):
    folder, ids = tiny.save(tmp_path / "base", "gemma3", vision=True), tiny.tokens()
    layer = r"^model\.language_model\.layers\.1\.mlp\.down_proj"
    config = peft.LoraConfig(
        target_modules=["down_proj"], alpha_pattern={layer: 64}, init_lora_weights=False
    )
    theirs = peft.get_peft_model(tiny.theirs(folder), config)
    theirs.peft_config["default"].init_lora_weights = True
    theirs.save_pretrained(tmp_path / "adapter")
    model, _ = lm.load(folder, "cpu", adapter=tmp_path / "adapter")
    assert_near(model(ids), tiny.logits(theirs, ids), 1e-4)


@pytest.mark.parametrize("name", ["plain", "nested"])
def test_a_checkpoint_in_bitsandbytes_nf4(compute, finetune, command, name, tmp_path):
    folder = shutil.copytree(FIXTURES / f"bitsandbytes-{name}", tmp_path / "model")
    tiny.new_tokenizer().save_pretrained(folder)
    expected, ids = np.load(folder / "logits.npy"), tiny.tokens(1, 6)
    model, tokenizer = lm.load(folder, compute)
    quantized = [x for x, layer in model.named_modules() if isinstance(layer, nn.LinearNF4)]
    assert len(quantized) == dict(plain=7, nested=4)[name]
    assert_near(model(ids), expected)
    assert_near(lm.load(folder, compute, "none")[0](ids), expected)
    lm.save_merged(model, tokenizer, tmp_path / "merged")
    assert_near(tiny.logits(tiny.theirs(tmp_path / "merged"), ids).numpy(), expected)
    assert "on 4-bit weights" in finetune(folder, "--steps", 2)
    assert "16-bit original" in finetune(folder, "--full", out="full", status=1)


@pytest.mark.parametrize("family", [slow(x) for x in tiny.FAMILIES if x not in ("llama", "gpt2")])
def test_each_family_trains_in_16_bits_and_answers(finetune, command, folder):
    flags = "--steps", 4, "--precision", "bfloat16", "--held-out", "rows.jsonl"
    losses = re.findall(r"loss (?:before|after): (\S+)", finetune(folder, *flags))
    assert float(losses[1]) < float(losses[0])
    assert command("generate", "out", "Hi", "--max-tokens", 3, "--device", "cpu")
