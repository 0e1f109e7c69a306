"""Sorting, scatter_add and the grouped product."""

import numpy as np
import pytest
import torch
from autodiff import agrees, assert_near
from helpers import counted, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn, ops

SPECIAL = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-42, -1e-42])


@settings(max_examples=12)
@given(
    st.sampled_from([1, 2, 16, 17, 255, 300, 4100]),
    st.sampled_from([0, 1, 2, 9, 40]),
    st.booleans(),
)
def test_the_order_is_stable_with_nan_as_the_largest(compute, length, k, integers):
    rng, k = np.random.default_rng(k), min(k, length)
    if integers:
        x = rng.choice(np.int32([-(2**31), 2**31 - 1, *range(-9, 9)]), (length, 3))
    else:
        x = rng.choice([*SPECIAL, *normal(30)], (length, 3))
    order = ops.argsort(compute.array(x), 0)
    np.testing.assert_array_equal(order, np.argsort(x, 0, kind="stable"))
    expected = torch.tensor(x).sort(dim=0, descending=True, stable=True).indices[:k]
    np.testing.assert_array_equal(ops.topk(compute.array(x), k, 0)[1], expected)


def test_gradients_of_sorted_and_largest_values(compute):
    agrees(compute, ops.sort, lambda x: x.sort().values, normal((2, 3, 40)))
    agrees(compute, lambda x: ops.topk(x, 3, 1)[0], lambda x: x.topk(3, 1)[0], normal((2, 9, 5)))
    assert ops.sort(compute.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(7, 7), (7, 1), (1, 7)])
def test_scatter_add(compute, axis, shape):
    indices = np.random.default_rng(0).integers(7, size=shape)
    whole = tuple(shape[i] if i == axis else 7 for i in range(2))

    def theirs(x, indices, values):
        return x.scatter_add(axis, indices.expand(whole), values)

    for x, values in [(normal((7, 7)), normal(whole, 1)), (np.full((7, 7), 2**25), 1 + indices)]:
        values = np.broadcast_to(values, whole).copy()
        agrees(compute, lambda *own: ops.scatter_add(*own, axis), theirs, x, indices, values)


def grouped_in_torch(x, weights, offsets):
    return torch.cat([*map(torch.matmul, x.tensor_split(offsets[:-1]), weights)])


def check_groups(compute, sizes, inner, columns):
    x, weights = normal((sum(sizes), inner)), normal((len(sizes), columns, inner), 1)
    ours, theirs = (
        lambda x, w, offsets, f=f: f(x, w.swapaxes(1, 2), offsets)
        for f in (ops.grouped_matmul, grouped_in_torch)
    )
    agrees(compute, ours, theirs, x, weights, np.cumsum(sizes))


@pytest.mark.with_card
@pytest.mark.parametrize("sizes", [[0, 1, 0, 0, 2, 0], [5, 0, 17, 16], [70, 1, 0, 140], [0, 0]])
def test_a_grouped_product(compute, sizes):
    check_groups(compute, sizes, 12, 36)


@pytest.mark.with_card
@pytest.mark.parametrize("sizes", [[2, 2], [41, 2, 37]])
def test_a_group_starts_anywhere_in_adjacent_rows(compute, sizes):
    check_groups(compute, sizes, 1, 1)
    x, weights = normal((8, sum(sizes))), normal((len(sizes), 8, 4), 1)
    ours, theirs = (
        lambda x, *rest, f=f: f(x.T, *rest) for f in (ops.grouped_matmul, grouped_in_torch)
    )
    agrees(compute, ours, theirs, x, weights, np.cumsum(sizes))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["tiny ranges", "tiny and discrete"])
def test_groups_and_lines_that_fill_several_bindings(narrowed, description, shape):
    gpu = narrowed(**SHAPES[shape](description))
    size = gpu._backend.largest_binding // 4
    check_groups(gpu, [3, 0, size // 40, 9, 0, 1] + [2] * (size // 3000), 64, 66)
    x = normal((5, size // 3))
    np.testing.assert_array_equal(ops.topk(gpu.array(x), 9)[0], -np.sort(-x)[:, :9])
    with pytest.raises(vkc.Error, match="sorts up to"):
        ops.sort(gpu.zeros(size))


def test_groups_in_4_and_16_bits(compute):
    layer, offsets = nn.LinearNF4(normal((3 * 20, 24))).to(compute), np.array([1, 1, 9])
    weights = torch.tensor(layer.dequantize()).double().reshape(3, 20, 24).mT
    ours = lambda x: layer.grouped(x, offsets)  # noqa: E731
    agrees(compute, ours, lambda x: grouped_in_torch(x, weights, [*offsets]), normal((9, 24)))
    x, weights = normal((9, 5000)), normal((3, 5000, 8), 1)
    with vkc.autocast():
        y = ops.grouped_matmul(compute.array(x), weights, offsets)
    rounded = (torch.tensor(z).half().double() for z in (x, weights))
    assert y.dtype == np.float16
    assert_near(y, grouped_in_torch(*rounded, [*offsets]), 2e-3)


@pytest.mark.no_shader
def test_wrong_arguments_are_named(compute):
    x, weights = compute.zeros((4, 3)), compute.zeros((2, 3, 5))
    for call, error, message in [
        (lambda: ops.topk(x, 4), ValueError, "k is 4"),
        (lambda: ops.sort(x[0, 0]), ValueError, "single number"),
        (lambda: ops.scatter_add(x, [[4]], 1.0, 0), IndexError, "row 4"),
        (lambda: ops.scatter_add(x, [[1, 2]], 1.0, 0), ValueError, "do not fit"),
        (lambda: ops.grouped_matmul(x, weights, [1, 3]), ValueError, "end at the 4 rows"),
        (lambda: ops.grouped_matmul(x, weights, [5, 4]), ValueError, "one of them is 5"),
        (lambda: ops.grouped_matmul(x, weights, [4]), ValueError, "2 groups"),
        (lambda: ops.grouped_matmul(x, weights, [1.0, 4.0]), TypeError, "integers"),
        (lambda: ops.grouped_matmul(x.T, weights, [1, 3]), ValueError, "takes shapes"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_computed_index_is_checked_on_the_device(gpu, static):
    table, weights = gpu.array(normal((5, 3))), gpu.ones((2, 3, 2))

    @gpu.capture(static=static)
    def look_up(indices, offsets):
        return ops.grouped_matmul(table[indices * 2], weights, offsets + 1)

    right = np.int32([0, 2, 1]), np.int32([0, 2])
    for _ in range(3):
        assert counted(gpu, lambda: look_up(*right)).bytes_downloaded == 0
    for wrong, error, message in [
        ((np.int32([0, 3, 1]), right[1]), IndexError, "row 6 is out of range.*captured"),
        ((right[0], np.int32([2, 1])), ValueError, "offsets must rise"),
    ]:
        look_up(*wrong)
        result = look_up(*right)
        with pytest.raises(error, match=message):
            gpu.synchronize() if static else result.numpy()
        assert_near(result, table.numpy()[[0, 4, 2]] @ np.ones((3, 2)))
