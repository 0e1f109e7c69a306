"""Each operation's value and gradient against torch's."""

import operator
import re
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import ROOT, counted, f32, normal, slow
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import vkcompute as vkc
from vkcompute import nn, ops
from vkcompute._array.array import backend_of
from vkcompute._array.compute import compute_on
from vkcompute._kernels.elementwise import Function

few = settings(max_examples=8)
shapes = hnp.array_shapes(min_dims=1, max_dims=4, max_side=9)


def test_the_shader_numbers_its_functions_as_python_does():
    glsl = (ROOT / "shaders/include/functions.glsl").read_text("utf-8")
    cases = {(name, int(n)) for n, name in re.findall(r"case (\d+):.*// (\w+)", glsl)}
    modules = [module for name, module in sys.modules.items() if name.startswith("vkcompute.")]
    found = {(k, f.code) for m in modules for k, f in vars(m).items() if isinstance(f, Function)}
    assert cases | {("COPY", 0)} == found
    assert len(found) == len({number for _, number in found})


UNARY = {
    "negative": (operator.neg, None),
    "abs": (abs, None),
    "exp": (ops.exp, torch.exp),
    "log": (lambda x: ops.log(x * x + 0.1), lambda x: torch.log(x * x + 0.1)),
    "sqrt": (lambda x: ops.sqrt(x * x + 0.1), lambda x: torch.sqrt(x * x + 0.1)),
    "sin": (ops.sin, torch.sin),
    "cos": (ops.cos, torch.cos),
    "tanh": (ops.tanh, torch.tanh),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "relu": (nn.relu, torch.relu),
    "gelu": (nn.gelu, F.gelu),
    "gelu, tanh": (lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "powers": (lambda x: x**2 + x**3 / 9 + x**0 + 2**x, None),
    "numbers": (lambda x: (1 - x) / 3 + 2 / (5 + abs(x)) * 0.5, None),
}


@pytest.mark.parametrize("name", UNARY)
@few
@given(shapes)
def test_functions_of_one_array(compute, name, shape):
    # Vulkan asks no more of sin and cos.
    tolerance = 2**-9 if name in ("sin", "cos") else 2e-5
    agrees(compute, *UNARY[name], 2 * normal(shape), tolerance=tolerance)


BINARY = {
    "add": (operator.add, None),
    "subtract": (operator.sub, None),
    "multiply": (operator.mul, None),
    "divide": (lambda a, b: a / (abs(b) + 0.1), None),
    "power": (lambda a, b: (abs(a) + 0.1) ** b, None),
    "maximum": (ops.maximum, torch.maximum),
    "minimum": (ops.minimum, torch.minimum),
    "where": (lambda a, b: ops.where(a < b, a, b), lambda a, b: torch.where(a < b, a, b)),
}


@pytest.mark.parametrize("name", BINARY)
@settings(max_examples=5)
@given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=5, max_side=6))
def test_functions_of_two_broadcast(compute, name, both):
    agrees(compute, *BINARY[name], *(normal(s, i) for i, s in enumerate(both.input_shapes)))


def test_integers_stay_exact_and_comparisons_give_them(compute):
    a, b = np.int32([2**30 + 1, -5, 3, 0, 7]), np.int32([1, -5, 4, 0, -7])
    for function in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        agrees(compute, function, None, a, b)
        agrees(compute, function, None, f32([1, np.nan, 2, 3]), f32([1, np.nan, 3, np.nan]))
    x, y = compute.array(a), compute.array(b)
    assert (abs(-x + y * 2 - 1)).numpy().tolist() == abs(-a + b * 2 - 1).tolist()
    assert (int(x.sum()), int(x.max()), int(x.min())) == (a.sum(), a.max(), -5)
    assert float((x == y).mean()) == pytest.approx(0.4)
    assert (y / 2).numpy().tolist() == [0.5, -2.5, 2, 0, -3.5]
    assert (y * 0.75).astype(np.int32).numpy().tolist() == [0, -3, 3, 0, -5]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, bool])
