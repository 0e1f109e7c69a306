"""`nn.checkpoint` gives the bits of a plain call, in less memory."""

import numpy as np
import pytest
from helpers import counted, normal

import vkcompute as vkc
from vkcompute import nn, ops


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
def test_gradients_dropout_and_buffers_are_those_of_a_plain_call(maths, captured, inner):
    def results(outer, inner, capture):
        nn.manual_seed(0)
        model = nn.Sequential(Block(), Block()).to(maths)

        @capture
        def learn(x):
            loss = 0
            for block in model:
                x, more = outer(block, x, inner, gain=0.5)
                loss = loss + more["side"]
            (loss + (x * x).sum()).backward()

        for seed in range(3):
            learn(maths.array(normal((5, 8), seed)))
        return [p.grad.numpy() for p in model.parameters()], int(model[0].calls)

    actual = results(nn.checkpoint, inner, maths.capture if captured else lambda f: f)
    np.testing.assert_equal(actual, results(plainly, plainly, lambda f: f))


@pytest.mark.parametrize("captured", [False, True])
def test_only_one_blocks_activations_are_held_at_a_time(maths, captured):
    x = maths.array(normal(2**14), requires_grad=True)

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

        maths.reset_peak()
        return counted(maths, maths.capture(learn) if captured else learn).peak_bytes / x.nbytes

    assert peak(nn.checkpoint) < 20 < 64 <= peak(plainly)


def test_a_change_before_backward_is_refused(maths):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).to(maths)
    for change, message in [
        (lambda: model[0].bias.data.write(1), "changed in place"),
        (model.eval, "other work"),
    ]:
        loss = nn.checkpoint(model, np.ones((1, 2))).sum()
        change()
        with pytest.raises(vkc.Error, match=message):
            loss.backward()
    assert model[0].weight.grad is None
