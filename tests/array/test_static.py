"""What a static function sees once its Python has stopped, and what it refuses."""

import copy
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, f32, normal, run_python

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute.optim import schedules


def test_the_python_stops_after_two_calls_of_each_kind(gpu):
    calls = []
    scaled = gpu.capture(lambda x, n: calls.append(n) or x * n + f32([1]), static=True)
    for turn in range(5):
        assert scaled(f32([turn]), 2).tolist() == [2 * turn + 1]
        assert scaled(f32([turn, 0]), 2).tolist() == [2 * turn + 1, 1]
        assert scaled(f32([turn]), n=3).tolist() == [3 * turn + 1]
    assert calls == [2, 2, 3] * 2


def test_the_decorator_takes_the_option(gpu):
    calls = []

    @gpu.capture(static=True)
    def doubled(x):
        calls.append(x.shape)
        return 2 * x

    assert [float(doubled(f32([turn]))) for turn in range(4)] == [0, 2, 4, 6]
    assert len(calls) == 2


def test_a_dict_of_arguments_may_come_in_any_order(gpu):
    difference = gpu.capture(lambda batch: batch["a"] - batch["b"], static=True)
    a, b = f32([5]), f32([3])
    assert [float(difference(x)) for x in [dict(a=a, b=b)] * 3 + [dict(b=b, a=a)] * 3] == [2] * 6


class Scaled(nn.Module):
    def __init__(self):
        self.factor, self.weight = 2, vkc.Parameter(f32([1]))

    def forward(self, x):
        return x * self.factor * self.weight * getattr(self.weight, "gain", 1) + self.training


ASSIGNMENTS = {
    "an attribute": (lambda m: setattr(m, "factor", 3), 4),
    "eval": (lambda m: m.eval(), 2),
    "data": (lambda m: setattr(m.weight, "data", m.weight.data * 5), 11),
    "contents": (lambda m: m.weight.data.write(5), 11),
    "a parameter's own attribute": (lambda m: setattr(m.weight, "gain", 4), 9),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_assignments_to_a_module_or_parameter_are_seen(gpu, name):
    model, (assign, expected) = Scaled().to(gpu), ASSIGNMENTS[name]
    run = gpu.capture(model, static=True)
    assert [float(run(f32([1]))) for _ in range(3)] == [3] * 3
    assign(model)
    assert [float(run(f32([1]))) for _ in range(3)] == [expected] * 3


def test_assigning_what_is_there_already_costs_no_trace(gpu):
    model, calls = Scaled().to(gpu), []
    run = gpu.capture(lambda x: calls.append(1) or nn.Dropout(0)(model(x)), static=True)
    for _ in range(5):
        model.train()
        run(f32([1]))
    assert len(calls) == 2


def test_no_grad_and_autocast_are_seen(gpu):
    x = f32([[1 + 2**-12]])
    square = gpu.capture(lambda x: x @ x, static=True)
    assert min(float(square(x)) for _ in range(3)) > 1
    with vkc.autocast("float16"):
        assert float(square(x)) == 1


def test_a_loss_scale_follows_overflows(gpu):
    def train(capture):
        w, scale = vkc.Parameter(gpu.ones(1)), schedules.LossScale(8, interval=2)
        optimizer = optim.SGD([w], 0.5, grad_scale=scale, skip_nonfinite=True)

        @capture
        def step(x):
            optimizer.zero_grad()
            scale.scale((w * x).sum()).backward()
            optimizer.step()

        return [(step(f32([x])), float(w.grad), float(w.data)) for x in (1, 1, 1, np.inf, 1, 1, 1)]

    assert train(lambda f: gpu.capture(f, static=True)) == train(lambda f: f)


def test_a_group_that_is_added_later_is_zeroed_too(gpu):
    a, b = (vkc.Parameter(gpu.ones(1)) for _ in range(2))
    optimizer = optim.SGD([a])
    zero = gpu.capture(optimizer.zero_grad, static=True)
    zero(), zero(), zero()
    optimizer.add_param_group({"params": [b]})
    b.grad = gpu.ones(1)
    zero()
    assert b.grad is None


def test_sparse_gradients_are_replayed(gpu):
    def train(capture):
        nn.manual_seed(0)
        table = nn.Embedding(9, 2, sparse=True).to(gpu)
        optimizer = optim.SparseAdam(table.parameters(), 0.1)
        learn = capture(lambda rows: (table(rows) ** 2).sum().backward())
        update = capture(lambda: (optimizer.step(), optimizer.zero_grad()))
        for turn in range(6):
            learn(np.array([turn, 8])), learn(np.array([0, turn])), update()
        return table.weight.tolist()

    assert train(lambda f: gpu.capture(f, static=True)) == train(lambda f: f)


def test_gradients_stay_right_when_the_workspace_is_given_up(gpu):
    w = vkc.Parameter(gpu.ones(3))

    def differentiate(x):
        w.grad = None
        (w * x).sum().backward()

    differentiate = gpu.capture(differentiate, static=True)
    for turn in range(6):
        differentiate(normal(3, turn))
        if turn == 4:
            vkc.Compute(gpu.device).close()
    assert w.grad.tolist() == normal(3, 5).tolist()


CHANGING = {
    "a number": lambda gpu, x, n: x * n,
    "a host array": lambda gpu, x, n: x * np.full(1, n),
    "its results": lambda gpu, x, n: (x, n),
    "its operations": lambda gpu, x, n: x[:n] * 1,
    "a number.": lambda gpu, x, n: gpu.learning.sgd_update(x, x * 1, learning_rate=n),
}


@pytest.mark.parametrize("what", CHANGING)
def test_a_function_that_never_repeats_itself_raises(gpu, what):
    counter, x = count(1), np.ones(9, np.float32)
    function = gpu.capture(lambda x: CHANGING[what](gpu, x, next(counter)), static=True)
    with pytest.raises(vkc.Error, match=f"cannot be static.*{what}"):
        for _ in range(5):
            function(x)


@pytest.mark.parametrize("what", CHANGING)
def test_checking_raises_where_a_replay_would_have_differed(gpu, what):
    hidden = iter([1, 1, 1, 2])
    function = gpu.capture(lambda x: CHANGING[what](gpu, x, next(hidden)), static=True, check=True)
    for _ in range(3):
        function(f32([1, 2]))
    with pytest.raises(vkc.Error, match=f"would have differed.*{what}"):
        function(f32([5, 6]))


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda box, x: setattr(box, "h", box.h + x), "which device arrays"),
        (lambda box, x: box.log.append(x + 1), "keeps elsewhere"),
    ],
)
def test_arrays_that_only_the_python_could_carry_on_raise(gpu, keep, message):
    box = SimpleNamespace(h=gpu.zeros(1), log=[])
    function = gpu.capture(lambda x: keep(box, x), static=True)
    with pytest.raises(vkc.Error, match=message):
        for _ in range(5):
            function(f32([1]))