def test_other_types_are_read(compute, dtype):
    values = np.arange(21).reshape(3, 7).astype(dtype)
    assert_near(compute.array(values).T[1:] * 0.5, values.astype(np.float32).T[1:] * 0.5)
    assert_near(compute.array(values) @ np.ones((7, 1)), values.astype(float).sum(1, keepdims=True))


def test_whole_powers_are_exact_and_large_integers_become_floats(compute):
    x = compute.array(np.array([5, -10, 3 * 10**9]))
    assert (x[:2] ** 3).numpy().tolist() == [125, -1000]
    assert (x * 1.0 / 2**32).numpy().tolist() == [5 / 2**32, -10 / 2**32, 3e9 / 2**32]
    assert f"{x[0] / 4:.1f}" == "1.2"


def test_parameters_change_in_place_and_compare_by_element(compute):
    p, other = (vkc.Parameter(compute.array(f32([0, 2]))) for _ in range(2))
    same, data = p, p.data
    with pytest.raises(vkc.Error, match="no_grad"):
        p -= 1
    with vkc.no_grad():
        p *= 2
        p[0] = 1
    assert (p is same, data.numpy().tolist(), (p == 4).numpy().tolist()) == (True, [1, 4], [0, 1])
    assert [other, p].index(p) == 1


def test_a_slice_of_indices_is_checked_by_itself(compute):
    table, indices = compute.array(f32([5, 6])), compute.array(np.array([[1, 50], [0, -100]]))
    look_up = compute.capture(lambda i: table[i.astype(np.int32)[:, 0]] + table[i[:, 0]])
    for argument in (indices, indices[:, :1]):
        assert look_up(argument).numpy().tolist() == [12, 10]


def test_special_values(compute):
    x = f32([0, 1e-20, 1e-4, -1, 50, -50, 200, -200, np.inf, -np.inf, np.nan])
    for ours, theirs in [
        (ops.exp, torch.exp),
        (ops.log, torch.log),
        (ops.tanh, torch.tanh),
        (nn.sigmoid, torch.sigmoid),
        (nn.relu, torch.relu),
        (lambda x: ops.maximum(1, x), lambda x: x.clamp(min=1)),
    ]:
        np.testing.assert_allclose(ours(compute.array(x)), theirs(torch.tensor(x)), 2e-5, 1e-37)
    base, exponent = f32([0, 0, 0, -2, -2, -2]), f32([0, 2, -1, 2, 3, 0.5])
    assert_near(compute.array(base) ** exponent, f32([1, 0, np.inf, 4, -8, np.nan]))
    assert np.isnan(float(compute.array(x).max()))
    assert int(compute.array(x).argmax()) == 10


REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.mark.parametrize("name", REDUCTIONS)
@few
@given(st.data(), shapes, st.booleans())
def test_reductions(compute, name, data, shape, keep):
    axes = data.draw(hnp.valid_tuple_axes(len(shape), min_size=1))
    agrees(
        compute,
        lambda x: getattr(x, name)(axes, keepdims=keep),
        lambda x: REDUCTIONS[name](x, axes, keep),
        normal(shape).round(),  # with ties
    )


@few
@given(shapes, st.sampled_from([None, 0, -1]), st.booleans())
def test_argmax_finds_the_first(compute, shape, axis, keep):
    x = normal(shape).round()
    actual = compute.array(x).argmax(axis, keepdims=keep).numpy()
    np.testing.assert_array_equal(actual, x.argmax(axis, keepdims=keep).astype("i4"), strict=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1_000_003,), 0), slow((3, 70_001), 1), slow((70_001, 3), 0), ((5, 768), 1)],
)
def test_long_reductions(compute, shape, axis):
    x = normal(shape) + 3
    array = compute.array(x)
    assert_near(array.sum(axis), x.sum(axis, np.float64), 2e-6)
    assert_near(array.max(axis), x.max(axis), 0)
    assert_near(array.argmax(axis), x.argmax(axis), 0)


