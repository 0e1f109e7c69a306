"""Whatever changes between calls, a replay equals the eager run or raises."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import f32, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import vkcompute as vkc
from vkcompute import nn, ops, optim

GLOBAL_SCALE = 1.0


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
        return (
            sum(((self.head(x) - self.mean) ** p).mean() for p in self.options["powers"])
            * GLOBAL_SCALE
        )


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


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_of_a_module_is_seen(gpu, edit):
    script = [(None, 2), (None, 2), (None, 2), (edit, 2), (None, 2), (edit, 2)]
    np.testing.assert_equal(
        run_script(gpu, script, gpu.capture), run_script(gpu, script, lambda f: f)
    )


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.none() | st.sampled_from([*EDITS]), st.integers(1, 3)), max_size=12),
    st.booleans(),
)
def test_random_edits_between_calls(gpu, script, check):
    captured = run_script(gpu, script, lambda f: gpu.capture(f, check=check))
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
programs = st.lists(
    st.tuples(st.sampled_from([*STEPS]), st.integers(0, 99), st.integers(0, 99)),
    min_size=1,
    max_size=10,
)


@settings(max_examples=25)
@given(
    programs,
    programs,
    st.lists(st.sampled_from(["learn", "other", "update", "edit"]), min_size=3, max_size=8),
)
def test_random_programs_give_the_bits_of_the_eager_run(gpu, first, second, calls):
    def results(capture):
        nn.manual_seed(0)
        net = nn.Linear(4, 4).to(gpu)
        net.program, optimizer, seen = first, optim.Adam(net.parameters(), 0.1), []

        def learn(x, program=None):
            values = [x, net(x)]
            for name, i, j in program or net.program:
                values.append(STEPS[name](values[i % len(values)], values[j % len(values)]))
            (values[-1] + values[1]).sum().backward()
            return values[-1]

        learn, update = capture(learn), capture(lambda: (optimizer.step(), optimizer.zero_grad()))
        for turn, call in enumerate(calls):
            if call == "edit":
                net.program = net.program[::-1]
            seen.append(
                update()
                if call == "update"
                else learn(gpu.array(normal((4, 4), turn)), second if call == "other" else None)
            )
        return [np.asarray(x) for x in seen], net.state_dict()

    np.testing.assert_equal(results(gpu.capture), results(lambda f: f))


def test_what_forward_leaves_on_a_module_is_that_of_the_latest_call(maths):
    class Model(nn.Module):
        def forward(self, x):
            self.aux = x.sum()

    model, left = Model(), []
    run = maths.capture(model)
    for values in ([1, 1], [1, 1, 1], [5, 5], [7, 7, 7], [9, 9]):
        run(f32(values))
        left.append(model.aux)
    assert [*map(float, left)] == [2, 3, 10, 21, 18]


@pytest.mark.parametrize("home", ["module", "list", "dict", "object", "variable"])
def test_state_that_the_function_replaces_is_carried_on_with_few_recordings(gpu, home):
    module, box, plain, variable, traces = (
        nn.Identity(),
        [gpu.zeros(())],
        SimpleNamespace(),
        gpu.zeros(()),
        [],
    )
    module.h, plain.h, items = gpu.zeros(()), gpu.zeros(()), {"h": gpu.zeros(())}

    @gpu.capture
    def advance(x):
        nonlocal variable
        traces.append(1)
        match home:
            case "module":
                h = module.h = 2 * module.h + x
            case "list":
                h = box[0] = 2 * box[0] + x
            case "dict":
                h = items["h"] = 2 * items["h"] + x
            case "object":
                h = plain.h = 2 * plain.h + x
            case _:
                h = variable = 2 * variable + x
        return h + 0

    assert [float(advance(np.float32(1))) for _ in range(6)] == [1, 3, 7, 15, 31, 63]
    assert len(traces) == 1


def test_an_array_that_is_also_reached_in_an_unseen_way_is_not_mistaken_for_its_successor(gpu):
    model = nn.Identity()
    model.a = gpu.ones(())
    first = lru_cache(lambda: model.a)
    first()
    difference = gpu.capture(lambda: model.a - first())
    assert float(difference()) == 0
    model.a = gpu.full((), 5.0)
    assert float(difference()) == 4


def test_outer_variables_are_seen(gpu, monkeypatch):
    factor, table, options = 1, np.ones(1), SimpleNamespace(shift=0, unrelated=0)
    traces = []

    def helper(x):
        return x * GLOBAL_SCALE

    @gpu.capture
    def function(x):
        traces.append(1)
        return helper(x) * factor * table + options.shift

    results = [float(function(f32([1])))]
    factor = 2
    results.append(float(function(f32([1]))))
    for change in (
        lambda: table.fill(3),
        lambda: monkeypatch.setitem(globals(), "GLOBAL_SCALE", 5),
        lambda: setattr(options, "shift", 1),
        lambda: setattr(options, "unrelated", 1),
    ):
        change()
        results.append(float(function(f32([1]))))
    assert (results, len(traces)) == ([1, 2, 6, 30, 31, 31], 5)


@pytest.mark.slow
def test_python_that_has_to_run_every_time_does_so_with_a_warning(gpu, caplog):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    history, rng, twin = [], np.random.default_rng(0), np.random.default_rng(0)
    count, collect = gpu.capture(Counting()), gpu.capture(lambda x: history.append(x + 1))
    noise = gpu.capture(lambda x: x + rng.integers(100))
    for turn in range(1, 18):
        collect(np.int32(turn))
        assert (int(count(np.int32(1))), int(noise(np.int32(0)))) == (turn, twin.integers(100))
    assert [*map(int, history)] == [*range(2, 19)]
    assert "recorded anew at every call, because of a change to Counting.calls" in caplog.text


@pytest.mark.parametrize("on_host", [False, True])
def test_a_mask_stays_one(backend, on_host):
    x = backend.array([10.0, 11, 12, 13])
    mask = x.numpy() > 11.5 if on_host else x > 11.5
    pick = backend.capture(lambda x, m: x[m].sum())
    assert float(pick(x, np.int32([0, 0, 1, 1]))) == 42
    with pytest.raises(TypeError, match="mask"):
        pick(x, mask)
    assert backend.capture(lambda m: ~m)(mask).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda gpu, x, n: x * n, "operation 0, Elementwise"),
        (lambda gpu, x, n: x * np.full(1, n), "host array"),
        (lambda gpu, x, n: (x, n), "its result"),
        (lambda gpu, x, n: gpu.learning.sgd_update(x, x * 1, learning_rate=n), "host array"),
        (lambda gpu, x, n: x[:n] * 1, "operation 0"),
    ],
)
def test_checking_raises_where_a_replay_would_have_differed(gpu, use, message):
    hidden = iter([1, 1, 2])
    function = gpu.capture(lambda x: use(gpu, x, next(hidden)), check=True)
    function(f32([1, 2])), function(f32([3, 4]))
    with pytest.raises(vkc.Error, match=f"would have differed.*{message}"):
        function(f32([5, 6]))


def test_an_array_from_a_call_that_failed_says_so(gpu):
    left = []
    with pytest.raises(ZeroDivisionError):
        gpu.capture(lambda x: (left.append(x + 1), 1 / 0))(f32([1]))
    for use in (left[0].numpy, lambda: left[0] + 1, gpu.capture(lambda: left[0] + 1)):
        with pytest.raises(vkc.Error, match="has no values"):
            use()


def test_one_thread_records_while_another_makes_optimizers(gpu):
    made, done = [], threading.Event()

    def make():
        while not done.is_set():
            made[:] = [*made[-300:], optim.SGD([np.ones(1)], device="cpu")]

    thread = threading.Thread(target=make)
    thread.start()
    try:
        assert [int(gpu.capture(lambda x: x + 1)(np.int32(i))) for i in range(60)] == [
            *range(1, 61)
        ]
    finally:
        done.set()
        thread.join()


def test_thousands_of_arguments_and_of_chained_views(gpu):
    given, x = [gpu.full(1, i) for i in range(3000)], gpu.ones(4)
    for turn in range(1200):
        x = x.reshape((2, 2) if turn % 2 else (4,))
    assert float(gpu.capture(lambda arrays: arrays[-1] + x.sum())(given)) == 3003


class Settings:
    scale = 1.0

    def __init__(self):
        self.epoch, self.gain = 1, 1.0

    @property
    def warmth(self):
        return self.epoch * 2

    def loss(self, x):
        return x * self.gain


class Derived(Settings):
    def loss(self, x):
        return super().loss(x) + 1


def scaled_by(x, settings):
    return x * settings.gain


def with_a_default(s):
    def function(x, *, settings=s.settings):
        return x * settings.gain

    return function


# Each is a function of the program's state, and an edit of that.
READS = {
    "a helper's argument": (lambda s: lambda x: scaled_by(x, s.settings), "settings.gain = 3"),
    "a property": (lambda s: lambda x: x * s.settings.warmth, "settings.epoch = 3"),
    "a class": (lambda s: lambda x: x * s.settings.scale, "type(settings).scale = 3"),
    "a class's default": (lambda s: lambda x: x * s.settings.scale, "settings.scale = 3"),
    "the same in a module": (lambda s: lambda x: x * s.net.settings.scale, "settings.scale = 3"),
    "super": (lambda s: s.settings.loss, "settings.gain = 3"),
    "a default": (with_a_default, "settings.gain = 3"),
    "a computed name": (lambda s: lambda x: x * getattr(s.settings, s.name), "settings.gain = 3"),
    "hasattr": (lambda s: lambda x: x * hasattr(s.settings, "new"), "settings.new = 1"),
    "a parameter's": (lambda s: lambda x: x * s.net.weight.factor, "net.weight.factor = 3"),
    "a rate": (
        lambda s: lambda x: x * s.optimizer.param_groups[0]["lr"],
        "optimizer.param_groups[0]['lr'] = 3",
    ),
}


@pytest.mark.parametrize("read", READS)
def test_plain_objects_are_seen_however_they_are_reached(gpu, read):
    def results(capture):
        s = SimpleNamespace(settings=type("Own", (Derived,), {})(), name="gain")
        s.net = nn.Linear(1, 1).to(gpu)
        s.net.settings, s.net.weight.factor = s.settings, 2
        s.optimizer = optim.SGD(s.net.parameters(), 0.5)
        make, edit = READS[read]
        function = capture(make(s))
        before = float(function(gpu.ones(1)))
        exec(edit, {}, vars(s))
        return before, float(function(gpu.ones(1)))

    assert len({*(eager := results(lambda f: f))}) == 2
    assert results(gpu.capture) == eager


class Trainer:
    def __init__(self, gpu):
        self.calls, self.total, self.queue, self.log = 0, gpu.zeros(()), [4, 3, 2, 1], []
        self.host, self.legacy, self.python = np.zeros(1), np.random.RandomState(0), Random(0)

    def warms_up(self, x):
        self.calls += 1
        return x * min(1, self.calls / 3)

    def keeps_a_mean(self, x):
        self.total = self.total + x.sum()
        self.calls += 1

    def pops(self, x):
        return x * self.queue.pop()

    def starts_a_list(self, x):
        self.log.clear()
        self.log.extend([x + 1] * (1 + len(x)))

    def logs_an_object(self, x):
        self.log.append(DeviceTable(x + 1))

    def gains_an_attribute(self, x):
        self.last = x + 1

    def counts_in_numpy(self, x):
        self.host[0] += 1
        return x * self.host

    def draws(self, x):
        return x * self.legacy.rand() + self.python.random()

    def draws_from_numpys_own(self, x):
        return x * np.random.rand()  # noqa: NPY002


@pytest.mark.parametrize("method", [name for name in vars(Trainer) if "__" not in name])
def test_a_function_that_changes_its_own_object_equals_the_eager_run(gpu, method):
    def results(capture):
        np.random.seed(0)  # noqa: NPY002
        trainer, seen = Trainer(gpu), []
        step = capture(getattr(trainer, method))
        for turn in range(4):
            seen += [step(gpu.full(1 + turn % 2, turn + 1.0)), getattr(trainer, "last", None)]
        seen += [trainer.calls, trainer.total, *[getattr(x, "array", x) for x in trainer.log]]
        return [np.asarray(x).tolist() for x in seen]

    assert results(gpu.capture) == results(lambda f: f)


def test_an_outer_counter_that_is_read_is_not_frozen(gpu):
    calls, counts = 0, [0]

    def alternating(x):
        nonlocal calls
        calls += 1
        return x * (calls % 2)

    class Reader(nn.Module):
        def forward(self, x):
            return x * counts[0]

    def counting(x, reader=Reader()):  # noqa: B008
        counts[0] += 1
        return reader(x)

    for function, expected in [(alternating, [1, 0, 1]), (counting, [1, 2, 3])]:
        captured = gpu.capture(function)
        assert [int(captured(np.int32(1))) for _ in range(3)] == expected


def test_what_only_shares_a_name_or_is_only_measured_causes_no_recording(gpu):
    net, traces, data = nn.Linear(1, 1).to(gpu), [], np.zeros(100)
    loop = Settings()
    loop.optimizer, loop.step, net.state = optim.SGD(net.parameters()), 0, (gpu.zeros(1),) * 2

    @gpu.capture
    def train(x):
        traces.append(1)
        loop.optimizer.zero_grad()
        (net(x).sum() * loop.gain / len(data)).backward()
        loop.optimizer.step()
        h, c = net.state
        net.state = h + x, c + h

    for _ in range(6):
        train(f32([1]))
        loop.step, loop.epoch, data[0] = loop.step + 1, loop.epoch + 1, loop.step
    assert ([*map(float, net.state)], len(traces)) == ([6, 15], 2)


def test_a_recording_does_not_keep_a_replaced_module(gpu):
    net, held = nn.Sequential(nn.Identity()), []
    run = gpu.capture(net)
    for _ in range(4):
        setattr(net, "0", nn.Sequential(nn.Linear(64, 64)).to(gpu))
        run(np.ones(64)).numpy()
        held.append(gpu.stats().bytes_allocated)
    assert held[1] == held[-1]