REFUSED = {
    "assign to Scaled.factor": lambda t: setattr(t.model, "factor", 3),
    "assign to Parameter.data": lambda t: setattr(t.model.weight, "data", t.total),
    "two steps": lambda t: t.optimizer.step(),
    "read an optimizer's settings": lambda t: t.optimizer.settings(),
    "read steps_taken": lambda t: t.optimizer.steps_taken,
    "manual_seed": lambda t: nn.manual_seed(0),
    "observe": lambda t: schedules.ReduceOnPlateau(1).observe(1),
    "edit param_groups": lambda t: t.optimizer.param_groups[0].update(lr=next(t.rates)),
    "detach": lambda t: t.total.__iadd__(t.model.weight.sum()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_replay_would_lose_is_refused(gpu, message):
    t = SimpleNamespace(model=Scaled().to(gpu), total=gpu.zeros(()), rates=count(1.0))
    t.optimizer = optim.SGD(t.model.parameters())

    def step():
        t.optimizer.minimize(t.model(f32([1])).sum())
        REFUSED[message](t)

    step = gpu.capture(step, static=True)
    with pytest.raises(vkc.Error, match=f"static function cannot.*{message}"):
        step(), step()
    assert t.optimizer.steps_taken == (message == "edit param_groups")


@pytest.mark.any_driver
def test_a_step_takes_few_python_calls(gpu, description):
    """In a process of its own, since pytest's faulthandler adds calls."""
    if description.info.kind != "software":
        pytest.skip("on a card, reading the loss takes a further copy")
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import vkcompute as vkc
        from capture import mlp_step, python_calls
        gpu = vkc.Compute({gpu.device!r})
        x = gpu.ones(64)
        steps = mlp_step(gpu), mlp_step(gpu, static=True), mlp_step(gpu, 19, static=True)
        print(*[python_calls(f) for f in (lambda: x + x, *steps)])
    """
    eager, traced, static, deep = map(int, run_python(code).stdout.split())
    assert eager <= 35
    assert traced <= 1200
    assert deep <= static <= 120


def test_making_another_module_does_not_run_the_python_again(gpu):
    calls, layer = [], nn.Linear(2, 2).to(gpu)
    run = gpu.capture(lambda x: calls.append(1) or layer(x), static=True)
    for _ in range(5):
        nn.Dropout(0.1), run(f32([1, 2]))
    assert len(calls) == 2


def test_a_copy_of_a_parameter_keeps_its_gradient(gpu):
    w = vkc.Parameter(gpu.ones(1))

    @gpu.capture(static=True)
    def backward(x):
        w.grad = None
        (w * x).sum().backward()

    for turn in range(4):
        backward(f32([turn]))
    twin = copy.copy(w)
    backward(f32([7]))
    assert (twin.grad.tolist(), w.grad.tolist()) == ([3], [7])
