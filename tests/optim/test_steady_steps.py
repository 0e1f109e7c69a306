"""A step on the same device arrays as the last one skips its checks, and still sees every edit."""

import copy
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, assert_close, counted, f32, normal, parameter, run_python
from hypothesis import given
from hypothesis import strategies as st
from shapes import discrete

import vkcompute as vkc
from vkcompute import optim


def swap_gradients(run):
    run.gradients.reverse()
    for p, gradient in zip(run.params, run.gradients, strict=True):
        p.grad = gradient


def replace_a_gradient(run):
    run.params[0].grad = run.gradients[0] = None  # The new one may well get the old one's id.
    run.params[0].grad = run.gradients[0] = run.compute.array(normal(3, run.optimizer.steps_taken))


def reorder(run):
    run.group["params"].reverse()


def reload(run):
    saved = run.optimizer.state_dict()
    saved["param_groups"][0]["eps"] = 0.5
    run.optimizer.load_state_dict(saved)


EDITS = {
    "nothing": lambda run: None,
    "rate": lambda run: run.group.update(lr=run.group["lr"] / 2),
    "betas as a list": lambda run: run.group.update(betas=[0.5, 0.6]),
    "betas in place": lambda run: type(x := run.group["betas"]) is list and x.reverse(),
    "option": lambda run: run.group.update(max_grad_norm=0.1, amsgrad=True),
    "setting removed": lambda run: run.group.pop("eps", None),
    "default": lambda run: run.optimizer.defaults.update(eps=0.25),
    "weights": lambda run: setattr(run.params[1], "data", run.compute.ones(3)),
    "values": lambda run: run.gradients[1].write(f32([1, 2, 3])),
    "gradients swapped": swap_gradients,
    "gradient replaced": replace_a_gradient,
    "order": reorder,
    "mask": lambda run: run.optimizer.set_mask(run.params[0], [1, 0, 1]),
    "count": lambda run: run.optimizer.state[run.params[1]].__setitem__("step", 9),
    "state dropped": lambda run: run.optimizer.state.pop(run.params[0]),
    "reloaded": reload,
    "one skipped": lambda run: run.optimizer.step(gradients=[None, run.gradients[1]]),
}


def trained(compute, edits, passes_gradients):
    gradients = [compute.array(normal(3, i)) for i in range(2)]
    params = [parameter(compute.zeros(3), gradient) for gradient in gradients]
    optimizer = optim.Adam(params, lr=0.1)
    run = SimpleNamespace(**locals(), group=optimizer.param_groups[0])
    for edit in ["nothing", *edits]:
        EDITS[edit](run)
        for _ in range(3):
            optimizer.step(gradients=gradients if passes_gradients else None)
    return [p.numpy() for p in params]


