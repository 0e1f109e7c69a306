"""The forms that parameters and gradients take, right and wrong."""

import array
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_close, f32, normal, parameter, snapshot
from hypothesis import given
from hypothesis import strategies as st

from vkcompute import Compute, Parameter, optim


def sgd(params, compute, **settings):
    return optim.SGD(params, **{"lr": 1, "device": compute} | settings)


class WithGrad(np.ndarray):
    grad = None


@pytest.mark.with_numba
@pytest.mark.parametrize(
    "make",
    [
        lambda data, compute: Parameter(data),
        lambda data, compute: Parameter(compute.array(data)),
        lambda data, compute: compute.array(data),
        lambda data, compute: data.view(WithGrad),
        lambda data, compute: SimpleNamespace(data=data, grad=None),
        lambda data, compute: SimpleNamespace(data=array.array("f", data), grad=None),
    ],
)
def test_anything_with_data_and_grad_is_a_parameter(compute, make):
    p = make(f32([1, 2]), compute)
    optimizer = sgd([p], compute)
    p.grad = f32([3, 5])
    optimizer.step()
    assert np.asarray(getattr(p, "data", p)).tolist() == [-2, -3]
    assert optimizer.state[p]["step"] == optimizer.state[id(p)]["step"] == 1
    optimizer.zero_grad()
    assert p.grad is None


@pytest.mark.with_numba
def test_a_torch_parameter_is_updated_in_place(compute):
    p = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    (p * p).sum().backward()
    sgd([p], compute).step()
    assert p.tolist() == [-1, -2]


@pytest.mark.with_numba
@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: {"a": a, "b": b},
        lambda a, b: iter([("a", a), ("b", b)]),
        lambda a, b: [{"params": {"a": a}}, {"params": (pair for pair in [("b", b)])}],
    ],
)
def test_gradients_by_name_and_by_id(compute, wrap):
    a, b = f32([0]), f32([0])
    optimizer = sgd(wrap(a, b), compute)
    optimizer.step(gradients={"b": f32([1]), id(a): f32([2])})
    optimizer.step(gradients={"b": f32([10]), "a": None})
    optimizer.step(gradients={"b": f32([100])})
    optimizer.step(gradients=[f32([20]), None])
    assert (a[0], b[0]) == (-22, -111)


@pytest.mark.with_numba
@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    data=st.data(),
    dtype=st.sampled_from(["f4", ">f4", "f2"]),
)
def test_any_strides_are_updated_in_place_and_gaps_left_alone(compute, shape, data, dtype):
    index = tuple(slice(None, None, data.draw(st.sampled_from([1, 2, -1, -3]))) for _ in shape)
    axes = data.draw(st.permutations(range(len(shape))))
    base, expected = np.full(shape, 7, dtype), np.full(shape, 7, dtype)
    p = base[index].transpose(axes)
    gradient = np.arange(p.size, dtype=np.float32).reshape(p.shape)
    sgd([p], compute).step(gradients=[gradient])
    expected[index].transpose(axes)[...] -= gradient
    np.testing.assert_array_equal(base, expected)


@pytest.mark.with_numba
def test_interleaved_views_are_not_aliases(compute):
    base = np.zeros(6, np.float32)
    sgd([base[::2], base[1::2]], compute).step(gradients=[np.ones(3), np.full(3, 2)])
    assert base.tolist() == [-1, -2] * 3


@pytest.mark.with_numba
def test_the_callers_array_is_the_truth(compute, place):
    p = parameter(place(f32([1])), place(f32([1])))
    optimizer = sgd([p], compute, lr=0.1)
    optimizer.step()
    if isinstance(p.data, np.ndarray):
        p.data[...] = 5
    else:
        p.data.write(5)
    optimizer.step()
    assert_close(p.data, [4.9])
    old, p.data = p.data, place(f32([7]))
    optimizer.step()
    assert_close(p.data, [6.9])
    assert_close(old, [4.9])


