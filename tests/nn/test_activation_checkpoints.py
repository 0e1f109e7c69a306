"""`nn.checkpoint` gives the bits of a plain call, in less memory."""

import numpy as np
import pytest
from helpers import counted, normal

import vkcompute as vkc
from vkcompute import nn, ops
from vkcompute._array.compute import compute_of


class Block(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.4), nn.LayerNorm(8))
        self.register_buffer("calls", np.int32(0))

    def forward(self, x, call, gain=1.0):
        self.calls += 1
        x = x * gain
        x += call(self.layers, x)
        return x, {"side": ops.tanh(x).sum()}


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("inner", [plainly, nn.checkpoint], ids=["flat", "nested"])
def test_gradients_dropout_and_buffers_are_those_of_a_plain_call(compute, captured, inner):
    def results(outer, inner, capture):
        nn.manual_seed(0)
        model = nn.Sequential(Block(), Block()).to(compute)

        @capture
        def learn(x):
            loss = 0
            for block in model:
                x, more = outer(block, x, inner, gain=0.5)
                loss = loss + more["side"]
            (loss + (x * x).sum()).backward()

        for seed in range(3):
            learn(compute.array(normal((5, 8), seed)))
        return [p.grad.numpy() for p in model.parameters()], int(model[0].calls)

    actual = results(nn.checkpoint, inner, compute.capture if captured else lambda f: f)
    np.testing.assert_equal(actual, results(plainly, plainly, lambda f: f))


@pytest.mark.parametrize("captured", [False, True])
def test_only_one_blocks_activations_are_held_at_a_time(compute, captured):
    x = compute.array(normal(2**14), requires_grad=True)

    def block(h):
        for _ in range(8):
            h = ops.tanh(h)
        return h

    def peak(call):
        def learn():
            h = x
            for _ in range(8):
                h = call(block, h)
            h.sum().backward()

        compute.reset_peak()
        return counted(compute, compute.capture(learn) if captured else learn).peak_bytes / x.nbytes

    assert peak(nn.checkpoint) < 20 < 64 <= peak(plainly)


def test_a_change_before_backward_is_refused(compute):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).to(compute)
    for change, message in [
        (lambda: model[0].bias.data.write(1), "changed in place"),
        (model.eval, "other work"),
    ]:
        loss = nn.checkpoint(model, np.ones((1, 2))).sum()
        change()
        with pytest.raises(vkc.Error, match=message):
            loss.backward()
    assert model[0].weight.grad is None


class Running(nn.Module):
    """Its result depends on state that it changes."""

    def __init__(self, in_place):
        self.in_place, self.calls = in_place, 0
        self.register_buffer("mean", np.ones(2))

    def forward(self, x):
        before = x - self.mean
        if self.in_place:
            self.mean += 0.5 * x.detach()
        else:
            self.mean, self.calls = self.mean + 0.5 * x.detach(), self.calls + 1
        return before * before * (self.mean + self.calls)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_second_run_starts_from_the_state_of_the_first(compute, in_place, captured):
    def results(call, capture):
        layer, x = Running(in_place).to(compute), compute.array([2.0, 3.0], requires_grad=True)
        learn = capture(lambda: (call(layer, x) + call(layer, x * 2)).sum().backward())
        learn(), learn()
        return x.grad.tolist(), layer.mean.tolist(), layer.calls

    actual = results(nn.checkpoint, compute.capture if captured else lambda f: f)
    assert actual == results(plainly, lambda f: f)


def test_a_numpy_argument_may_be_reused(compute):
    w, batch = compute.array([1.0, 2.0], requires_grad=True), np.float32([1, 2])
    loss = nn.checkpoint(lambda w, x: w * w * x, w, batch).sum()
    batch[:] = 0
    loss.backward()
    assert w.grad.tolist() == [2, 8]


@pytest.mark.parametrize("captured", [False, True])
def test_what_cannot_be_computed_again_is_refused(gpu, captured):
    w, state = gpu.array([1.0, 2.0], requires_grad=True), [gpu.ones(2)]

    def replaces_outside_a_module(x):
        state[0] = state[0] * 2
        return x * state[0]

    def changes_what_it_needs(x):
        factor = gpu.ones(2)
        y = x * factor
        factor *= 0.5
        return y

    for function, message in [
        (replaces_outside_a_module, "other work"),
        (changes_what_it_needs, "changed in place"),
    ]:

        def learn(function=function):
            nn.checkpoint(function, w).sum().backward()

        with pytest.raises(vkc.Error, match=message):
            (gpu.capture(learn) if captured else learn)()
    assert w.grad is None


DRAWS = {
    "a mask": lambda x, rng: x * (rng.random(x.shape) > 0.5),
    "an uploaded mask": lambda x, rng: x * compute_of(x).array(rng.random(x.shape, np.float32)),
    "a number": lambda x, rng: x * rng.random(),
    "a slice": lambda x, rng: x[(start := rng.integers(50)) : start + 8] * 1,
}


@pytest.mark.parametrize("draw", DRAWS)
def test_another_draw_on_the_host_in_the_second_run_is_an_error(compute, draw):
    x, rng = compute.array(np.ones(64, np.float32), requires_grad=True), np.random.default_rng(0)
    loss = nn.checkpoint(lambda x: DRAWS[draw](x, rng) ** 2, x).sum()
    with pytest.raises(vkc.Error, match="Draw random ones outside it"):
        loss.backward()
    assert x.grad is None
    nn.checkpoint(lambda x: DRAWS[draw](x, np.random.default_rng(0)) ** 2, x).sum().backward()
    recomputed, x.grad = x.grad.tolist(), None
    (DRAWS[draw](x, np.random.default_rng(0)) ** 2).sum().backward()
    assert recomputed == x.grad.tolist()
