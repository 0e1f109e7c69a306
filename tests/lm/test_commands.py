"""The commands finetune, generate and merge."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import peft
import pytest
import tiny_models as tiny
from filelock import FileLock
from helpers import ROOT, run_python
from runs import at_step, column
from shapes import with_matrix_units

import vkcompute as vkc
from vkcompute._cli.main import main

pytestmark = pytest.mark.any_driver


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute", "family", "flags"),
    [
        ("vulkan", "llama", ["--dropout", 0.1, "--gradient-checkpointing"]),
        ("cpu", "gpt2", ["--full"]),
        ("cpu", "llama", ["--full", "--minimize"]),
        ("cpu", "qwen3", ["--quantize", "nf4", "--precision", "float16"]),
    ],
    indirect=["compute"],
)
def test_a_run_that_is_stopped_or_killed_resumes_exactly(
    finetune, compute, family, flags, tmp_path, tmp_path_factory, monkeypatch
):
    def train(**options):
        folder = tiny.shared(tmp_path_factory, family, dtype="bfloat16")
        return finetune(
            folder,
            "--steps",
            8,
            "--checkpoint-minutes",
            minutes,
            *flags,
            device=compute.device,
            **options,
        )

    minutes = 5
    printed = train(out="whole")
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", printed))
    assert after < 0.9 * before
    assert re.search(r"Step 8/8 .* left, loss [\d.]+, [\d,]+ tokens/s, [\d.]+ MB", printed)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    assert "saved after step 3" in train(status=130)
    at_step(monkeypatch, 5, sys.exit)  # Step 4 is in the log, and in no checkpoint.
    with pytest.raises(SystemExit):
        train()
    minutes = 0
    at_step(monkeypatch, 7, sys.exit)
    with pytest.raises(SystemExit):
        train()
    assert "Resuming after step 6" in train()
    whole, parts = tmp_path / "whole", tmp_path / "out"
    weights = "model.safetensors" if "--full" in flags else "adapter_model.safetensors"
    assert (whole / weights).read_bytes() == (parts / weights).read_bytes()
    assert column(whole) == column(parts)
    assert (parts / "loss.png").stat().st_size > 1000
    assert not [*parts.glob("resume*")]
    assert "already finished" in train()
    (parts / weights).unlink()
    assert "lost its result" in train(status=1)


@pytest.mark.slow
def test_minimize_trains_as_full_does_but_for_the_clipping(finetune, model, compute, tmp_path):
    flags = "--full", "--steps", 4, "--learning-rate", 1e-3
    finetune(model, *flags, device=compute.device, out="plain")
    finetune(model, *flags, "--minimize", device=compute.device)
    for name in ("loss", "grad_norm"):
        own, plain = (column(tmp_path / out, name) for out in ("out", "plain"))
        assert own[0] == pytest.approx(plain[0], 1e-5)
        np.testing.assert_allclose(own, plain, 0.03)


def test_the_loss_is_pefts_whatever_the_micro_batches(finetune, model, tmp_path):
    """With one step to an epoch, step n's loss is that of all the targets after n − 1 steps."""
    flags = "--batch-size", 24, "--held-out", "rows.jsonl"
    needed = re.search(r"needed: (\S+) MB", finetune(model, *flags, "--steps", 3, out="large"))[1]
    printed = finetune(model, *flags, "--steps", 3, "--max-memory", float(needed) / 3000)
    assert re.search(r"micro-batch is [2-8] x", printed)
    np.testing.assert_allclose(column(tmp_path / "out"), column(tmp_path / "large"), 1e-4)
    theirs = peft.PeftModel.from_pretrained(tiny.theirs(model), tmp_path / "out")
    tokenizer, losses = tiny.new_tokenizer(), []
    for row in map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()):
        before = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        ids = tokenizer(before + row["completion"] + "<|im_end|>").input_ids
        each = -tiny.logits(theirs, [ids])[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        losses += each[-len(row["completion"]) - 1 :].tolist()
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["held_out_loss_after"] == pytest.approx(np.mean(losses), 1e-4)
    assert record["held_out_loss_before"] == pytest.approx(column(tmp_path / "out")[0], 1e-5)


def test_other_results_are_never_overwritten(finetune, command, model, tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    copy = shutil.copytree(model, tmp_path / "model")
    at_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    finetune(copy, "--steps", 2, status=143)
    tiny.write_rows(tmp_path / "more.jsonl", 25)
    tiny.save(copy, initializer_range=0.5)
    before = contents()
    for flags, options, message in [
        (["--seed", 1], {}, "with --seed 0 where this has 1"),
        ([], dict(data="more.jsonl"), "the data's digest"),
        ([], {}, "the weights' digest"),
        (["--precision", "float16"], {}, "another --precision"),
        ([], dict(out="model"), "already holds"),
        ([], dict(out="rows.jsonl"), "is a file"),
        ([], dict(data="absent.csv"), "absent.csv"),
        (["--full", "--rank", 2], {}, "--rank is for LoRA"),
        (["--minimize"], {}, "only with --full"),
        (["--full", "--minimize", "--precision", "float16"], {}, "needs --precision float32"),
        (["--max-length", 513], {}, "takes up to 512"),
    ]:
        assert message in finetune(copy, "--steps", 2, *flags, status=1, **options)
    assert "already holds" in command("merge", copy, "out", "--out", "model", status=1)
    with FileLock(tmp_path / "out/.lock"):
        assert "another process" in finetune(copy, "--steps", 2, status=1)
    assert contents() == before
    at_step(monkeypatch, 1, sys.exit)
    with pytest.raises(SystemExit):
        finetune(copy, out="failed")
    (tmp_path / "failed/adapter_config.json").touch()
    assert "already holds adapter_config" in finetune(copy, out="failed", status=1)


def test_it_saves_when_ctrl_c_has_also_broken_its_output(finetune, model, monkeypatch):
    def broken(bar, count=None):
        if count is None:  # That of the steps.
            signal.raise_signal(signal.SIGINT)
            raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr("tqdm.tqdm.update", broken)
        finetune(model, "--steps", 2, status=1)
    assert "Resuming after step 1" in finetune(model, "--steps", 2)


def test_a_card_gets_its_own_defaults(finetune, model, narrowed, description, monkeypatch):
    card = narrowed(**with_matrix_units(description))
    monkeypatch.setattr("vkcompute.lm._machine.compute_for", lambda name: card)
    printed = finetune(model, "--dry-run")
    assert "`vkcompute tune`" in printed
    assert ("in float16" in printed) == bool(description.info.matrix_shapes)
    assert re.search(r"of 9\d\d MB", printed)


def test_a_model_without_a_template_answers_in_the_one_that_it_has_learnt(
    finetune, command, tmp_path
):
    folder = tiny.save(tmp_path / "base", template=None)
    (tmp_path / "a.csv").write_text("instruction,output\n" + "Hi,Yes\n" * 5)
    assert "no chat template" in finetune(folder, "--steps", 60, data="a.csv")
    command("merge", folder, "out", "--out", "merged")
    for arguments in ([folder, "Hi", "--adapter", "out"], ["merged", "Hi"]):
        assert command("generate", *arguments, "--device", "cpu") == "Yes\n"


@pytest.mark.slow
def test_it_needs_no_torch_and_prefers_the_cpu_to_a_software_driver(model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl")
    result = run_python(f"""
        import sys
        sys.modules.update(torch=None, peft=None, accelerate=None)
        from vkcompute._cli.main import main
        out = {str(tmp_path / "out")!r}
        assert not main(["finetune", {str(model)!r}, {str(data)!r}, "--out", out, "--steps", "1"])
        assert not main(["generate", {str(model)!r}, "Hi", "--adapter", out, "--max-tokens", "1"])
        assert not main(["export", out, "--out", out + ".gguf"])
    """)
    assert "PyTorch" not in result.stderr
    if {info.kind for info in vkc.devices()} == {"software"}:
        assert "Device: CPU" in result.stdout
        assert "which is faster" in result.stdout


def test_the_demo_runs(model, command, tmp_path, monkeypatch, capsys):
    flags = "--model", model, "--examples", 4, "--tests", 1
    monkeypatch.setattr(sys, "argv", ["bookings.py", *map(str, flags)])
    monkeypatch.setattr(subprocess, "call", lambda line: main([*map(str, line[3:])]))
    runpy.run_path(ROOT / "examples/bookings.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert re.findall(r"Exactly right (\w+): \d of 1", printed) == ["before", "after"]
    assert (tmp_path / "bookings/model.gguf").read_bytes().startswith(b"GGUF")
