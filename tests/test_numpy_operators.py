"""NumPy's operators and ufuncs, given a device array."""

import operator

import numpy as np
import pytest
from helpers import assert_close, f32

import vkcompute as vkc

HOST, OURS = f32([[1, 2], [3, 4]]), f32([[2, 2], [0.5, 4]])


def test_a_loop_of_updates_changes_the_numpy_weights(maths):
    weights, g = [np.ones(3, np.float32), np.ones(3)], maths.array(f32([1, 1, 1]))
    for w in weights:
        w -= 0.1 * g
    assert_close(weights, np.full((2, 3), 0.9))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "floordiv", "mod"])
@pytest.mark.parametrize("wrap", [lambda x: x, vkc.Parameter], ids=["array", "parameter"])
def test_each_operator_in_place_changes_the_numpy_array(backend, name, wrap):
    host = HOST.copy()
    with vkc.no_grad():
        assert getattr(operator, f"i{name}")(host, wrap(backend.array(OURS))) is host
    assert_close(host, getattr(operator, name)(HOST, OURS))


@pytest.mark.parametrize("sign", ["+", "-", "*", "/", "**"])
def test_each_operator_in_place_changes_a_torch_tensor(backend, sign):
    torch = pytest.importorskip("torch")
    host, x = torch.tensor(HOST), backend.array(OURS)
    assert isinstance(host - x, vkc.Array)
    exec(f"name {sign}= x", dict(name=host, x=x))
    assert_close(host, eval(f"HOST {sign} OURS"))


def test_torchs_oldest_constructor_takes_an_array():
    torch = pytest.importorskip("torch")
    assert_close(torch.Tensor(vkc.Compute("cpu").array(OURS)), OURS)


@pytest.mark.parametrize("name", ["pow", "matmul"])
def test_powers_and_products_in_place_change_the_device_array(maths, name):
    x = maths.array(HOST)
    assert getattr(operator, f"i{name}")(x, OURS) is x
    assert_close(x, getattr(operator, name)(HOST, OURS))
    x = maths.array(HOST)
    x @= OURS[:, :1]
    assert_close(x, HOST @ OURS[:, :1])


def test_other_operators_still_run_on_the_device(maths):
    x = maths.array(OURS)
    for name in "add sub mul truediv pow matmul lt le gt ge eq ne".split():  # noqa: SIM905
        for host in (HOST, np.float32(2))[: 1 if name == "matmul" else 2]:
            result = getattr(operator, name)(host, x)
            assert isinstance(result, vkc.Array), name
            assert_close(result, getattr(operator, name)(host, OURS) + 0)


@pytest.mark.parametrize("captured", [False, True])
def test_a_numpy_total_takes_terms_and_their_gradient(maths, captured):
    w = vkc.Parameter(maths.array(f32([1, 2])))

    def loss(x):
        total = np.ones((), np.float32)
        total += x.sum()
        total += (w * w).sum()
        total.backward()
        return total

    assert float((maths.capture(loss) if captured else loss)(maths.array(f32([3, 4])))) == 13
    assert w.grad.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_capture_updates_a_lasting_numpy_array_or_refuses(backend, with_gradient):
    host, x = HOST.copy(), backend.array(OURS[0], requires_grad=with_gradient)

    @backend.capture
    def update(x):
        for row in host:
            row -= x

    if backend.backend == "cpu":
        update(x)
        assert_close(host, HOST - OURS[0])
    else:
        with pytest.raises(vkc.Error, match="cannot change a host array in place"):
            update(x)
        assert_close(host, HOST)


def test_an_operators_ufunc_is_numpys_when_it_is_called_by_name(backend):
    x = backend.array(OURS)
    for ufunc in (np.add, np.multiply, np.matmul, np.equal):
        assert isinstance(HOST + x, vkc.Array)
        assert hasattr(x, "__array_ufunc__")
        result = ufunc(HOST.astype(float), x)
        assert (type(result), result.tolist()) == (np.ndarray, ufunc(HOST, OURS).tolist())


def test_ufuncs_read_the_array_and_cannot_write_it(backend):
    x = backend.array(OURS)
    results = np.exp(x), np.maximum(HOST, x), np.add(x, HOST), np.add.reduce(x)
    expected = np.exp(OURS), np.maximum(HOST, OURS), OURS + HOST, OURS.sum(0)
    for result, values in zip(results, expected, strict=True):
        assert type(result) is np.ndarray
        assert_close(result, values)
    for write in (lambda: np.exp(HOST, out=x), lambda: np.add.at(x, 0, 1)):
        with pytest.raises(TypeError, match="cannot write"):
            write()
