"""A captured function equals the eager one, whatever its Python reads, assigns or draws."""

from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import f32, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import vkcompute as vkc
from vkcompute import nn, ops, optim
from vkcompute.optim import schedules


@dataclass(slots=True)
class Config:
    gain: float = 1.0


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        self.body, self.head = (
            nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3, seed=0)),
            nn.Linear(3, 3),
        )
        self.scale, self.act, self.table = np.float32(1), nn.tanh, np.ones(3, np.float32)
        self.config, self.options = Config(), {"powers": [1]}
        self.register_buffer("mean", np.zeros(3, np.float32))

    def loss(self, x):
        table = getattr(self.table, "array", self.table)
        x = self.act(self.body(x)) * self.scale * self.config.gain * table + self.shift
        self.mean += 0.1 * x.detach().mean(0)
        self.aux = x.sum()
        return sum(((self.head(x) - self.mean) ** p).mean() for p in self.options["powers"])


def linear(net, seed):
    nn.manual_seed(seed)
    return nn.Linear(3, 3).to(net.device)


EDITS = {
    "head": lambda net, n: setattr(net, "head", linear(net, n)),
    "layer": lambda net, n: setattr(net.body, "0", linear(net, n)),
    "append": lambda net, n: setattr(net.body, str(len(net.body)), nn.Sigmoid()),
    "numpy scalar": lambda net, n: setattr(net, "scale", np.float32(n)),
    "function": lambda net, n: setattr(net, "act", lambda x: x * n),
    "numpy contents": lambda net, n: net.table.fill(n),
    "device table": lambda net, n: setattr(net, "table", DeviceTable(net.device.full(3, n / 2))),
    "config": lambda net, n: setattr(net.config, "gain", n / 3),
    "list": lambda net, n: net.options["powers"].append(2),
    "class attribute": lambda net, n: setattr(type(net), "shift", n / 5),
    "instance attribute": lambda net, n: setattr(net, "shift", n / 7),
    "buffer": lambda net, n: setattr(net, "mean", net.device.full(3, float(n))),
    "data": lambda net, n: setattr(net.head.bias, "data", net.device.full(3, float(n))),
    "tie": lambda net, n: setattr(net.head.weight, "data", net.body[0].weight.data),
    "freeze": lambda net, n: net.body.requires_grad_(n % 2 == 0),
    "mode": lambda net, n: net.train(n % 2 == 0),
    "dropout": lambda net, n: setattr(net.body[1], "p", n / 10),
    "16 bits": lambda net, n: net.astype(np.float16),
    "zero_grad": lambda net, n: net.zero_grad(),
}


class DeviceTable:
    """An object of the program's own, with an array in it."""

    def __init__(self, array):
        self.array = array

    def fill(self, value):
        self.array.write(value)


def run_script(gpu, script, capture):
    nn.manual_seed(0)
    net = type("OwnNet", (Net,), {})().to(gpu)
    net.device, seen = gpu, []

    def learn(x):
        loss = net.loss(x)
        loss.backward()
        return loss

    learn = capture(learn)
    for turn, (edit, rows) in enumerate(script):
        if edit is not None:
            EDITS[edit](net, 2 + turn)
        seen.append(learn(normal((rows, 3), turn)))
        seen += [net.aux, net.mean.numpy()]
        seen += [None if p.grad is None else p.grad.numpy() for p in net.parameters()]
    return [x.numpy() if isinstance(x, vkc.Array) else x for x in seen]


def test_each_edit_of_a_module_is_seen(gpu):
    script = [(own, 2) for edit in EDITS for own in (None, edit)]
    np.testing.assert_equal(
        run_script(gpu, script, gpu.capture), run_script(gpu, script, lambda f: f)
    )


@settings(max_examples=10)
@given(st.lists(st.tuples(st.none() | st.sampled_from([*EDITS]), st.integers(1, 3)), max_size=12))
def test_random_edits_between_calls(gpu, script):
    captured = run_script(gpu, script, gpu.capture)
    np.testing.assert_equal(captured, run_script(gpu, script, lambda f: f))


def written_to_a_view(a, b):
    a = a * 1
    row = a[0]
    row += b[1]
    return a


STEPS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "product": lambda a, b: a @ b.T,
    "transpose": lambda a, b: a.T,
    "softmax": lambda a, b: nn.softmax(a),
    "sum": lambda a, b: a.sum(0) + b,
    "join": lambda a, b: ops.concatenate([a[2:], b[:2]]),
    "gather": lambda a, b: a[:, b.argmax(1)],
    "16 bits": lambda a, b: a.astype(np.float16),
    "in place": written_to_a_view,
    "checkpoint": lambda a, b: nn.checkpoint(lambda a: nn.Dropout()(ops.tanh(a * b)), a),
}