def test_empty_arrays(compute):
    x = compute.array(np.zeros((0, 3), np.float32), requires_grad=True)
    assert x.sum(0).numpy().tolist() == [0, 0, 0]
    assert np.isnan(float(x.mean()))
    assert ops.matmul(x.T, x, f32([1, 2, 3])).numpy().tolist() == [[1, 2, 3]] * 3
    assert compute.zeros((4, 2))[np.int32([])].shape == (0, 2)
    (x @ np.ones((3, 2)) + 1)[1:].sum().backward()
    assert x.grad.shape == (0, 3)


@settings(max_examples=15)
@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=6, max_side=4))
def test_transposing_and_reshaping(compute, data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    new = data.draw(st.sampled_from([(-1,), (shape[0], -1), (-1, 1, shape[-1])]))
    agrees(
        compute,
        lambda x: x.transpose(order).reshape(new) + 1,
        lambda x: x.permute(order).reshape(new) + 1,
        normal(shape),
    )


@pytest.mark.parametrize(
    "index", [1, -1, np.s_[1:], np.s_[:, ::2], np.s_[..., 3], np.s_[None, 2, 1:4, None], np.s_[2:9]]
)
def test_slices(compute, index):
    x = normal((3, 40, 8))
    agrees(compute, lambda x: x[index], None, x)
    agrees(compute, lambda x: x[index].reshape(-1) * 2, None, x)


def test_views_share_memory_and_cost_nothing(gpu):
    x = gpu.zeros((4, 6))
    made = []
    work = counted(gpu, lambda: made.extend([x.T[1:3].reshape(2, 2, 2), x.reshape(-1)]))
    assert (work.dispatches, work.bytes_allocated) == (0, 0)
    made[0].write(1.0)
    assert made[1].numpy().tolist() == [0, 1, 1, 0, 0, 0] * 4


def test_assignment_in_place(compute):
    expected = normal((5, 5))
    x = same = compute.array(expected)
    for array in (x, expected):
        array[1:, 2] = 7
        array += array.T
        array[1:] = array[:-1]
        array[0] *= f32([1, 2, 3, 4, 5])
    assert_near(same, expected)


@few
@given(hnp.array_shapes(max_dims=3, max_side=8), hnp.array_shapes(min_dims=0, max_side=6))
def test_gathering_rows(compute, table, picked):
    indices = np.asarray(np.random.default_rng(0).integers(table[0], size=picked, dtype=np.int32))
    agrees(compute, lambda table, indices: table[indices], None, normal(table), indices)


def test_many_repeated_rows_add_up_alike_on_every_run(compute):
    indices = np.random.default_rng(0).integers(5, size=70_000)
    agrees(compute, ops.take, lambda table, i: table[i], normal((7, 4)), indices)
    gradients = set()
    for _ in range(2):
        table = compute.array(normal((7, 4)), requires_grad=True)
        table[indices[:3000]].backward(normal((3000, 4)))
        gradients.add(table.grad.numpy().tobytes())
    assert len(gradients) == 1


@pytest.mark.parametrize("name", ["softmax", slow("log_softmax")])
@few
@given(shapes, st.sampled_from([0, -1]))
def test_softmax(compute, name, shape, axis):
    x = 3 * normal(shape) + 1000
    agrees(compute, lambda x: getattr(nn, name)(x, axis), lambda x: getattr(F, name)(x, axis), x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (37, 10), (5, 257), (3, 70_001)])
