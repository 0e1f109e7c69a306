"""What a step costs, counted."""

import numpy as np
import pytest
from helpers import assert_close, counted, normal, parameter, slow_except
from references import NAMES, richest

from vkcompute import optim


def resident(gpu, count, size=256):
    return [parameter(gpu.zeros(size), gpu.array(normal(size, i))) for i in range(count)]


@pytest.mark.parametrize("name", slow_except(NAMES, "Adam"))
def test_a_step_over_1000_tensors(gpu, spy, name):
    optimizer = getattr(optim, name)(resident(gpu, 1000), **richest(name))
    gpu.synchronize()
    first = counted(gpu, optimizer.step)
    optimizer.param_groups[0]["lr"] /= 2
    calls = spy(
        *("vkQueueSubmit", "vkCmdDispatch", "vkCmdCopyBuffer", "vkWaitForFences"),
        *("vkAllocateMemory", "vkCreateBuffer", "vkAllocateCommandBuffers", "vkCreateFence"),
        *("vkCreateDescriptorPool", "vkAllocateDescriptorSets", "vkCreateComputePipelines"),
    )
    second = counted(gpu, optimizer.step)
    for cost in (first, second):
        assert (cost.submits, cost.bytes_uploaded, cost.bytes_downloaded) == (1, 0, 0)
        assert 1 <= cost.dispatches <= 4
    assert second.bytes_allocated == 0
    assert [name for name, _ in calls] == ["vkQueueSubmit"]


def test_a_gradient_that_comes_and_goes_needs_no_new_commands(gpu, spy):
    params = resident(gpu, 20)
    optimizer, everyones = optim.SGD(params, lr=1), [p.grad for p in params]

    def two_steps():
        optimizer.step(gradients=everyones)
        optimizer.step(gradients=[None, *everyones[1:]])

    two_steps(), two_steps()
    dispatches = spy("vkCmdDispatch")
    two_steps()
    assert not dispatches
    assert_close(params[0].data, -3 * everyones[0].numpy())
    assert_close(params[1].data, -6 * everyones[1].numpy())


def test_groups_and_step_counts_cost_no_dispatches(gpu):
    params = resident(gpu, 2000, size=3)
    optimizer = optim.SGD([{"params": p, "lr": i} for i, p in enumerate(params)])
    optimizer.step(gradients={id(p): p.grad for p in params[::2]})
    cost = counted(gpu, optimizer.step)
    assert (cost.submits, cost.dispatches) == (1, 1)
    assert_close(params[-1].data, -1999 * params[-1].grad.numpy())


@pytest.mark.slow
def test_scalars_longer_than_one_inline_write(gpu):
    params = resident(gpu, 3000, size=1)
    optim.Adam([{"params": p, "lr": i} for i, p in enumerate(params)], eps=0).step()
    assert_close([abs(float(p.data)) for p in params], np.arange(3000.0))


def test_host_arrays_take_one_submit_and_the_state_stays_put(gpu):
    params = [parameter(normal(100, i), normal(100)) for i in range(50)]
    optimizer = optim.Adam(params, device=gpu)
    for _ in range(2):
        cost = counted(gpu, optimizer.step)
        assert (cost.submits, cost.dispatches) == (1, 1)
        assert (cost.bytes_uploaded, cost.bytes_downloaded) == (2 * 50 * 400, 50 * 400)


def test_queued_steps_each_see_their_own_scalars(gpu):
    p = parameter(gpu.zeros(100_000), gpu.array(np.ones(100_000, np.float32)))
    optimizer = optim.SGD([p])
    for lr in range(200):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert (p.data.numpy() == -sum(range(200))).all()


@pytest.mark.with_numba
def test_an_optimizer_keeps_no_gradient_alive_and_frees_its_state(compute):
    p = parameter(compute.zeros(2**18))
    start = compute.stats().bytes_allocated
    optimizer = optim.Adam([p])
    p.grad = compute.zeros(2**18)
    optimizer.step()
    assert counted(compute, optimizer.zero_grad).bytes_allocated == -(2**20)
    del optimizer
    assert compute.stats().bytes_allocated == start


def test_gradients_that_have_moved_need_no_new_commands(gpu, spy):
    weights, kept = [gpu.zeros(n) for n in (3, 700, 70_000)], []
    optimizer = optim.SGD(weights, lr=1, max_grad_norm=1e9)
    for step in range(1, 5):
        kept.append([gpu.full(w.shape, float(step)) for w in weights])
        gpu.synchronize()
        calls = spy("vkCmdDispatch", "vkAllocateCommandBuffers")
        optimizer.step(gradients=kept[-1])
        assert bool(calls) == (step == 1)
    assert [(float(w.min()), float(w.max())) for w in weights] == [(-10, -10)] * 3


def test_direct_calls_on_other_tensors_of_one_shape_share_their_commands(gpu, spy):
    tensors = [(gpu.zeros(77), gpu.full(77, float(i))) for i in range(5)]
    gpu.learning.sgd_update(*tensors[0], learning_rate=1)
    calls = spy("vkCmdDispatch")
    for pair in tensors:
        gpu.learning.sgd_update(*pair, learning_rate=2)
    assert (calls, [float(w[76]) for w, _ in tensors]) == ([], [0, -2, -4, -6, -8])