class World:
    """Python's own state, which the steps of a program use and change."""

    def __init__(self, optimizer):
        self.optimizer, self.calls, self.log, self.state = optimizer, 0, [], {}
        self.rng, self.random = np.random.default_rng(0), Random(0)
        self.batches, self.host = (normal((4, 4), i) for i in count()), np.ones((4, 4), np.float32)

    def counter(self, a, b):
        self.calls += 1
        return a * self.calls

    def loader(self, a, b):
        return a + next(self.batches)

    def noise(self, a, b):
        return a * self.rng.random((4, 4)) + self.random.random()

    def coin(self, a, b):
        return a + b if self.random.random() < 0.5 else a * b

    def shuffle(self, a, b):
        return a[self.rng.permutation(4)]

    def host_array(self, a, b):
        result = a * self.host
        self.host += 1
        return result

    def history(self, a, b):
        self.log.append(a.detach())
        return a + self.log[len(self.log) // 2]

    def carried(self, a, b):
        self.state["h"] = 0.5 * self.state.get("h", 0.0) + a.detach()
        return a * self.state["h"]

    def rate(self, a, b):
        self.optimizer.param_groups[0]["lr"] *= 0.9
        return a * self.optimizer.settings()["lr"] + self.optimizer.steps_taken

    def seed(self, a, b):
        nn.manual_seed(self.calls)
        return nn.Dropout()(a)


STATEFUL = [name for name in vars(World) if "__" not in name]


def programs(names):
    step = st.tuples(st.sampled_from(names), st.integers(0, 99), st.integers(0, 99))
    return st.lists(step, min_size=1, max_size=8)


def run_programs(gpu, first, second, calls, capture):
    nn.manual_seed(0)
    net = nn.Linear(4, 4).to(gpu)
    net.program, optimizer, seen = first, optim.Adam(net.parameters(), 0.1), []
    world = World(optimizer)

    def learn(x, program=None):
        values = [x, net(x)]
        for name, i, j in program or net.program:
            step = STEPS.get(name) or getattr(world, name)
            values.append(step(values[i % len(values)], values[j % len(values)]))
        (values[-1] + values[1]).sum().backward()
        return values[-1]

    learn, update = capture(learn), capture(lambda: (optimizer.step(), optimizer.zero_grad()))
    for turn, call in enumerate(calls):
        if call == "edit":
            net.program = net.program[::-1]
        x = gpu.array(normal((4, 4), turn))
        seen.append(update() if call == "update" else learn(x, second if call == "other" else None))
    seen += [*world.log, *world.state.values(), world.calls, world.rng.random()]
    return [np.asarray(x) for x in seen], net.state_dict()


calls = st.sampled_from(["learn", "learn", "other", "update", "edit"])


@given(programs([*STEPS, *STATEFUL]), programs(STATEFUL), st.lists(calls, min_size=3, max_size=8))
def test_random_programs_give_the_bits_of_the_eager_run(gpu, first, second, calls):
    results = partial(run_programs, gpu, first, second, calls)
    np.testing.assert_equal(results(gpu.capture), results(lambda f: f))


@settings(max_examples=10)
@given(programs([*STEPS]), programs([*STEPS]), st.lists(calls, min_size=3, max_size=5))
def test_random_static_programs_give_the_bits_of_the_eager_run(gpu, first, second, calls):
    results = partial(run_programs, gpu, first, second, [*calls, *["learn", "update"] * 4])
    np.testing.assert_equal(results(partial(gpu.capture, static=True)), results(lambda f: f))


def test_a_step_takes_each_batch_of_its_source(compute, recordings):
    loader = iter([np.full(4, n, np.float32) for n in (1, 2, 3)])
    step = compute.capture(lambda: (compute.ones(4) * next(loader)).sum())
    assert [float(step()) for _ in range(3)] == [4, 8, 12]
    assert len(recordings) <= 1

    large, rng = np.arange(5 * 2**20, dtype=np.float32), np.random.default_rng(0)
    first_rows = compute.capture(lambda: compute.zeros(4) + large[:4])
    for _ in range(3):
        rng.shuffle(large[:100])
        assert first_rows().tolist() == large[:4].tolist()


def test_a_step_draws_its_rows_with_torch(compute):
    data = torch.arange(1000.0)
    step = compute.capture(lambda: compute.zeros(3) + data[torch.randint(1000, (3,))])
    torch.manual_seed(0)
    ours = [step().tolist() for _ in range(3)]
    torch.manual_seed(0)
    assert ours == [torch.randint(1000, (3,)).tolist() for _ in range(3)]


def test_counters_and_schedules_go_on_inside(compute):
    w, plateau = vkc.Parameter(compute.zeros(1)), schedules.ReduceOnPlateau(1, "min", 0.5, 0)
    optimizer, global_step, rates = optim.SGD([w], plateau), 0, []

    @compute.capture
    def step(x):
        nonlocal global_step
        global_step += 1
        rates.append(x * optimizer.settings()["lr"])
        for _ in range(2):
            optimizer.minimize(w.sum())
        plateau.observe(1.0)

    while global_step < 4:
        step(np.float32(1))
    assert [*map(float, rates)] == [1, 1, 0.5, 0.25]
    assert (float(w.data), optimizer.steps_taken) == (-5.5, 8)


@pytest.mark.parametrize("numbers", [[0.5, 2.0, -3.0, 0.0, -0.0, np.inf], [3, -7, 2**31 - 1, 0]])
def test_a_number_that_changes_is_fed_and_gives_the_eager_bits(gpu, recordings, numbers):
    x = gpu.array(np.array([1, -1], type(numbers[0])), "f4" if 0.5 in numbers else "i4")
    scaled = gpu.capture(lambda n: (x * n, x + 1))
    assert [scaled(n)[0].numpy().tobytes() for n in numbers] == [
        (x * n).numpy().tobytes() for n in numbers
    ]
    assert len(recordings) == 2


def test_lists_and_dicts_among_the_arguments_may_be_changed(compute):
    @compute.capture
    def advance(state, log):
        state["h"] = 2 * state["h"] + state["x"]
        state["seen"].append(len(log))
        log.append(state["x"] + 1)

    x, seen, log = f32([1]), [], []
    state = dict(h=compute.zeros(1), x=x, seen=seen)
    for _ in range(3):
        advance(state, log)
    assert (float(state["h"]), seen, [*map(float, log)]) == (7, [0, 1, 2], [2, 2, 2])
    assert (state["x"] is x, state["seen"] is seen) == (True, True)


def test_a_graph_that_is_left_behind_can_be_differentiated_later(compute):
    w, left = vkc.Parameter(compute.array([3.0])), SimpleNamespace()
    compute.capture(lambda x: setattr(left, "loss", (w * w * x).sum()))(f32([2]))
    left.loss.backward()
    assert w.grad.tolist() == [12]


def test_work_that_differs_at_every_call_gets_a_warning(gpu, caplog):
    x = gpu.arange(20)
    pick = gpu.capture(lambda i: x[i])
    assert [int(pick(i)) for i in range(17)] == [*range(17)]
    assert "always recorded anew" in caplog.text


def test_what_forward_leaves_on_a_module_is_that_of_the_latest_call(compute):
    class Model(nn.Module):
        def forward(self, x):
            self.aux = x.sum()

    model, left = Model(), []
    run = compute.capture(model)
    for values in ([1, 1], [1, 1, 1], [5, 5], [7, 7, 7], [9, 9]):
        run(f32(values))
        left.append(model.aux)
    assert [*map(float, left)] == [2, 3, 10, 21, 18]


def test_state_that_the_function_replaces_is_carried_on_with_one_recording(gpu, recordings):
    h = gpu.zeros(())

    @gpu.capture
    def advance(x):
        nonlocal h
        h = 2 * h + x
        return h + 0

    assert [float(advance(np.float32(1))) for _ in range(6)] == [1, 3, 7, 15, 31, 63]
    assert len(recordings) == 1


@pytest.mark.no_shader
@pytest.mark.parametrize("on_host", [False, True])
def test_a_mask_stays_one(compute, on_host):
    x = compute.array([10.0, 11, 12, 13])
    mask = x.numpy() > 11.5 if on_host else x > 11.5
    pick = compute.capture(lambda x, m: x[m].sum())
    assert float(pick(x, np.int32([0, 0, 1, 1]))) == 42
    with pytest.raises(TypeError, match="mask"):
        pick(x, mask)
    assert compute.capture(lambda m: ~m)(mask).tolist() == [1, 1, 0, 0]


def test_arrays_that_a_failed_call_leaves_behind_have_their_values(gpu):
    total, left = gpu.ones(1), []

    def failing(x):
        total[...] += x
        left.append(total * 2)
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        gpu.capture(failing)(f32([1]))
    assert (float(total), float(left[0])) == (1, 4)


def test_threads_share_a_captured_function(gpu, static):
    double = gpu.capture(lambda x: x * 2, static=static)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda i: int(double(np.int32(i))), range(60))] == [*range(0, 120, 2)]


