"""Clipping, scaling, skipping, masks and averages."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import (
    EVERYTHING,
    assert_close,
    counted,
    f32,
    joined,
    normal,
    parameter,
    slow,
    slow_except,
    snapshot,
)
from hypothesis import given
from hypothesis import strategies as st
from recipe import check_recipe
from references import NAMES, TABLE, richest
from shapes import SHAPES as DEVICE_SHAPES

import vkcompute as vkc
from vkcompute import Parameter, optim


# The options' code is the same around every rule. These have one, two and three states.
@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("name", ["Adam", slow("SGD"), slow("NAdam")])
@pytest.mark.parametrize("option", [*sorted(EVERYTHING.keys() - {"ema_warmup"}), "mask"])
def test_each_option_alone(compute, name, option):
    options = {option: EVERYTHING[option]} if option in EVERYTHING else {}
    check_recipe(name, compute, compute.array, options, option == "mask", steps=6)


@pytest.mark.with_numba
@pytest.mark.parametrize("name", slow_except(NAMES, "Adam"))
def test_all_options_together(compute, place, name):
    check_recipe(name, compute, place, EVERYTHING, masked=True, steps=40)


@pytest.mark.slow
@given(st.sampled_from(NAMES), st.sets(st.sampled_from(sorted(EVERYTHING))), st.booleans())
def test_any_combination_of_options(compute, name, chosen, masked):
    options = {option: EVERYTHING[option] for option in chosen}
    check_recipe(name, compute, np.copy, options, masked, steps=4)


@pytest.mark.parametrize("shape", slow_except(DEVICE_SHAPES, "discrete"))
@pytest.mark.parametrize("resident", [False, True])
def test_all_options_on_other_devices(narrowed, description, shape, resident):
    gpu = narrowed(**DEVICE_SHAPES[shape](description))
    check_recipe("Adam", gpu, gpu.array if resident else np.copy, EVERYTHING, True, steps=4)
    assert gpu.stats().dispatches


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("name", ["NAdam", "RAdam"])  # Their scalars change the most.
def test_10_000_steps_stay_on_the_reference(gpu, name):
    """Noisy descent on a bowl, each from its own weights."""
    ours, w = [Parameter(normal(16)) for _ in range(2)], torch.tensor(normal(16)).double()
    optimizers = [optim.get(name, [p], device=d) for p, d in zip(ours, (gpu, "cpu"), strict=True)]
    optimizers.append(TABLE[name][0]([w]))
    before = gpu.stats().dispatches
    for target in 1 + normal((10_000, 16), 1):
        w.grad = w - torch.from_numpy(target)
        for p in ours:
            p.grad = p.data - target
        for optimizer in optimizers:
            optimizer.step()
    assert gpu.stats().dispatches == before + 10_000
    for p in ours:
        assert_close(p.data, w, 3e-5)


def norm_of(compute, *gradients, **options):
    params = [compute.zeros(np.shape(gradient)) for gradient in gradients]
    optimizer = optim.SGD(params, lr=1, **{"max_grad_norm": 1} | options)
    optimizer.step(gradients=gradients)
    return optimizer.grad_norm, params


@pytest.mark.with_numba
@pytest.mark.parametrize("n", [1, 7, 9, 33, 65, 257, 100_003])
def test_the_norm_of_ones(compute, n):
    compute.array(np.full(n + 64, np.nan, np.float32))  # What padding holds must not count.
    assert norm_of(compute, compute.array(np.ones(n, "f4")))[0] == pytest.approx(n**0.5, 1e-6)


@pytest.mark.with_numba
@pytest.mark.parametrize("value", [1e20, 3e38])
@pytest.mark.parametrize("option", ["max_grad_norm", "max_tensor_grad_norm"])
def test_the_norm_does_not_overflow(compute, value, option):
    options = {"max_grad_norm": None, option: 1, "skip_nonfinite": True}
    norm, (p,) = norm_of(compute, np.full(4, value, np.float32), **options)
    assert norm == pytest.approx(2 * value, 1e-6)
    assert_close(p, [-0.5] * 4)


@pytest.mark.with_numba
@given(st.lists(st.lists(st.floats(-37, 38), max_size=5), min_size=1, max_size=3))
def test_the_norm_of_any_magnitudes(compute, exponents):
    gradients = [f32([10**e for e in tensor]) for tensor in exponents]
    expected = math.hypot(*joined(gradients).tolist())
    assert norm_of(compute, *gradients)[0] == pytest.approx(expected, 1e-6, 0)


def test_the_norm_of_float64_does_not_overflow():
    p = np.zeros(4)
    optimizer = optim.SGD([p], lr=1, max_grad_norm=1)
    optimizer.step(gradients=[np.full(4, 1e200)])
    assert (optimizer.grad_norm, p[0]) == pytest.approx((2e200, -0.5))


@pytest.mark.with_numba
@pytest.mark.slow
@pytest.mark.any_driver
def test_the_norm_of_100_million_elements(compute):
    gradient = np.tile(0.7 + normal(10**6) / 100, 100)
    expected = 10 * np.linalg.norm(gradient[: 10**6].astype(np.float64))
    assert norm_of(compute, compute.array(gradient))[0] == pytest.approx(expected, 1e-6)


@pytest.mark.with_numba
def test_the_norm_has_the_same_bits_on_every_run(compute, place):
    def run(padding):
        held = [compute.zeros(padding), *(place(normal(n, n)) for n in (70_001, 5, 300))]
        return norm_of(compute, *held[1:])[0]

    assert len({run(padding) for padding in (1, 1000, 77, 5)}) == 1


@pytest.mark.with_numba
def test_each_group_has_its_own_limit_on_the_one_norm(compute):
    a, b, c = (parameter(f32([0]), f32([value])) for value in (2, 3, 6))
    limits = [{"params": a, "max_grad_norm": 3.5}, {"params": b}]
    optimizer = optim.SGD([*limits, {"params": c, "max_grad_norm": math.inf}], 1, device=compute)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(7)
    assert_close(joined(p.data for p in (a, b, c)), [-1, -3, -6])


@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, slow(np.float16), slow(ml_dtypes.bfloat16)])
def test_a_skipped_step_changes_nothing(compute, place, bad, dtype):
    def make():
        groups = [{"params": [place(normal(n))]} for n in (5, 20_001)]
        return optim.NAdam(groups, lr=iter([0.1, 0.2, 0.3]), device=compute, **EVERYTHING)

    def step(optimizer, last):
        gradients = [np.ones(n, dtype) for n in (5, 20_001)]
        gradients[-1][-1] = last
        optimizer.step(gradients=[place(gradient) for gradient in gradients])

    skipping, plain = make(), make()
    for _ in range(3):
        before = snapshot(skipping)
        step(skipping, bad)
        assert snapshot(skipping) == before
        step(skipping, 1)
        step(plain, 1)
    assert snapshot(skipping) == snapshot(plain)
    assert (skipping.skipped_steps, skipping.steps_taken) == (3, 3)


@pytest.mark.with_numba
def test_overflow_in_unscaling_skips_the_step(compute):
    norm, (p,) = norm_of(compute, f32([3e38]), grad_scale=0.25, skip_nonfinite=True)
    assert (norm, float(p)) == (math.inf, 0)


def test_groups_must_agree_on_skipping():
    groups = [{"params": [f32([1])], "skip_nonfinite": True}, {"params": [f32([1])]}]
    with pytest.raises(ValueError, match="same in all groups"):
        optim.SGD(groups, device="cpu")
    optimizer = optim.SGD([{"params": [f32([1])]} for _ in range(2)], device="cpu")
    optimizer.param_groups[0]["skip_nonfinite"] = True
    with pytest.raises(ValueError, match="same in all groups"):
        optimizer.step(gradients=[[1], [1]])


@pytest.mark.with_numba
def test_masks_can_change_in_mid_run(compute, place):
    p = parameter(place(f32([0, 0])), f32([1, 1]))
    optimizer = optim.SGD({"p": p}, lr=1, ema_decay=0.5, device=compute)
    for key, mask in [(p, [0, 1]), ("p", compute.array([2.0, 0.0])), (id(p), None), (p, [1, 0])]:
        optimizer.set_mask(key, mask)
        optimizer.step()
    assert np.asarray(p.data).tolist() == [-3, -2]
    with optimizer.averaged():
        assert np.asarray(p.data).tolist() == [-2.125, -2]
    with pytest.raises(ValueError, match="mask of parameter 'p' has shape"):
        optimizer.set_mask(p, [1, 1, 1])
    with pytest.raises(ValueError, match="not a parameter"):
        optimizer.set_mask(f32([1]), [1])


@pytest.mark.with_numba
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_averaged_puts_the_weights_back_whatever_happens(compute, place, dtype):
    p, idle = parameter(place(np.array([4], dtype)), f32([2])), parameter(f32([7]))
    optimizer = optim.SGD([p, idle], lr=1, ema_decay=0.5, device=compute)
    optimizer.step()
    with pytest.raises(vkc.Error, match="inside"), optimizer.averaged():
        assert (np.asarray(p.data)[0], idle.data[0]) == (3, 7)
        optimizer.step()
    optimizer.step()
    assert np.asarray(p.data)[0] == 0
    with pytest.raises(ValueError, match="ema_decay"), optim.SGD([p], device=compute).averaged():
        pass


@pytest.mark.parametrize("name", ["Adam", slow("SGD")])
def test_the_whole_recipe_is_one_submit(gpu, name):
    dtypes, masks = [np.float32, np.float16, ml_dtypes.bfloat16], [None, np.ones(256)]
    params = [Parameter(gpu.zeros(256, dtypes[i % 3]), masks[i % 2]) for i in range(1000)]
    for p in params:
        p.grad = gpu.zeros(256, p.data.dtype)
    optimizer = getattr(optim, name)(params, **richest(name), **EVERYTHING)
    optimizer.step()
    cost = counted(gpu, lambda: (optimizer.step(), optimizer.grad_norm))
    assert (cost.submits, cost.bytes_uploaded, cost.bytes_downloaded) == (1, 0, 0)
    assert cost.dispatches <= 8
    assert cost.bytes_allocated == 0


def test_clipping_and_schedules_need_no_wait_and_no_new_recording(gpu, spy):
    schedule = optim.schedules.cosine(1.0, 10, 0.1)
    p = parameter(gpu.zeros(9), gpu.zeros(9))
    optimizer = optim.Adam([p], lr=schedule, max_grad_norm=schedule, max_tensor_grad_norm=1)
    optimizer.step()
    gpu.synchronize()
    calls = spy("vkWaitForFences", "vkCmdDispatch")
    assert counted(gpu, lambda: [optimizer.step() for _ in range(5)]).dispatches == 15
    assert not calls


def test_options_that_are_off_cost_no_pass_and_no_memory(gpu):
    p = parameter(gpu.zeros(2**18), gpu.zeros(2**18))
    cost = counted(gpu, (optimizer := optim.SGD([p], max_grad_value=1, grad_scale=2)).step)
    assert (cost.dispatches, list(optimizer.state[p])) == (1, ["step"])
    assert cost.bytes_allocated < 2**13
