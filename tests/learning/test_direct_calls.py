import numpy as np
import pytest
import torch
from helpers import assert_close, counted, f32, normal
from references import TABLE

from vkcompute import Compute, learning

ADAM = dict(learning_rate=0.01, beta1=0.8, beta2=0.9, epsilon=1e-4, weight_decay=0.1)
TORCH_ADAM = dict(lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1)

# The call, its number of states, and the same in its reference.
CALLS = {
    "adam by step": (lambda c, t, *a: c.adam_update(*a, step=t, **ADAM), 2, "Adam", TORCH_ADAM),
    "adam by powers": (
        lambda c, t, *a: c.adam_update(*a, 1e-3, 0.9, 0.999, 1e-8, 0.9**t, 0.999**t),
        *(2, "Adam", {}),
    ),
    "adamw with amsgrad": (
        lambda c, t, w, g, m, v, largest: c.adam_update(
            w, g, m, v, step=t, decoupled_weight_decay=True, max_moment2=largest, **ADAM
        ),
        *(3, "AdamW", TORCH_ADAM | dict(amsgrad=True)),
    ),
    "affect adam": (
        lambda c, t, *a: c.affect_adam_update(*a, timestep=t, **ADAM),
        *(2, "Adam", TORCH_ADAM),
    ),
    "sgd": (
        lambda c, t, *a: (c.sgd_update(*a, weight_decay=0.1),),
        *(0, "SGD", dict(weight_decay=0.1)),
    ),
    "dampened sgd": (
        lambda c, t, *a: c.sgd_update(*a, momentum=0.9, dampening=0.2, step=t),
        *(1, "SGD", dict(momentum=0.9, dampening=0.2)),
    ),
    "nesterov": (
        lambda c, t, *a: c.sgd_update(*a, momentum=0.9, nesterov=True),
        *(1, "SGD", dict(momentum=0.9, nesterov=True)),
    ),
    "nadam": (lambda c, t, *a: c.nadam_update(*a, step=t, **ADAM), 2, "NAdam", TORCH_ADAM),
    "decoupled radam": (
        lambda c, t, *a: c.radam_update(*a, step=t, decoupled_weight_decay=True, **ADAM),
        *(2, "RAdam", TORCH_ADAM | dict(decoupled_weight_decay=True)),
    ),
    "adamax": (lambda c, t, *a: c.adamax_update(*a, step=t), 2, "Adamax", {}),
    "adagrad": (
        lambda c, t, *a: c.adagrad_update(*a, step=t, lr_decay=0.1),
        *(1, "Adagrad", dict(lr_decay=0.1)),
    ),
    "lion": (
        lambda c, t, *a: c.lion_update(*a, learning_rate=0.01, beta1=0.8, weight_decay=0.1),
        *(1, "Lion", dict(lr=0.01, betas=(0.8, 0.99), weight_decay=0.1)),
    ),
    "asgd": (
        lambda c, t, *a: c.asgd_update(*a, lambd=0.1, t0=20, step=t, weight_decay=0.1),
        *(1, "ASGD", dict(lambd=0.1, t0=20, weight_decay=0.1)),
    ),
    "rprop": (
        lambda c, t, *a: c.rprop_update(*a, etas=(0.4, 1.1)),
        2,
        "Rprop",
        dict(etas=(0.4, 1.1)),
    ),
    "adadelta": (lambda c, t, *a: c.adadelta_update(*a), 2, "Adadelta", {}),
    "rmsprop": (lambda c, t, *a: c.rmsprop_update(*a), 1, "RMSprop", {}),
    "centered rmsprop": (
        lambda c, t, w, g, v, b, m: c.rmsprop_update(
            w, g, v, momentum=0.5, momentum_buffer=b, grad_avg=m
        ),
        *(3, "RMSprop", dict(momentum=0.5, centered=True)),
    ),
}


@pytest.mark.with_numba
@pytest.mark.parametrize("case", CALLS)
def test_calls_match_torch_and_return_their_arrays(compute, place, case):
    call, state_count, name, settings = CALLS[case]
    weights, expected = place(normal((9, 29))), torch.tensor(normal((9, 29))).double()
    states = [place(np.zeros((9, 29), np.float32)) for _ in range(state_count)]
    reference = TABLE[name][0]([expected], **settings)
    for t in range(1, 101):
        expected.grad = torch.tensor(normal((9, 29), t)).double()
        reference.step()
        returned = call(compute.learning, t, weights, place(normal((9, 29), t)), *states)
        assert list(map(id, returned)) == list(map(id, [weights, *states]))
    assert_close(weights, expected)


@pytest.mark.with_numba
@pytest.mark.parametrize("powers", [{}, dict(beta1_t=1, beta2_t=1), dict(step=0)])
def test_powers_of_0_or_1_mean_no_bias_correction(compute, powers):
    weights, _, _ = compute.learning.adam_update(f32([0]), f32([2]), f32([0]), f32([0]), **powers)
    assert_close(weights, [-1e-3 * 0.2 / np.sqrt(0.004)])


@pytest.mark.with_numba
@pytest.mark.parametrize("clear_grad", [False, True])
def test_gradients_are_cleared_only_on_request(compute, place, clear_grad):
    gradients = place(f32([1, 2]))
    compute.learning.sgd_update(place(f32([0, 0])), gradients, clear_grad=clear_grad)
    assert np.asarray(gradients).tolist() == ([0, 0] if clear_grad else [1, 2])


def test_module_functions_run_where_their_arrays_are(gpu):
    def dispatches(weights):
        count = counted(gpu, lambda: learning.sgd_update(weights, weights, None, 0.5)).dispatches
        assert np.asarray(weights).tolist() == [1]
        return count

    assert dispatches(gpu.array([2.0])) == 1
    assert dispatches(Compute("cpu").array([2.0])) == 0
    assert dispatches(np.array([2.0])) == 0


@pytest.mark.no_shader
@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(moment2=f32([0, 0, 0])), ValueError, "moment2 has shape"),
        (dict(moment1=np.zeros(2)), TypeError, "moment1 is float64"),
        (dict(moment1=None), TypeError, "moment1"),
        (dict(gradients=f32([1])), ValueError, "gradient"),
        (dict(weights=[1.0, 2.0]), TypeError, "weights"),
        (dict(learning_rate=-1), ValueError, "learning_rate"),
        (dict(beta2=1), ValueError, "beta2"),
        (dict(beta1_t=3), ValueError, "beta1_t"),
        (dict(step=1.5), ValueError, "step"),
        (dict(step=2, beta1_t=0.5), ValueError, "not both"),
    ],
)
def test_wrong_arguments_change_nothing(compute, change, error, message):
    arrays = {name: f32([1, 2]) for name in ("weights", "gradients", "moment1", "moment2")}
    with pytest.raises(error, match=message):
        compute.learning.adam_update(**arrays | change)
    assert all(array.tolist() == [1, 2] for array in arrays.values())


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_one_array_cannot_be_both_moments(compute):
    moment = compute.zeros(2)
    with pytest.raises(ValueError, match="moment1 and moment2 share memory"):
        compute.learning.adam_update(f32([1, 2]), f32([1, 2]), moment, moment)


def test_momentum_needs_its_buffer():
    with pytest.raises(ValueError, match="momentum_buffer"):
        learning.sgd_update(f32([1]), f32([1]), momentum=0.9)
