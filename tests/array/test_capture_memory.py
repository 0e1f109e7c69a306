"""Recordings share their memory, and give it up when it is needed."""

import copy
import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest
from helpers import counted, normal
from hypothesis import given
from hypothesis import strategies as st
from shapes import CACHED, COHERENT, LOCAL, MIB, VISIBLE, memory
from simulation import plan_only

from benchmarks import transformer
from vkcompute import Parameter, nn, ops, optim
from vkcompute._engine.workspace import Lifetime, plan_memory

SIZE = transformer.Size(layers=2, width=128, heads=4, batch=4, length=64, vocabulary=2000)


def memory_of_steps(gpu, capture, lengths):
    model = transformer.model(nn, SIZE).to(gpu)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0)

    @capture
    def step(tokens):
        optimizer.zero_grad()
        nn.cross_entropy(model(tokens), tokens.reshape(-1)).backward()
        optimizer.step()

    for length in [lengths[0], *lengths, *lengths]:
        step(np.zeros((SIZE.batch, length), int))
    return gpu.stats()


@pytest.mark.slow
@pytest.mark.any_driver
def test_eight_lengths_take_the_memory_of_the_longest_and_that_of_an_eager_step(
    narrowed, vk, description, monkeypatch
):
    plan_only(vk, description, monkeypatch)
    gpus = [narrowed() for _ in range(3)]
    eager = memory_of_steps(gpus[0], lambda f: f, [64])
    longest = memory_of_steps(gpus[1], gpus[1].capture, [64])
    several = memory_of_steps(gpus[2], gpus[2].capture, range(57, 65))
    assert several.bytes_allocated <= several.peak_bytes <= 1.05 * longest.bytes_allocated
    assert longest.peak_bytes <= 1.1 * eager.peak_bytes


def test_accumulating_over_three_lengths_needs_few_recordings_and_no_new_commands(
    gpu, spy, recordings, static
):
    def train(capture):
        nn.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(gpu)
        optimizer = optim.SGD(model.parameters(), 0.01)

        @capture
        def learn(x):
            model(x).mean().backward()

        for turn, rows in enumerate(np.random.default_rng(0).integers(1, 4, 200), 1):
            learn(normal((rows, 4), turn))
            if turn % 4 == 0:
                optimizer.step(), optimizer.zero_grad()
            if turn == 150:
                made = spy("vkAllocateCommandBuffers")
        return model.state_dict(), len(made)

    weights, command_buffers = train(partial(gpu.capture, static=static))
    np.testing.assert_equal(weights, train(lambda f: f)[0])
    assert (len(recordings), command_buffers) == (6, 0)


def test_a_gradient_that_is_held_is_not_overwritten(gpu, static):
    w = nn.Parameter(gpu.ones(100))

    @partial(gpu.capture, static=static)
    def differentiate(x):
        w.grad = None
        (w * x * x).sum().backward()

    held = []
    for x in range(40):
        differentiate(np.full(100, x, np.float32))
        held.append(w.grad)
    assert [float(g[99]) for g in held] == [x * x for x in range(40)]
    del differentiate
    gc.collect()
    assert counted(gpu, held.clear).bytes_allocated == -39 * 512


def test_a_step_that_slices_a_data_set_holds_about_one_batch(gpu, recordings):
    data = normal((15 * MIB // 1024, 256))
    total = gpu.capture(lambda start: ops.exp(data[start : start + 64]).sum())
    tracemalloc.start()
    try:
        work = counted(gpu, lambda: [float(total(64 * i)) for i in range(64)])
        on_host = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert float(total(640)) == pytest.approx(np.exp(data[640:704]).sum(), 1e-5)
    assert (len(recordings), work.bytes_allocated < 3 * 2**16, on_host < MIB) == (1, True, True)


def test_recordings_give_way_before_memory_spills(narrowed, description, caplog):
    types = (LOCAL, 0), (VISIBLE | COHERENT | CACHED, 1)
    gpu = narrowed(**memory(description, "discrete", [16 * MIB, 64 * MIB], *types))
    total = gpu.capture(lambda x, n: (gpu.ones(n * MIB // 4) * x).sum())
    for _ in range(2):
        assert float(total(np.float32(2), 5)) == 10 * MIB // 4
        assert gpu.stats().bytes_allocated >= 10 * MIB
        assert float(gpu.ones(3 * MIB)[-1]) == 1
    assert "is full" not in caplog.text


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 9), st.integers(0, 9)), max_size=25))
def test_ranges_that_live_at_the_same_time_never_overlap(wishes):
    lifetimes = [Lifetime(size, first, first + length) for size, first, length in wishes]
    positions = plan_memory(lifetimes, [(3, 9)], 1, 16)
    for time in range(20):
        live = [
            range(p, p + x.size)
            for p, x in zip(positions, lifetimes, strict=True)
            if x.first <= time <= x.last
        ]
        assert len({i for own in live for i in own}) == sum(map(len, live))
        assert all(
            3 <= own[0] <= own[-1] < 9 if own[0] < 2**40 else own[-1] % 2**40 < 16 for own in live
        )


@pytest.mark.no_shader
def test_the_peak_is_the_most_that_was_allocated(compute):
    compute.reset_peak()
    start = compute.stats().bytes_allocated
    compute.zeros(2**18)
    assert (compute.stats().bytes_allocated, compute.stats().peak_bytes) == (start, start + 2**20)
    compute.reset_peak()
    assert compute.stats().peak_bytes == start


def test_a_copy_of_a_temporary_that_is_not_used_again_takes_no_memory(gpu):
    def changed_copies(x):
        y = x * 2
        for i in range(3):
            y = copy.copy(y)
            y[i] = -1
        return y[:4] * 1

    x, found = gpu.ones(MIB), []
    gpu.reset_peak()
    work = counted(gpu, lambda: found.append(gpu.capture(lambda: changed_copies(x))()))
    assert found[0].tolist() == [-1, -1, -1, 2] and work.peak_bytes < 1.5 * x.nbytes


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=8), st.integers(0, 9))
def test_copies_in_a_capture_stay_apart(gpu, steps, first_result):
    def function(x):
        arrays = [x, x + 1]
        for number, (source, copies) in enumerate(steps):
            if copies:
                arrays.append(copy.copy(arrays[source % len(arrays)]))
            else:
                arrays[source % len(arrays)][number] = arrays[-1][0] + 10
        return arrays[first_result % len(arrays) :: 2]

    found = gpu.capture(function)(np.arange(8, dtype=np.float32))
    np.testing.assert_array_equal(found, function(np.arange(8, dtype=np.float32)))


def test_a_step_does_not_hold_the_gradients_that_it_replaces(compute, static):
    weight = Parameter(compute.ones((512, 512)))

    def step(x):
        weight.grad = None
        (x @ weight).sum().backward()

    captured, x = compute.capture(step, static=static), np.ones((1, 512), np.float32)
    captured(x), compute.reset_peak()
    assert counted(compute, lambda: [captured(x) for _ in range(3)]).peak_bytes < weight.nbytes / 2
