"""A captured function does what the same function does eagerly, in one submit."""

import copy
import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import INCREMENT, counted, f32, normal
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn, optim


def trainer(compute, capture=True, **options):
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
        compute.capture if capture else lambda f: f, (step, learn, update)
    )
    return t


def batch(seed, size=8):
    return normal((size, 8), seed), np.random.default_rng(seed).integers(4, size=size)


def bits(t):
    gradients = [None if p.grad is None else p.grad.numpy() for p in t.model.parameters()]
    return t.model.state_dict(), gradients, t.optimizer.state_dict()["state"]


def assert_replay_equals_eager(compute, script, **options):
    captured, eager = trainer(compute, **options), trainer(compute, capture=False, **options)
    np.testing.assert_equal(*([np.asarray(x) for x in [*script(t)]] for t in (captured, eager)))
    np.testing.assert_equal(bits(captured), bits(eager))
    return captured


def test_replays_advance_schedules_counts_and_dropout(maths):
    def script(t):
        for seed in range(12):
            x, labels = batch(seed, 4 if seed % 3 == 2 else 8)
            yield t.step(x * (np.nan if seed == 4 else 1), labels)
            yield t.optimizer.grad_norm

    options = dict(max_grad_norm=0.5, skip_nonfinite=True, ema_decay=0.9)
    t = assert_replay_equals_eager(maths, script, **options)
    assert (t.optimizer.steps_taken, t.optimizer.skipped_steps) == (11, 1)
    assert t.traces == (2 if maths.backend == "vulkan" else 12)


def test_gradients_accumulate_across_captured_calls(maths):
    def script(t):
        for seed in range(12):
            yield t.learn(*batch(seed))
            if seed % 3 == 2:
                t.update()

    assert assert_replay_equals_eager(maths, script).traces in (2, 12)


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
def test_changes_between_calls_are_seen(gpu, change):
    def script(t):
        t.device = gpu
        for seed in range(5):
            yield t.step(*batch(seed))
            if seed == 1:
                CHANGES[change](t)

    assert assert_replay_equals_eager(gpu, script).traces <= 2


@pytest.mark.any_driver
@pytest.mark.parametrize("shape", ["discrete", "non-coherent", "tiny ranges"])
def test_on_other_devices(narrowed, description, shape):
    compute = narrowed(**SHAPES[shape](description))
    assert_replay_equals_eager(compute, lambda t: [t.step(*batch(i, 200)) for i in range(3)])


@pytest.mark.parametrize("resident", [False, True])
def test_a_replay_is_one_submit_and_moves_only_the_batch_and_the_loss(gpu, resident):
    t, (x, labels) = trainer(gpu), batch(0, 400)
    given = [gpu.array(x), gpu.array(labels)] if resident else [x, labels]
    float(t.step(*given))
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


def test_arguments_and_results_may_nest(maths):
    inner = maths.capture(lambda x: x.T)

    @maths.capture
    def function(pair, *, scale, shift):
        return {"sum": [inner(pair["a"] + pair["b"]) * scale + shift], "view": pair["a"].T, "n": 3}

    for scale, shift in [(2, 0), (2, 1), (3, 1)]:
        a = normal((2, 3), shift)
        result = function({"a": maths.array(a.T).T, "b": a}, scale=scale, shift=np.float32(shift))
        np.testing.assert_allclose(result["sum"][0], 2 * a.T * scale + shift, 1e-6, 1e-6)
        assert (result["view"].numpy().tolist(), result["n"]) == (a.T.tolist(), 3)


def test_kernels_direct_calls_and_writes_are_replayed(gpu):
    increment, total, weights = gpu.kernel(INCREMENT), gpu.zeros(2), gpu.zeros(2)

    @gpu.capture
    def function(x):
        fresh, blank = gpu.array(f32([1, 2])), gpu.zeros(2)
        for array in (x, total, fresh, blank):
            increment(array, groups=1)
        gpu.learning.sgd_update(weights, fresh, learning_rate=1)
        return fresh + blank

    x = gpu.zeros(2)
    assert [function(x).numpy().tolist() for _ in range(3)] == [[3, 4]] * 3
    assert [a.numpy().tolist() for a in (x, total, weights)] == [[3, 3], [3, 3], [-6, -9]]


@pytest.mark.parametrize(
    "read", [float, bool, np.asarray, lambda x: x.reshape(1, 1).T[:, 0].item()]
)
def test_reading_is_refused(backend, read):
    with pytest.raises(vkc.Error, match="inside a captured function"):
        backend.capture(lambda x: read(x.sum()))(np.ones(3))
    assert float(backend.zeros(1) + 1) == 1


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("resident", [False, True])
def test_a_label_out_of_range_stops_the_whole_step(gpu, first, resident):
    t, (x, labels) = trainer(gpu), batch(0)
    place = gpu.array if resident else np.asarray
    if not first:
        t.step(x, place(labels))
    before = bits(t)
    with pytest.raises(IndexError, match="label 7 is out of range"):
        t.step(x, place(np.full(8, 7)))
    np.testing.assert_equal(bits(t), before)
    assert np.isfinite(float(t.step(x, place(labels))))


