"""Making, joining and converting arrays, beside NumPy and torch."""

import operator

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import counted, f32, normal, slow
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn, ops

HALVES = [np.float16, ml_dtypes.bfloat16]
INDICES = np.random.default_rng(0).integers(4, size=(3, 6, 5))
CASES = {
    "concatenate": (
        lambda x: ops.concatenate([x, x[:, 1:] * 2, x[:, :0]], -2),
        lambda x: torch.cat([x, x[:, 1:] * 2], -2),
    ),
    "stack": (lambda x: ops.stack([x, -x], -1), lambda x: torch.stack([x, -x], -1)),
    "split": (lambda x: operator.mul(*ops.split(x, 2, 1)), lambda x: operator.mul(*x.chunk(2, 1))),
    "split at": (lambda x: ops.split(x, [1, 3], -1)[2], lambda x: x[..., 3:]),
    "pad": (
        lambda x: ops.pad(x, [(0, 0), (1, 2), (3, 0)], constant_values=2.5),
        lambda x: F.pad(x, (3, 0, 1, 2), value=2.5),
    ),
    "pad all": (lambda x: ops.pad(x, 1), lambda x: F.pad(x, [1] * 6)),
    "broadcast_to": (
        lambda x: ops.broadcast_to(x[:, :1], (2, 3, 6, 5)),
        lambda x: x[:, :1].expand(2, 3, 6, 5),
    ),
    "clip": (
        lambda x: ops.clip(x, -0.5, 1) + ops.clip(x, max=x[0]),
        lambda x: x.clamp(-0.5, 1) + x.clamp(max=x[0]),
    ),
    "rsqrt": (lambda x: ops.rsqrt(x * x + 0.1), lambda x: torch.rsqrt(x * x + 0.1)),
    "erf": (ops.erf, torch.erf),
    "cumsum": (lambda x: ops.cumsum(x, 2) + ops.cumsum(x, 0), lambda x: x.cumsum(2) + x.cumsum(0)),
    "cumsum of all": (ops.cumsum, lambda x: x.flatten().cumsum(0)),
    "take": (
        lambda x: ops.take(x, [[1, 1], [0, 3]], axis=1),
        lambda x: x[:, torch.tensor([[1, 1], [0, 3]])],
    ),
    "take_along_axis": (
        lambda x: ops.take_along_axis(x, INDICES, 1),
        lambda x: x.gather(1, torch.tensor(INDICES)),
    ),
    "take_along_axis, broadcast": (
        lambda x: ops.take_along_axis(x[:, :1], INDICES[:1], -1),
        lambda x: torch.take_along_dim(x[:, :1], torch.tensor(INDICES[:1]), -1),
    ),
    "flatten": (lambda x: x.swapaxes(0, 2).flatten(), None),
    "squeeze": (lambda x: x[:1, :, :1].squeeze() + x[:1, :1, 0].squeeze(0), None),
    "var": (
        lambda x: x.var(1, ddof=1, keepdims=True) + x.var(),
        lambda x: x.var(1, keepdim=True) + x.var(correction=0),
    ),
    "layers": (nn.Sequential(nn.Identity(3), nn.Flatten()), torch.nn.Flatten()),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(compute, name):
    ours, theirs = CASES[name]
    agrees(compute, lambda x: ours(x) * 1, theirs, normal((3, 4, 5)))


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("shape", ["tiny ranges", "4 workgroups"])
def test_indexing_and_joining_across_blocks(narrowed, description, shape):
    gpu, indices = (
        narrowed(**SHAPES[shape](description)),
        np.random.default_rng(0).integers(50, size=(7, 300, 3)),
    )
    agrees(
        gpu,
        lambda x, i: ops.take_along_axis(x, i, 1),
        lambda x, i: x.gather(1, i),
        normal((7, 50, 3)),
        indices,
    )
    agrees(gpu, lambda x, i: x[:, i], None, normal((7, 50, 9)), indices[0, :, 0])
    agrees(
        gpu, lambda x: ops.concatenate([x[3:], x]), lambda x: torch.cat([x[3:], x]), normal(3001)
    )
    halves = normal((70, 33)).astype(np.float16)
    assert gpu.array(halves).T.astype(np.float16).numpy().tobytes() == halves.T.tobytes()


def test_new_arrays(compute):
    for actual, expected in [
        (compute.ones((2, 3)), np.ones((2, 3), np.float32)),
        (compute.ones(3, bool), np.ones(3, bool)),
        (compute.full(5, 1.5, np.float16), np.full(5, 1.5, np.float16)),
        (compute.full((), 7), np.int32(7)),
        (compute.full(2, 2**40, np.int64), np.full(2, 2**40, np.int64)),
        (compute.full(0, 0.5), f32([])),
        (compute.arange(4), np.arange(4, dtype=np.int32)),
        (compute.arange(1, 2, 0.25), f32([1, 1.25, 1.5, 1.75])),
    ]:
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 1000])
def test_running_sums_of_integers_are_exact(compute, length):
    values = np.arange(2 * length, dtype=np.int32).reshape(2, -1)
    assert (ops.cumsum(compute.array(values), 1) + 0).tolist() == values.cumsum(1).tolist()