@pytest.mark.with_numba
@pytest.mark.parametrize(
    "gradient",
    [
        np.full((2, 3), 2.0),
        np.full((2, 3), 2),
        np.full((2, 3), 2, ">f4"),
        np.full((2, 3), 2, ml_dtypes.bfloat16),
        np.broadcast_to(np.float32(2), (2, 3)),
        np.frombuffer(np.full(6, 2, np.float32).tobytes(), np.float32).reshape(2, 3),
        memoryview(np.full((2, 3), 2, np.float32)),
        [[2.0] * 3] * 2,
    ],
)
def test_gradients_as_numpy_makes_them(compute, gradient):
    p = np.zeros((2, 3), np.float32)
    sgd([p], compute).step(gradients=[gradient])
    assert (p == -2).all()
    assert (np.asarray(gradient) == 2).all()


@pytest.mark.with_numba
def test_host_and_device_operands_mix(compute):
    host, device = f32([1]), compute.array(f32([1]))
    optimizer = sgd([host, device], compute)
    for _ in range(3):
        optimizer.step(gradients=[compute.array(f32([2])), f32([3])])
    assert (host[0], float(device)) == (-5, -8)


@pytest.mark.with_numba
def test_gradients_may_be_the_weights_themselves(compute, place):
    a, b, c = (place(np.full(50_000, value, np.float32)) for value in (1, 2, 4))
    optim.Momentum([a, b, c], 0.5, 0, 1, device=compute).step(gradients=[b, a, c])
    assert [set(np.asarray(x)) for x in (a, b, c)] == [{-0.5}, {0.5}, {0}]


@pytest.mark.with_numba
def test_clear_grad_zeroes_each_gradient_after_its_last_use(compute, place):
    params = [place(np.zeros(50_000, np.float32)) for _ in range(3)]
    shared, own = place(np.ones(50_000, np.float32)), place(np.ones(50_000, np.float16))
    sgd(params, compute, clear_grad=True).step(gradients=[shared, own, shared])
    assert all((np.asarray(p) == -1).all() for p in params)
    assert not np.asarray(shared).any()
    assert not np.asarray(own).any()


@pytest.mark.with_numba
def test_zero_grad_can_keep_the_arrays(compute, place):
    gradient = place(f32([1, 2]))
    p = parameter(place(f32([0, 0])), gradient)
    optimizer = sgd([p], compute)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert p.grad is gradient
    assert np.asarray(gradient).tolist() == [0, 0]


@pytest.mark.with_numba
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_keep_their_type_and_have_float32_state(compute, place, dtype):
    p = parameter(place(np.array([1, -2, 3], dtype)), place(np.array([0, 0, 1], dtype)))
    optimizer = optim.Adam([p], lr=0.5, device=compute)
    optimizer.step()
    assert p.data.dtype == dtype
    assert np.asarray(p.data).tolist() == [1, -2, 2.5]
    assert optimizer.state[p]["exp_avg"].dtype == np.float32


@pytest.mark.with_numba
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_conversions_are_numpys(compute, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        # Drivers may flush float32's subnormal numbers, which are bfloat16's too.
        kept = np.isfinite(wide) & (abs(wide) > 1e-37)
        every, wide = every[kept], wide[kept]
        ties = wide[1:] / 2 + wide[:-1] / 2
        values = np.concatenate([wide, ties, np.nextafter(ties, 0), f32([1.0007, 70000, 1e-6])])
        expected = values.astype(dtype)
    widened, narrowed = compute.zeros(every.shape), compute.zeros(values.shape, dtype)
    gradients = [compute.array(every), compute.array(values)]
    sgd([widened, narrowed], compute, maximize=True, stochastic_rounding=False).step(
        gradients=gradients
    )
    np.testing.assert_array_equal(widened.numpy(), wide)
    np.testing.assert_array_equal(narrowed.numpy().astype("f4"), expected.astype("f4"))


def test_float64_stays_float64_on_the_cpu():
    p, reference = np.ones(3), torch.ones(3, dtype=torch.float64)
    reference.grad = torch.tensor([1e-3, 1.0, -2.0], dtype=torch.float64)
    optimizer = optim.Adam([p], lr=1e-10)
    optimizer.step(gradients=[reference.grad.numpy()])
    torch.optim.Adam([reference], lr=1e-10).step()
    assert optimizer.compute.backend == "cpu"
    assert optimizer.state[p]["exp_avg"].dtype == np.float64
    assert_close(p, reference, 1e-15)


def test_vulkan_refuses_float64(gpu):
    with pytest.raises(TypeError, match="parameter 0 is float64"):
        optim.Adam([np.ones(3)], device="vulkan")
    with pytest.raises(TypeError, match="parameter 0 is float64"):
        optim.Adam([gpu.array(np.ones(3))])


BASE = np.zeros(5, np.float32)


@pytest.mark.no_shader
@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ([np.zeros(2, int)], TypeError, "parameter 0 is int"),
        ([np.zeros(2, np.complex64)], TypeError, "complex64"),
        ({"w": np.frombuffer(bytes(8), np.float32)}, ValueError, "parameter 'w' is read-only"),
        ([np.lib.stride_tricks.as_strided(BASE, (3,), (0,))], ValueError, "broadcast"),
        ([[1.0, 2.0]], TypeError, "parameter 0 is of type list"),
        ([Parameter([1.0])], TypeError, "list, which cannot be updated in place"),
        ([Parameter(np.float32(1))], TypeError, "cannot be updated in place"),
        ([Parameter(None)], TypeError, "NoneType"),
        ({Parameter(BASE)}, TypeError, "set"),
        (BASE, TypeError, "put a single one in a list"),
        ([], ValueError, "no parameters"),
        ([BASE, BASE], ValueError, "parameter 0 and parameter 1"),
        ([Parameter(BASE), Parameter(BASE)], ValueError, "parameter 0 and parameter 1"),
        ({"a": BASE[:3], "b": BASE[2:]}, ValueError, "parameter 'a' and parameter 'b'"),
        ([("a", BASE[:2]), ("a", BASE[2:])], ValueError, "name 'a'"),
        ([{"lr": 1}], ValueError, "needs the key 'params'"),
        ([{"params": [BASE]}, f32([1])], TypeError, "mixes"),
    ],
)
def test_wrong_parameters(compute, params, error, message):
    with pytest.raises(error, match=message):
        sgd(params, compute)