def test_indices_computed_in_a_replay_are_checked_after_it(maths):
    table = maths.array(f32([5, 6, 7]))
    following = maths.capture(lambda i: table[i + 1])
    assert following(np.array([1, 0])).numpy().tolist() == [7, 6]
    with pytest.raises(IndexError, match="row 2000000001"):
        following(np.array([0, 2_000_000_000]))


def test_what_cannot_be_replayed_is_refused_and_changes_nothing(gpu):
    t, cpu, host = trainer(gpu), vkc.Compute("cpu"), optim.SGD([np.ones(2, np.float32)], device=gpu)
    before = bits(t)
    for action, message in [
        (t.optimizer.step, "only one step"),
        (lambda: t.optimizer.grad_norm, "grad_norm cannot be read"),
        (lambda: cpu.zeros(2) + 1, "another device"),
        (lambda: host.step(gradients=[np.ones(2)]), "needs device arrays"),
    ]:
        with pytest.raises((vkc.Error, TypeError, ValueError), match=message):
            gpu.capture(lambda a=action: (t.eager_step(*batch(0)), a()))()
        np.testing.assert_equal(bits(t), before)
    with pytest.raises(ValueError, match="the capture's device"):
        t.step(cpu.zeros((8, 8)), batch(0)[1])


def test_a_gradient_read_by_hand_is_the_current_one(maths):
    w = vkc.Parameter(maths.zeros(1))

    @maths.capture
    def differentiate(x):
        w.grad = None
        (w * x).sum().backward()

    @maths.capture
    def update():
        w.data -= w.grad

    for x in (np.ones(1), np.ones(100), np.ones(1)):
        differentiate(x)
        update()
    assert float(w.data) == -102


def test_a_modules_members_may_be_replaced(maths):
    class Model(nn.Module):
        def forward(self, x):
            traces.append(x)
            self.kept = self.layers[0](x) * self.scale
            return self.kept

    model, traces = Model(), []
    model.layers, model.scale = [nn.ReLU()], maths.array([1.0])
    run = maths.capture(model)
    assert [float(run(torch.tensor([x]))) for x in (-1.0, 2.0, 3.0)] == [0, 2, 3]
    assert len(traces) == (1 if maths.backend == "vulkan" else 3)
    model.scale = maths.array([5.0])
    assert float(run(f32([1]))) == 5
    model.layers[0] = nn.Sigmoid()
    assert float(run(f32([0]))) == 2.5


def test_a_write_inside_a_capture_is_repeated_by_each_replay(maths):
    scratch = maths.zeros(2)

    @maths.capture
    def add_to_constants(x):
        scratch.write([1.0, 2.0])
        scratch[...] = scratch + x
        return scratch

    assert [add_to_constants(f32([x, x])).numpy().tolist() for x in (1, 5)] == [[2, 3], [6, 7]]


def test_effects_that_a_replay_would_lose_are_refused(gpu):
    t, total = trainer(gpu, ema_decay=0.5), gpu.zeros(())
    twin = copy.deepcopy(t.optimizer)

    def edit_twin():
        twin.param_groups[0]["lr"] = 0.5
        twin.step()

    def edit():
        t.optimizer.param_groups[0]["lr"] = 0.5
        t.eager_step(*batch(0))

    def add_to(a, b):
        a += 1
        return a + b

    for function, arguments, message in [
        (edit, (), "param_groups"),
        (edit_twin, (), "param_groups"),
        (lambda: total.__iadd__(t.model[0].bias.sum()), (), "detach"),
        (lambda: t.optimizer.averaged().__enter__(), (), "average"),
        (add_to, (total, total), "another way"),
        (lambda: SimpleNamespace(loss=total + 1), (), "not in a SimpleNamespace"),
    ]:
        with pytest.raises((vkc.Error, TypeError, ValueError), match=message):
            gpu.capture(function)(*arguments)
    assert (float(total), t.optimizer.steps_taken) == (0, 0)


def test_recordings_that_can_never_serve_again_are_freed(gpu):
    t = trainer(gpu)

    def reload_and_step():
        t.optimizer.load_state_dict(t.optimizer.state_dict())
        t.step(*batch(0))

    reload_and_step(), reload_and_step()
    gpu.synchronize(), gc.collect()
    work = counted(gpu, lambda: (reload_and_step(), gpu.synchronize(), gc.collect()))
    assert work.bytes_allocated == 0