def test_thousands_of_arguments_and_of_chained_views(gpu):
    given, x = [gpu.full(1, i) for i in range(3000)], gpu.ones(4)
    for turn in range(1200):
        x = x.reshape((2, 2) if turn % 2 else (4,))
    assert float(gpu.capture(lambda arrays: arrays[-1] + x.sum())(given)) == 3003


def test_a_recording_does_not_keep_a_replaced_module(gpu, static):
    net, held = nn.Sequential(nn.Identity()), []
    run = gpu.capture(net, static=static)
    for _ in range(4):
        setattr(net, "0", nn.Sequential(nn.Linear(64, 64)).to(gpu))
        run(np.ones(64)).numpy()
        held.append(gpu.stats().bytes_allocated)
    assert held[1] == held[-1]


def test_numpy_scalars_and_text_among_the_arguments_stay_as_they_are(compute):
    data = compute.arange(8)
    summed = compute.capture(lambda i, names: data[i : i + len(names)].sum() * (i % 3))
    assert [int(summed(i, np.array(["a", "b"]))) for i in np.arange(3)] == [0, 3, 10]


def test_containers_keep_their_types(compute):
    class Batch(UserDict):
        x = property(lambda self: self["x"])

    class Losses(list):
        pass

    notes = ["plain"]
    losses = compute.capture(lambda batch: Losses([batch.x * 2]))(Batch(x=np.ones(1, "f4")))
    assert (type(losses), losses[0].tolist()) == (Losses, [2])
    assert compute.capture(lambda: notes)() is notes
