"""`add_param_group` costs what its group does, and still checks it against all the others."""

import sys

import numpy as np
import pytest
import torch
from helpers import f32

import vkcompute.torch
from vkcompute import optim


def lines_run(action):
    lines, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.no_shader
@pytest.mark.parametrize("kind", ["numpy", "slices", "device", "torch"])
def test_a_late_group_costs_no_more_than_an_early_one(compute, kind):
    make = {"numpy": np.copy, "slices": np.asarray, "device": compute.array, "torch": torch.tensor}
    named = [(f"p{i}", make[kind](row)) for i, row in enumerate(np.ones((200, 2), np.float32))]
    module = vkcompute.torch if kind == "torch" else optim
    optimizer = module.SGD(named[:1], device=compute)

    def add(index):
        optimizer.add_param_group({"params": [named[index]], "lr": index})
        optimizer.set_mask(named[index][0], None)
        assert optimizer.settings(index)["lr"] == index

    costs = [lines_run(lambda index=index: add(index)) for index in range(1, 200)]
    assert min(costs[-5:]) <= 1.1 * min(costs[5:10])


@pytest.mark.no_shader
def test_a_group_that_clashes_with_an_earlier_one_changes_nothing(compute):
    table, x = np.ones((4, 4), np.float32), compute.array(f32([1, 1]))
    optimizer = optim.SGD({"a": table[0], "x": x}, lr=1, device=compute)
    for params in (table[1:, 0], table[1:, 1]):
        optimizer.add_param_group({"params": params})
    for params, message in [
        (table[:, 3], "'a' and parameter 4 share memory"),
        (table[2, 1:], "parameter 3 and parameter 4 share memory"),
        (x.detach(), "'x' and parameter 4 share memory"),
        (x, "same object"),
        ({"a": f32([1])}, "two parameters have the name 'a'"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": params})
    optimizer.step(gradients=[np.ones(n) for n in (4, 2, 3, 3)])
    assert table.tolist() == [[0, 0, 0, 0], *[[0, 0, 1, 1]] * 3]


@pytest.mark.parametrize("as_view", [False, True])
def test_a_parameter_can_move_to_a_new_group(as_view):
    a, b = f32([0]), f32([0])
    optimizer = optim.SGD([a, b], lr=1, momentum=0.5, device="cpu")
    optimizer.step(gradients=[[1], [1]])
    optimizer.param_groups[0]["params"].pop()
    optimizer.add_param_group({"params": b[:] if as_view else b, "lr": 2})
    optimizer.step(gradients=[[1], [1]])
    assert (a, b) == (-2.5, -3 if as_view else -4)
