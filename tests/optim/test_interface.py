"""Settings, groups, state and closures."""

import numpy as np
import pytest
from helpers import assert_close, f32, parameter, snapshot

from vkcompute import optim


def one():
    return parameter(f32([1]), f32([1]))


@pytest.mark.with_numba
@pytest.mark.parametrize("lr", [1, np.float32(1), np.int64(1), np.array(1.0)])
@pytest.mark.parametrize("betas", [[0.9, 0.999], np.array([0.9, 0.999])])
def test_settings_as_typed(compute, lr, betas):
    p = one()
    optimizer = optim.Adam([p], lr=lr, betas=betas, device=compute)
    optimizer.step()
    assert abs(p.data[0]) < 1e-5
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    assert type(optimizer.param_groups[0]["lr"]) is float


WRONG = [
    ("Adam", dict(lr=-1), ValueError, "lr must be"),
    ("Adam", dict(lr=float("nan")), ValueError, "lr must be"),
    ("Adam", dict(lr=float("inf")), ValueError, "lr must be"),
    ("Adam", dict(lr="1e-3"), TypeError, "lr must be a number, not the string '1e-3'"),
    ("Adam", dict(lr=None), TypeError, "lr must be"),
    ("Adam", dict(betas=(0.9, 1)), ValueError, r"betas\[1\]"),
    ("Adam", dict(betas=0.9), TypeError, "betas must be a pair"),
    ("Adam", dict(eps=-1e-8), ValueError, "eps"),
    ("Adam", dict(amsgrad="false"), TypeError, "amsgrad"),
    ("AdamW", dict(weight_decy=0.1), (TypeError, ValueError), "'weight_decay'"),
    ("Adam", dict(learning_rate=0.1), (TypeError, ValueError), "'lr'"),
    ("Adam", dict(esp=0.1), (TypeError, ValueError), "'eps'"),
    ("Adam", dict(max_grad_norm=0), ValueError, "max_grad_norm"),
    ("Adam", dict(max_grad_nrom=1), (TypeError, ValueError), "'max_grad_norm'"),
    ("Adam", dict(grad_scale=0), ValueError, "grad_scale"),
    ("Adam", dict(ema_decay=1.5), ValueError, "ema_decay"),
    ("SGD", dict(nesterov=True), ValueError, "nesterov"),
    ("SGD", dict(momentum=-0.1), ValueError, "momentum"),
    ("Momentum", dict(beta=1), ValueError, "beta"),
    ("RMSprop", dict(alpha=1.5), ValueError, "alpha"),
]


@pytest.mark.parametrize(("name", "settings", "error", "message"), WRONG)
def test_wrong_settings_are_refused_wherever_they_are_given(name, settings, error, message):
    make = getattr(optim, name)
    with pytest.raises(error, match=message):
        make([one()], device="cpu", **settings)
    with pytest.raises(error, match=message):
        make([{"params": [one()], **settings}], device="cpu")
    optimizer = make([{"params": [one()]}, {"params": [one()]}], device="cpu")
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [one()], **settings})
    optimizer.param_groups[1].update(settings)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_other_keys_of_a_group_are_kept():
    extra = {"name": "head", "initial_lr": 1, "max_momentum": 0.9, "max_lr": 2, 7: None}
    optimizer = optim.SGD([{"params": [one()], **extra}], device="cpu")
    optimizer.step()
    assert extra.items() <= optimizer.param_groups[0].items()


def test_use_gpu_false_means_the_cpu():
    assert optim.Adam([one()], use_gpu=False).compute.backend == "cpu"
    with pytest.raises(ValueError, match="contradicts"):
        optim.Adam([one()], use_gpu=False, device="vulkan")


@pytest.mark.with_numba
def test_the_closure_runs_first_and_its_value_is_returned(compute):
    p = parameter(f32([3]))

    def closure():
        p.grad = 2 * p.data
        return float(p.data[0] ** 2)

    optimizer = optim.SGD([p], lr=0.25, device=compute)
    assert [optimizer.step(closure) for _ in range(2)] == [9, 2.25]
    assert optimizer.step() is None
    with pytest.raises(TypeError, match="gradients="):
        optimizer.step([p.grad])


@pytest.mark.with_numba
def test_parameters_can_join_and_leave(compute):
    a, b, c = one(), one(), one()
    optimizer = optim.SGD([a], lr=1, device=compute)
    optimizer.step()
    optimizer.add_param_group({"params": b, "lr": 10})
    with pytest.raises(ValueError, match="same object"):
        optimizer.add_param_group({"params": [c, a]})
    optimizer.step()
    optimizer.param_groups[1]["params"] += [c, optimizer.param_groups[0]["params"].pop()]
    optimizer.step()
    assert [p.data[0] for p in (a, b, c)] == [-11, -19, -9]
    assert [optimizer.state[p]["step"] for p in (a, b, c)] == [3, 2, 1]


def test_names_follow_edits_to_a_group():
    optimizer = optim.SGD({"a": one(), "b": one()}, device="cpu")
    group = optimizer.param_groups[0]
    group["params"] = [group["params"][1], one()]
    optimizer.step()
    assert group["param_names"] == ["b", None]


@pytest.mark.with_numba
def test_state_is_a_mapping_of_the_stepped_parameters(compute):
    a, b = one(), parameter(f32([1]))
    optimizer = optim.Adam([a, b], device=compute)
    assert (len(optimizer.state), dict(optimizer.state[a])) == (0, {})
    optimizer.step()
    assert list(optimizer.state) == [a]
    assert (a in optimizer.state, id(a) in optimizer.state, b in optimizer.state) == (1, 1, 0)
    assert list(optimizer.state[a]) == ["step", "exp_avg", "exp_avg_sq"]
    assert_close(optimizer.state[a]["exp_avg"], [0.1])
    with pytest.raises(KeyError, match="not a parameter"):
        optimizer.state[one()]


@pytest.mark.with_numba
def test_state_can_be_edited_and_reset(compute):
    a, b = one(), one()
    optimizer = optim.Adam([a, b], device=compute)
    optimizer.step()
    optimizer.state[a]["step"] = 10
    optimizer.state[a]["exp_avg"] = [2.0]
    optimizer.step()
    assert (optimizer.state[a]["step"], optimizer.state[b]["step"]) == (11, 2)
    assert_close(optimizer.state[a]["exp_avg"], [1.9])
    optimizer.state.clear()
    optimizer.step()
    assert optimizer.state[a]["step"] == 1
    assert_close(optimizer.state[a]["exp_avg"], [0.1])
