"""Every optimizer against its outside reference, on both backends."""

import inspect
import tracemalloc
from functools import lru_cache

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    check_adam_against_torch,
    f32,
    joined,
    normal,
    parameter,
    slow,
    slow_except,
)
from hypothesis import given
from hypothesis import strategies as st
from references import CASES, NAMES, TABLE, richest

from vkcompute import Parameter, optim

SHAPES = [(), (1,), (3,), (0, 4), (257,), (5, 7, 3), (20_001,)]
seeded_normal = lru_cache(1000)(normal)


class Pair:
    """One of our optimizers and its reference in float64, fed the same gradients."""

    def __init__(self, name, compute, place, shapes, settings, groups=lambda params: params):
        starts = [normal(shape, seed) for seed, shape in enumerate(shapes)]
        self.place = place
        self.ours = [Parameter(place(start)) for start in starts]
        self.theirs = [torch.tensor(start, dtype=torch.float64) for start in starts]
        self.optimizer = getattr(optim, name)(groups(self.ours), device=compute, **settings)
        self.reference = TABLE[name][0](groups(self.theirs), **settings)
        self.steps = 0

    def step(self, skip=()):
        self.steps += 1
        for i, (ours, theirs) in enumerate(zip(self.ours, self.theirs, strict=True)):
            gradient = seeded_normal(tuple(theirs.shape), (self.steps, i, 1))
            ours.grad = None if i in skip else self.place(gradient)
            theirs.grad = None if i in skip else torch.tensor(gradient, dtype=torch.float64)
        self.optimizer.step()
        self.reference.step()

    def check(self):
        assert_close(joined(p.data for p in self.ours), joined(self.theirs))
        ours = [self.optimizer.state[p] for p in self.ours]
        theirs = [self.reference.state[p] for p in self.theirs]
        for mine, reference in zip(ours, theirs, strict=True):
            assert mine.keys() - {"step"} == reference.keys() - {"step"}
        for key in {key for state in theirs for key in state}:
            having = [i for i, state in enumerate(theirs) if key in state]
            assert_close(
                joined(ours[i][key] for i in having), joined(theirs[i][key] for i in having)
            )


@pytest.mark.parametrize(
    ("name", "settings"),
    [case if case[1] == richest(case[0]) else slow(*case) for case in CASES],
    ids=str,
)
def test_100_steps_match_the_reference(name, settings, compute):
    pair = Pair(name, compute, compute.array, SHAPES, settings)
    for _ in range(100):
        pair.step()
    pair.check()


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(torch.optim, name)])
def test_arguments_have_torchs_order_and_defaults(name):
    ours = inspect.signature(getattr(optim, name)).parameters
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    positional = [key for key, p in ours.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]
    assert all(p.default == theirs[key].default for key, p in ours.items() if key != "options")


@pytest.mark.with_numba
@pytest.mark.parametrize("name", NAMES)
def test_groups_have_their_own_settings_and_can_be_edited(name, compute, place):
    def groups(params):
        return [
            {"params": params[:2], **richest(name)},
            {"params": []},
            {"params": params[2:], "lr": 0.003, "maximize": True},
        ]

    # torch reads this setting only from the constructor.
    defaults = {k: v for k, v in richest(name).items() if k == "initial_accumulator_value"}
    pair = Pair(name, compute, place, [(300,), (4,), (2, 50)], defaults, groups)
    for step in range(12):
        for optimizer in (pair.optimizer, pair.reference):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            optimizer.param_groups[2]["weight_decay"] = 0.1 * (step % 2)
        pair.step()
    pair.check()


@pytest.mark.with_numba
@given(
    name=st.sampled_from(NAMES),
    shapes=st.lists(st.lists(st.integers(0, 9), max_size=3).map(tuple), max_size=4),
    skips=st.lists(st.sets(st.integers(0, 4)), max_size=8),
)
def test_each_tensor_keeps_its_own_count(compute, place, name, shapes, skips):
    pair = Pair(name, compute, place, [(100,), *shapes], richest(name))
    for skip in [(), *skips]:
        pair.step(skip)
    pair.check()
    for i, p in enumerate(pair.ours):
        assert pair.optimizer.state[p]["step"] == 1 + sum(i not in skip for skip in skips)


@pytest.mark.with_numba
def test_momentum_switched_on_in_mid_run_starts_undampened(compute, place):
    pair = Pair("SGD", compute, place, [(50,)], dict(lr=0.1, dampening=0.5))
    for momentum in (0, 0, 0.9, 0.9, 0, 0.9):
        pair.optimizer.param_groups[0]["momentum"] = momentum
        pair.reference.param_groups[0]["momentum"] = momentum
        pair.step()
    pair.check()


@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("name", "start", "gradient", "settings", "expected"),
    [
        ("AdamW", 1, 1, dict(lr=0.1, weight_decay=0.5), 0.85),
        ("Adam", 0, 1e-8, dict(lr=1), -0.5),
        ("Momentum", 0, 1, dict(lr=1), -0.1),
        ("SGD", 0, 1, dict(lr=1, momentum=0.9, dampening=0.9), -1),
    ],
)
def test_first_step_by_hand(compute, name, start, gradient, settings, expected):
    p = parameter(f32([start]), f32([gradient]))
    getattr(optim, name)([p], device=compute, **settings).step()
    assert_close(p.data, [expected])


@pytest.mark.with_numba
def test_three_steps_of_nadam(compute):
    p = parameter(f32([1]), f32([1]))
    optimizer = optim.NAdam([p], lr=0.1, device=compute)
    for _ in range(3):
        optimizer.step()
    assert_close(p.data, [0.7427647])


@pytest.mark.with_numba
def test_centered_rmsprop_survives_a_constant_gradient(compute):
    p = parameter(np.zeros(100, np.float32), np.linspace(0.1, 10, 100))
    optimizer = optim.RMSprop([p], lr=1e-3, alpha=0.9, centered=True, device=compute)
    for _ in range(200):
        optimizer.step()
    # No step exceeds lr / sqrt(float32's epsilon).
    assert (abs(p.data) < 200 * 1e-3 * 2**12).all()


@pytest.mark.with_numba
def test_an_infinite_weight_stays_infinite(compute):
    p = parameter(f32([-np.inf, 1]), f32([0, 1]))
    optim.Adam([p], lr=0.5, device=compute).step()
    assert p.data[0] == -np.inf
    assert_close(p.data[1], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.any_driver
def test_40_million_floats(gpu, resident):
    place = gpu.array if resident else np.asarray
    check_adam_against_torch(gpu, [(40_000_000,)], place, steps=2)


@pytest.mark.slow
def test_40_million_floats_on_the_cpu():
    p, reference = normal(40_000_000), torch.tensor(normal(40_000_000))
    reference.grad = torch.tensor(normal(40_000_000, 1))
    optim.Adam([p], lr=0.1, device="cpu").step(gradients=[reference.grad.numpy()])
    torch.optim.Adam([reference], lr=0.1, fused=True).step()
    assert_close(p, reference)


@pytest.mark.parametrize("name", slow_except(["SGD", "Adam", "RMSprop", "Rprop"], "Adam"))
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_cpu_needs_no_temporary_the_size_of_a_tensor(name, dtype):
    p = parameter(np.ones((8000, 3, 500), dtype).T, np.ones((500, 3, 8000), np.float64))
    optimizer = getattr(optim, name)([p], device="cpu", **richest(name))
    optimizer.step()
    tracemalloc.start()
    optimizer.step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < p.data.nbytes / 3
