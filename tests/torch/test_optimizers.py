"""vkcompute.torch under torch's own tools, with torch.optim as the reference."""

import copy
import io
import os
import pickle
import runpy
import socket
import sys
from collections import defaultdict
from unittest import mock

import pytest
import schedulefree
import torch
from helpers import ROOT, assert_close, run, run_python
from references import NAMES, SPECIAL

import vkcompute.torch as ours
from vkcompute.torch import _optimizer, _shards


def network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(70, 64), torch.nn.Tanh(), torch.nn.Linear(64, 70)
    )
    model[2].weight = model[0].weight
    return model


def loss_of(model, step):
    tokens = torch.arange(70)
    return torch.nn.functional.cross_entropy(model(tokens).float(), (tokens + step) % 70)


def train(model, optimizer, steps, after=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        after()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_every_optimizer_is_there_and_steps():
    for name in (*NAMES, *SPECIAL):
        p = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float64))
        optimizer = getattr(ours, name)([p], foreach=True, fused=False)
        assert isinstance(optimizer, torch.optim.Optimizer)
        assert optimizer.step(lambda p=p: p.sum().backward() or 7) == 7
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert (p < 1).all() and len(optimizer.state) == 1


def test_adamw_is_an_adam_as_in_torch():
    assert issubclass(torch.optim.AdamW, torch.optim.Adam) and issubclass(ours.AdamW, ours.Adam)


def test_schedule_free_switches_modes_as_its_authors_class_does(compute):
    def result(cls, **options):
        model = network()
        optimizer = cls(model.parameters(), 0.05, **options)
        for steps in ([0, 1], [2, 3]):
            optimizer.train()
            train(model, optimizer, steps)
            optimizer.eval()
        return train(model, optimizer, ())

    expected = result(schedulefree.AdamWScheduleFree)
    assert_close(result(ours.ScheduleFreeAdamW, device=compute), expected, 1e-3)


def test_state_dict_hooks_and_a_replaced_state_work_as_in_torch():
    def result(module, **options):
        model, calls = network(), []
        optimizer = module.Adam(model.parameters(), 0.1, **options)
        for hook in (
            "state_dict_pre",
            "state_dict_post",
            "load_state_dict_pre",
            "load_state_dict_post",
        ):
            getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))
        train(model, optimizer, [0])
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.state = defaultdict(dict)
        return calls, train(model, optimizer, [1, 2])

    (calls, weights), (their_calls, expected) = result(ours, device="cpu"), result(torch.optim)
    assert calls == their_calls
    assert_close(weights, expected, 1e-3)


def test_a_frozen_integer_parameter_is_carried_along(compute):
    codes = torch.nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)
    p = torch.nn.Parameter(torch.ones(2))
    optimizer = ours.SGD([codes, p], lr=0.5, momentum=0.5, ema_decay=0.5, device=compute)
    (p * codes).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    with optimizer.averaged():
        assert (codes.tolist(), p.tolist()) == ([1, 1], [0.75, 0.75])
    codes.grad = torch.ones_like(codes)
    with pytest.raises(TypeError, match="parameter 0 is int8"):
        optimizer.step()
    assert p.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_one_cycle_a_scaler_hooks_and_a_late_group(compute, name):
    def result(module, **options):
        model, calls = network(), []
        optimizer = getattr(module, name)([model[0].weight], lr=0.1, **options)
        optimizer.add_param_group({"params": model[2].bias, "weight_decay": 0.5})
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=9)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(8):
            optimizer.zero_grad(set_to_none=True)
            scaler.scale(loss_of(model, step) * (torch.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        assert len(calls) == 7
        return train(model, optimizer, ())

    assert_close(result(ours, device=compute), result(torch.optim), 1e-3)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "SGD", "RMSprop", "Adagrad", "Adafactor"])
def test_a_run_goes_to_torch_and_back(name):
    model, twin = network(), network()
    options = dict(lr=0.01) | (dict(momentum=0.5) if name in ("SGD", "RMSprop") else {})
    expected = train(twin, getattr(torch.optim, name)(twin.parameters(), **options), range(6))
    optimizer = getattr(ours, name)(model.named_parameters(), device="cpu", **options)
    for steps, module, more in (([0, 1], torch.optim, {}), ([2, 3], ours, dict(device="cpu"))):
        train(model, optimizer, steps)
        saved, optimizer = optimizer.state_dict(), getattr(module, name)(model.parameters(), **more)
        optimizer.load_state_dict(through_a_file(saved))
    assert_close(train(model, optimizer, [4, 5]), expected, 1e-3)


@pytest.mark.parametrize("how", ["file", "deepcopy", "pickle"])
def test_bfloat16_weights_with_int8_state_resume_exactly(compute, how):
    def start(model):
        return ours.AdamW(
            model.parameters(), 0.01, state_dtype="int8", ema_decay=0.9, device=compute
        )

    model = network().bfloat16()
    optimizer, address = start(model), model[0].weight.data_ptr()
    optimizer.set_mask(model[2].bias, torch.arange(70) % 2)
    train(model, optimizer, range(2))
    if how == "file":
        resumed = start(twin := copy.deepcopy(model))
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        pair = model, optimizer
        twin, resumed = (
            copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))
        )
    assert torch.equal(train(twin, resumed, [2, 3]), train(model, optimizer, [2, 3]))
    assert model[0].weight.data_ptr() == address
    assert resumed.state_dict()["state"][0]["exp_avg.int8"].dtype == torch.int8


