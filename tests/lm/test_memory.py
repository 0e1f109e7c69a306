"""The memory that a run needs, and how it is made to fit."""

import gc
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
    gc.collect()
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