def test_special_values_of_the_new_functions(compute):
    x = f32([0, 1e-20, 1e-4, 0.49, 0.51, -1, 30, np.inf, -np.inf, np.nan])
    for ours, theirs in [
        (ops.erf, torch.erf),
        (ops.rsqrt, torch.rsqrt),
        (lambda x: ops.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
    ]:
        np.testing.assert_allclose(ours(compute.array(x)), theirs(torch.tensor(x)), 2e-6)


def test_masks_are_logical_however_they_are_moved_and_integers_bitwise(compute):
    def combine(m, x, i):
        a, b = x > 0, x < 2
        moved = m.concatenate([a, b])[[0, 2, 5]].reshape(1, 3).T.max(1)
        return [a & b, a | ~b, ~(a & True), ~moved, ~m.where(a, a, b), i & 6, 1 | i, ~i]

    x, i = f32([-1, 1, 3]), np.int32([3, -4, 12])
    actual = combine(ops, compute.array(x), compute.array(i))
    assert [r.tolist() for r in actual] == [r.tolist() for r in combine(np, x, i)]
    with pytest.raises(TypeError, match="not floats"):
        ~compute.array(x)


@pytest.mark.parametrize("dtype", HALVES)
def test_casts_to_16_bits_round_as_numpy_does_and_pass_gradients(compute, dtype):
    values = normal((5, 13)) * 10 ** np.linspace(-9, 6, 13, dtype=np.float32)
    x = compute.array(values, requires_grad=True)
    with np.errstate(over="ignore"):
        for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, :12]):
            assert view(x).astype(dtype).numpy().tobytes() == view(values).astype(dtype).tobytes()
    half = x[:, :6].astype(np.dtype(dtype).name)
    assert [y.dtype for y in (half + 1, ops.stack([half, half]), half.T.reshape(-1))] == [
        np.float32,
        dtype,
        dtype,
    ]
    (half * 3).sum().backward()
    assert_near(x.grad, np.where(np.arange(13) < 6, f32(3), f32(0)) * np.ones((5, 1), np.float32))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), slow(20, 64, 36)])
def test_products_and_losses_of_16_bit_operands(compute, dtype, m, k, n):
    a, b, bias = (normal(shape, i).astype(dtype) for i, shape in enumerate([(m, k), (n, k), n]))
    wide, x = [v.astype(float) for v in (a, b, bias)], [compute.array(v) for v in (a, b, bias)]
    assert_near(ops.matmul(x[0], x[1].T, x[2]), wide[0] @ wide[1].T + wide[2])
    assert_near(x[0].T @ x[0], wide[0].T @ wide[0])
    labels = np.arange(m) % k
    assert_near(
        nn.cross_entropy(x[0], labels), F.cross_entropy(torch.tensor(wide[0]), torch.tensor(labels))
    )


