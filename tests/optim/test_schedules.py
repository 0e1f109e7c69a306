import itertools

import numpy as np
import pytest
import torch
from helpers import f32, normal, parameter, snapshot
from hypothesis import given
from hypothesis import strategies as st
from references import NAMES, richest
from torch.optim import lr_scheduler as theirs

from vkcompute import optim
from vkcompute.optim import schedules


def torch_values(make, steps, key="lr"):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9)
    scheduler, values = make(optimizer), []
    for _ in range(steps):
        values.append(optimizer.param_groups[0][key])
        optimizer.step()
        scheduler.step()
    return values


def warm_then_cosine(o):
    stages = [theirs.LinearLR(o, 0.25, 1, 5), theirs.CosineAnnealingLR(o, 40)]
    return theirs.SequentialLR(o, stages, [5])


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        (schedules.constant(0.1), lambda o: theirs.ConstantLR(o, 1)),
        (schedules.linear(0.1, 0.02, 20), lambda o: theirs.LinearLR(o, 1, 0.2, 20)),
        (schedules.warmup(0.1, 7, start=0.05), lambda o: theirs.LinearLR(o, 0.5, 1, 7)),
        (schedules.cosine(0.1, 39, 0.01), lambda o: theirs.CosineAnnealingLR(o, 39, 0.01)),
        (schedules.cosine_restarts(0.1, 7), lambda o: theirs.CosineAnnealingWarmRestarts(o, 7)),
        (
            schedules.cosine_restarts(0.1, 3, 0.01, growth=2),
            lambda o: theirs.CosineAnnealingWarmRestarts(o, 3, 2, 0.01),
        ),
        (schedules.step(0.1, 6, 0.5), lambda o: theirs.StepLR(o, 6, 0.5)),
        (schedules.exponential(0.1, 0.9), lambda o: theirs.ExponentialLR(o, 0.9)),
        (schedules.one_cycle(0.1, 41), lambda o: theirs.OneCycleLR(o, 0.1, 41)),
        (schedules.warmup(schedules.cosine(0.1, 40), 5, 0.025), warm_then_cosine),
        (
            schedules.join([schedules.linear(0.025, 0.1, 5), schedules.cosine(0.1, 40)], [5]),
            warm_then_cosine,
        ),
    ],
)
def test_schedules_match_torch(schedule, make):
    assert [schedule(t) for t in range(40)] == pytest.approx(torch_values(make, 40), 1e-9)


def test_one_cycle_beta_matches_torch():
    expected = torch_values(lambda o: theirs.OneCycleLR(o, 0.1, 41), 40, "momentum")
    assert [schedules.one_cycle_beta(41)(t) for t in range(40)] == pytest.approx(expected, 1e-9)


def test_schedules_that_torch_lacks():
    trapezium = schedules.warmup_stable_decay(4, 2, 2, 4)
    assert [trapezium(t) for t in range(10)] == [0, 2, 4, 4, 4, 3, 2, 1, 0, 0]
    noam = [2 * 512**-0.5 * min(t**-0.5, t * 4**-1.5) for t in range(1, 10)]
    assert [schedules.noam(512, 4, 2)(t) for t in range(9)] == pytest.approx(noam)


def test_lengths_of_0_and_1_and_steps_past_the_end():
    assert schedules.warmup(0.1, 0)(0) == schedules.warmup_stable_decay(0.1, 0, 1, 0)(0) == 0.1
    assert schedules.noam(4, 0)(0) == 0.5
    assert schedules.cosine(1, 10, 0.5)(15) == schedules.cosine(1, 0, 0.5)(0) == 0.5
    assert all(0 < schedules.one_cycle(1, 1, rise)(t) <= 1 for rise in (0, 1) for t in (0, 9))


