"""Several ranks on loopback. Each launch makes many checks, since starting torch is slow."""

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
from helpers import ROOT, assert_close, counted, normal, run, run_python
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute._array.array import tensor_of
from vkcompute._cli.main import main
from vkcompute._engine.devices import choose
from vkcompute.lm._training import Trainer
from vkcompute.torch import DataParallel, _buckets

pytestmark = pytest.mark.any_driver
CHECKS = """the_example_in_the_docs captured_steps_equal_torch_on_the_whole_batch
    narrow_weights_stay_the_same_to_the_bit sparse_gradients_stay_sparse_unless_one_is_dense
    buffers_are_rank_0s_and_travel_only_after_a_change dropout_differs_and_new_weights_do_not
    a_bucket_takes_one_transfer_each_way gradients_of_any_form_and_size_are_averaged
    models_that_differ_are_refused_by_all_and_left_alone
    a_copy_on_the_cpu_trains_beside_one_on_vulkan a_dead_rank_is_an_error""".split()  # noqa: SIM905


def torchrun(*arguments, ranks=2, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = "lo" if sys.platform == "linux" else "lo0"
    command = sys.executable, "-m", "torch.distributed.run", *launch, *arguments
    return run(*command, GLOO_SOCKET_IFNAME=loopback, VKCOMPUTE_NUMBA=0, **options)


@pytest.mark.slow
def test_data_parallel_on_two_ranks(gpu, tmp_path, monkeypatch):
    script, options = ROOT / "tests/rank_checks.py", dict(VKCOMPUTE_DEVICE=gpu.device)
    result = torchrun(script, *CHECKS, cwd=tmp_path, check=False, **options)
    for rank, passed in enumerate([CHECKS, CHECKS[:-1]]):
        assert re.findall(rf"(\w+) passed on rank {rank}", result.stdout) == passed, result.stderr
    of_two = load_file(tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    nn.manual_seed(0)
    exec(re.search(r"```python(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)[1], {})
    for name, of_one in load_file("model.safetensors").items():
        assert_close(of_two[name], of_one, 1e-3)


@pytest.fixture
def finetune(tmp_path, tmp_path_factory, monkeypatch):
    """Gives the arguments. An epoch has 13 examples, so its last batch has only one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    model, data = tiny.shared(tmp_path_factory, "llama"), tiny.write_rows(tmp_path / "a.jsonl", 14)
    flags = "--steps", 6, "--batch-size", 3, "--learning-rate", 0.01, "--device", "cpu"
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


@pytest.mark.slow
def test_finetune_under_torchrun_goes_on_from_one_process(finetune, gpu, tmp_path):
    def step(self, number, examples, real=Trainer.step):
        signal.raise_signal(signal.SIGTERM)
        return real(self, number, examples)

    assert main(finetune("one")) == 0
    with mock.patch.object(Trainer, "step", step):
        assert main(finetune("out")) == 143
    record = json.loads((tmp_path / "out/run.json").read_text())
    del record["ranks"]  # as it was released
    (tmp_path / "out/run.json").write_text(json.dumps(record))
    result = torchrun("-m", "vkcompute", *finetune("out", "--device", gpu.device), cwd=tmp_path)
    lines = "3 examples over 2 ranks", f"{gpu.name}, {gpu.name}", "Resuming after step 1"
    for line in (*lines, "number of ranks has changed", "The result is in"):
        assert result.stdout.count(line) == 1, result.stdout
    assert_same_run(tmp_path / "out", tmp_path / "one")


@pytest.mark.slow
def test_finetuning_ranks_stop_fail_and_resume_together(finetune, tmp_path, tmp_path_factory):
    def both(out, *flags, second=(), fate=()):
        """Rank 1 has no use for the folder, as if it were on another machine."""
        return [finetune(out, *flags)], [finetune("absent", *flags, *second), *fate]

    full = "--full", "--precision", "float16", "--learning-rate", 1e-3
    other_model = both("other")
    other_model[1][0][1] = str(tiny.save(tmp_path / "model", num_hidden_layers=1))
    commands = {
        "stopped": both("stopped", fate=("stopped", 2)),
        "whole": both("whole", *full),
        "first part": both("parts", *full, fate=("stopped", 3)),
        "second part": both("parts", *full),
        "finished": both("parts", *full),
        "other seed": both("other", second=("--seed", 1)),
        "other model": other_model,
        "minimize": both("other", "--full", "--minimize"),
        "killed": both("killed", "--checkpoint-minutes", 0, fate=("killed", 5)),
    }
    script = ROOT / "tests/rank_commands.py"
    result = torchrun(script, json.dumps([*commands.values()]), cwd=tmp_path, check=False)
    assert len([*tmp_path.glob("*.log")]) == 2 * len(commands), result.stderr
    logs = {
        name: [(tmp_path / f"{index}-{rank}.log").read_text() for rank in (0, 1)]
        for index, name in enumerate(commands)
    }
    for name, status, message in [
        ("stopped", 130, "saved after step 2"),
        ("second part", 0, "Resuming after step 3"),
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
    assert not (tmp_path / "absent").exists()
    whole, parts = (tmp_path / name / "model.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    assert json.loads((tmp_path / "killed/run.json").read_text())["step"] == 4
    for out in ("one", "stopped", "killed"):
        assert main(finetune(out)) == 0
        assert_same_run(tmp_path / out, tmp_path / "one")


def test_several_ranks_without_torch_are_told_what_to_install():
    code = """
        import sys
        sys.modules["torch"] = None
        from vkcompute._cli.main import main
        main(["finetune", "model", "data.jsonl", "--out", "out"])
    """
    assert "vkcompute[torch]" in run_python(code, RANK=0, WORLD_SIZE=2).stderr


def test_ranks_that_name_no_device_take_the_best_in_turn(monkeypatch):
    kinds = ["integrated", "discrete", "discrete", "software", "discrete"]
    present = [vkc.DeviceInfo(i, "GPU", kind, 0, "", "abbcd"[i]) for i, kind in enumerate(kinds)]
    names = "auto", "vulkan", "gpu", "vulkan:0"
    for rank, index in [("0", 1), ("1", 4), ("2", 1), ("-1", 1), ("", 1)]:
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert [choose(name, present).index for name in names] == [index, index, 1, 0]


def test_one_rank_moves_nothing_and_refuses_what_several_would(maths):
    model = nn.Linear(2, 1).to(maths)
    parallel, opt = DataParallel(model), optim.SGD(model.parameters())
    assert (parallel.rank, parallel.world_size) == (0, 1)
    assert not torch.distributed.is_initialized()
    opt.minimize(model(np.ones((1, 2))).sum())
    with pytest.raises(vkc.Error, match="no parameter has a gradient"):
        parallel.average_gradients()
    model(np.ones((1, 2))).sum().backward()
    assert counted(maths, parallel.average_gradients).bytes_downloaded == 0
    assert model.weight.grad.tolist() == [[1, 1]]
    for call in (parallel.average_gradients, lambda: DataParallel(model)):
        with pytest.raises(vkc.Error, match="a replay cannot"):
            maths.capture(call)()
    model.bias.grad = maths.zeros(2)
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


@given(st.lists(TENSORS, max_size=4), st.sampled_from([1, 8]), st.sampled_from([24, 52, 2**14]))
@example([((3, 5), "float16", True), ((1,), "float16", False)], 8, 2**14)
def test_buckets_carry_every_element_and_stay_small(anywhere, forms, repeats, limit):
    forms = forms * repeats

    def make(seed):
        rng = np.random.default_rng(seed)
        return [np.asarray(rng.integers(3, size=shape)).astype(dtype) for shape, dtype, _ in forms]

    given = make(0)
    sources = [anywhere.array(x) for x in given]
    targets = [
        anywhere.array(x.T.copy()).T if is_transposed else anywhere.array(x)
        for x, (*_, is_transposed) in zip(make(1), forms, strict=True)
    ]
    with mock.patch.object(_buckets, "BUCKET_BYTES", limit):
        ends = [_buckets.buckets(map(tensor_of, arrays)) for arrays in (sources, targets)]
    for source, target in zip(*ends, strict=True):
        target.write(values := source.read())
        assert 0 < values.nbytes <= limit
    assert [x.tolist() for x in targets] == [x.tolist() for x in given]
