"""Checkpoints, state dicts, configs, copies and moves between devices."""

import copy
import json
import os
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import (
    EVERYTHING,
    ROOT,
    assert_close,
    f32,
    joined,
    normal,
    parameter,
    slow_except,
    snapshot,
)
from references import NAMES, TABLE, richest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from vkcompute import CheckpointError, Compute, Parameter, optim
from vkcompute.optim import schedules

SHAPES = {"scalar": (), "empty": (0, 3), "matrix": (7, 43), "rare": (5,)}


def trainer(name, compute, place=np.copy, fresh=False):
    """`fresh` leaves out everything that loading should bring."""
    params = {key: Parameter(place(normal(shape))) for key, shape in SHAPES.items()}
    if fresh:
        return optim.get(name, params, device=compute)
    settings = richest(name) | EVERYTHING | {"lr": schedules.cosine(0.01, 12)}
    optimizer = optim.get(name, params, device=compute, **settings)
    optimizer.set_mask("matrix", normal((7, 43), 5) > 0)
    return optimizer


def train(optimizer, steps):
    for step in steps:
        gradients = {key: normal(shape, step) for key, shape in SHAPES.items()}
        gradients["scalar"][...] = np.nan if step == 2 else 1
        optimizer.step(gradients=gradients | ({"rare": None} if step % 3 else {}))


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def hand_over_weights(source, target, place=np.copy):
    for old, new in zip(params_of(source), params_of(target), strict=True):
        new.data = place(np.asarray(old.data))


@pytest.fixture(params=["file", "state dict"])
def transfer(request, tmp_path):
    def through_a_file(source, target):
        source.save(tmp_path / "state.safetensors")
        target.load(tmp_path / "state.safetensors")

    if request.param == "file":
        return through_a_file
    return lambda source, target: target.load_state_dict(source.state_dict())


@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("name", slow_except(NAMES, "Adam", "SGD"))
def test_resuming_is_exact(compute, place, transfer, name):
    whole, first = trainer(name, compute, place), trainer(name, compute, place)
    second = trainer(name, compute, place, fresh=True)
    train(whole, range(10))
    train(first, range(5))
    transfer(first, second)
    hand_over_weights(first, second, place)
    train(second, range(5, 10))
    assert snapshot(second) == snapshot(whole)
    assert (second.steps_taken, second.skipped_steps) == (9, 1)


@pytest.mark.with_numba
def test_an_optimizer_can_go_back_to_its_own_past(compute, transfer):
    optimizer, past = trainer("SGD", compute), trainer("SGD", compute)
    train(optimizer, range(4))
    expected = snapshot(optimizer)
    transfer(past, optimizer)
    hand_over_weights(past, optimizer)
    assert not optimizer.state
    train(optimizer, range(4))
    assert snapshot(optimizer) == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("by", ["file", "to", "to with device arrays"])
def test_a_run_moves_between_vulkan_and_the_cpu(gpu, tmp_path, name, by):
    whole = trainer(name, "cpu")
    moving = trainer(name, gpu, gpu.array if "device" in by else np.copy)
    train(whole, range(9))
    for steps, device in [(range(3), Compute("cpu")), (range(3, 6), gpu)]:
        train(moving, steps)
        if by == "file":
            moving.save(tmp_path / "moving")
            left, moving = moving, trainer(name, device, fresh=True)
            moving.load(tmp_path / "moving")
            hand_over_weights(left, moving)
        else:
            assert moving.to(device.device) is moving
        assert moving.compute.backend == device.backend
    before = gpu.stats().dispatches
    train(moving, range(6, 9))
    assert gpu.stats().dispatches > before
    assert_close(*(joined(p.data for p in params_of(o)) for o in (moving, whole)))


def test_a_refused_move_changes_nothing(gpu):
    optimizer = optim.Adam([parameter(np.ones(2), np.ones(2))])
    optimizer.step()
    with pytest.raises(TypeError, match="float64"):
        optimizer.to(gpu)
    optimizer.to("auto").step()
    assert (optimizer.compute.backend, optimizer.steps_taken) == ("cpu", 2)


@pytest.mark.with_numba
def test_a_deep_copy_goes_its_own_way(compute, place):
    optimizer = trainer("Adam", compute, place)
    train(optimizer, range(4))
    twin = copy.deepcopy(optimizer)
    train(optimizer, range(4, 8))
    assert snapshot(twin) != snapshot(optimizer)
    train(twin, range(4, 8))
    assert snapshot(twin) == snapshot(optimizer)


