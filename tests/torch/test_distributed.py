"""Several ranks on loopback. One launch makes all the checks, since starting torch is slow."""

import csv
import json
import re
import signal
import socket
import sys
from unittest import mock

import numpy as np
import pytest
import tiny_models as tiny
import torch
from helpers import ROOT, assert_close, counted, normal, run
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute._array.array import tensor_of
from vkcompute._cli.main import main
from vkcompute._engine.devices import choose
from vkcompute.lm._training.trainer import Trainer
from vkcompute.torch import DataParallel, _buckets

pytestmark = pytest.mark.any_driver


def torchrun(*arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = "lo" if sys.platform == "linux" else "lo0"
    command = sys.executable, "-m", "torch.distributed.run", *launch, *arguments
    return run(*command, GLOO_SOCKET_IFNAME=loopback, **options)


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Gives the arguments. An epoch has 7 examples, so its last batch has only one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    model = tiny.save(tmp_path / "model", num_hidden_layers=1)
    data = tiny.write_rows(tmp_path / "a.jsonl", 8)
    flags = "--steps", 4, "--batch-size", 3, "--learning-rate", 0.01, "--device", "cpu"
    return lambda out, *more: [*map(str, ["finetune", model, data, *flags, "--out", out, *more])]


def assert_same_run(folder, expected):
    def read(folder):
        with (folder / "metrics.csv").open() as file:
            rows = [*csv.DictReader(file)]
        record = json.loads((folder / "run.json").read_text())
        return [
            *([float(row[name]) for row in rows] for name in ("step", "loss", "grad_norm")),
            [record["held_out_loss_before"], record["held_out_loss_after"]],
            np.concatenate(
                [x.ravel() for x in load_file(folder / "adapter_model.safetensors").values()]
            ),
        ]

    for own, theirs, tolerance in zip(
        read(folder), read(expected), [1e-4] * 4 + [2e-3], strict=True
    ):
        assert_close(own, theirs, tolerance)


def stop_after_one_step(arguments, folder):
    def step(self, number, examples, real=Trainer.step):
        signal.raise_signal(signal.SIGTERM)
        return real(self, number, examples)

    with mock.patch.object(Trainer, "step", step):
        assert main(arguments) == 143
    record = json.loads((folder / "run.json").read_text())
    del record["ranks"]  # as it was released
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.slow
def test_two_ranks_train_as_one_and_stop_fail_and_resume_together(
    gpu, finetune, tmp_path, monkeypatch
):
    def both(out, *flags, second=(), fate=()):
        """Rank 1 has no use for the folder, as if it were on another machine."""
        return [finetune(out, *flags)], [finetune("absent", *flags, *second), *fate]

    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    stop_after_one_step(finetune("resumed"), tmp_path / "resumed")
    full = "--full", "--precision", "float16", "--learning-rate", 1e-3
    other_model = both("other")
    other_model[1][0][1] = str(tiny.save(tmp_path / "narrow", dtype="float16", num_hidden_layers=1))
    pairs = [dict(prompt=f"Say {i}", chosen="yes" * (1 + i % 2), rejected="no") for i in range(8)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))

    def on_pairs(arguments):
        return [*arguments[:2], "pairs.jsonl", *arguments[3:]]

    commands = {
        "pairs": [[on_pairs(*x)] for x in both("pairs")],
        "resumed": both("resumed", "--device", gpu.device),
        "stopped": both("stopped", fate=("stopped", 2)),
        "whole": both("whole", *full),
        "first part": both("parts", *full, fate=("stopped", 2)),
        "second part": both("parts", *full),
        "finished": both("parts", *full),
        "other seed": both("other", second=("--seed", 1)),
        "other model": other_model,
        "minimize": both("other", "--full", "--minimize"),
        "killed": both("killed", "--checkpoint-minutes", 0, fate=("killed", 4)),
    }
    script = ROOT / "tests/support/rank_checks.py"
    result = torchrun(script, json.dumps(commands), cwd=tmp_path, check=False)
    assert len([*tmp_path.glob("*.log")]) == 2 * len(commands), result.stderr
    logs = {name: [(tmp_path / f"{name}-{i}.log").read_text() for i in (0, 1)] for name in commands}
    assert "Validation" not in str(logs)
    for name, status, message in [
        ("resumed", 0, "3 examples over 2 ranks.*number of ranks has changed.*after step 1"),
        ("resumed", 0, re.escape(f"{gpu.name}, {gpu.name}")),
        ("stopped", 130, "saved after step 2"),
        ("second part", 0, "Resuming after step 2"),
        ("finished", 0, "already finished"),
    ]:
        assert re.search(rf"{message}.*Status: {status}\n", logs[name][0], re.S)
        assert logs[name][1] == f"Status: {status}\n"
    for name, message in [
        ("other seed", "rank 1 has --seed 1 where rank 0 has 0"),
        ("other model", "rank 1 has the weights' digest"),
        ("minimize", "use one process"),
    ]:
        assert all(message in log and log.endswith("Status: 1\n") for log in logs[name])
    assert re.search(r"vkcompute: rank 0 has lost contact.*Status: 1\n", logs["killed"][0], re.S)
    assert json.loads((tmp_path / "killed/run.json").read_text())["step"] == 3
    assert not (tmp_path / "absent").exists()
    whole, parts = (tmp_path / name / "model.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    for out in ("one", "resumed", "stopped", "killed"):
        assert main(finetune(out)) == 0
        assert_same_run(tmp_path / out, tmp_path / "one")
    assert main(on_pairs(finetune("pairs of one"))) == 0
    assert_same_run(tmp_path / "pairs", tmp_path / "pairs of one")

    of_two = load_file("model.safetensors")  # by the example in the docs
    nn.manual_seed(0)
    exec(re.search(r"```python(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)[1], {})
    for name, of_one in load_file("model.safetensors").items():
        assert_close(of_two[name], of_one, 1e-3)


@pytest.mark.slow
def test_torchrun_starts_the_command_with_no_further_flag(finetune, tmp_path):
    assert "over 2 ranks" in torchrun("-m", "vkcompute", *finetune("two"), cwd=tmp_path).stdout
    assert main(finetune("one")) == 0
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_several_ranks_without_torch_are_told_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "vkcompute.torch")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["finetune", "model", "data.jsonl", "--out", "out"]) == 1
    assert "vkcompute[torch]" in capsys.readouterr().err


def test_ranks_that_name_no_device_take_the_best_in_turn(monkeypatch):
    kinds = ["integrated", "discrete", "discrete", "software", "discrete"]
    present = [vkc.DeviceInfo(i, "GPU", kind, 0, "", "abbcd"[i]) for i, kind in enumerate(kinds)]
    names = "auto", "vulkan", "gpu", "vulkan:0"
    for rank, index in [("0", 1), ("1", 4), ("2", 1), ("-1", 1), ("", 1)]:
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert [choose(name, present).index for name in names] == [index, index, 1, 0]


def test_one_rank_moves_nothing_and_refuses_what_several_would(compute):
    model = nn.Linear(2, 1).to(compute)
    parallel, opt = DataParallel(model), optim.SGD(model.parameters())
    assert (parallel.rank, parallel.world_size) == (0, 1)
    assert not torch.distributed.is_initialized()
    opt.minimize(model(np.ones((1, 2))).sum())
    with pytest.raises(vkc.Error, match="no parameter has a gradient"):
        parallel.average_gradients()
    model(np.ones((1, 2))).sum().backward()
    assert counted(compute, parallel.average_gradients).bytes_downloaded == 0
    assert model.weight.grad.tolist() == [[1, 1]]
    for call in (parallel.average_gradients, lambda: DataParallel(model)):
        with pytest.raises(vkc.Error, match="a replay cannot"):
            compute.capture(call)()
    model.bias.grad = compute.zeros(2)
    with pytest.raises(ValueError, match=r"bias has shape \(1,\), and its gradient \(2,\)"):
        parallel.average_gradients()
    model.added = nn.Parameter(normal(2))
    with pytest.raises(vkc.Error, match="make a new DataParallel"):
        parallel.average_gradients()
    with pytest.raises(ValueError, match=r"added is on NumPy; call model\.to"):
        DataParallel(model)
    with pytest.raises(TypeError, match="convert"):
        DataParallel(torch.nn.Linear(2, 1))


TENSORS = st.tuples(
    st.lists(st.integers(0, 9), max_size=3).map(tuple),
    st.sampled_from(["float32", "float16", "int64", "uint8", "bool"]),
    st.booleans(),
)


@pytest.mark.with_card
@settings(max_examples=12)
@given(st.lists(TENSORS, max_size=4), st.sampled_from([1, 8]), st.sampled_from([24, 52, 2**14]))
@example([((3, 5), "float16", True), ((1,), "float16", False)], 8, 2**14)
def test_buckets_carry_every_element_and_stay_small(compute, forms, repeats, limit):
    forms = forms * repeats

    def make(seed):
        rng = np.random.default_rng(seed)
        return [np.asarray(rng.integers(3, size=shape)).astype(dtype) for shape, dtype, _ in forms]

    given = make(0)
    sources = [compute.array(x) for x in given]
    targets = [
        compute.array(x.T.copy()).T if is_transposed else compute.array(x)
        for x, (*_, is_transposed) in zip(make(1), forms, strict=True)
    ]
    with mock.patch.object(_buckets, "BUCKET_BYTES", limit):
        ends = [_buckets.buckets(map(tensor_of, arrays)) for arrays in (sources, targets)]
    for source, target in zip(*ends, strict=True):
        target.write(values := source.read())
        assert 0 < values.nbytes <= limit
    assert [x.tolist() for x in targets] == [x.tolist() for x in given]