@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda g: [*g[:9], np.ones((3, 2))], ValueError, r"parameter 9 has shape \(3, 2\)"),
        (lambda g: [*g[:9], np.ones(3)], ValueError, "parameter 9"),
        (lambda g: [*g[:9], np.ones((2, 3), complex)], TypeError, "parameter 9"),
        (lambda g: [*g[:9], "text"], TypeError, "parameter 9"),
        (lambda g: [*g[:9], [[1], [1, 2]]], TypeError, "parameter 9"),
        (lambda g: [*g[:9], np.broadcast_to(1.0, (2, 3))], ValueError, "parameter 9 is read-only"),
        (lambda g: g[:9], ValueError, "9 gradients for 10 parameters; parameter 9"),
        (lambda g: [*g, g[0]], ValueError, "11 gradients"),
        (lambda g: {"typo": g[0]}, ValueError, "'typo'"),
        (lambda g: g[0], TypeError, "a list"),
    ],
)
def test_a_wrong_gradient_changes_nothing(compute, place, spoil, error, message):
    def gradients():
        return [place(normal((2, 3), seed)) for seed in range(10)]

    optimizer = optim.Adam(gradients(), clear_grad=True, device=compute)
    for _ in range(2):
        before, good = snapshot(optimizer), gradients()
        with pytest.raises(error, match=message):
            optimizer.step(gradients=spoil(good))
        assert snapshot(optimizer) == before
        assert np.asarray(good[0]).all()
        optimizer.step(gradients=good)


@pytest.mark.with_numba
def test_rebinding_to_something_wrong_is_refused(compute):
    a, b = parameter(f32([1, 2]), f32([1, 1])), parameter(f32([3, 4]), f32([1, 1]))
    optimizer = optim.Adam([a, b], device=compute)
    optimizer.step()
    b.data = a.data[::-1]
    with pytest.raises(ValueError, match="parameter 0 and parameter 1 share memory"):
        optimizer.step()
    b.data = b.grad = f32([1, 2, 3])
    with pytest.raises(ValueError, match="exp_avg of parameter 1 has shape"):
        optimizer.step()
    assert optimizer.state[a]["step"] == 1


def test_device_parameters_choose_the_device(gpu):
    p = gpu.zeros(2)
    assert optim.Adam([p]).compute is gpu
    assert optim.Adam([Compute("cpu").zeros(2)]).compute.backend == "cpu"
    with pytest.raises(ValueError, match="elsewhere"):
        optim.Adam([p], device="cpu")
    with pytest.raises(ValueError, match="parameter 0 is on another device"):
        optim.Adam([f32([1, 2])], use_gpu=False).step(gradients=[p])