@pytest.mark.with_numba
@pytest.mark.parametrize("name", [name for name in NAMES if name != "Momentum"])
def test_a_run_moves_to_torch_and_back(compute, name):
    def make_torch(weights):
        w = torch.tensor(weights)
        return w, TABLE[name][0]([w], **richest(name))

    def run_torch(w, optimizer, steps):
        for step in steps:
            w.grad = torch.tensor(normal(50, step))
            optimizer.step()

    expected, whole = make_torch(normal(50))
    run_torch(expected, whole, range(1, 13))
    w, first = make_torch(normal(50))
    run_torch(w, first, range(1, 5))
    p = w.numpy().copy()
    ours = optim.get(name, [p], device=compute)
    ours.load_state_dict(first.state_dict())
    for step in range(5, 9):
        ours.step(gradients=[normal(50, step)])
    state = ours.state_dict()
    state["state"] = {
        i: {k: torch.as_tensor(v) for k, v in s.items()} for i, s in state["state"].items()
    }
    w, last = make_torch(p)
    last.load_state_dict(state)
    run_torch(w, last, range(9, 13))
    assert_close(w, expected)


def test_torch_sees_and_gives_the_rate_as_scaled():
    ours = optim.SGD([f32([0])], lr=1, lr_scale=0.25, device="cpu")
    theirs = torch.optim.SGD([torch.zeros(1)])
    theirs.load_state_dict(ours.state_dict())
    assert theirs.param_groups[0]["lr"] == 0.25
    theirs = torch.optim.SGD([{"params": [torch.zeros(1)], "lr_scale": 0.5, "lr_decay": 9}], lr=2)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.settings()["lr"], ours.param_groups[0]["lr_decay"]) == (2, 9)


def test_torchs_dict_keeps_our_schedule_and_an_edited_number_replaces_it():
    ours = optim.AdamW([f32([0])], lr=schedules.constant(0.5), device="cpu")
    ours.load_state_dict(torch.optim.Adam([torch.zeros(1)]).state_dict())
    assert (ours.settings()["lr"], ours.settings()["decoupled_weight_decay"]) == (0.5, True)
    state = ours.state_dict()
    state["param_groups"][0]["lr"] = 0.125
    ours.load_state_dict(state)
    assert ours.param_groups[0]["lr"] == 0.125


def test_a_group_added_after_loading_has_the_saved_defaults(transfer):
    target = stepped("SGD", {"a": 1})
    transfer(stepped("SGD", {"a": 1}, lr=0.5, skip_nonfinite=True), target)
    target.add_param_group({"params": f32([0])})
    assert target.settings(1) == target.settings(0)


@pytest.mark.parametrize("used_at_first", [False, True])
def test_saving_starts_no_iterator(transfer, used_at_first):
    def make():
        group = {"params": f32([0])} | ({} if used_at_first else {"lr": 0.5})
        return optim.SGD([group], lr=iter([1, 2, 3, 4, 5]), device="cpu")

    source, target = make(), make()
    transfer(source, target)
    for optimizer in (source, target):
        optimizer.param_groups[0]["lr"] = 0.5
        for _ in range(3):
            optimizer.step(gradients=[f32([1])])
        optimizer.add_param_group({"params": f32([0])})
        assert optimizer.settings(1)["lr"] == 1


@pytest.mark.with_numba
def test_a_loss_scale_pickled_right_after_an_overflow_knows_of_it(compute):
    scale = schedules.LossScale(8)
    optimizer = optim.SGD([f32([0])], grad_scale=scale, skip_nonfinite=True, device=compute)
    optimizer.step(gradients=[f32([np.inf])])
    assert pickle.loads(pickle.dumps(scale)).value == 4


def test_a_long_list_is_saved_once_and_outside_the_header(tmp_path):
    def make(lr):
        return optim.SGD([{"params": f32([0])} for _ in range(5)], lr=lr, device="cpu")

    rates, target = np.linspace(1, 0, 50_000).tolist(), make(1)
    make(rates).save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 9 * len(rates)
    target.load(tmp_path / "state")
    assert target.param_groups[4]["lr"] == rates


def test_a_config_finds_its_groups_by_name():
    def groups(order):
        return [{"params": {key: f32([0])}} for key in order]

    source = optim.SGD(groups("ab"), lr=1, device="cpu")
    source.param_groups[1]["lr"] = 2
    rebuilt = optim.from_config(source.get_config(), groups("ba"), device="cpu")
    assert [group["lr"] for group in rebuilt.param_groups] == [2, 1]


@pytest.mark.with_numba
def test_a_state_dict_is_a_snapshot_in_torchs_layout(compute):
    optimizer = optim.Adam([parameter(f32([1])), parameter(f32([1]), f32([1]))], device=compute)
    optimizer.step()
    state = optimizer.state_dict()
    optimizer.step()
    assert (list(state), state["param_groups"][0]["params"]) == (["state", "param_groups"], [0, 1])
    assert state["state"] == {
        1: {"step": 1, "exp_avg": pytest.approx([0.1]), "exp_avg_sq": pytest.approx([0.001])}
    }


