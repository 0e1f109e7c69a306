"""Submits stay short on a slow GPU, and become few on a fast one."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from helpers import INCREMENT, assert_close, normal
from shapes import GIB, discrete
from simulation import LARGE_MODEL, Timeline, plan_only, training_step

import vkcompute as vkc
from vkcompute._vulkan import watchdog

WATCHDOG_SECONDS = 2

SPIN = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
layout(push_constant) uniform Constants { uint turns; float step; };
void main() {
    if (gl_GlobalInvocationID.x > 0) return;
    for (uint i = 0; i < turns; i++) x[0] += step;
}
"""


@pytest.fixture
def timeline(vk, monkeypatch):
    return Timeline(vk, monkeypatch)


@pytest.fixture
def card(narrowed, description, timeline):
    return narrowed(**discrete(description, 24 * GIB))


@pytest.fixture
def planning(vk, description, monkeypatch):
    plan_only(vk, description, monkeypatch)


def large_product(gpu):
    a = gpu.zeros((4096, 4096))
    return lambda: a @ a


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("flops", [10e12, 40e9])
def test_a_transformers_step_follows_the_speed_of_the_card(planning, card, timeline, flops):
    timeline.flops, timeline.bandwidth = flops, flops / 25 if flops > 1e12 else 12e9
    step = training_step(card, LARGE_MODEL, captured=True)
    first, *later = (timeline.of(card, step) for _ in range(3))
    assert len(first) > 50
    assert max(first + later[0] + later[1]) < WATCHDOG_SECONDS / 2
    if flops == 10e12:
        assert len(later[-1]) <= 1 + 2  # and the read of the loss


def test_a_large_product_becomes_one_dispatch(planning, card, timeline):
    product = large_product(card)
    assert len(timeline.of(card, product)) >= 6
    before = card.stats().dispatches
    (seconds,) = timeline.of(card, product)
    assert card.stats().dispatches == before + 1
    assert seconds == pytest.approx(2 * 4096**3 / 10e12, rel=0.05)


def test_a_card_that_slows_down_gets_shorter_submits(planning, card, timeline):
    product = large_product(card)
    many = card.capture(lambda: [product()[0, 0] for _ in range(30)])
    for _ in range(2):
        fast = timeline.of(card, many)
    timeline.flops /= 3
    assert max(timeline.of(card, many)) < WATCHDOG_SECONDS
    slow = timeline.of(card, many)
    assert (len(fast), len(slow) >= 3, max(slow) < 0.6) == (1, True, True)


def test_a_card_slower_than_any_guess_is_followed_too(planning, card, timeline):
    timeline.flops, product = 15e9, large_product(card)
    assert 1 < max(timeline.of(card, product)) < WATCHDOG_SECONDS
    assert max(timeline.of(card, product)) < 0.6


def test_speed_at_one_kind_of_work_says_nothing_of_another(planning, card, timeline):
    timeline.flops, timeline.bandwidth, x = 50e9, 1e12, card.zeros(2**26)
    timeline.of(card, lambda: x + x)
    assert max(timeline.of(card, large_product(card))) < 0.6


def test_time_that_the_host_spends_elsewhere_is_not_held_against_the_card(planning, card, timeline):
    product = large_product(card)
    timeline.of(card, product)
    product()
    timeline.now += 600
    assert len(timeline.of(card, product)) == 1


def test_speeds_are_remembered_by_device_and_driver(planning, narrowed, description, timeline):
    shape = discrete(description, 24 * GIB) | dict(driver_id=-1)

    def submits(**changes):
        with narrowed(**shape | changes) as gpu:
            return len(timeline.of(gpu, large_product(gpu)))

    assert (submits() > 1, submits()) == (True, 1)
    assert submits(driver_id=-2) > 1
    assert submits(info=replace(shape["info"], uuid="another")) > 1
    assert submits() == 1
    assert submits(driver_build=b"updated") > 1


def test_a_lost_device_forgets_its_speed(
    planning, narrowed, description, timeline, vk, monkeypatch
):
    shape = discrete(description, 24 * GIB) | dict(driver_id=-3)
    with narrowed(**shape) as gpu:
        timeline.of(gpu, large_product(gpu))
    with monkeypatch.context() as patch, pytest.raises(vkc.DeviceLostError):
        patch.setattr(vk, "vkQueueSubmit", lambda *arguments: vk.VK_ERROR_DEVICE_LOST)
        narrowed(**shape).zeros(1).numpy()
    gpu = narrowed(**shape)
    assert len(timeline.of(gpu, large_product(gpu))) > 1


def test_a_users_kernels_share_a_submit_once_they_were_timed(card, timeline):
    kernel, x = card.kernel(INCREMENT), card.zeros(1)

    def submits(groups):
        return len(timeline.of(card, lambda: [kernel(x, groups=groups) for _ in range(50)]))

    assert submits(1) == 1
    assert 4 <= submits(512) <= 8  # It learns from the first few.
    assert submits(512) == 1
    assert float(x) == 150


def test_another_count_of_turns_makes_a_users_kernel_unknown_again(card, timeline):
    kernel, x = card.kernel(SPIN), card.zeros(1)
    timeline.user_kernel_seconds = lambda command: struct.unpack("If", command.push)[0] / 3000

    def submits(turns):
        calls = (kernel(x, groups=512, turns=turns, step=i) for i in range(20))
        return timeline.of(card, lambda: list(calls))

    submits(1)
    assert len(submits(1)) == 1
    assert max(submits(1000)) < 0.6
    assert float(x) == 190 * 1002


def test_a_kernel_that_takes_its_turns_from_a_uniform_keeps_a_submit_to_itself(card, timeline):
    source = SPIN.replace("push_constant) uniform", "binding = 1) uniform")
    kernel, x, settings = card.kernel(source), card.zeros(1), card.zeros(2)
    for _ in range(2):
        submits = timeline.of(card, lambda: [kernel(x, settings, groups=512) for _ in range(5)])
        assert len(submits) == 5


def test_spilled_work_is_never_taken_to_be_fast(planning, narrowed, description, timeline):
    """With only its result in system memory a product is quick, but not with its factors there."""
    gpu = narrowed(**discrete(description, 80 * 2**20))
    product = large_product(gpu)
    assert [len(timeline.of(gpu, product)) >= 6 for _ in range(2)] == [True, True]


@pytest.mark.parametrize("resident", [False, True])
def test_work_that_is_divided_gives_the_same_results(
    narrowed, description, timeline, monkeypatch, resident
):
    # At these rates a submit has room for a few workgroups.
    for name, rate in dict(_VIDEO_MEMORY_RATE=1e6, _BUS_RATE=1e6).items():
        monkeypatch.setattr(watchdog, name, rate)
    timeline.bandwidth, timeline.flops = 1e6, 50e9
    gpu, g = narrowed(**discrete(description)), normal(100_001)
    w = gpu.zeros(g.size) if resident else np.zeros_like(g)
    optimizer, gradient = vkc.optim.SGD([w], lr=1, max_grad_norm=1, device=gpu), gpu.array(g)
    seconds = timeline.of(gpu, lambda: optimizer.step(gradients=[gradient]))
    assert (len(seconds) > 4, max(seconds) < 0.7) == (True, True)
    assert_close(w, -g / np.linalg.norm(g.astype(float)))

    a, results = normal((600, 8)), []
    on_device = gpu.array(a)
    seconds = timeline.of(gpu, lambda: results.append(on_device @ on_device.T + 1))
    assert len(seconds) > 4
    assert_close(results[0], a.astype(float) @ a.T + 1)