def test_autograd_sees_that_the_weights_changed(compute):
    p = torch.nn.Parameter(torch.ones(2))
    p.grad, optimizer = torch.ones(2), ours.SGD([p], lr=1, ema_decay=0.5, device=compute)
    for change in (optimizer.step, lambda: optimizer.averaged().__enter__()):
        loss = (p * p).sum()
        change()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_edits_of_the_state_count_as_in_torch(compute):
    def result(module, **options):
        model = network()
        optimizer, bias = module.Adam(model.parameters(), 0.1, **options), model[2].bias
        assert bias not in optimizer.state
        train(model, optimizer, [0])
        optimizer.state[bias]["exp_avg"].data.mul_(-3)
        optimizer.state[bias]["own"] = 1
        train(model, optimizer, [1])
        assert optimizer.state[bias]["own"] == 1
        optimizer.state[model[0].weight] = {}
        optimizer.param_groups = [dict(optimizer.param_groups[0], lr=torch.tensor(0.2))]
        return train(model, optimizer, [2]), int(optimizer.state[bias]["step"])

    (actual, count), (expected, _) = result(ours, device=compute), result(torch.optim)
    assert count == 3
    assert_close(actual, expected, 1e-3)


def test_the_callers_own_group_and_rate_stay_in_charge():
    p, lr = torch.zeros(1), torch.tensor(1.0)
    p.grad, group = torch.ones(1), {"params": [p]}
    optimizer = ours.SGD([group], lr, device=torch.device("cpu"))
    lr.fill_(2)
    optimizer.step()
    group["lr"] = 4
    optimizer.step()
    assert p.item() == -6


@pytest.mark.filterwarnings("ignore")
def test_checkpoints_cross_between_one_process_and_shards(monkeypatch):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def sharded(params, **settings):
        return ZeroRedundancyOptimizer(params, ours.Adafactor, **settings)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model, twin = network(), network()
    settings = dict(lr=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], lr_scale=0.5, device="cpu")
    expected = train(twin, ours.Adafactor(twin.parameters(), **settings), range(6))
    optimizer = ours.Adafactor(model.parameters(), **settings)
    try:
        for steps, make in (([0, 1], sharded), ([2], sharded), ([3], ours.Adafactor)):
            train(model, optimizer, steps)
            getattr(optimizer, "consolidate_state_dict", lambda: None)()
            saved, optimizer = (
                through_a_file(optimizer.state_dict()),
                make(model.parameters(), **settings),
            )
            optimizer.load_state_dict(saved)
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(train(model, optimizer, [4, 5]), expected)


@pytest.mark.parametrize(("norm", "skips"), [(1e39, 0), (torch.inf, 1)])
def test_a_rank_skips_only_if_another_has_a_gradient_that_is_not_finite(monkeypatch, norm, skips):
    def all_reduce(norms, group):
        norms[1] = norm

    dist = mock.Mock(get_world_size=lambda _: 2, get_rank=lambda _: 0, all_reduce=all_reduce)
    wrapper, p = mock.Mock(), torch.nn.Parameter(torch.ones(1))
    monkeypatch.setattr(_shards, "dist", dist)
    monkeypatch.setattr(_optimizer, "enclosing_shards", lambda: _shards.OtherShards(wrapper))
    p.grad, optimizer = torch.ones(1), ours.SGD([p], lr=1, skip_nonfinite=True, device="cpu")
    optimizer.step()
    assert (optimizer.skipped_steps, p.item()) == (skips, skips)


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(TypeError, match=r"parameter 0.*on meta"):
        ours.Adam([torch.ones(2, device="meta")], device="cpu")
    table = torch.nn.Embedding(3, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match=r"gradient of parameter 'weight'.*sparse"):
        ours.Adam(table.named_parameters(), device="cpu").step()
    with pytest.raises(ValueError, match="differentiable"):
        ours.Adam(table.parameters(), differentiable=True)


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_two_ranks_equal_one_process(gpu, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script, loopback = ROOT / "examples/sharded.py", "lo" if sys.platform == "linux" else None
    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script]
    run(*command, "--save", tmp_path / "weights", GLOO_SOCKET_IFNAME=loopback)
    before = gpu.stats().dispatches
    assert_close(torch.load(tmp_path / "weights"), runpy.run_path(script)["train"](3))
    assert gpu.stats().dispatches > before


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.filterwarnings("ignore")
def test_hugging_faces_trainer_stops_and_resumes(gpu, capsys):
    import transformers

    def tiny_model():
        torch.manual_seed(0)
        sizes = dict(vocab_size=64, n_positions=8, n_embd=64, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    compare, before = runpy.run_path(ROOT / "examples/fine_tune.py")["compare"], gpu.stats()
    with mock.patch.dict(os.environ):
        losses = compare(tiny_model, torch.arange(8).repeat(16, 1), 6, gpu.device)
    assert_close(losses["float32"], losses["torch"], 1e-4)
    assert_close(losses["int8"], losses["torch"], 1e-2)
    assert losses["torch"][-1] < losses["torch"][0] - 0.05
    assert "MB instead of" in capsys.readouterr().out
    assert gpu.stats().dispatches > before.dispatches


def test_a_missing_framework_names_its_extra():
    output = run_python("""
        import importlib, sys
        for name in ("torch", "thinc"):
            sys.modules[name] = None
            try:
                importlib.import_module(f"vkcompute.{name}")
            except ImportError as error:
                print(error)
    """).stdout
    assert "vkcompute[torch]" in output and "vkcompute[thinc]" in output
