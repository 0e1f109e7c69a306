"""Under autocast a product rounds its operands, forward and backward, and sums in float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import assert_near
from helpers import normal, slow

import vkcompute as vkc
from vkcompute import nn, ops, optim


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize("dtype", ["float16", slow("bfloat16")])
def test_a_product_and_its_gradients_are_those_of_rounded_operands(compute, dtype):
    x, w, bias, g = normal((2, 20, 48)), normal((36, 48), 1), normal(36, 2), normal((2, 20, 36), 3)
    ours = [compute.array(z, requires_grad=True) for z in (x, w, bias)]
    with vkc.autocast(dtype):
        y = ops.matmul(ours[0], ours[1].T, ours[2])
    y.backward(g)
    rx, rw, rg = (torch.tensor(z).to(getattr(torch, dtype)).double() for z in (x, w, g))
    expected = rx @ rw.T + torch.tensor(bias), rg @ rw, rg.flatten(0, 1).T @ rx.flatten(0, 1)
    for actual, wanted in zip((y, ours[0].grad, ours[1].grad), expected, strict=True):
        assert actual.dtype == np.float32
        assert_near(actual, wanted, 4e-6)
    assert_near(ours[2].grad, g.sum((0, 1)))
    assert_near(ours[0] @ ours[1].T, x.astype(float) @ w.T, 4e-6)


@pytest.mark.with_card(slow=True)
def test_attention_and_the_linear_loss_are_near_their_float32_results(compute):
    def loss(attend, linear_loss, x, table):
        return linear_loss(attend(x, x, x, is_causal=True), table, labels)

    labels, inputs = (
        np.arange(40).reshape(1, 2, 20),
        (normal((1, 2, 20, 16)), normal((3000, 16), 1)),
    )
    ours = [compute.array(z, requires_grad=True) for z in inputs]
    with vkc.autocast("float16"):
        actual = loss(nn.scaled_dot_product_attention, nn.linear_cross_entropy, *ours)
    theirs = [torch.tensor(z).double().requires_grad_() for z in inputs]

    def their_loss(h, w, y):
        return F.cross_entropy((h @ w.T).flatten(0, 2), torch.tensor(y).flatten())

    expected = loss(F.scaled_dot_product_attention, their_loss, *theirs)
    actual.backward(), expected.backward()
    assert 0 < abs(float(actual) - expected.item()) < 1e-2
    for own, other in zip(ours, theirs, strict=True):
        assert_near(
            own.grad.numpy() / other.grad.abs().max().item(),
            other.grad / other.grad.abs().max(),
            2e-2,
        )


def test_captures_and_checkpoints_follow_it(compute):
    w = compute.array([[1 + 2**-12]], requires_grad=True)
    square = compute.capture(lambda: w @ w)
    with vkc.autocast():
        rounded, loss = square(), nn.checkpoint(lambda x: (x @ x) @ x, w)
        with vkc.autocast(enabled=False):
            assert float(square()) > 1
    loss.backward()
    assert (float(rounded), float(w.grad)) == (1, 3)


def test_an_overflow_lowers_the_loss_scale_and_skips_the_step(compute):
    layer, scale = nn.Linear(2, 1, bias=False).to(compute), optim.schedules.LossScale(2.0**17)
    optimizer = optim.SGD(layer.parameters(), 1.0, grad_scale=scale, skip_nonfinite=True)
    before = layer.weight.numpy()
    for _ in range(3):
        optimizer.zero_grad()
        with vkc.autocast("float16"):
            loss = layer(compute.ones((1, 2))).sum()
        scale.scale(loss).backward()
        optimizer.step()
    assert (optimizer.skipped_steps, optimizer.steps_taken) == (2, 1)
    assert_near(layer.weight, before - 1)


def test_it_takes_only_16_bit_floats():
    with pytest.raises(ValueError, match="float16"), vkc.autocast("float32"):
        pass


def test_one_autocast_serves_many_blocks_and_a_wrong_type_is_named():
    x, context = vkc.Compute("cpu").array([[1.0001]]), vkc.autocast(torch.float16)
    for _ in range(2):
        with context, context:
            assert float(x @ x) == 1
        assert float(x @ x) > 1
    for wrong in ("cuda", None, lambda x: x):
        with pytest.raises(ValueError, match="autocast takes"):
            vkc.autocast(wrong)
