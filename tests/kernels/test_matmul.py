"""Matrix products, and the other operations under other devices' shapes."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import counted, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import SHAPES, discrete, software

import vkcompute as vkc
from vkcompute import nn, ops
from vkcompute._array.matmul import multiply_into
from vkcompute._kernels.matmul import Matmul


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("software", marks=pytest.mark.vulkan),
        pytest.param("gpu", marks=pytest.mark.vulkan),
    ]
)
def multiplier(request):
    if request.param == "cpu":
        yield vkc.Compute("cpu")
        return
    description = request.getfixturevalue("description")
    kind = discrete(description) if request.param == "gpu" else software(description)
    compute = request.getfixturevalue("narrowed")(**kind)
    yield compute
    used = {name for name, _ in compute._backend.pipelines._shipped if "matmul" in name}
    assert {"software" in name for name in used} == {request.param == "software"}


lengths = st.one_of(st.integers(1, 70), st.sampled_from([4, 16, 64]))


@settings(max_examples=5)
@given(lengths, lengths, lengths, st.booleans(), st.booleans())
def test_any_size_either_way_round(multiplier, m, k, n, flip_a, flip_b):
    def product(multiply):
        return lambda a, b, bias: multiply(a.T if flip_a else a, b.T if flip_b else b, bias)

    a, b = normal((k, m) if flip_a else (m, k)), normal((n, k) if flip_b else (k, n), 1)
    agrees(multiplier, product(ops.matmul), product(lambda a, b, c: a @ b + c), a, b, normal(n, 2))


@settings(max_examples=2)
@given(st.lists(lengths, max_size=2), lengths, lengths, st.integers(1, 20))
def test_a_low_rank_change_of_any_size(multiplier, rows, k, n, rank):
    def ours(x, w, bias, residual, down, up):
        return ops.matmul(x, w.T, bias, residual=residual, low_rank=(down.T, up.T, 0.5))

    def theirs(x, w, bias, residual, down, up):
        return x @ (w + 0.5 * up @ down).T + bias + residual

    shapes = (*rows, k), (n, k), n, (*rows, n), (rank, k), (n, rank)
    agrees(multiplier, ours, theirs, *(normal(shape, i) for i, shape in enumerate(shapes)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["real", "discrete", "tiny and discrete"])
@pytest.mark.parametrize(("rows", "inner"), [(9, 2100), (40, 17_000), (1, 17_000)])
def test_a_long_sum_is_rounded_to_16_bits_only_once(narrowed, description, shape, rows, inner):
    """Each part of the inner axis adds less than half of the result's spacing."""
    gpu = narrowed(**SHAPES[shape](description))
    a, down = np.full((rows, inner), 2.0**-11, np.float32), np.zeros((inner, 3), np.float32)
    a[:, 0], down[0] = 2048, 2**-11
    with vkc.autocast():
        y = ops.matmul(gpu.array(a), np.ones((inner, 6)), 1, low_rank=(down, np.ones((3, 6)), 1))
    assert (y.numpy() == np.float16(2048 + (inner - 1) * 2**-11 + 1 + 3)).all()


def test_a_wrong_low_rank_change_is_named():
    x, thin = vkc.Compute("cpu").ones((2, 2)), np.ones((2, 1))
    for wrong in [(thin, thin, 1), (thin, thin.T), (thin, thin.T, np.nan), (x[None], x, 1)]:
        with pytest.raises((ValueError, TypeError), match="low_rank"):
            ops.matmul(x, x, low_rank=wrong)


def test_batches_and_vectors(multiplier):
    for a, b in [
        ((2, 3, 8, 4), (2, 3, 4, 8)),
        ((2, 1, 8, 4), (3, 4, 8)),
        ((2, 1, 3, 8, 4), (2, 1, 4, 8)),
        ((2, 8, 4), (4, 8)),
        ((8, 4), (2, 4, 8)),
        ((4,), (2, 4, 8)),
        ((8, 4), (4,)),
        ((4,), (4,)),
    ]:
        agrees(multiplier, ops.matmul, torch.matmul, normal(a), normal(b, 1))


def test_an_inner_size_past_the_old_loop_cap(multiplier):
    a, b = normal((2, 270_001)) + 1, normal((270_001, 3), 1) + 1
    result = ops.matmul(multiplier.array(a), b, np.float32([1e5, 0, 0]))
    assert_near(result, a.astype(float) @ b + [1e5, 0, 0])