@pytest.mark.with_numba
def test_float32_state_of_bfloat16_weights_keeps_its_bits(compute, transfer):
    a, b = (parameter(np.ones(1, ml_dtypes.bfloat16), f32([1])) for _ in range(2))
    source, target = optim.Adam([a], device=compute), optim.Adam([b], device=compute)
    source.step()
    source.state[a]["exp_avg"] = 1.001
    transfer(source, target)
    assert float(target.state[b]["exp_avg"]) == np.float32(1.001)


def stepped(name, shapes, device="cpu", **settings):
    params = {key: parameter(normal(shape), normal(shape, 1)) for key, shape in shapes.items()}
    optimizer = optim.get(name, params, device=device, **settings)
    optimizer.step()
    return optimizer


def test_parameters_and_their_groups_are_matched_by_name(transfer):
    def make(order):
        params = {"a": parameter(f32([0]), f32([1])), "b": parameter(f32([0]), f32([2]))}
        groups = [{"params": {key: params[key]}, "lr": i, "tag": i} for i, key in enumerate(order)]
        return optim.Adam(groups, device="cpu")

    source, target = make("ab"), make("ba")
    source.step()
    transfer(source, target)
    assert [float(target.state[key]["exp_avg"]) for key in "ab"] == pytest.approx([0.1, 0.2])
    assert [(g["param_names"], g["lr"], g["tag"]) for g in target.param_groups] == [
        (["b"], 1, 1),
        (["a"], 0, 0),
    ]


@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            lambda: stepped("Adam", {"a": 4, "b": (2, 3)}),
            r"\(2, 3\), and parameter 'b' has \(3, 2\)",
        ),
        (lambda: stepped("Adam", {"a": 4, "c": (3, 2)}), "no parameter 'b'"),
        (lambda: stepped("Adam", {"a": 4, "b": (3, 2), "c": 1}), r"more parameters: \['c'\]"),
        (lambda: stepped("SGD", {"a": 4, "b": (3, 2)}), "SGD's, not Adam's"),
        (lambda: stepped("Adam", {"a": 4, "b": (3, 2)}, lr=lambda t: 1), "lr was a function"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(compute, transfer, source, message):
    optimizer = stepped("Adam", {"a": 4, "b": (3, 2)}, compute, lr=0.5)
    optimizer.step()
    before = snapshot(optimizer), optimizer.settings()
    with pytest.raises(CheckpointError, match=message):
        transfer(source(), optimizer)
    assert (snapshot(optimizer), optimizer.settings()) == before


@pytest.mark.parametrize("other", ["SGD", "RAdam", "NAdam", "Adamax", "RMSprop"])
def test_another_torch_optimizers_state_is_refused(other):
    state = getattr(torch.optim, other)([torch.zeros(1)]).state_dict()
    with pytest.raises(CheckpointError, match="not Adam's"):
        optim.Adam([f32([0])], device="cpu").load_state_dict(state)


def test_the_position_in_every_kind_of_schedule_is_resumed(transfer):
    def make():
        plateau = schedules.ReduceOnPlateau(1, factor=0.5, patience=1)
        rates = [schedules.cosine(0.1, 10), iter(range(9)), lambda t: t, range(9), plateau]
        rates.append(schedules.warmup(plateau, 2))
        groups = [{"params": parameter(f32([0]), f32([1])), "lr": lr} for lr in rates]
        return optim.SGD(groups, device="cpu"), plateau

    (source, source_plateau), (target, plateau) = make(), make()
    for _ in range(5):
        source.step()
    for _ in range(4):
        source_plateau.observe(1)
    transfer(source, target)
    assert [target.settings(i)["lr"] for i in range(6)] == pytest.approx([0.05, 5, 5, 5, 0.5, 0.5])
    target.step()
    plateau.observe(1)
    expected = [0.0345492, 6, 6, 6, 0.25, 0.25]
    assert [target.settings(i)["lr"] for i in range(6)] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch, failing):
    optimizer, path = stepped("Adam", {"a": 4}), tmp_path / "state"
    optimizer.save(path)
    optimizer.step()

    def fail(*arguments):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(OSError, match="full"):
        optimizer.save(path)
    assert list(tmp_path.iterdir()) == [path]
    optimizer.load(path)
    assert optimizer.steps_taken == 1


@pytest.mark.skipif(os.name != "posix", reason="needs links and POSIX permissions")
def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    stepped("Adam", {"a": 4}).save(link)
    assert link.is_symlink()
    assert (real.stat().st_mode & 0o777, "0.exp_avg" in load_file(real)) == (0o640, True)


