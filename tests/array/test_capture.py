"""A captured function does what the same function does eagerly, in one submit."""

import gc
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import INCREMENT, counted, f32, normal, slow
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn, optim


def trainer(compute, static=False, capture=True, **options):
    nn.manual_seed(0)
    layers = nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2, seed=1), nn.Linear(16, 4)
    t = SimpleNamespace(model=nn.Sequential(*layers).to(compute), traces=0)
    t.optimizer = optim.AdamW(t.model.parameters(), lambda step: 0.1 / (1 + step), **options)

    def learn(x, labels):
        t.traces += 1
        loss = nn.cross_entropy(t.model(x), labels)
        loss.backward()
        return loss

    def update():
        t.optimizer.step()
        t.optimizer.zero_grad()

    def step(x, labels):
        t.optimizer.zero_grad()
        loss = learn(x, labels)
        t.optimizer.step()
        return loss

    t.eager_step = step
    t.step, t.learn, t.update = map(
        partial(compute.capture, static=static) if capture else lambda f: f, (step, learn, update)
    )
    return t


def batch(seed, size=8):
    return normal((size, 8), seed), np.random.default_rng(seed).integers(4, size=size)


def bits(t):
    gradients = [None if p.grad is None else p.grad.numpy() for p in t.model.parameters()]
    return t.model.state_dict(), gradients, t.optimizer.state_dict()["state"]


def assert_replay_equals_eager(compute, script, static, **options):
    captured, eager = (
        trainer(compute, static, **options),
        trainer(compute, capture=False, **options),
    )
    np.testing.assert_equal(*([np.asarray(x) for x in [*script(t)]] for t in (captured, eager)))
    np.testing.assert_equal(bits(captured), bits(eager))
    return captured


def test_replays_advance_schedules_counts_and_dropout(compute, static, recordings):
    def script(t):
        for seed in range(12):
            x, labels = batch(seed, 4 if seed % 3 == 2 else 8)
            yield t.step(x * (np.nan if seed == 4 else 1), labels)
            yield t.optimizer.grad_norm

    options = dict(max_grad_norm=0.5, skip_nonfinite=True, ema_decay=0.9)
    t = assert_replay_equals_eager(compute, script, static, **options)
    assert (t.optimizer.steps_taken, t.optimizer.skipped_steps) == (11, 1)
    on_vulkan = compute.backend == "vulkan"
    assert (len(recordings), t.traces) == (2 * on_vulkan, 4 if static and on_vulkan else 12)


def test_gradients_accumulate_across_captured_calls(compute, static):
    def script(t):
        for seed in range(12):
            yield t.learn(*batch(seed))
            if seed % 3 == 2:
                t.update()

    traces = assert_replay_equals_eager(compute, script, static).traces
    assert traces == (4 if static and compute.backend == "vulkan" else 12)