@pytest.mark.parametrize("passes_gradients", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_has_the_effect_that_it_has_on_the_cpu(gpu, edit, passes_gradients):
    ours, expected = (trained(x, [edit], passes_gradients) for x in (gpu, vkc.Compute("cpu")))
    assert_close(ours, expected)


@given(st.lists(st.sampled_from([*EDITS]), max_size=6), st.booleans())
def test_so_has_any_series_of_them(gpu, edits, passes_gradients):
    ours, expected = (trained(x, edits, passes_gradients) for x in (gpu, vkc.Compute("cpu")))
    assert_close(ours, expected, 1e-4)


def test_a_wrong_edit_is_still_refused(gpu):
    p = parameter(gpu.zeros(2), gpu.ones(2))
    optimizer = optim.SGD([p], lr=1)
    optimizer.step(), optimizer.step()
    optimizer.param_groups[0]["learning_rate"] = 2
    with pytest.raises(ValueError, match="did you mean 'lr'"):
        optimizer.step()
    assert p.tolist() == [-2, -2]


def test_a_parameter_of_another_class_may_change_at_any_time(gpu):
    p = SimpleNamespace(data=gpu.zeros(1), grad=gpu.ones(1))
    optimizer = optim.SGD([p], lr=1)
    optimizer.step(), optimizer.step()
    p.grad, old = gpu.full(1, 5.0), p.grad
    optimizer.step()
    assert (p.data.tolist(), old.tolist()) == ([-7], [1])


def test_backward_notices_a_repeated_step(gpu):
    p = parameter(gpu.ones(2), gpu.ones(2))
    optimizer = optim.SGD([p], lr=1)
    optimizer.step(), optimizer.step()
    loss = (p * p).sum()
    optimizer.step(), optimizer.step()
    with pytest.raises(vkc.Error, match="changed in place"):
        loss.backward()


def test_a_gradient_that_a_signals_handler_drops_during_a_step_stays_dropped(gpu, vk, monkeypatch):
    p, submit = parameter(gpu.zeros(1), gpu.ones(1)), vk.vkQueueSubmit
    optimizer = optim.SGD([p], lr=1)
    before = signal.signal(signal.SIGTERM, lambda *_: optimizer.zero_grad())
    with monkeypatch.context() as patch:
        patch.setattr(
            vk, "vkQueueSubmit", lambda *x: signal.raise_signal(signal.SIGTERM) or submit(*x)
        )
        optimizer.step()
    signal.signal(signal.SIGTERM, before)
    optimizer.step()
    assert (p.grad, p.item()) == (None, -1)


def test_an_iterator_in_the_place_of_a_groups_list_is_refused(gpu):
    p = parameter(gpu.zeros(1), gpu.ones(1))
    optimizer = optim.SGD([p], lr=1)
    optimizer.step()
    optimizer.param_groups[0]["params"] = iter([p])
    with pytest.raises(TypeError, match="must be a list"):
        optimizer.step()


def test_a_subclass_may_give_its_own_attributes_any_names(gpu):
    class Mine(optim.AdamW):
        rule, fixed, scalars = "cosine", ("embedding",), None

    optimizer = Mine([p := parameter(gpu.zeros(1), gpu.ones(1))], lr=1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(p.data, [-1])


def test_a_copy_steps_its_own_parameters(gpu):
    optimizer = optim.SGD([parameter(gpu.zeros(1), gpu.ones(1))], lr=1)
    optimizer.step(), optimizer.step()
    twin = copy.deepcopy(optimizer)
    twin.step()
    assert [x.param_groups[0]["params"][0].item() for x in (optimizer, twin)] == [-2, -3]


def test_on_a_card_it_records_nothing_even_without_waiting(narrowed, description, spy):
    gpu = narrowed(**discrete(description))
    p, (w, m) = parameter(gpu.zeros(5), gpu.ones(5)), (gpu.zeros(5), gpu.zeros(5))
    optimizer = optim.SGD([p], lr=lambda t: t)

    def steps(count):
        for t in range(count):
            optimizer.step()
            gpu.learning.sgd_update(w, p.grad, m, learning_rate=t)

    steps(1)
    calls = spy("vkBeginCommandBuffer")
    assert (counted(gpu, lambda: steps(30)).submits, calls) == (60, [])
    assert (float(p.data[0]), float(w[0])) == (-sum(range(31)), -sum(range(30)))


@pytest.mark.any_driver
def test_a_step_takes_few_python_calls(gpu):
    """In a process of its own, since pytest's faulthandler adds calls."""
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import vkcompute as vkc
        from floor import python_calls, waited_steps
        print(*map(python_calls, waited_steps(vkc.Compute({gpu.device!r})).values()))
    """
    few, many, passed, direct = map(int, run_python(code).stdout.split())
    assert few == many <= 40
    assert passed <= 40
    assert direct <= 50


def test_a_direct_call_checks_arrays_that_it_has_not_had_before(gpu):
    w, g = gpu.zeros(4), gpu.ones(4)
    for _ in range(2):
        gpu.learning.sgd_update(w, g, learning_rate=1)
    with pytest.raises(ValueError, match="a gradient is part of"):
        gpu.learning.sgd_update(w, w, clear_grad=True)
    with pytest.raises(ValueError, match="another device"):
        vkc.Compute("cpu").learning.sgd_update(w, g)
    gpu.learning.sgd_update(g, w, learning_rate=1)
    np.testing.assert_array_equal([w, g], [[-2] * 4, [3] * 4])