def test_cross_entropy(compute, rows, classes, reduction):
    labels = np.random.default_rng(0).integers(classes, size=rows)
    for ignored in (-100, classes - 1) if rows > 1 else [-100]:
        labels[1:2] = ignored
        options = dict(reduction=reduction, ignore_index=ignored)
        logits = 4 * normal((rows, classes)) + 500
        agrees(
            compute,
            lambda x, y: nn.cross_entropy(x, y, **options),  # noqa: B023
            lambda x, y: F.cross_entropy(x, y, **options),  # noqa: B023
            logits,
            labels,
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_loss(compute, reduction):
    ours, theirs = (lambda a, b, m=m: m.mse_loss(a, b, reduction=reduction) for m in (nn, F))
    agrees(compute, ours, theirs, normal((7, 50)), normal((7, 50), 1))


def device_of(x):
    return compute_on(backend_of(x))


def test_numpy_operands_and_parameters(compute):
    p, host = vkc.Parameter(compute.array(f32([1, 2]))), vkc.Parameter(f32([3, 4]))
    (np.array([2.0, 3.0]) * p * host + np.float64(1) * p[0]).sum().backward()
    assert p.grad.numpy().tolist() == [8, 12]
    assert host.grad.tolist() == [2, 6]


@pytest.mark.no_shader
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x + x.T, ValueError, r"\(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: x @ x, ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: ops.matmul(x, x.T, x), ValueError, "broadcast"),
        (lambda x: ops.matmul(x, x.T, np.ones((3, 1, 1))), ValueError, "bias"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot reshape"),
        (lambda x: x.sum(2), ValueError, "no axis 2"),
        (lambda x: x.sum((0, -2)), ValueError, "twice"),
        (lambda x: x.transpose(0), ValueError, "all 2 axes"),
        (lambda x: x[:0].max(), ValueError, "empty axis"),
        (lambda x: x[2], IndexError, "index 2"),
        (lambda x: x[0, 0, 0], IndexError, "2 axes"),
        (lambda x: x[::-1], ValueError, "backwards"),
        (lambda x: x[[0, 2]], IndexError, "row 2 is out of range"),
        (lambda x: x[[-1]], IndexError, "row -1 is out of range"),
        (lambda x: x[(x + 5).astype("i4")], IndexError, "row 5 is out of range"),
        (lambda x: x[device_of(x).array(np.int64([2**32]))], IndexError, "row 4294967296"),
        (lambda x: x[[0.5]], TypeError, "integer"),
        (lambda x: x[[True, False]], TypeError, "mask"),
        (lambda x: x[((x < 1) * (x > -1))[0]], TypeError, "mask"),
        (lambda x: x + "1", TypeError, "real numbers"),
        (lambda x: x.astype("i4") + 2**40, ValueError, "range of int32"),
        (lambda x: x + device_of(x).array(np.ones(3)), TypeError, "float64"),
        (lambda x: nn.cross_entropy(x, [0, 3]), IndexError, "label 3 is out of range"),
        (lambda x: nn.cross_entropy(x, [-100, -1]), IndexError, "label -1 is out of range"),
        (lambda x: nn.cross_entropy(x, [0]), ValueError, "do not fit labels"),
        (lambda x: nn.mse_loss(x, x[0]), ValueError, "shape"),
        (lambda x: vkc.optim.SGD([x.T]), TypeError, "view"),
    ],
)
def test_wrong_operands(compute, action, error, message):
    with pytest.raises(error, match=message):
        action(compute.zeros((2, 3)))


def test_arrays_of_two_devices(gpu):
    with pytest.raises(ValueError, match="different devices"):
        gpu.zeros(3) + vkc.Compute("cpu").zeros(3)


def test_labels_that_came_from_the_host_are_checked_without_a_wait(gpu):
    logits, labels = gpu.zeros((2, 3, 4)), gpu.array(np.int32([[0, 1, -100, 3], [3, 2, 1, 0]]))
    work = counted(gpu, lambda: nn.cross_entropy(logits, labels[:, 1:]))
    assert (work.submits, work.bytes_downloaded) == (0, 0)
    labels[0, 1] = 4
    with pytest.raises(IndexError, match="label 4"):
        nn.cross_entropy(logits, labels[:, 1:])