@pytest.mark.parametrize("shape", ["discrete", "tiny and discrete"])
@pytest.mark.parametrize(("inner", "dispatches"), [(1024, 2), (1501, 3)])
def test_a_gpu_splits_a_long_inner_axis(narrowed, description, shape, inner, dispatches):
    compute = narrowed(**SHAPES[shape](description))
    a, b = normal((inner, 13)), normal((inner, 20), 1)
    left, right, results = compute.array(a).T[1:], compute.array(b), []
    work = counted(compute, lambda: results.append(left @ right))
    assert_near(results[0], a.T[1:].astype(float) @ b)
    assert work.dispatches == dispatches or shape != "discrete"
    weight, _ = compute.learning.dense_gradients(a, b)
    assert_near(weight, a.T.astype(float) @ b / inner)


def test_a_gpu_also_splits_a_product_that_has_terms(narrowed, description):
    gpu, results = narrowed(**discrete(description)), []
    a, b, bias, residual = normal((8, 2100)), normal((2100, 12), 1), normal(12), normal((8, 12), 2)
    own = [*map(gpu.array, (a, b, bias, residual))]
    work = counted(gpu, lambda: results.append(ops.matmul(*own[:3], residual=own[3])))
    assert_near(results[0], a.astype(float) @ b + bias + residual)
    assert work.dispatches == 5
    multiply_into(Matmul(scale=-1, adds=True), results[0], own[0], own[1])
    assert_near(results[0] + 100, bias + residual + 100)


def test_several_tiles_and_parts_of_the_inner_axis_with_terms(multiplier):
    a, b, bias, residual = (
        normal((140, 601)),
        normal((601, 40), 1),
        normal(40),
        normal((140, 40), 2),
    )
    result = ops.matmul(multiplier.array(a), b, bias, residual=residual)
    assert_near(result, a.astype(float) @ b + bias + residual)


def test_a_nan_spoils_only_its_own_row(multiplier):
    a = np.ones((5, 6), np.float32)
    a[1] = np.nan
    result = (multiplier.array(a)[:, :5] @ np.ones((5, 3))).numpy()
    assert np.isnan(result[1]).all()
    assert (result[[0, 2, 3, 4]] == 5).all()


def test_a_transposed_operand_and_the_bias_take_no_further_pass(gpu):
    a, b, bias = gpu.zeros((8, 64)), gpu.zeros((16, 8)), gpu.zeros(16)
    kept = []
    work = counted(gpu, lambda: kept.append(ops.matmul(a.T, b.T, bias)))
    assert (work.dispatches, work.bytes_allocated) == (1, kept[0].nbytes)


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize(
    "shape", ["least limits", "4 workgroups", "tiny ranges", "tiny and discrete"]
)
def test_tensors_larger_than_a_binding_or_a_dispatch(narrowed, description, shape):
    compute, rng = narrowed(**SHAPES[shape](description)), np.random.default_rng(0)

    def loss(m):
        def function(table, weights, tokens, labels):
            hidden = table[tokens]
            logits = (hidden - hidden.mean(0)).T.T @ weights.T * table.sum()
            return m.cross_entropy(logits / 100, labels, reduction="none")

        return function

    integers = rng.integers(140, size=120), rng.integers(44, size=120)
    agrees(compute, loss(nn), loss(F), normal((140, 36)), normal((44, 36), 1), *integers)


def test_dense_gradients(compute):
    delta, inputs = normal((33, 5)), normal((33, 9), 1)
    layer = torch.nn.Linear(9, 5)
    layer(torch.tensor(inputs)).backward(torch.tensor(delta) / 33)
    for call, first in ((compute.learning, delta), (vkc.learning, compute.array(delta))):
        weight, bias = call.dense_gradients(first, inputs)
        assert_near(weight, layer.weight.grad)
        assert_near(bias, layer.bias.grad)

    p = vkc.Parameter(compute.zeros((5, 9)), mask=np.eye(5, 9))
    vkc.optim.SGD([p], lr=1).step(gradients=[weight])
    assert_near(p, -layer.weight.grad * torch.eye(5, 9))
    with pytest.raises(ValueError, match="same batch"):
        compute.learning.dense_gradients(delta, inputs[1:])


@pytest.mark.with_numba
@pytest.mark.parametrize("rows", [1, 5, 263])
def test_a_large_weight_in_16_or_4_bits(compute, rows):
    weight, x = normal((256, 320)), normal((rows, 320), 1)
    for packs in (False, True):
        layer = nn.LinearNF4(weight, packed_scales=packs).to(compute)
        agrees(
            compute, layer, partial(F.linear, weight=torch.tensor(layer.dequantize()).double()), x
        )
    for dtype in ("float16", "bfloat16"):
        narrow = compute.array(normal((258 if dtype == "bfloat16" else 210, 336)), dtype)[2:, 16:]
        wide = torch.tensor(narrow.numpy().astype(float))
        agrees(compute, lambda x, w=narrow: x @ w.T, lambda x, w=wide: x @ w.T, x)
