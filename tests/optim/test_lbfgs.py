"""L-BFGS against torch's, which in float64 it follows evaluation for evaluation."""

import copy
import inspect
import io

import numpy as np
import pytest
import torch
from helpers import assert_close, counted, joined, normal, slow, snapshot
from hypothesis import given
from hypothesis import strategies as st

import vkcompute as vkc
import vkcompute.torch
from vkcompute import Parameter, nn, optim

X, Y = normal((30, 5)), normal((30, 3), 1)
WOLFE = dict(line_search_fn="strong_wolfe")


def rosenbrock(cls, start, **settings):
    """Its optimizer, a closure, and the list of the points at which that was called."""
    point, visited = torch.tensor(start, dtype=torch.float64, requires_grad=True), []
    optimizer = cls([point], **settings)

    def closure():
        optimizer.zero_grad()
        visited.append(point.tolist())
        loss = (100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2).sum()
        loss.backward()
        return loss

    return optimizer, closure, visited


@given(
    st.integers(0, 1000),
    st.sampled_from([dict(lr=0.01), WOLFE, WOLFE | dict(lr=1e-3), WOLFE | dict(lr=50)]),
    st.fixed_dictionaries({"max_iter": st.integers(1, 5), "history_size": st.integers(1, 4)}),
    st.none() | st.integers(1, 30),
)
def test_it_visits_the_points_that_torch_visits(seed, search, sizes, max_eval):
    def visited(cls, **options):
        start, settings = normal(4, seed).tolist(), dict(max_eval=max_eval, **search, **sizes)
        optimizer, closure, points = rosenbrock(cls, start, **settings, **options)
        losses = [optimizer.step(closure).item() for _ in range(3)]
        (state,) = optimizer.state.values()
        return points, losses, [state["n_iter"], state["func_evals"], float(state["t"])]

    ours, theirs = visited(vkcompute.torch.LBFGS, device="cpu"), visited(torch.optim.LBFGS)
    for own, expected in zip(ours, theirs, strict=True):
        assert_close(own, expected, 1e-6)


def test_arguments_are_torchs():
    own, their = (inspect.signature(m.LBFGS).parameters.values() for m in (optim, torch.optim))
    assert [(p.name, p.default) for p in own][:-1] == [(p.name, p.default) for p in their]


def regression(compute, wrap=lambda closure: closure, factor=1, **settings):
    model = nn.Linear(5, 3)
    model.load_state_dict(dict(weight=normal((3, 5), 2), bias=normal(3, 3)))
    optimizer = optim.LBFGS(model.to(compute).parameters(), **settings)

    def closure():
        if not settings.get("clear_grad"):
            optimizer.zero_grad()
        loss = nn.mse_loss(model(X), Y) * np.sign(factor)
        (loss * abs(factor)).backward()
        return loss

    return model, optimizer, wrap(closure)


def torchs_regression(cls=torch.optim.LBFGS, dtype=torch.float64, **settings):
    params = [
        torch.tensor(x, dtype=dtype, requires_grad=True) for x in (normal((3, 5), 2), normal(3, 3))
    ]
    optimizer = cls(params, **settings)

    def closure():
        optimizer.zero_grad()
        outputs = torch.nn.functional.linear(torch.tensor(X, dtype=dtype), *params)
        loss = ((outputs - torch.tensor(Y)) ** 2).mean()
        loss.backward()
        return loss

    return params, optimizer, closure


@pytest.mark.parametrize("search", [{}, WOLFE], ids=["fixed", "Wolfe"])
@pytest.mark.parametrize(
    "options",
    [{}, slow(dict(factor=-1, maximize=True)), slow(dict(factor=8, grad_scale=8, clear_grad=True))],
    ids=str,
)
def test_a_model_on_the_device(compute, search, options):
    settings = dict(max_iter=2, max_eval=9, history_size=2, **search)
    model, optimizer, closure = regression(compute, compute.capture, **settings, **options)
    params, reference, their_closure = torchs_regression(**settings)
    for _ in range(2):
        assert abs(float(optimizer.step(closure))) == pytest.approx(
            reference.step(their_closure).item(), 1e-4
        )
    assert_close(joined(model.parameters()), joined(p.detach() for p in params), 1e-3)
    state, expected = optimizer.state[model.weight], reference.state[params[0]]
    assert state.keys() - {"step"} == expected.keys() - {"al"}
    assert all(isinstance(x, vkc.Array) for x in state["old_dirs"] + state["old_stps"])
    for key in ("old_dirs", "old_stps", "ro"):
        assert_close(joined(state[key]), joined(expected[key]), 1e-3)


def test_only_a_few_numbers_are_read_back(gpu):
    p, scales = Parameter(gpu.array(normal(10_000))), gpu.array(abs(normal(10_000, 1)))
    optimizer = optim.LBFGS([p], max_iter=10, clear_grad=True, **WOLFE)

    def closure():
        (loss := (p * p * scales).sum()).backward()
        return loss

    first = float(optimizer.step(closure))
    cost = counted(gpu, lambda: optimizer.step(closure))
    assert cost.bytes_downloaded + cost.bytes_uploaded < 1000
    assert float(closure()) < first / 1000


