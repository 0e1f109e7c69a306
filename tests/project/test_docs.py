"""The examples in the README, the docs and examples/ run as written."""

import importlib
import io
import re
import runpy
import shlex
import signal
import sys

import numpy as np
import pytest
import tiny_models
from helpers import NO_DRIVER, ROOT, run, slow_except

from vkcompute import optim
from vkcompute._cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def put_a_tiny_model_under_the_hubs_name(folder):
    tiny_models.save(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    "page", slow_except(filter(examples, PAGES), ROOT / "README.md"), ids=lambda p: p.name
)
def test_a_pages_examples_run_in_order(gpu, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    if "SmolLM2" in "".join(examples(page)):
        put_a_tiny_model_under_the_hubs_name(tmp_path)
    namespace, before = {}, gpu.stats().dispatches
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert gpu.stats().dispatches > before


def commands(page):
    pattern = r"^vkcompute ((?:finetune|generate|chat|eval|merge|export) .*)"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda p: p.name)
def test_a_pages_commands_for_language_models_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_DEVICE", "cpu")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    put_a_tiny_model_under_the_hubs_name(tmp_path)
    tiny_models.write_rows(tmp_path / "data.jsonl")
    blocks = dict(
        re.findall(r"```(csv|yaml)\n(.*?)```", "".join(x.read_text("utf-8") for x in PAGES), re.S)
    )
    (tmp_path / "faq.csv").write_text(blocks["csv"])
    (tmp_path / "settings.yaml").write_text(blocks["yaml"])
    for command in commands(page):
        assert main(shlex.split(command)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        headings = re.findall("^#+ (.*)", (page.parent / (target or page)).read_text("utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def digits(script, least, *arguments, **environment):
    result = run(sys.executable, f"examples/{script}.py", *arguments, **environment)
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= least
    assert "Time per step" in result.stdout
    return result


@pytest.mark.slow
@pytest.mark.any_driver
def test_the_demo_learns_on_vulkan_and_moves_only_batches_and_losses(gpu):
    output = digits("digits", 97, VKCOMPUTE_DEVICE=gpu.device).stdout
    steps, submits, up, down = map(int, re.findall(r"\d+", output.splitlines()[-1]))
    assert f"({gpu.device})" in output
    assert (steps, down) == (460, 4 * steps)
    assert steps <= submits <= 2 * steps  # A card's memory is read through a copy.
    assert up == 20 * 1437 * (64 + 1) * 4 + 4 * steps  # with dropout's keys


@pytest.mark.slow
def test_the_demo_learns_without_a_driver_and_says_how_to_get_one():
    result = digits("digits", 97, **NO_DRIVER)
    assert "Device: CPU" in result.stdout
    assert "install" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "dispatches"), [([], 440), (["--direct"], 4 * 440)])
def test_both_core_calls_learn_the_digits_on_vulkan(gpu, flags, dispatches):
    output = digits("numpy_gradients", 95, *flags, VKCOMPUTE_DEVICE=gpu.device).stdout
    assert f"({gpu.device}), {dispatches} dispatches" in output


@pytest.mark.slow
@pytest.mark.any_driver
def test_the_language_model_resumes_exactly(gpu, tmp_path):
    example = runpy.run_path(ROOT / "examples/characters.py")
    text, handler, before = "to be or not to be " * 9, signal.getsignal(signal.SIGINT), gpu.stats()
    for folder, stop_at in [("whole", 8), ("parts", 3), ("parts", 8)]:
        example["train"](text, tmp_path / folder, gpu.device, 8, stop_at)
    signal.signal(signal.SIGINT, handler)
    whole, parts = (np.load(tmp_path / f / "step-0000008/losses.npy") for f in ("whole", "parts"))
    assert whole.tolist() == parts.tolist()
    assert whole[-1] < 0.7 * whole[0]
    assert (tmp_path / "parts/loss.png").stat().st_size > 1000
    assert gpu.stats().dispatches > before.dispatches


@pytest.mark.any_driver
def test_autograds_gradients_fit_the_wave(gpu, monkeypatch, capsys):
    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    before = gpu.stats().dispatches
    runpy.run_path(ROOT / "examples/autograd_gradients.py")
    assert capsys.readouterr().out == "height 2.00, damping 0.50, frequency 3.00\n"
    assert gpu.stats().dispatches > before


@pytest.mark.slow
@pytest.mark.any_driver
def test_a_pretrained_model_learns_and_goes_back_to_torch(gpu, tmp_path, capsys):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    example = runpy.run_path(ROOT / "examples/pretrained.py")
    model, data, _ = example["images"](tmp_path)
    rows = data["labels"] < 2
    data = dict(pixel_values=data["pixel_values"][rows, :, ::4, ::4], labels=data["labels"][rows])
    ours, theirs = example["fine_tune"](model, data, 0.02, gpu.device)
    assert ours == theirs > 0.9
    assert gpu.name in capsys.readouterr().out
    assert len([*example["docstrings"]("logging")]) > 100


def test_the_reference_has_every_public_name():
    sections = re.findall(
        r"^## `(.+)`\n((?:\n|\|.*)+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M
    )
    assert len(sections) == 9
    for module, table in sections:
        listed = {*re.findall(r"`(\w+)", table), *(optim.__all__ if "torch" in module else ())}
        assert set(importlib.import_module(module).__all__) <= listed, module
