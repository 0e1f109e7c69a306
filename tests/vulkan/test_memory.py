"""Where arrays go on cards and APUs, and that a steady loop asks the driver for nothing."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from helpers import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import (
    CACHED,
    COHERENT,
    GIB,
    LOCAL,
    MIB,
    SHAPES,
    VISIBLE,
    apu,
    discrete,
    intel_mac,
    linux_apu,
    memory,
    partial_bar,
    resizable_bar,
)
from simulation import LARGE_MODEL, plan_only, training_step

import vkcompute as vkc
from benchmarks.transformer import Size
from vkcompute._vulkan.description import types_for_arrays, types_for_host

HOST = VISIBLE | COHERENT | CACHED
SMALL_MODEL = Size(layers=1, width=16, heads=2, batch=4, length=8, vocabulary=20)


@pytest.fixture
def planning(vk, description, monkeypatch):
    plan_only(vk, description, monkeypatch)


@pytest.fixture
def collections(monkeypatch):
    calls = []
    monkeypatch.setattr(gc, "collect", lambda: calls.append("gc.collect"))
    return calls


@pytest.fixture
def small_card(narrowed, description):
    def open_card(mebibytes, host_mebibytes=32, **fields):
        sizes = [mebibytes * MIB, host_mebibytes * MIB]
        return narrowed(**memory(description, "discrete", sizes, (LOCAL, 0), (HOST, 1)) | fields)

    return open_card


def heap_of(array):
    return array._tensor.storage.memory.spans[0].block.type.heap


def requests_once_settled(step, spy, collections, warm_up=2):
    for _ in range(warm_up):
        step()
    collections.clear()
    calls = spy("vkAllocateMemory", "vkFreeMemory")
    for _ in range(2):
        step()
    return [name for name, _ in calls] + collections


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_steady_loop_allocates_and_collects_nothing(
    planning, narrowed, description, spy, collections, shape, captured
):
    step = training_step(narrowed(**SHAPES[shape](description)), SMALL_MODEL, captured)
    assert requests_once_settled(step, spy, collections) == []


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize(
    ("shape", "captured", "spills"),
    [
        (apu, False, False),
        (resizable_bar, False, False),
        (lambda d: discrete(d, 2 * GIB), False, True),
        (lambda d: discrete(d, 2 * GIB), True, True),
    ],
)
def test_nor_does_a_loop_over_gigabytes_even_after_a_spill(
    planning, narrowed, description, spy, collections, caplog, shape, captured, spills
):
    step = training_step(narrowed(**shape(description)), LARGE_MODEL, captured)
    step()
    assert (len(collections), "is full" in caplog.text) == (spills, spills)
    assert requests_once_settled(step, spy, collections, warm_up=1) == []


@pytest.mark.any_driver
@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=4), min_size=1, max_size=5))
def test_any_repeated_pattern_of_sizes_settles(planning, small_card, spy, collections, phases):
    gpu = small_card(64, 512)

    def step():
        for sizes in phases:
            assert [gpu.zeros(size * MIB, "u1") for size in sizes]

    assert requests_once_settled(step, spy, collections, warm_up=4) == []


@pytest.mark.parametrize("spills", [False, True])
def test_growing_arrays_do_not_pile_up_spare_blocks(planning, small_card, spills):
    gpu = small_card(64 if spills else 8192, 8192, limits=dict(storage_range=2**31))
    for size in range(300, 400, 10):
        gpu.zeros(size * MIB, "u1")
    used = gpu._backend.pools.heaps._used
    assert 390 * MIB <= used[spills] <= 1.5 * 390 * MIB + 256 * MIB
    gpu.close()
    assert used == [0, 0]


def test_arrays_avoid_the_window_and_reads_use_cached_memory(description):
    card = replace(description, **discrete(description, 4 * GIB))
    assert [t.heap for t in types_for_arrays(card)] == [1, 2, 2, 0]
    assert types_for_host(card)[0].flags == HOST
    apple = replace(
        description, **memory(description, "integrated", [MIB], (LOCAL, 0), (LOCAL | HOST, 0))
    )
    assert types_for_arrays(apple)[0].flags == types_for_host(apple)[0].flags == LOCAL | HOST


@pytest.mark.parametrize("shape", [resizable_bar, intel_mac])
def test_a_cards_arrays_get_plain_memory_and_staging_is_not_managed(description, shape):
    card = replace(description, **shape(description))
    assert (types_for_arrays(card)[0].flags, types_for_host(card)[0].flags) == (LOCAL, HOST)


def test_all_of_a_card_is_used_before_system_memory(
    planning, narrowed, description, collections, caplog
):
    gpu = narrowed(**partial_bar(description, unit=64 * MIB))
    held = [gpu.zeros(64 * MIB, "u1") for _ in range(24)]
    assert ([*map(heap_of, held)], collections, caplog.text) == ([0] * 8 + [2] * 16, [], "")
    assert heap_of(gpu.zeros(64 * MIB, "u1")) == 1


def test_a_devices_memory_is_all_its_own_heaps(description):
    def own(shape):
        shaped = replace(description, **shape(description))
        return sum(shaped.heap_sizes[heap] for heap in shaped.own_heaps) / GIB

    assert [own(shape) for shape in (apu, partial_bar, discrete)] == [8.5, 24, 1]


def test_a_full_card_spills_to_the_next_memory_and_says_so(small_card, caplog):
    gpu = small_card(16, 16)
    held = [gpu.zeros(3 * MIB) for _ in range(2)]
    assert [*map(heap_of, held)] == [0, 1]
    assert "is full" in caplog.text
    with pytest.raises(vkc.OutOfMemoryError, match=r"allocate 12\.0 MiB.*12\.0 MiB of 16\.0 MiB"):
        gpu.zeros(3 * MIB)


def test_garbage_is_collected_before_a_spill(small_card):
    gpu = small_card(16)
    cycle = [gpu.zeros(12 * MIB, "u1")]
    cycle.append(cycle)
    del cycle
    assert heap_of(gpu.zeros(12 * MIB, "u1")) == 0


@pytest.mark.parametrize("later", [2, 12])
@pytest.mark.parametrize("count", [4, 6])
def test_freed_video_memory_is_used_before_any_other(small_card, count, later):
    gpu = small_card(32)
    held = [gpu.zeros(7 * MIB, "u1") for _ in range(count)]
    del held
    held = [gpu.zeros(later * MIB, "u1") for _ in range(24 // later)]
    assert {*map(heap_of, held)} == {0}


def test_a_nearly_full_heap_still_pools_small_arrays(narrowed, description, spy):
    gpu = narrowed(**discrete(description, 320 * MIB))
    held, calls = [gpu.zeros(106 * MIB, "u1") for _ in range(3)], spy("vkAllocateMemory")
    held += [gpu.zeros(256) for _ in range(1000)]
    assert len(calls) == 1


def test_a_driver_that_has_said_no_is_not_asked_at_every_step(small_card, vk, spy, monkeypatch):
    """Another program holds most of the card, and there is no budget to say so."""
    gpu, real, refusals = small_card(64), vk.vkAllocateMemory, iter([True] * 2)
    full = vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
    monkeypatch.setattr(vk, "vkAllocateMemory", lambda *a: full if next(refusals, 0) else real(*a))
    assert heap_of(gpu.zeros(20 * MIB, "u1")) == 1
    calls = spy("vkAllocateMemory")
    assert (heap_of(gpu.zeros(20 * MIB, "u1")), calls) == (1, [])


@pytest.fixture
def budgeted(narrowed, description, vk, monkeypatch):
    """Opens a device whose heaps have these budgets. The list may change later."""
    if not description.has("memoryBudget"):
        pytest.skip("this driver has no memory budget")

    def open_device(kind, mebibytes):
        def report(handle, chain):
            budget = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT *", chain.pNext)
            budget.heapBudget[0:2] = [size * MIB for size in mebibytes]
            budget.heapUsage[0:2] = gpu._backend.pools.heaps._used

        monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties2", report)
        shape = memory(description, kind, [64 * MIB] * 2, (LOCAL, 0), (HOST, 1))
        gpu = narrowed(**shape | dict(info=replace(description.info, kind=kind)))
        return gpu

    return open_device


def heaps_of_three(gpu):
    return [*map(heap_of, [gpu.zeros(16 * MIB, "u1") for _ in range(3)])]


def test_the_budget_decides_when_to_spill_but_fails_nothing(budgeted):
    assert heaps_of_three(budgeted("discrete", [24, 24])) == [0, 1, 0]


def test_arrays_return_to_the_card_when_its_budget_recovers(budgeted):
    budgets = [24, 64]
    gpu = budgeted("discrete", budgets)
    assert heaps_of_three(gpu) == [0, 1, 1]
    budgets[0] = 64
    assert heaps_of_three(gpu) == [0, 0, 0]


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
@pytest.mark.parametrize("budgets", [[24, 8], [24, 64]])
def test_a_loop_beyond_the_budget_settles_too(budgeted, spy, collections, kind, budgets):
    gpu = budgeted(kind, budgets)
    assert requests_once_settled(lambda: heaps_of_three(gpu), spy, collections) == []


@pytest.mark.parametrize("shape", ["only mappable", "resizable bar", "intel mac"])
def test_dlpack_does_not_share_a_cards_memory(narrowed, description, shape):
    x = narrowed(**SHAPES[shape](description)).array(normal(3))
    with pytest.raises(BufferError, match="copy=True"):
        np.from_dlpack(x)


@pytest.mark.parametrize("shape", [apu, linux_apu])
def test_dlpack_shares_an_apus_memory(narrowed, description, shape):
    x = narrowed(**shape(description)).array(normal(3))
    assert np.shares_memory(np.from_dlpack(x), np.from_dlpack(x))
