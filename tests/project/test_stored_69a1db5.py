"""What release 69a1db5 saved opens whole. The expected values are that release's own results."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tiny_models as tiny
import torch
from helpers import ROOT, assert_close
from safetensors.numpy import load_file

import vkcompute as vkc
from vkcompute import lm, optim
from vkcompute._cli.main import main

FOLDER = ROOT / "tests/fixtures/69a1db5"
SAVED = pickle.loads((ROOT / "tests/fixtures/objects-69a1db5.pickle").read_bytes())


def wave(shape, phase):
    """The weights began as the wave of phase 0, and step n had that of phase n as its gradient."""
    return np.cos(np.arange(np.prod(shape)) * 1.7 + phase).reshape(shape).astype(np.float32)


@pytest.mark.parametrize("label", SAVED["checkpoints"])
def test_a_checkpoint_gives_the_third_step(compute, label):
    before, after = SAVED["checkpoints"][label]
    weights = compute.array(before)
    optimizer = optim.get(label.partition("-")[0], {"w": weights})
    optimizer.load(FOLDER / f"checkpoints/{label}.safetensors")
    optimizer.step(gradients=[wave(before.shape, 3)])
    assert optimizer.steps_taken == 3
    assert_close(weights.numpy() - before, after - before, 1e-3)


@pytest.mark.parametrize("name", SAVED["torch"])
def test_a_pickled_torch_optimizer_gives_the_third_step(name, monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    pickled, after = SAVED["torch"][name]
    optimizer = pickle.loads(pickled)
    (p,) = optimizer.param_groups[0]["params"]
    p.grad = torch.tensor(wave(after.shape, 3))
    optimizer.step()
    assert_close(p.detach(), after)


def test_a_pickled_thinc_optimizer_gives_the_third_step():
    pickled, before, after = SAVED["thinc"]
    weights, _ = pickle.loads(pickled)((1, "W"), before.copy(), wave((12,), 3))
    assert_close(weights, after)


def test_a_pickled_plateau_remembers_its_one_miss():
    SAVED["plateau"].observe(3.0)
    assert SAVED["plateau"](0) == 0.5


def test_pickled_records_open():
    stats, error = SAVED["records"]
    assert (stats.peak_bytes, type(error), str(error)) == (7, vkc.CheckpointError, "damaged")


@pytest.mark.parametrize("from_file", [False, True])
def test_a_pickled_model_and_its_saved_weights_give_the_same_result(compute, from_file):
    model = pickle.loads(SAVED["model"]).to(compute).eval()
    if from_file:
        for p in model.parameters():
            p.data.write(0)
        model.load(FOLDER / "weights.safetensors")
    assert_close(model(wave((2, 1, 5, 5), 0)), SAVED["model_result"], 1e-4)
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["10.bias"]


def test_an_adapter_gives_the_same_logits(compute):
    model, _ = lm.load(FOLDER / "model", compute, adapter=FOLDER / "adapter")
    assert_close(model.eval()(np.array([[5, 80, 200]])), SAVED["adapter_logits"], 1e-4)


def test_a_stopped_run_ends_as_the_one_that_was_not_stopped(tmp_path, capsys):
    out = shutil.copytree(FOLDER / "stopped", tmp_path / "out")
    identity = json.loads((out / "run.json").read_text())["identity"]
    # A run names its model by the full path, which depends on where this repository is.
    tiny.edit_json(out / "run.json", identity=identity | {"model": str(FOLDER / "model")})
    flags = "--device cpu --learning-rate 0.01 --batch-size 4 --steps 6 --rank 2 --dropout 0.1"
    paths = FOLDER / "model", FOLDER / "rows.jsonl", "--out", out
    assert main(["finetune", *map(str, paths), *flags.split()]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    ours, whole = (load_file(x / "adapter_model.safetensors") for x in (out, FOLDER / "adapter"))
    assert ours.keys() == whole.keys()
    for name in whole:
        assert_close(ours[name], whole[name], 1e-3)
