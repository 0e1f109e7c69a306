"""Under autocast a product rounds its operands, sums in float32, and gives 16 bits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import assert_near
from helpers import counted, normal, slow

import vkcompute as vkc
from vkcompute import nn, ops, optim

ROUNDING = dict(float16=2**-11, bfloat16=2**-8)  # the largest relative error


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
    assert y.dtype.name == dtype
    assert_near(y.astype("float32"), expected[0], ROUNDING[dtype])
    for actual, wanted in zip((ours[0].grad, ours[1].grad), expected[1:], strict=True):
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


# Each takes y, a product, and x, of float32. The types are those of torch's lists for CUDA.
NARROW = {
    "a product with a float32 bias": lambda y, x: ops.matmul(x, x.T, x[0]),
    "a product with a 16-bit residual": lambda y, x: ops.matmul(x, x, residual=y),
    "vectors": lambda y, x: ops.matmul(x[0], x, x[0]),
    "attention": lambda y, x: nn.scaled_dot_product_attention(x, x, x),
    "arithmetic": lambda y, x: -(y + y) * 2 / y.max() - x.sum(),
    "activations": lambda y, x: nn.gelu(ops.tanh(nn.relu(y))) + nn.silu(y) + nn.swiglu(y, y),
    "picking": lambda y, x: ops.where(x > 0, y, 0)[np.arange(3)],
    "rope": lambda y, x: nn.rope(y, x, x),
    "dropout": lambda y, x: nn.Dropout(0.5, seed=0)(y),
    "pooling": lambda y, x: nn.MaxPool2d(2)(nn.AvgPool2d(2)(y[None, None])),
}
WIDE = {
    "the residual stream": lambda y, x: y + x,
    "a product with a float32 residual": lambda y, x: ops.matmul(y, y, residual=x),
    "sums": lambda y, x: y.sum(0) + y.mean(0) + ops.cumsum(y, 0),
    "exp and powers": lambda y, x: ops.exp(y) * y**2,
    "softmax": lambda y, x: nn.softmax(y),
    "a loss": lambda y, x: nn.cross_entropy(y, np.arange(8)),
}


@pytest.mark.parametrize("compute", ["cpu", slow("vulkan")], indirect=True)
@pytest.mark.parametrize("name", NARROW | WIDE)
def test_types_follow_torch_and_values_stay_near_float32s(compute, name):
    found = []
    for enabled in (False, True):
        x = compute.array(normal((8, 8)) / 2, requires_grad=True)
        with vkc.autocast(enabled=enabled):
            result = (NARROW | WIDE)[name](x @ x.T, x)
            result.backward(normal(result.shape, 1))
        assert result.dtype == (np.float16 if enabled and name in NARROW else np.float32)
        assert x.grad.dtype == np.float32
        found.append((result.numpy().astype(float), x.grad.numpy()))
    for expected, actual in zip(*found, strict=True):
        assert_near(actual, expected, 1e-2)


def test_norms_and_embeddings_give_float32_unless_products_are_their_only_readers(compute):
    norm, table = nn.LayerNorm(8).to(compute), nn.Embedding(4, 8).to(compute).astype("float16")
    with vkc.autocast():
        x = table(np.arange(4))
        wide, narrow = norm(x), norm(x, for_products=True)
    assert (x.dtype, wide.dtype, narrow.dtype) == (np.float32, np.float32, np.float16)
    assert np.array_equal(narrow.numpy(), wide.numpy().astype(np.float16))
    assert norm(x, for_products=True).dtype == (narrow + narrow).dtype == np.float32


def test_the_gradient_of_16_bit_weights_is_not_rounded(compute):
    w = vkc.Parameter(compute.ones((1, 1), np.float16))
    with vkc.autocast():
        (compute.array([[2048.0], [1.0]]) @ w.T).sum().backward()
    assert (w.grad.dtype, float(w.grad)) == (np.float32, 2049)


def test_a_custom_operation_gets_float32_as_it_does_outside(compute):
    seen, x = [], compute.ones((2, 2))
    double = ops.custom(lambda y: seen.append(y.dtype) or y * 2, lambda g, *_: g * 2)
    with vkc.autocast():
        assert (double(x @ x).numpy() == 4).all()
    assert seen == [np.float32]


@pytest.mark.parametrize("dtype", ROUNDING)
def test_a_product_rounds_special_values_as_a_cast_does(compute, dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25, -(2**-15)]
    values = np.float32([*ties, 65519, 65520, -1e30, np.inf, np.nan])[:, None]
    with vkc.autocast(dtype):
        y = ops.matmul(compute.array(values), np.ones((1, 1)), residual=np.zeros(values.shape))
    expected = torch.tensor(values).to(getattr(torch, dtype)).float().numpy()
    assert np.array_equal(y.numpy(), expected, equal_nan=True)


def test_no_cast_is_a_pass_of_its_own(gpu):
    layers = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.RMSNorm(16), nn.Linear(16, 8)
    model, x, counts = nn.Sequential(*layers).to(gpu), gpu.array(normal((24, 16))), []
    for enabled in (False, True):
        model.zero_grad()
        with vkc.autocast(enabled=enabled):
            counts.append(counted(gpu, lambda: model(x).sum().backward()).dispatches)
    assert counts[0] == counts[1]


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


@pytest.mark.parametrize(("dtype", "lowest"), [("float16", -1e9), ("bfloat16", -3.4e38)])
def test_a_number_that_would_overflow_gives_float32(compute, dtype, lowest):
    with vkc.autocast(dtype):
        y = compute.ones((2, 2)) @ np.eye(2)
        assert ops.where(y < 0, y, -np.inf).dtype.name == dtype
        assert nn.softmax(ops.where(y < 0, y, lowest)).tolist() == [[0.5, 0.5]] * 2


def test_a_constant_that_wants_a_gradient_or_overflows_is_refused():
    cpu = vkc.Compute("cpu")
    x, trained = cpu.ones((2, 2)), cpu.array(2.0, requires_grad=True)
    for call in (
        lambda value: ops.matmul(x, x, low_rank=(x, x, value)),
        lambda value: nn.scaled_dot_product_attention(*[x[None, None]] * 3, scale=value),
        lambda value: nn.scaled_dot_product_attention(*[x[None, None]] * 3, softcap=value),
    ):
        with pytest.raises(TypeError, match="cannot be trained"):
            call(trained)
        with pytest.raises(ValueError, match="finite"):
            call(1e39)
