import gc

import numpy as np
import pytest
from autodiff import agrees, assert_near
from helpers import assert_close, counted, f32, normal

import vkcompute as vkc
from vkcompute import nn, ops, optim


def leaf(compute, values):
    return compute.array(f32(values), requires_grad=True)


def test_a_value_used_many_times_and_a_long_chain(compute):
    def function(x):
        y = x * x
        for _ in range(1500):
            x = x + y / 1500
        return x * y

    agrees(compute, function, None, normal(3), tolerance=1e-3)


def test_gradients_accumulate_and_never_share_memory(compute):
    a, b = leaf(compute, [1, 2]), leaf(compute, [3, 4])
    given = compute.array(f32([1, 10]))
    (a + b).backward(given)
    (a * b).sum().backward()
    assert (a.grad.numpy().tolist(), b.grad.numpy().tolist()) == ([4, 14], [2, 12])
    assert given.numpy().tolist() == [1, 10]


def test_no_grad_and_detach(compute):
    x = leaf(compute, [2])
    with vkc.no_grad():
        assert not (x * x).requires_grad
    assert not vkc.no_grad()(lambda: x * x)().requires_grad
    (x * x.detach()).backward()
    assert float(x.grad) == 2
    with pytest.raises(vkc.Error, match="no gradient"):
        x.detach().backward()


def test_an_update_by_hand(compute):
    x = same = leaf(compute, [2])
    (x * x).backward()
    with pytest.raises(vkc.Error, match="no_grad"):
        x -= 0.25 * x.grad
    with vkc.no_grad():
        x -= 0.25 * x.grad
    assert float(same) == 1


def test_frozen_parameters_cost_no_gradient_work(gpu):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).to(gpu)

    def products():
        result = model(gpu.zeros((8, 8)))
        with gpu.profile() as times:
            result.backward(np.ones((8, 8)))
        return sum(time.dispatches for name, time in times.items() if "matmul" in name)

    assert products() == 7
    model.zero_grad()
    model[:3].requires_grad_(False)
    assert products() == 1
    assert [p.grad is None for p in model.parameters()] == [True, True, True, False]


def test_the_graph_is_freed_without_the_garbage_collector(gpu):
    x = leaf(gpu, normal(1000))
    gc.disable()
    try:
        assert counted(gpu, lambda: ops.exp(nn.softmax(x * x)).sum()).bytes_allocated == 0
        loss = ops.exp(ops.tanh(x)).sum()
        assert counted(gpu, loss.backward).bytes_allocated == -4096  # Two go, and one comes.
    finally:
        gc.enable()


def test_misuse_is_refused_before_any_gradient_changes(compute):
    x = leaf(compute, [1, 2])
    with pytest.raises(ValueError, match="one number"):
        (x * x).backward()
    with pytest.raises(ValueError, match="shape"):
        (x * x).backward(f32([1]))
    with pytest.raises(TypeError, match="no gradient"):
        compute.array([1], requires_grad=True)
    loss = (x * x).sum()
    loss.backward()
    with pytest.raises(vkc.Error, match="already run"):
        loss.backward()
    for change in (optim.SGD([x]).step, lambda: x.write(3.0)):
        loss = (x * x).sum()
        change()
        with pytest.raises(vkc.Error, match="changed in place"):
            loss.backward()
    assert x.grad.numpy().tolist() == [2, 4]


@pytest.mark.no_shader
def test_reshaped_arrays_are_known_to_share_memory(compute):
    x = compute.zeros((2, 3))
    with pytest.raises(ValueError, match="share memory"):
        optim.SGD([x, x.reshape(6)])


PRODUCT = """
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer C { float c[]; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < c.length()) c[i] = a[i] * b[i];
}
"""


def test_a_users_kernel_with_its_own_backward(gpu):
    kernel, calls = gpu.kernel(PRODUCT), []

    def forward(a, b):
        result = gpu.zeros(a.shape)
        kernel(a, b, result, groups=1)
        return result

    def backward(gradient, result, a, b):
        calls.append(result)
        return forward(gradient, b), forward(gradient, a)

    product = ops.custom(forward, backward)
    inputs = normal((3, 5)), normal((5, 3), 1)
    agrees(gpu, lambda a, b: product(a, b.T).sum(0), lambda a, b: (a * b.T).sum(0), *inputs)
    assert_near(*calls, inputs[0] * inputs[1].T)


def test_a_custom_backward_is_checked(compute):
    x = leaf(compute, [1, 2])
    ops.custom(lambda x, n: x * n, lambda g, y, x, n: (g * n, None))(x, 3).sum().backward()
    assert x.grad.numpy().tolist() == [3, 3]
    with pytest.raises(ValueError, match="2 gradients for 1"):
        ops.custom(abs, lambda g, y, x: (g, g))(x).sum().backward()
    with pytest.raises(ValueError, match="shape"):
        ops.custom(abs, lambda g, y, x: g[:1])(x).sum().backward()


@pytest.mark.parametrize("width", [2, 5, 6, 7])
def test_the_gradient_of_one_row_that_is_no_whole_vec4s(compute, width):
    table, expected = compute.array(normal((3, width)), requires_grad=True), np.zeros((3, width))
    expected[1] = normal(width, 1)
    table[[1]].backward(normal((1, width), 1))
    assert_close(table.grad, expected)