CHANGES = {
    "eval": lambda t: t.model.eval(),
    "freeze": lambda t: t.model[0].requires_grad_(False),
    "dropout": lambda t: setattr(t.model[2], "p", 0.7),
    "rebind": lambda t: setattr(t.model[0].bias, "data", t.model[0].bias.data * 2),
    "load": lambda t: t.model.load_state_dict({"0.bias": np.ones(16)}, strict=False),
    "rate": lambda t: t.optimizer.param_groups[0].update(lr=0.5),
    "option": lambda t: t.optimizer.param_groups[0].update(amsgrad=True, max_grad_norm=0.1),
    "mask": lambda t: t.optimizer.set_mask(t.model[0].bias, np.arange(16) % 2),
    "reset": lambda t: t.optimizer.state.clear(),
    "resume": lambda t: t.optimizer.load_state_dict(t.optimizer.state_dict()),
    "eager step": lambda t: t.eager_step(*batch(9)),
    "partial step": lambda t: t.optimizer.step(gradients=[None, f32([1] * 16), None, None]),
    "round trip": lambda t: t.optimizer.to("cpu").to(t.device),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_calls_are_seen(gpu, change, static, recordings):
    def script(t):
        t.device = gpu
        for seed in range(8):
            yield t.step(*batch(seed))
            if seed == 3:
                CHANGES[change](t)

    traces = assert_replay_equals_eager(gpu, script, static).traces
    assert len(recordings) <= 2
    assert traces <= 5 or not static


@pytest.mark.any_driver
@pytest.mark.parametrize("shape", ["discrete", slow("non-coherent"), slow("tiny ranges")])
def test_on_other_devices(narrowed, description, shape):
    compute = narrowed(**SHAPES[shape](description))
    assert_replay_equals_eager(compute, lambda t: [t.step(*batch(i, 200)) for i in range(4)], True)


@pytest.mark.parametrize("resident", [False, True])
def test_a_replay_is_one_submit_and_moves_only_the_batch_and_the_loss(gpu, resident, static):
    t, (x, labels) = trainer(gpu, static), batch(0, 400)
    given = [gpu.array(x), gpu.array(labels)] if resident else [x, labels]
    float(t.step(*given)), float(t.step(*given))
    work = counted(gpu, lambda: float(t.step(*given)))
    # A card's memory is read through a copy.
    assert work.submits == 1 + (
        not t.model[0].bias.data._tensor.storage.memory.spans[0].block.fast_to_read
    )
    assert (work.bytes_downloaded, work.bytes_allocated) == (4, 0)
    assert work.bytes_uploaded == 4 + (0 if resident else x.nbytes + 4 * 400)  # with dropout's key


def test_intermediate_memory_is_reused_and_the_cache_is_bounded(gpu):
    @gpu.capture
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x.sum()

    def call(sizes):
        for size in sizes:
            assert float(chain(np.zeros(size))) == 50 * size

    assert counted(gpu, lambda: call([1024])).bytes_allocated < 4 * 4096
    call(range(1000, 1010))
    assert counted(gpu, lambda: call(range(1010, 1024))).bytes_allocated <= 0


def test_a_recordings_memory_is_its_own(gpu):
    double = gpu.capture(lambda x: (x + 1) * 2 + np.ones(64))
    first = double(np.zeros(64))
    others = [gpu.array(np.full(64, 7, np.float32)) for _ in range(20)]
    assert (float(double(np.ones(64))[0]), float(first[0])) == (5, 3)
    assert all((other.numpy() == 7).all() for other in others)


def test_arguments_and_results_may_nest(compute, static):
    inner = compute.capture(lambda x: x.T)

    @partial(compute.capture, static=static)
    def function(pair, *, scale, shift):
        return {"sum": [inner(pair["a"] + pair["b"]) * scale + shift], "view": pair["a"].T, "n": 3}

    for scale, shift in [(2, 0), (2, 1), (2, 2), (3, 1)]:
        a = normal((2, 3), shift)
        result = function({"a": compute.array(a.T).T, "b": a}, scale=scale, shift=np.float32(shift))
        np.testing.assert_allclose(result["sum"][0], 2 * a.T * scale + shift, 1e-6, 1e-6)
        assert (result["view"].numpy().tolist(), result["n"]) == (a.T.tolist(), 3)


def test_kernels_direct_calls_and_writes_are_replayed(gpu, static):
    increment, total, weights = gpu.kernel(INCREMENT), gpu.zeros(2), gpu.zeros(2)

    @partial(gpu.capture, static=static)
    def function(x):
        fresh, blank = gpu.array(f32([1, 2])), gpu.zeros(2)
        for array in (x, total, fresh, blank):
            increment(array, groups=1)
        gpu.learning.sgd_update(weights, fresh, learning_rate=1)
        return fresh + blank

    x = gpu.zeros(2)
    assert [function(x).numpy().tolist() for _ in range(3)] == [[3, 4]] * 3
    assert [a.numpy().tolist() for a in (x, total, weights)] == [[3, 3], [3, 3], [-6, -9]]


@pytest.mark.no_shader
@pytest.mark.parametrize(
    "read", [float, bool, np.asarray, lambda x: x.reshape(1, 1).T[:, 0].item()]
)
def test_reading_is_refused(compute, read):
    with pytest.raises(vkc.Error, match="inside a captured function"):
        compute.capture(lambda x: read(x.sum()))(np.ones(3))
    assert float(compute.zeros(1) + 1) == 1


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("resident", [False, True])
def test_a_label_out_of_range_stops_the_whole_step(gpu, first, resident, static):
    t, (x, labels) = trainer(gpu, static), batch(0)
    place = gpu.array if resident else np.asarray
    for _ in range(0 if first else 3):
        t.step(x, place(labels))
    before = bits(t)
    with pytest.raises(IndexError, match="label 7 is out of range"):
        t.step(x, place(np.full(8, 7)))
    np.testing.assert_equal(bits(t), before)
    assert np.isfinite(float(t.step(x, place(labels))))


def test_indices_computed_in_a_replay_are_checked_after_it(compute, static):
    table = compute.array(f32([5, 6, 7]))
    following = compute.capture(lambda i: table[i + 1], static=static)
    assert [following(np.array([1, 0])).tolist() for _ in range(3)] == [[7, 6]] * 3
    with pytest.raises(IndexError, match="row 2000000001"):
        following(np.array([0, 2_000_000_000])).numpy()


def test_a_call_that_fails_changes_no_array_gradient_or_optimizer(gpu):
    t, cpu, host = trainer(gpu), vkc.Compute("cpu"), optim.SGD([np.ones(2, np.float32)], device=gpu)
    t.eager_step(*batch(1))
    before = bits(t)
    for action, message in [
        (lambda: signal.raise_signal(signal.SIGINT), None),
        (lambda: t.optimizer.averaged().__enter__(), "average"),
        (lambda: t.optimizer.grad_norm, "grad_norm cannot be read"),
        (lambda: cpu.zeros(2) + 1, "another device"),
        (lambda: host.step(gradients=[np.ones(2)]), "needs device arrays"),
    ]:
        with pytest.raises((vkc.Error, TypeError, ValueError, KeyboardInterrupt), match=message):
            gpu.capture(lambda a=action: (t.eager_step(*batch(0)), a()))()
        np.testing.assert_equal(bits(t), before)
        assert t.optimizer.steps_taken == 1
    with pytest.raises(ValueError, match="the capture's device"):
        t.step(cpu.zeros((8, 8)), batch(0)[1])


def test_a_gradient_read_by_hand_is_the_current_one(compute, static):
    w = vkc.Parameter(compute.zeros(1))

    @partial(compute.capture, static=static)
    def differentiate(x):
        w.grad = None
        (w * x).sum().backward()

    @partial(compute.capture, static=static)
    def update():
        w.data -= w.grad

    for x in (np.ones(1), np.ones(100), np.ones(1)) * 4:
        differentiate(x)
        update()
    assert float(w.data) == -408


@pytest.mark.parametrize("place", ["device", "NumPy", "torch", "view"])
def test_a_change_in_place_reaches_the_argument(compute, static, place):
    w = vkc.Parameter(compute.array([1.0, 2.0]))

    @partial(compute.capture, static=static)
    def add(total):
        total[:1] += (w * w).sum()

    total = {
        "device": compute.zeros(2),
        "NumPy": np.array([0, 0.1]),
        "torch": torch.zeros(2),
        "view": compute.zeros(4)[::2],
    }[place]
    for _ in range(4):
        add(total)
    assert total.tolist() == [20, 0.1 if place == "NumPy" else 0]


def test_an_array_that_is_written_and_reached_in_two_ways_is_refused(gpu, static):
    total, host = gpu.zeros(2), np.zeros(2, np.float32)

    def add_to(a, b):
        a += 1
        return a + b + total

    add_to = gpu.capture(add_to, static=static)
    assert [add_to(gpu.zeros(2), gpu.ones(2)).tolist() for _ in range(3)] == [[2, 2]] * 3
    for arguments in [(total, gpu.ones(2)), (gpu.ones(2),) * 2, (host, host[::-1])]:
        with pytest.raises(ValueError, match="another way"):
            add_to(*arguments)
    assert (total.tolist(), host.tolist()) == ([0, 0], [0, 0])


def test_work_whose_results_nothing_reads_is_dropped(gpu, static):
    def wasteful(x):
        for _ in range(10):
            (x @ x).sum()
        return x + 1

    function = gpu.capture(wasteful, static=static)
    for _ in range(3):
        assert counted(gpu, lambda: function(np.ones((4, 4)))).dispatches == 1


def test_a_write_inside_a_capture_is_repeated_by_each_replay(compute, static):
    scratch = compute.zeros(2)

    @partial(compute.capture, static=static)
    def add_to_constants(x):
        scratch.write([1.0, 2.0])
        scratch[...] = scratch + x
        return scratch

    assert [add_to_constants(f32([x, x])).numpy().tolist() for x in (1, 1, 5)][1:] == [
        [2, 3],
        [6, 7],
    ]


def test_recordings_that_can_never_serve_again_are_freed(gpu, static):
    t = trainer(gpu, static)

    def reload_and_step():
        t.optimizer.load_state_dict(t.optimizer.state_dict())
        t.step(*batch(0))

    reload_and_step(), reload_and_step()
    gpu.synchronize(), gc.collect()
    work = counted(gpu, lambda: (reload_and_step(), gpu.synchronize(), gc.collect()))
    assert work.bytes_allocated == 0