def test_damaged_and_foreign_files_change_nothing(tmp_path):
    optimizer, path = stepped("Adam", {"a": 400}), tmp_path / "state"
    optimizer.save(path)
    optimizer.step()
    good, before = path.read_bytes(), snapshot(optimizer)
    for content, message in [
        (good[:-1], "damaged"),
        (b"", "damaged"),
        (good[:-99] + bytes([good[-99] ^ 1]) + good[-98:], "checksum"),
        (good.replace(b"0.999", b"0.899"), "checksum"),
        (good.replace(b'"format_version":"2"', b'"format_version":"9"'), "version is 9"),
    ]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            optimizer.load(path)
    save_file({"weights": f32([1])}, path)
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        optimizer.load(path)
    with pytest.raises(FileNotFoundError):
        optimizer.load(tmp_path / "absent")
    assert snapshot(optimizer) == before


@pytest.mark.slow
@pytest.mark.with_numba(slow=True)
def test_saving_and_loading_make_no_second_copy(compute, tmp_path):
    optimizer, path = stepped("Adam", {"a": (3, 2**22 + 1)}, compute), tmp_path / "state"
    before, allocated = snapshot(optimizer), compute.stats().bytes_allocated
    tracemalloc.start()
    optimizer.save(path)
    compute._backend.fill([optimizer.state["a"]["exp_avg"]._tensor])
    optimizer.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert compute.stats().bytes_allocated <= allocated
    assert snapshot(optimizer) == before


@pytest.mark.with_numba
def test_a_file_of_format_1_opens_whole(compute):
    """The fixture is never made anew. It holds two steps and a skip, all with gradients of 1."""
    path = ROOT / "tests/fixtures/format-1.safetensors"
    with safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "1"
    w, b = Parameter(np.zeros((2, 2), np.float32)), Parameter(f32([0]))
    optimizer = optim.NAdam([{"params": {"b": b}}, {"params": {"w": w}}], device=compute)
    optimizer.load(path)
    assert (optimizer.steps_taken, optimizer.skipped_steps) == (2, 1)
    assert optimizer.settings(1)["lr"] == pytest.approx(0.05 * (1 + np.cos(0.2 * np.pi)))
    assert optimizer.settings(1)["betas"] == (0.9, 0.999)
    assert optimizer.settings(1)["max_grad_norm"] == np.inf
    assert (optimizer.settings(0)["lr"], optimizer.param_groups[0]["tag"]) == (0.25, "bias")
    state, mu = optimizer.state[w], 0.9 * (1 - 0.5 * 0.96 ** (0.004 * np.array([1, 2])))
    assert (state["step"], state["mu_product"]) == (2, pytest.approx(mu.prod()))
    assert_close(state["exp_avg"], [[0.19, 0], [0.19, 0.19]])
    assert_close(state["exp_avg_sq"], [[0.001999, 0], [0.001999, 0.001999]])
    np.testing.assert_array_equal(state["average"], load_file(path)["0.average"])
    optimizer.step(gradients={"w": np.ones((2, 2))})
    assert (w.data != 0).tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize("name", NAMES)
def test_a_config_is_json_and_rebuilds_the_optimizer(name):
    def params():
        return {key: parameter(normal(9), normal(9, 1)) for key in "abc"}

    lr = schedules.join([schedules.warmup(0.1, 2), schedules.ReduceOnPlateau(0.05)], [3])
    a, b, c = params().items()
    groups = [{"params": [c, a], "weight_decay": [0, 0.1], "tag": "x"}, {"params": [b]}]
    settings = richest(name) | EVERYTHING | {"lr": lr, "max_grad_norm": np.inf}
    original = optim.get(name.upper(), groups, device="cpu", **settings)
    config = json.loads(json.dumps(original.get_config(), allow_nan=False))
    rebuilt = optim.from_config(config, params(), device="cpu")
    assert (type(rebuilt), rebuilt.get_config()) == (getattr(optim, name), config)
    for _ in range(5):
        original.step()
        rebuilt.step()
    assert snapshot(rebuilt) == snapshot(original)


def test_wrong_configs_and_names():
    p = [f32([1])]
    with pytest.raises(TypeError, match="lr has a function"):
        optim.SGD(p, lr=lambda t: 1, device="cpu").get_config()
    with pytest.raises(ValueError, match=r"no optimizer 'adom'.*Adam"):
        optim.get("adom", p)
    with pytest.raises(ValueError, match="under 'settings'"):
        optim.from_config({"optimizer": "sgd", "lr": 1}, p)
    with pytest.raises(ValueError, match="no schedule 'sine'"):
        optim.from_config({"optimizer": "sgd", "settings": {"lr": {"schedule": "sine"}}}, p)
