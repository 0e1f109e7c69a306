"""Fine-tuning in 16 bits."""

import json
import signal
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import tiny_models as tiny
from helpers import ROOT, counted, slow
from runs import at_step, column
from safetensors.numpy import load_file, save_file

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm._training.settings import Plan, Settings

pytestmark = pytest.mark.any_driver


def scaled(folder, **factors):
    """Multiplies the last block's weights, by their layers' names."""
    weights = load_file(folder / "model.safetensors")
    for layer, factor in factors.items():
        weights[f"model.layers.1.mlp.{layer}.weight"] *= factor
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def held_out(folder):
    record = json.loads((folder / "run.json").read_text())
    return record["held_out_loss_before"], record["held_out_loss_after"]


@pytest.mark.parametrize("compute", ["cpu", slow("vulkan")], indirect=True)
@pytest.mark.parametrize("precision", ["float16", slow("bfloat16")])
def test_16_bits_train_as_float32_does(finetune, model, compute, precision, tmp_path):
    finetune(model, "--steps", 6, out="wide")
    printed = finetune(model, "--steps", 6, "--precision", precision, device=compute.device)
    assert f"in {precision}." in printed
    assert "overflow" not in printed
    assert column(tmp_path / "out") != column(tmp_path / "wide")
    np.testing.assert_allclose(held_out(tmp_path / "out"), held_out(tmp_path / "wide"), 0.01)


@pytest.mark.parametrize("compute", ["cpu", slow("vulkan")], indirect=True)
@pytest.mark.parametrize(
    "factors",
    [dict(gate_proj=300, up_proj=300), dict(up_proj=1e6)],
    ids=["activations", "weights"],
)
def test_a_model_that_overflows_float16_goes_on_in_bfloat16(finetune, compute, factors, tmp_path):
    folder = scaled(tiny.save(tmp_path / "model"), **factors)
    finetune(folder, "--steps", 4, out="wide")
    printed = finetune(folder, "--steps", 4, "--precision", "float16", device=compute.device)
    assert printed.count("goes on in bfloat16") == 1
    np.testing.assert_allclose(held_out(tmp_path / "out"), held_out(tmp_path / "wide"), 0.03)


def test_an_overflow_in_a_step_loses_no_step_and_resumes_exactly(finetune, tmp_path, monkeypatch):
    """With one row, none is held out, and so a step is the first to meet the large values."""
    folder = scaled(tiny.save(tmp_path / "model"), gate_proj=300, up_proj=300)
    tiny.write_rows(tmp_path / "rows.jsonl", 1)
    train = partial(finetune, folder, "--steps", 4)
    train(out="wide")
    assert "goes on in bfloat16" in train("--precision", "float16", out="whole")
    for name, tolerance in (("loss", 0.03), ("learning_rate", 0)):
        np.testing.assert_allclose(
            *(column(tmp_path / x, name) for x in ("whole", "wide")), tolerance
        )
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    train("--precision", "float16", status=130)
    assert "tokens, in bfloat16." in (printed := train())
    assert "goes on in" not in printed
    assert column(tmp_path / "out") == column(tmp_path / "whole")


def test_gradients_that_overflow_only_lower_the_loss_scale(finetune, model, tmp_path, monkeypatch):
    finetune(model, "--steps", 3, out="wide")
    real = vkc.optim.schedules.LossScale
    monkeypatch.setattr(vkc.optim.schedules, "LossScale", lambda _, **more: real(2.0**26, **more))
    assert "bfloat16" not in finetune(model, "--steps", 3, "--precision", "float16")
    np.testing.assert_allclose(column(tmp_path / "out"), column(tmp_path / "wide"), 0.01)


@pytest.mark.slow
def test_autocast_takes_no_more_dispatches_and_far_less_memory(gpu, tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=176, num_hidden_layers=6)
    model, _ = lm.load(tiny.save(tmp_path, **sizes), gpu)
    lm.add_lora(model, rank=4).train()
    tokens, counts = tiny.tokens(4, 32), []

    def step(enabled, tokens):
        with vkc.autocast(enabled=enabled):
            model.loss(tokens, tokens).backward()

    for enabled in (False, True):
        for parameter in model.parameters():
            parameter.grad = gpu.zeros(parameter.shape) if parameter.requires_grad else None
        captured = gpu.capture(partial(step, enabled))
        counts.append(counted(gpu, partial(captured, tokens)))
    assert counts[1].dispatches <= counts[0].dispatches
    assert counts[1].bytes_allocated <= 0.65 * counts[0].bytes_allocated


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("plan")


@pytest.mark.parametrize("card", ["rx7600", *map(slow, ["rx7600-windows", "rtx3060", "b580"])])
def test_the_counts_of_a_step_of_llama_3_8b(plan, card):
    given = Settings(quantize="nf4"), Plan(2048, True), (1, 2048), "float16"
    table = plan.count(plan.model_outline("llama3-8b"), plan.card(card), *given)
    total = sum(table.values(), plan.Counter())
    assert total["on_units"] >= 0.99 * total["useful"]
    # The frozen products alone: three passes, less the last product of each second run.
    assert 76e12 < total["useful"] <= total["run"]
    # On Intel, the gradients of keys and of values take a pass each.
    assert total["run"] < (89.1e12 if card == "b580" else 88.6e12)
    assert total["commands"] <= 3000
    assert total["barriers"] <= 2000
    assert total["bytes"] - sum(table[kind]["bytes"] for kind in plan.LARGE_PRODUCTS) <= 80e9


def test_the_plan_of_a_folders_model_is_printed(plan, model, capsys):
    plan.main(["--model", str(model), "--card", "m2", "--length", "40", "--full"])
    printed = capsys.readouterr().out
    assert "in float32" in printed
    assert "products of the blocks" in printed
    assert "Memory: " in printed