@given(
    st.lists(st.floats(0.1, 2), max_size=40),
    st.fixed_dictionaries(
        dict(
            mode=st.sampled_from(["min", "max"]),
            patience=st.integers(0, 3),
            cooldown=st.integers(0, 2),
            threshold=st.sampled_from([0, 0.125]),
        )
    ),
)
def test_reduce_on_plateau_matches_torch(metrics, settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    reference = theirs.ReduceLROnPlateau(optimizer, factor=0.5, min_lr=0.01, **settings)
    schedule = schedules.ReduceOnPlateau(0.1, factor=0.5, floor=0.01, **settings)
    for metric in metrics:
        reference.step(metric)
        schedule.observe(metric)
        assert schedule(0) == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.cosine(0.1, -1), "steps"),
        (lambda: schedules.cosine(float("nan"), 1), "start"),
        (lambda: schedules.step(0.1, 0), "every"),
        (lambda: schedules.one_cycle(0.1, 10, rise=2), "rise"),
        (lambda: schedules.join([1, 2, 3], [5, 2]), "ascending"),
        (lambda: schedules.ReduceOnPlateau(1, "best"), "mode"),
        (lambda: optim.SGD([f32([1])], lr=schedules.constant(-1)), "lr"),
        (lambda: optim.SGD([f32([1])], lr=[0.1, -0.1]), "lr"),
        (lambda: optim.SGD([f32([1])], lr=schedules.warmup(-1, 10)), "lr"),
        (lambda: optim.SGD([f32([1])], lr=schedules.linear(1, -1, 10)), "lr"),
        (lambda: optim.SGD([f32([1])], lr=schedules.join([1, -1], [5])), "lr"),
        (lambda: optim.SGD([f32([1])], lr=[]), "empty"),
        (lambda: optim.Adam([f32([1])], betas=([0.9, 1.0], 0.9)), r"betas\[0\]"),
    ],
)
def test_wrong_schedules(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.with_numba
@pytest.mark.parametrize("form", [list, tuple, np.array, iter, lambda v: lambda t: v[min(t, 2)]])
def test_every_form_holds_its_last_value_and_serves_all_groups(compute, form):
    a, b = (parameter(f32([0]), f32([1])) for _ in range(2))
    groups = [{"params": a}, {"params": b, "lr_scale": 2}]
    optimizer = optim.SGD(groups, lr=form([1, 10, 100]), device=compute)
    for expected in (1, 10, 100, 100):
        assert optimizer.settings()["lr"] == expected
        optimizer.step()
    assert (a.data[0], b.data[0]) == (-211, -422)


def test_a_schedule_passes_a_metric_to_the_plateau_inside_it():
    plateau = schedules.ReduceOnPlateau(1, factor=0.5, patience=0)
    schedule = schedules.join([schedules.warmup(plateau, 2), plateau], [5])
    for _ in range(2):
        schedule.observe(1)
    assert schedule(9) == 0.5
    with pytest.raises(TypeError, match="no ReduceOnPlateau"):
        schedules.constant(1).observe(1)
    with pytest.raises(TypeError, match="call it"):
        optim.SGD([f32([1])], lr=schedules.cosine)


def test_an_iterator_given_in_mid_run_starts_there():
    p = parameter(f32([0]), f32([1]))
    optimizer = optim.SGD([p], lr=1, device="cpu")
    optimizer.step()
    optimizer.param_groups[0]["lr"] = itertools.count(10, 10)
    optimizer.step()
    optimizer.step()
    assert p.data[0] == -31


def test_a_bad_value_stops_the_step_and_uses_nothing_up():
    p = parameter(f32([0]), f32([1]))
    optimizer = optim.Adam([p], lr=iter([1, 2]), eps=lambda t: 1e-8 - t, device="cpu")
    optimizer.step()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="eps at step 1"):
        optimizer.step()
    assert snapshot(optimizer) == before
    optimizer.param_groups[0]["eps"] = 0
    assert optimizer.settings()["lr"] == 2


@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("name", NAMES)
def test_any_real_setting_can_be_scheduled(compute, name):
    def make():
        reals = dict(max_grad_norm=9, max_tensor_grad_norm=8, max_grad_value=1, grad_scale=2)
        p = parameter(normal(100), normal(100, 1))
        return p, optim.get(name, [p], device=compute, ema_decay=0.9, **reals, **richest(name))

    def faded(value, t):
        return tuple(faded(v, t) for v in value) if isinstance(value, tuple) else value * 0.9**t

    (scheduled_p, scheduled), (_, edited) = make(), make()
    reals = {k: v for k, v in edited.defaults.items() if isinstance(v, float) or k == "betas"}
    for key, value in reals.items():
        values = [faded(value, t) for t in range(5)]
        scheduled.param_groups[0][key] = (
            list(zip(*values, strict=True)) if key == "betas" else values
        )
    for t in range(5):
        edited.param_groups[0].update({key: faded(value, t) for key, value in reals.items()})
        edited.step()
        scheduled.step()
    assert snapshot(scheduled) == snapshot(edited)
    assert not np.array_equal(scheduled_p.data, normal(100))


def test_settings_that_change_in_place_are_seen():
    optimizer = optim.Adam([f32([0])], device="cpu")
    lr, betas = np.array(0.5), [0.5, 0.5]
    optimizer.param_groups[0].update(lr=lr, betas=betas)
    optimizer.settings()
    lr[...], betas[0] = 0.25, 0.25
    assert (optimizer.settings()["lr"], optimizer.settings()["betas"]) == (0.25, (0.25, 0.5))
