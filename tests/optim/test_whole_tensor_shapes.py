"""LAMB, Adafactor and Muon over many tensors, large ones and odd ones."""

import numpy as np
import pytest
import torch
from helpers import assert_close, counted, joined, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from references import SPECIAL_TABLE
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import Parameter, optim

pytestmark = pytest.mark.usefixtures("muon_in_full_precision")


def check(compute, name, shapes, masked=False):
    reference, own = SPECIAL_TABLE[name]
    starts = [normal(shape, i) for i, shape in enumerate(shapes)]
    ours = [Parameter(compute.array(x), np.ones(x.shape) if masked else None) for x in starts]
    theirs = [torch.tensor(x).double() for x in starts]
    optimizer, reference = optim.get(name, ours, clear_grad=True, **own), reference(theirs, **own)
    for step in range(2):
        gradients = [normal(shape, (step, i, 1)) for i, shape in enumerate(shapes)]
        for tensor, gradient in zip(theirs, gradients, strict=True):
            tensor.grad = torch.tensor(gradient).double()
        reference.step()
        optimizer.step(gradients=[*map(compute.array, gradients)])
    assert_close(joined(ours) - joined(starts), joined(theirs) - joined(starts), 1e-3)
    for p, tensor in zip(ours, theirs, strict=True):
        for key, value in reference.state[tensor].items():
            assert_close(optimizer.state[p][key], value, 1e-4)


LENGTHS = st.sampled_from([1, 2, 3, 4, 8, 65, 132])


@pytest.mark.with_numba
@pytest.mark.parametrize("name", ["LAMB", "Adafactor"])
@settings(max_examples=10)
@given(st.lists(st.lists(LENGTHS, max_size=3).map(tuple), min_size=1, max_size=3), st.booleans())
def test_any_shapes(compute, name, shapes, masked):
    check(
        compute, name, [shape[-2:] if np.prod(shape) > 1e5 else shape for shape in shapes], masked
    )


@pytest.mark.with_card(slow=True)
def test_muon_on_stacks(compute):
    check(compute, "Muon", [(5, 7), (7, 5), (1, 1), (5, 7), (40, 40), (7, 5), (5, 7)])


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("LAMB", (30_001,)),
        ("Adafactor", (101, 51)),
        ("Adafactor", (2, 70, 100)),
        ("Adafactor", (2, 5000, 1)),  # Even its factors are larger than a block.
        ("Muon", (6, 1001)),
    ],
)
def test_a_tensor_in_several_blocks(narrowed, description, name, shape):
    compute = narrowed(**SHAPES["tiny and discrete"](description))
    check(compute, name, [(3, 4), shape], masked=name == "Adafactor")


@pytest.mark.parametrize(("name", "most"), [("LAMB", 8), ("Adafactor", 12), ("Muon", 120)])
def test_dispatches_do_not_grow_with_the_tensors(gpu, name, most):
    def dispatches(copies):
        shapes = [(8, 12), (5, 3)] + [(2, 3, 3), (7,)] * (name != "Muon")
        params = [gpu.array(normal(shape)) for shape in shapes * copies]
        groups = [{"params": params[:1], "lr": 0.5}, {"params": params[1:]}]
        optimizer, gradients = optim.get(name, groups, max_grad_norm=1), [p + 1 for p in params]
        optimizer.step(gradients=gradients)
        return counted(gpu, lambda: optimizer.step(gradients=gradients)).dispatches

    assert dispatches(2) == dispatches(100) <= most


def test_muons_scratch_memory_is_bounded(compute, monkeypatch):
    monkeypatch.setattr("vkcompute.learning._muon._MOST_IN_A_STACK", 2 * 32 * 256)
    check(compute, "Muon", [(32, 256)] * 5)
    params = [compute.ones((32, 256)) for _ in range(40)]
    optimizer, gradients = optim.Muon(params), [p + 1 for p in params]
    before = compute.stats().bytes_allocated + 40 * params[0].nbytes
    compute.reset_peak()
    optimizer.step(gradients=gradients)
    assert compute.stats().peak_bytes - before < 12 * params[0].nbytes


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_muon_follows_the_autocast_of_each_step(compute, dtype):
    p, moves = compute.zeros((48, 64)), []
    optimizer = optim.Muon([p], lr=1, momentum=0)
    for enabled in (False, True, False):
        p.write(0)
        with vkc.autocast(dtype, enabled):
            optimizer.step(gradients=[compute.array(normal(p.shape))])
        moves.append(p.numpy())
    error = np.linalg.norm(moves[1] - moves[0]) / np.linalg.norm(moves[0])
    assert (moves[0] == moves[2]).all()
    assert 1e-4 < error < (0.01 if dtype == "float16" else 0.05)
