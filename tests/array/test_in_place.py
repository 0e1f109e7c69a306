"""Writing to arrays and their views: NumPy's values, and torch's gradients."""

import ml_dtypes
import numpy as np
import pytest
import torch
from autodiff import agrees, assert_near
from helpers import f32, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import vkcompute as vkc
from vkcompute import nn, ops


def test_a_write_through_a_view_reaches_its_base_and_its_gradient(compute):
    w = compute.array(f32([1, 2, 3, 4]), requires_grad=True)
    h = w * 2
    v = h[:2]
    v += w[2:]
    assert h.tolist() == [5, 8, 6, 8]
    (h * h).sum().backward()
    assert w.grad.tolist() == [20, 32, 34, 48]


VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[1:],
    lambda x: x[:, ::2],
    lambda x: x[2],
    lambda x: x.reshape(2, 8)[1, 1:7],
]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from("=+-0i"), st.integers(0, 5)),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_random_writes_to_views_that_were_made_beforehand(compute, writes, from_zeros):
    def program(a, b):
        base = (a.detach() if from_zeros else a) * 2
        early = [view(base) for view in VIEWS]

        def views():
            """torch loses track of old views when their base first gets a gradient."""
            return [view(base) for view in VIEWS] if torch.is_tensor(a) else early

        for which, kind, other in writes:
            target, term = views()[which], VIEWS[which](b) + views()[other].sum()
            if kind == "=":
                target[...] = term
            elif kind == "+":
                target += term
            elif kind == "-":
                target[1:] -= term[:1]
            elif kind == "0":
                target[:1] = 0
            else:
                target[..., [1, 0]] = term[..., :2]
        return sum(view.sum() * (1 + i) for i, view in enumerate(views())) + base + a + b

    agrees(compute, program, None, normal((4, 4)), normal((4, 4), 1))


def test_what_a_derivative_needs_survives_a_write_that_is_differentiated(compute):
    def in_place(x, w):
        h = nn.relu(x @ w)
        h += ops.tanh(h @ w)
        h *= h
        return h

    def plain(x, w):
        h = torch.relu(x @ w)
        return (h + torch.tanh(h @ w)) ** 2

    agrees(compute, in_place, plain, normal((3, 3)), normal((3, 3), 1))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[[2, 0]], np.s_[:, [3, 0, 1]], np.s_[..., np.array([[4], [1]])], np.s_[1, [0, 2], ::2],
        np.s_[1, :, [0, 4]], np.s_[:, None, [1], 2], np.s_[:, np.array(2)], np.s_[:, []],
    ],
)  # fmt: skip
def test_an_array_of_positions_on_any_axis_reads_and_writes_as_in_numpy(compute, index):
    expected = normal((3, 4, 5))
    x = compute.array(expected)
    assert_near(x[index], expected[index], 0)
    for values in (normal(expected[index].shape, 1), 7, normal(expected[index].shape[-1:], 2)):
        x[index] = expected[index] = values
        assert_near(x, expected, 0)
    x[index] += 1
    expected[index] += 1
    assert_near(x, expected, 0)


def test_of_equal_positions_the_last_is_written_and_all_pass_on_gradients(compute):
    positions = np.random.default_rng(0).integers(7, size=3000)
    x, expected = compute.zeros((2, 7), np.int32), np.zeros((2, 7), np.int32)
    x[:, positions] = expected[:, positions] = np.arange(6000).reshape(2, -1)
    assert x.tolist() == expected.tolist()
    agrees(compute, lambda x, i: x[:, i], None, normal((2, 7, 8)), positions)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_cache_is_written_at_positions_that_change_with_one_recording(compute, dtype, recordings):
    cache, expected = compute.zeros((2, 3, 9, 5), dtype), np.zeros((2, 3, 9, 5), dtype)

    @compute.capture
    def append(values, positions):
        cache[:, :, positions] = values

    for start in (0, 2, 7):
        positions, values = np.arange(start, start + 2), normal((2, 3, 2, 5), start)
        append(values, positions)
        expected[:, :, positions] = values
    assert len(recordings) == (compute.backend == "vulkan")
    with pytest.raises(IndexError, match="index 9 is out of range"):
        append(values, positions + 1)
    assert cache.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "u1", "i2", "i8", "?"])
def test_slices_of_any_type_are_written_and_their_neighbours_kept(compute, dtype):
    expected = (np.arange(35).reshape(5, 7) % 3).astype(dtype)
    x = compute.array(expected)
    x[1:4, 1::2] = expected[1:4, 1::2] = np.ones(3, dtype)
    x[0] = compute.array(expected[4])
    expected[0] = expected[4]
    assert x.numpy().tobytes() == expected.tobytes()


@pytest.mark.no_shader
def test_writes_that_cannot_be_right_are_refused(compute):
    leaf, x = compute.array([1.0, 2.0], requires_grad=True), compute.zeros(2)
    for action, error, message in [
        (lambda: leaf[:1].__iadd__(1), vkc.Error, "no_grad"),
        (lambda: nn.Parameter(x).T.__setitem__(0, 1), vkc.Error, "no_grad"),
        (lambda: ops.broadcast_to(x, (3, 2)).__setitem__(..., 1), ValueError, "broadcast view"),
        (lambda: ops.broadcast_to(x, (3, 2)).write(1), ValueError, "broadcast view"),
        (lambda: x.__setitem__([0, 1], [1, 2, 3]), ValueError, "broadcast"),
        (lambda: x.__setitem__(x > 0, 1), TypeError, "mask"),
        (lambda: x.reshape(1, 2).__setitem__(([0], [1]), 1), TypeError, "one array"),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert (leaf.tolist(), x.tolist()) == ([1, 2], [0, 0])


@pytest.mark.parametrize("frozen", [False, True])
def test_adding_a_gradient_to_a_view_of_weights_leaves_them(compute, frozen):
    table = nn.Parameter(compute.ones(3), requires_grad=not frozen)
    w = compute.array([1.0, 2.0], requires_grad=True)
    h = table[:2]
    h += w
    (h * h).sum().backward()
    assert (table.tolist(), w.grad.tolist()) == ([1, 1, 1], [4, 6])


def test_a_copy_of_a_mask_is_a_mask(compute):
    assert (~compute.array(compute.array([1.0, 3.0]) > 2)).tolist() == [1, 0]