def test_16_bit_weights_are_never_widened_whole(compute):
    weights, x = compute.ones((1500, 1024), np.float16), compute.ones((2, 1024))
    compute.reset_peak()
    results = []
    work = counted(
        compute,
        lambda: results.extend([x @ weights.T, weights[[1, 5]], weights.sum(0), weights.max()]),
    )
    assert work.peak_bytes < weights.nbytes / 8
    assert [float(result.mean()) for result in results] == [1024, 1, 1500, 1]


@pytest.mark.parametrize("captured", [False, True])
def test_large_integers_give_right_values_or_an_error(compute, captured):
    large, edge = compute.array(np.int64([1, 2**32 + 1])), compute.array(np.int64([1, 2**31 - 1]))

    def of(function, x):
        return (compute.capture(function) if captured else function)(x).tolist()

    assert of(lambda x: x.astype(np.float32), large) == [1, 2**32]
    assert of(lambda x: ops.concatenate([x, x[:1]]), large) == [1, 2**32 + 1, 1]
    assert (of(lambda x: x[:1] + 1, large), of(lambda x: x > 5, large)) == ([2], [0, 1])
    assert of(lambda x: x - 1, edge) == [0, 2**31 - 2]
    narrowing = [
        lambda x: x.max(),
        lambda x: x + 1,
        lambda x: x[[1]],
        lambda x: x.astype("i4"),
        lambda x: x == x * 1,
    ]
    overflowing = [lambda x: x + 1, lambda x: x * x, lambda x: x.sum(), ops.cumsum]
    for function, x in [(f, large) for f in narrowing] + [(f, edge) for f in overflowing]:
        with pytest.raises(ValueError, match="range of int32"):
            of(function, x)


@pytest.mark.parametrize("value", [1234.56, 1e9])
def test_equal_values_have_no_variance(compute, value):
    x = compute.full((2, 256), value)
    assert (nn.LayerNorm(256).to(compute)(x).numpy() == 0).all()
    assert x.var(1).tolist() == [0, 0]


@pytest.mark.no_shader
def test_small_arrays_print_their_values_and_parameters_are_like_arrays(compute):
    assert str(compute.array(0.5)).startswith("Array(0.5, shape=(), dtype=float32")
    assert str(compute.zeros(1000)).startswith("Array(shape=(1000,)")
    assert compute.capture(repr)(f32([1])).startswith("Array(shape=(1,)")
    for p in (nn.Parameter(compute.array([[1.0, 2.0]])), vkc.Parameter(f32([[1, 2]]))):
        assert (p.size, p.ndim, p.dtype, p.numpy().tolist(), p.tolist()) == (
            2,
            2,
            "f4",
            [[1, 2]],
            [[1, 2]],
        )


@pytest.mark.no_shader
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: ops.concatenate([x, x.T]), r"array 1 has shape \(3, 2\)"),
        (lambda x: ops.concatenate([]), "at least one"),
        (lambda x: ops.stack([x, x[0]]), "cannot stack"),
        (lambda x: ops.split(x, 2, 1), "2 equal parts"),
        (lambda x: ops.pad(x, -1), "none negative"),
        (lambda x: ops.pad(x, [(1, 1)] * 3), "each of the 2 axes"),
        (lambda x: ops.pad(x, 1, "reflect"), "mode"),
        (lambda x: ops.broadcast_to(x, 3), "cannot broadcast"),
        (lambda x: ops.clip(x), "a min, a max"),
        (lambda x: ops.take_along_axis(x, [0], 1), "as many axes"),
        (lambda x: ops.take_along_axis(x, [[3]], 1), "index 3 is out of range"),
        (lambda x: x.squeeze(0), "not 1"),
        (lambda x: x.astype(np.float64), "astype gives"),
    ],
)
def test_wrong_arguments(compute, action, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        action(compute.zeros((2, 3)))
