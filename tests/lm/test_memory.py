"""The memory that a run needs, and how it is made to fit."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
import tiny_models as tiny
from helpers import slow
from runs import at_step, column

import vkcompute as vkc
from vkcompute.lm._training.memory import Memory
from vkcompute.lm._training.ranks import Ranks
from vkcompute.lm._training.settings import Plan

pytestmark = pytest.mark.any_driver
LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, head_dim=128)
LLAMA_8B |= dict(num_attention_heads=32, num_key_value_heads=8, vocab_size=128256)
LLAMA_8B |= dict(dtype="bfloat16", tie_word_embeddings=False)


def test_a_dry_run_needs_no_weights_and_says_which_flag_would_help(finetune, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "8b", ignore=lambda *_: ["model.safetensors"])
    tiny.edit_json(folder / "config.json", **LLAMA_8B)
    (tmp_path / "text.txt").write_text("word " * 2000)

    def dry_run(*flags, status):
        return finetune(folder, "--dry-run", *flags, data="text.txt", status=status)

    assert "x 512 tokens, with gradient" in dry_run(
        "--max-memory", 7.9, "--quantize", "nf4", status=0
    )
    assert "add --quantize nf4." in dry_run("--max-memory", 8, status=1)
    assert "leave out --full." in dry_run("--max-memory", 24, "--full", status=1)
    assert "add --minimize." in dry_run("--max-memory", 55, "--full", status=1)
    assert "smaller model" in dry_run("--max-memory", 4, status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", []),
        ("qwen3", ["--quantize", "nf4", "--gradient-checkpointing"]),
        ("gpt2", ["--full"]),
        ("llama", ["--full", "--minimize"]),
        ("llama", ["--precision", "float16", "--targets", "q_proj,v_proj"]),
    ],
)
def test_the_estimate_is_within_a_twentieth_of_the_peak(finetune, compute, family, flags, tmp_path):
    wider = (
        dict(n_layer=6)
        if family == "gpt2"
        else dict(num_hidden_layers=6, intermediate_size=96, num_attention_heads=2)
    )
    folder, others = tiny.save(tmp_path / "model", family, **wider), compute.stats().bytes_allocated
    (tmp_path / "text.txt").write_text("word " * 300)
    flags = "--steps", 2, "--max-length", 64, "--batch-size", 16, *flags
    printed = finetune(folder, *flags, data="text.txt", device=compute.device)
    needed = 1e6 * float(re.search(r"needed: (\S+) MB", printed)[1])
    assert needed == pytest.approx(max(column(tmp_path / "out", "peak_bytes")) - others, rel=0.05)


@pytest.mark.slow
def test_llama_3_8b_fits_in_6_5_gb_and_the_run_says_how(finetune, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "8b", ignore=lambda *_: ["model.safetensors"])
    tiny.edit_json(folder / "config.json", **LLAMA_8B, max_position_embeddings=8192)
    (tmp_path / "text.txt").write_text("word " * 2000)
    flags = "--dry-run --quantize nf4 --max-length 2048 --precision float16 --max-memory 6.5"
    printed = finetune(folder, *flags.split(), data="text.txt")
    for words in ("1 x 2,048 tokens", "embedding on the host", "packs nf4's scales", "8-bit"):
        assert words in printed


@pytest.mark.parametrize("compute", ["cpu", slow("vulkan")], indirect=True)
def test_each_saving_trains_alike_and_a_stopped_run_keeps_its_own(
    finetune, compute, tmp_path, monkeypatch
):
    def train(out, has_room, status=0):
        fits = lambda _, plan: has_room or plan.blocks_per_checkpoint > 1  # noqa: E731
        monkeypatch.setattr(Memory, "_fits", fits)
        flags = "--steps", 4, "--quantize", "nf4", "--rank", 128, "--learning-rate", 1e-3
        return finetune(folder, *flags, out=out, device=compute.device, status=status)

    settings = dict(tie_word_embeddings=False, num_hidden_layers=3)
    folder = tiny.save(tmp_path / "model", dtype="bfloat16", shard="20KB", **settings)
    assert "To fit" not in train("roomy", has_room=True)
    assert (
        "To fit, it keeps the frozen embedding on the host, packs nf4's scales, uses 8-bit "
        "optimizer state and recomputes two blocks at a time."
    ) in train("tight", has_room=False)
    tight, roomy = column(tmp_path / "tight"), column(tmp_path / "roomy")
    assert tight != roomy
    np.testing.assert_allclose(tight, roomy, 0.02)
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    train("stopped", has_room=False, status=130)
    assert "As before, it keeps" in train("stopped", has_room=True)
    assert column(tmp_path / "stopped") == tight
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    train("unpacked", has_room=True, status=130)
    assert "packs" not in train("unpacked", has_room=False)
    for out, bits in (("tight", 4.125), ("unpacked", 4.5)):
        (tmp_path / out / "run.json").unlink()  # People share the adapter's files alone.
        loaded, _ = vkc.lm.load(folder, "cpu", "nf4", tmp_path / out)
        layer = loaded.model.layers[0].self_attn.q_proj.base_layer
        assert 8 * layer.blocks.nbytes == bits * layer.in_features * layer.out_features


def test_a_rank_with_room_packs_as_one_without_does(finetune, model, monkeypatch):
    def gather(self, value):
        tight = dict(packed_scales=True, int8_state=True)
        return [value, value._replace(**tight)] if isinstance(value, Plan) else [value]

    monkeypatch.setattr(Ranks, "gather", gather)
    printed = finetune(model, "--quantize", "nf4", "--dry-run")
    assert "To fit, it packs nf4's scales and uses 8-bit optimizer state." in printed


def sized(model_type, width, mlp_width, layers, heads, key_heads, vocabulary, **others):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    sizes = dict(zip(names.split(), (width, mlp_width, layers, heads), strict=True))
    sizes |= dict(num_key_value_heads=key_heads, vocab_size=vocabulary, dtype="bfloat16")
    return dict(model_type=model_type, **sizes, **others)


E2B = dict(num_kv_shared_layers=20, use_double_wide_mlp=True)
E2B |= dict(layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7)
GEMMA_3 = sized("gemma3_text", 2560, 10240, 34, 8, 4, 262208)
MINISTRAL_3 = sized("ministral3", 4096, 14336, 34, 32, 8, 131072)
TIED = dict(tie_word_embeddings=True)
# By its name, a published model's billions of parameters, and its settings.
PUBLISHED = {
    "Gemma 2 2B": (2.61, sized("gemma2", 2304, 9216, 26, 8, 4, 256000)),
    "Gemma 3 4B": (3.88, dict(model_type="gemma3", text_config=GEMMA_3)),
    "Gemma 4 E2B": (4.63, sized("gemma4_text", 1536, 6144, 35, 8, 1, 262144, **E2B)),
    "Granite 3.3 2B": (2.53, sized("granite", 2048, 8192, 40, 32, 8, 49159, **TIED)),
    "Ministral 8B": (8.02, sized("ministral", 4096, 12288, 36, 32, 8, 131072, head_dim=128)),
    "Ministral 3 8B": (8.49, dict(model_type="mistral3", text_config=MINISTRAL_3)),
    "OLMo 2 1B": (1.48, sized("olmo2", 2048, 8192, 16, 16, 16, 100352)),
    "OLMo 3 7B": (7.30, sized("olmo3", 4096, 11008, 32, 32, 32, 100278)),
    "Phi-4-mini": (3.84, sized("phi3", 3072, 8192, 32, 24, 8, 200064, **TIED)),
    "Qwen3.5 4B": (4.21, sized("qwen3_5_text", 2560, 9216, 32, 16, 4, 248320, **TIED)),
    "Qwen3 30B-A3B": (30.5, sized("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128)),
    "SmolLM3 3B": (3.08, sized("smollm3", 2048, 11008, 36, 16, 4, 128256)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_dry_run_at_a_published_size(finetune, tmp_path, name):
    billions, settings = PUBLISHED[name]
    tiny.new_tokenizer().save_pretrained(folder := tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(settings))
    tiny.write_rows(tmp_path / "rows.jsonl", 2)
    printed = finetune(folder, "--dry-run", "--max-memory", 200, "--rank", 1)
    weights = re.search(r"Memory needed: \S+ GB .* \(weights (\S+) GB", printed)[1]
    assert float(weights) == pytest.approx(2 * billions, 0.01)
