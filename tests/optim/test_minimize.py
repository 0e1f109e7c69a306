"""`Optimizer.minimize` has the bits of `backward()` and `step()`, in less memory."""

import signal

import numpy as np
import pytest
from helpers import assert_close, counted, normal, slow, slow_except, snapshot
from hypothesis import given
from hypothesis import strategies as st
from references import NAMES, SPECIAL

import vkcompute as vkc
from vkcompute import Parameter, nn, optim
from vkcompute.optim import _step

OPTIONS = dict(max_tensor_grad_norm=0.1, max_grad_value=0.01, grad_scale=2, ema_decay=0.5)


@pytest.fixture
def one_at_a_time(monkeypatch):
    monkeypatch.setattr(_step, "_LEAST_ELEMENTS", 1)


class Tied(nn.Module):
    def __init__(self):
        self.table, self.norm = nn.Embedding(64, 64), nn.LayerNorm(64)
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def block(self, x):
        return self.second(nn.gelu(self.first(self.norm(x))))

    def forward(self, tokens):
        x = self.first(self.table(tokens))
        return nn.linear_cross_entropy(x + nn.checkpoint(self.block, x), self.table.weight, tokens)


def trained(compute, name, calls, wrap=lambda step: step, **options):
    """Each of `calls` says whether that step uses `minimize`."""
    nn.manual_seed(0)
    model = Tied().to(compute)
    params = [p for p in model.parameters() if name != "Muon" or p.ndim == 2]
    optimizer = optim.get(name, params, lr=lambda t: 0.01 / (1 + t), **options)

    @wrap
    def step(tokens, minimizes):
        model.zero_grad()
        if minimizes:
            return optimizer.minimize(model(tokens))
        model(tokens).backward()
        return optimizer.step()

    for number, minimizes in enumerate(calls):
        step(np.random.default_rng(number).integers(64, size=9), minimizes)
    assert all(p.grad is None for p in params) == calls[-1]
    others = [p.grad.numpy().tobytes() for p in model.parameters() if p not in params]
    return (
        snapshot(optimizer),
        others,
        optimizer.steps_taken,
        optimizer.grad_norm,
    )


@pytest.mark.parametrize("name", slow_except(NAMES + SPECIAL, "Adam", "LAMB"))
def test_the_same_bits(compute, one_at_a_time, name):
    assert trained(compute, name, [True] * 3)[:3] == trained(compute, name, [False] * 3)[:3]


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize("name", ["AdamW", slow("Muon")])
def test_captured_with_options_and_between_plain_steps(compute, one_at_a_time, name):
    options = OPTIONS | dict(state_dtype="int8")
    mixed = trained(
        compute, name, [True, True, False, False, True, True], compute.capture, **options
    )
    *plain, norm = trained(compute, name, [False] * 6, **options)
    assert [*mixed] == [*plain, pytest.approx(norm, 1e-5)]


USES = [
    lambda x, w: x * w,
    lambda x, w: w * x,
    lambda x, w: x + w,
    lambda x, w: (x + w) ** 2,
    lambda x, w: x * w.detach(),
    lambda x, w: nn.checkpoint(lambda x: nn.tanh(x + w.detach()) + w, x),
    lambda x, w: nn.checkpoint(nn.checkpoint, lambda x, w: nn.tanh(x * w), x, w.detach()),
]


@given(st.lists(st.tuples(st.sampled_from(USES), st.integers(0, 3)), max_size=6), st.booleans())
def test_no_weight_changes_while_a_derivative_needs_it(compute, one_at_a_time, program, has_old):
    def run(minimizes):
        params = [Parameter(compute.array(normal(5, i))) for i in range(4)]
        optimizer, x = optim.SGD(params, lr=0.5, clear_grad=True), params[0] + 1
        for p in params[1::2] if has_old else ():
            p.grad = compute.ones(5)
        for use, index in program:
            x = use(x, params[index])
        optimizer.minimize(x.sum()) if minimizes else (x.sum().backward(), optimizer.step())
        return snapshot(optimizer)

    assert run(True) == run(False)


@pytest.mark.parametrize("captured", [False, True])
def test_the_gradients_are_never_all_in_memory(compute, captured):
    model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(12)]).to(compute)
    optimizer, before = optim.SGD(model.parameters()), compute.stats().bytes_allocated

    def step(x):
        optimizer.minimize(model(x).sum())

    step = compute.capture(step) if captured else step
    compute.reset_peak()
    step(normal((1, 256)))
    cost = counted(compute, lambda: step(normal((1, 256))))
    assert compute.stats().peak_bytes - before < 3 * model[0].weight.nbytes
    assert cost.submits <= 1 or not captured


def test_a_gradient_that_two_weights_share_is_not_cleared_early(compute, one_at_a_time):
    a, b = Parameter(compute.ones(4)), Parameter(compute.ones(4))
    optim.SGD([a, b], lr=0.1, clear_grad=True).minimize(((a + b) ** 2).sum())
    assert_close([a.numpy(), b.numpy()], np.full((2, 4), 0.6))


def test_state_that_is_deleted_is_freed_whichever_call_has_used_it(compute):
    p = Parameter(compute.ones(2**16))
    optimizer = optim.Adam([p])
    optimizer.minimize(p.sum())
    before = compute.stats().bytes_allocated
    del optimizer.state[p]
    optimizer.step(gradients=[p.data + 1])
    assert compute.stats().bytes_allocated - before < p.nbytes


def test_numpy_parameters_and_another_optimizers(compute):
    host, other = Parameter(np.ones(3, np.float32)), Parameter(compute.ones(3))
    optim.SGD([host], lr=1, device=compute).minimize((host * other * 3).sum())
    assert_close([host.data, other.grad.numpy()], [[-2] * 3, [3] * 3])


@pytest.mark.no_shader
@pytest.mark.parametrize(
    ("options", "loss", "message"),
    [
        (dict(max_grad_norm=1), lambda p: p.sum(), "max_grad_norm needs all the gradients"),
        (dict(skip_nonfinite=True), lambda p: p.sum(), "skip_nonfinite needs all the gradients"),
        (dict(train_mode=False), lambda p: p.sum(), "eval mode"),
        ({}, lambda p: p * 2, r"one number, not an array of shape \(3,\)"),
        ({}, lambda p: p.detach().sum(), "no gradient to pass on"),
        ({}, lambda p: 1.0, "not float"),
    ],
)
def test_a_refusal_changes_nothing(compute, options, loss, message):
    p = Parameter(compute.ones(3))
    optimizer = optim.ScheduleFreeAdamW([p], **options)
    with pytest.raises((TypeError, ValueError, vkc.Error), match=message):
        optimizer.minimize(loss(p))
    assert (p.tolist(), p.grad, optimizer.steps_taken) == ([1, 1, 1], None, 0)


def test_ctrl_c_under_autocast_waits_for_the_whole_step(compute, one_at_a_time):
    def interrupt(gradient, result, x):
        signal.raise_signal(signal.SIGINT)
        return gradient

    first, second = (Parameter(compute.ones(4)) for _ in range(2))
    optimizer, between = optim.SGD([first, second], lr=0.5), vkc.ops.custom(abs, interrupt)
    with vkc.autocast(), pytest.raises(KeyboardInterrupt):
        optimizer.minimize((between(first * 1) + second * 1).sum())
    assert first.tolist() == second.tolist() == [0.5] * 4