def test_state_dicts_go_to_torch_and_back(compute):
    settings = dict(max_iter=2, max_eval=9, history_size=3, dtype=torch.float32)
    expected, whole, closure = torchs_regression(**settings)
    saved = weights = None
    for cls in (torch.optim.LBFGS, vkcompute.torch.LBFGS) * 2:
        device = {} if cls is torch.optim.LBFGS else dict(device=compute)
        params, optimizer, own_closure = torchs_regression(cls, **settings, **device)
        if saved is not None:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
            for p, values in zip(params, weights, strict=True):
                p.data.copy_(values)
        optimizer.step(own_closure)
        whole.step(closure)
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
        weights = [p.detach() for p in params]
        assert_close(joined(weights), joined(p.detach() for p in expected), 1e-3)
    twin = copy.deepcopy(optimizer)
    assert twin.state[twin.param_groups[0]["params"][0]]["n_iter"] == 8


def test_a_resume_is_exact(compute, tmp_path):
    settings = dict(max_iter=2, history_size=2, ema_decay=0.5, **WOLFE)
    model, optimizer, closure = regression(compute, **settings)
    start, path = joined(model.parameters()), tmp_path / "state"
    optimizer.step(closure)
    middle = joined(model.parameters())
    with optimizer.averaged():
        assert_close(joined(model.parameters()), (start + middle) / 2)
    optimizer.save(path)
    other, resumed, other_closure = regression(compute)
    other.load_state_dict(model.state_dict())
    resumed.load(path)
    for _ in range(2):
        optimizer.step(closure), resumed.step(other_closure)
    assert snapshot(resumed) == snapshot(optimizer)
    assert optim.from_config(optimizer.get_config(), [normal(2)]).defaults == optimizer.defaults


def test_a_mask_gives_the_minimum_over_the_rest(compute):
    model, optimizer, closure = regression(compute, max_iter=50, **WOLFE)
    optimizer.set_mask(model.bias, np.zeros(3))
    optimizer.step(closure)
    assert (model.bias.numpy() == normal(3, 3)).all()
    assert_close(model.weight.numpy().T, np.linalg.lstsq(X, Y - normal(3, 3), rcond=None)[0], 1e-2)


def test_a_mask_that_comes_later_holds_the_weights_and_their_average(compute):
    model, optimizer, closure = regression(compute, max_iter=2, max_eval=9, ema_decay=0.9)
    optimizer.step(closure)
    optimizer.set_mask(model.bias, [1, 1, 0])
    before = model.bias.numpy()
    optimizer.step(closure)
    assert (model.bias.numpy() == before).tolist() == [False, False, True]
    assert float(optimizer.state[model.bias]["average"][2]) == before[2]


def test_plain_arrays_and_a_closure_that_moves_them(compute):
    x, gradient, target = np.float32([[0.5, 0.2]]).T, np.zeros((2, 1)), np.float32([[0], [3]])
    expected = torch.tensor(x)

    def closure():
        np.minimum(x, 1, out=x)
        gradient[...] = 2 * (x - target)
        return ((x - target) ** 2).sum()

    def torchs_closure():
        expected.grad = 2 * (expected.clamp_(max=1) - torch.tensor(target))
        return (expected.grad**2).sum() / 4

    optim.LBFGS([x], lr=0.5, max_iter=4, device=compute).step(closure, [gradient])
    torch.optim.LBFGS([expected], lr=0.5, max_iter=4).step(torchs_closure)
    assert_close(x, expected, 1e-4)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, np.nan])
def test_a_step_that_fails_changes_nothing(compute, failure):
    _, optimizer, closure = regression(compute, max_iter=3, skip_nonfinite=True)
    optimizer.step(closure)
    before, calls = snapshot(optimizer), iter([1, 1, failure])

    def failing():
        if (factor := next(calls)) is KeyboardInterrupt:
            raise KeyboardInterrupt
        return closure() * factor

    if failure is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(failing)
    else:
        optimizer.step(failing)
    assert snapshot(optimizer) == before
    assert (optimizer.steps_taken, optimizer.skipped_steps) == (1, failure is np.nan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.LBFGS([p], max_grad_norm=1), "cannot take max_grad_norm"),
        (lambda p: optim.LBFGS([p], state_dtype="int8"), "cannot take a state_dtype"),
        (lambda p: optim.LBFGS([p], line_search_fn="wolfe"), "line_search_fn"),
        (lambda p: optim.LBFGS([{"params": p}, {"params": []}]), "one parameter group"),
        (lambda p: optim.LBFGS([p]).step(), "needs a closure"),
        (lambda p: optim.LBFGS([p]).step(lambda: None), "must return the loss"),
        (lambda p: optim.LBFGS([p]).step(p.sum), "has left no gradient"),
        (lambda p: optim.LBFGS([p]).minimize(p.sum()), r"use its step\(closure\)"),
        (lambda p: vkc.Compute("cpu").capture(optim.LBFGS([p]).step)(p.sum), "captured function"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError, vkc.Error), match=message):
        call(Parameter(vkc.Compute("cpu").ones(3)))


def test_a_damaged_history_is_refused():
    _, optimizer, closure = regression(vkc.Compute("cpu"), max_iter=3)
    optimizer.step(closure)
    saved = optimizer.state_dict()
    saved["state"][0]["old_stps"].pop()
    with pytest.raises(vkc.CheckpointError, match=r"lacks old_stps\.\d"):
        optimizer.load_state_dict(saved)
