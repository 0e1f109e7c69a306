"""NumPy's operators and ufuncs, given a device array."""

import operator
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_close, f32

import vkcompute as vkc
from vkcompute import nn

HOST, OURS = f32([[1, 2], [3, 4]]), f32([[2, 2], [0.5, 4]])


def test_a_loop_of_updates_changes_the_numpy_weights(compute):
    weights, g = [np.ones(3, np.float32), np.ones(3)], compute.array(f32([1, 1, 1]))
    for w in weights:
        w -= 0.1 * g
    assert_close(weights, np.full((2, 3), 0.9))


@pytest.mark.no_shader
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "floordiv", "mod"])
@pytest.mark.parametrize("wrap", [lambda x: x, vkc.Parameter], ids=["array", "parameter"])
def test_each_operator_in_place_changes_the_numpy_array(compute, name, wrap):
    host = HOST.copy()
    with vkc.no_grad():
        assert getattr(operator, f"i{name}")(host, wrap(compute.array(OURS))) is host
    assert_close(host, getattr(operator, name)(HOST, OURS))


@pytest.mark.no_shader
@pytest.mark.parametrize("sign", ["+", "-", "*", "/", "**"])
def test_each_operator_in_place_changes_a_torch_tensor(compute, sign):
    host, x = torch.tensor(HOST), compute.array(OURS)
    assert isinstance(host - x, vkc.Array)
    exec(f"name {sign}= x", dict(name=host, x=x))
    assert_close(host, eval(f"HOST {sign} OURS"))


def test_a_comparison_with_a_tensor_gives_the_mask(compute):
    ours, labels = compute.array(OURS).argmax(1), torch.tensor([0, 0])
    for equal, unequal in [(ours == labels, ours != labels), (labels == ours, labels != ours)]:
        assert (equal.tolist(), unequal.tolist()) == ([1, 0], [0, 1])
    assert (ours == None, ours != "text") == (False, True)  # noqa: E711


@pytest.mark.no_shader
def test_torch_takes_an_array_as_data(compute):
    assert_close(torch.tensor(compute.array(OURS)), OURS)
    assert_close(torch.from_dlpack(compute.array(OURS), copy=True), OURS)


@pytest.mark.parametrize("name", ["pow", "matmul"])
def test_powers_and_products_in_place_change_the_device_array(compute, name):
    x = compute.array(HOST)
    assert getattr(operator, f"i{name}")(x, OURS) is x
    assert_close(x, getattr(operator, name)(HOST, OURS))
    x = compute.array(HOST)
    x @= OURS[:, :1]
    assert_close(x, HOST @ OURS[:, :1])


def test_other_operators_still_run_on_the_device(compute):
    x = compute.array(OURS)
    for name in "add sub mul truediv pow matmul lt le gt ge eq ne".split():  # noqa: SIM905
        for host in (HOST, np.float32(2))[: 1 if name == "matmul" else 2]:
            result = getattr(operator, name)(host, x)
            assert isinstance(result, vkc.Array), name
            assert_close(result, getattr(operator, name)(host, OURS) + 0)


@pytest.mark.parametrize("captured", [False, True])
def test_a_numpy_total_takes_terms_and_their_gradient(compute, captured):
    w = vkc.Parameter(compute.array(f32([1, 2])))

    def loss(x):
        total = np.ones((), np.float32)
        total += x.sum()
        total += (w * w).sum()
        total.backward()
        return total

    assert float((compute.capture(loss) if captured else loss)(compute.array(f32([3, 4])))) == 13
    assert w.grad.numpy().tolist() == [2, 4]


@pytest.mark.no_shader
@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_capture_updates_a_lasting_numpy_array_or_refuses(compute, with_gradient):
    host, x = HOST.copy(), compute.array(OURS[0], requires_grad=with_gradient)

    @compute.capture
    def update(x):
        for row in host:
            row -= x

    if compute.backend == "cpu":
        update(x)
        assert_close(host, HOST - OURS[0])
    else:
        with pytest.raises(vkc.Error, match="cannot change a host array in place"):
            update(x)
        assert_close(host, HOST)


def test_an_operators_ufunc_does_what_the_operator_does(compute):
    for ufunc in (np.add, np.multiply, np.matmul, np.equal):
        assert ufunc(HOST, compute.array(OURS)).tolist() == ufunc(HOST, OURS).tolist()


CUTS = {
    "a ufunc": np.tanh,
    "a function": lambda h: np.clip(h, -1, 1),
    "joining": lambda h: np.concatenate([h[:1], h[1:]]),
    "more NumPy after it": lambda h: (2 * np.exp(h)).T.astype(np.float64),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("captured", [False, True])
def test_a_gradient_that_numpy_has_cut_is_an_error_that_changes_nothing(compute, cut, captured):
    first, second = (nn.Linear(2, 2).to(compute) for _ in range(2))

    def learn(hidden):
        second(hidden).sum().backward()

    learn = compute.capture(learn) if captured else learn
    with pytest.raises(vkc.Error, match=r"vkcompute\.ops.*detach\(\)"):
        learn(CUTS[cut](first(HOST)))
    assert second.weight.grad is None
    learn(CUTS[cut](first(HOST).detach()))
    assert second.bias.grad.tolist() == [2, 2]


def test_numpys_results_serve_as_ever_where_no_gradient_is_lost(compute):
    w = vkc.Parameter(compute.array(f32([0.5, -0.5])))
    loss = (w * w).sum() * 0
    perplexity = np.exp(loss)
    assert (f"{perplexity:.1f}", str(perplexity), round(perplexity, 2)) == ("1.0", "1.0", 1)
    assert repr(perplexity) == repr(pickle.loads(pickle.dumps(perplexity))) == repr(np.float32(1))
    (w * np.sign(w) * (np.abs(w) > 0) + np.zeros_like(w) + loss).sum().backward()
    (w * np.exp(loss)).sum().backward()  # By now the loss has passed its gradient on.
    assert w.grad.tolist() == [2, 0]


@pytest.mark.no_shader
def test_ufuncs_read_the_array_and_cannot_write_it(compute):
    x = compute.array(OURS)
    results = np.exp(x), np.maximum(HOST, x), np.add(x, HOST), np.add.reduce(x)
    expected = np.exp(OURS), np.maximum(HOST, OURS), OURS + HOST, OURS.sum(0)
    for result, values in zip(results, expected, strict=True):
        assert type(result) is np.ndarray
        assert_close(result, values)
    for write in (lambda: np.exp(HOST, out=x), lambda: np.add.at(x, 0, 1)):
        with pytest.raises(TypeError, match="cannot write"):
            write()


def test_a_cut_gradient_is_noticed_after_further_numpy_functions(compute):
    x, w = (compute.array([1.0, 2.0], requires_grad=True) for _ in range(2))
    for cut in (np.concatenate([np.tanh(x * 1)]), np.where([True, False], np.tanh(x * 1), 0)):
        with pytest.raises(vkc.Error, match="cannot pass through a NumPy function"):
            (w * cut).sum().backward()
    first = total = np.exp((x * 0).sum())
    total += 1
    assert (first, total) == (1, 2)
