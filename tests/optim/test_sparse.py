"""Sparse gradients, from `nn.Embedding(sparse=True)` and from torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import EVERYTHING, assert_close, counted, normal, snapshot
from hypothesis import given
from hypothesis import strategies as st
from recipe import Recipe
from shapes import SHAPES

import vkcompute as vkc
import vkcompute.torch
from vkcompute import Parameter, nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's Adagrad

CASES = [
    ("SGD", dict(lr=0.1)),
    ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.2, maximize=True)),
    ("Adagrad", dict(lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5)),
    ("SparseAdam", {}),
    ("SparseAdam", dict(lr=0.1, betas=(0.8, 0.9), eps=1e-2, maximize=True)),
]


def table_on(compute, rows=40, width=6, sparse=True):
    table = nn.Embedding(rows, width, sparse=sparse)
    table.weight.data.write(normal((rows, width)))
    return table.to(compute)


def torchs_table(rows=40, width=6):
    values = torch.tensor(normal((rows, width))).double()
    return torch.nn.Embedding.from_pretrained(values, freeze=False, sparse=True)


def batch(step, rows=40, width=6, count=12):
    """The first lookup has a gradient of 0, and still counts as a touch."""
    factors = normal((2, count // 2, width), step)
    factors[0, 0] = 0
    return np.random.default_rng(step).integers(rows, size=(2, count // 2)), factors


def torch_backward(table, indices, factors):
    (table(torch.tensor(indices)) * torch.tensor(factors)).sum().backward()


@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("how", ["eager", "captured", "NumPy weights"])
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_steps_match_torch(compute, name, settings, how):
    table, theirs = table_on(compute), torchs_table()
    if how == "NumPy weights":
        table.weight.data = table.weight.numpy()
    optimizer = optim.get(name, table.parameters(), device=compute, **settings)
    reference = getattr(torch.optim, name)(theirs.parameters(), **settings)

    def step(indices, factors):
        optimizer.zero_grad()
        for own in zip(indices, factors, strict=True):
            (table(own[0]) * own[1]).sum().backward()
        optimizer.step()

    step = compute.capture(step) if how == "captured" else step
    for number in range(8):
        step(*map(compute.array, batch(number)))
        reference.zero_grad()
        torch_backward(theirs, *batch(number))
        reference.step()
    assert_close(table.weight, theirs.weight.detach())
    assert_close(table.weight.grad, theirs.weight.grad.to_dense())
    for key, value in reference.state[theirs.weight].items():
        value = value.to_dense() if torch.is_tensor(value) else value
        assert_close(optimizer.state[table.weight][key], value)


@pytest.mark.with_numba
@pytest.mark.parametrize("sparse_axes", [1, 2])
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_torchs_sparse_tensors_and_state_dicts(compute, name, settings, sparse_axes):
    ours, theirs = (torch.tensor(normal((5, 30))).T.requires_grad_() for _ in range(2))
    optimizer = getattr(vkcompute.torch, name)([ours], device=compute, **settings)
    reference = getattr(torch.optim, name)([theirs], **settings)
    for step in range(6):
        gradient = normal((30, 5), step) * (normal((30, sparse_axes**2 // 4 * 4 + 1), 9 + step) > 1)
        ours.grad, theirs.grad = (
            torch.tensor(gradient * (step != 1)).to_sparse(sparse_axes) for _ in range(2)
        )
        optimizer.step()
        reference.step()
        if step == 2:
            optimizer.load_state_dict(reference.state_dict())
        if step == 3 and name != "SGD":  # torch's velocity has to be sparse.
            reference.load_state_dict(optimizer.state_dict())
    assert_close(ours.detach(), theirs.detach())


@pytest.mark.parametrize("options", [EVERYTHING, EVERYTHING | dict(ema_decay=None)])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_all_options_beside_a_dense_gradient(compute, name, options):
    options = {k: v for k, v in (options | dict(max_grad_norm=2.0)).items() if v is not None}
    table, bias, mask = (
        table_on(compute),
        Parameter(compute.array(normal(6))),
        normal((40, 6), 5) > -1,
    )
    optimizer = optim.get(name, [table.weight, bias], lr=0.1, **options)
    optimizer.set_mask(table.weight, mask)
    starts = [torch.tensor(x.numpy()).double() for x in (table.weight, bias)]
    recipe = Recipe(lambda w: getattr(torch.optim, name)(w, lr=0.1), starts, [mask, None], options)
    for step in range(6):
        indices, factors = batch(step)
        factors[1] *= np.inf if step == 2 else 1
        ((table(indices) + bias) * factors).sum().backward()
        with np.errstate(invalid="ignore"):
            recipe.step([np.asarray(table.weight.grad), bias.grad.numpy()])
        optimizer.step()
        assert table.weight.grad is None
    assert (optimizer.skipped_steps, optimizer.grad_norm) == (1, pytest.approx(recipe.norm, 1e-5))
    assert_close(table.weight, recipe.weights[0])


@pytest.mark.with_numba
@pytest.mark.parametrize(
    "options",
    [dict(state_dtype="int8"), dict(state_dtype="bfloat16"), dict(ema_decay=0.5)],
    ids=str,
)
def test_sparse_adam_leaves_other_rows_alone_under_any_option(compute, options):
    table, theirs = table_on(compute, 1000), torchs_table(1000)
    optimizer = optim.SparseAdam(table.parameters(), lr=0.1, **options)
    reference, average = torch.optim.SparseAdam(theirs.parameters(), lr=0.1), normal((1000, 6))
    for step in range(3):
        (indices, factors), before = batch(step, 1000), table.weight.numpy()
        optimizer.minimize((table(indices) * factors).sum())
        reference.zero_grad()
        torch_backward(theirs, indices, factors)
        reference.step()
        average = (average + theirs.weight.detach().numpy()) / 2
        assert (np.delete(table.weight.numpy() - before, indices.ravel(), 0) == 0).all()
    assert_close(table.weight, theirs.weight.detach(), 0.02)
    if "ema_decay" in options:
        assert_close(optimizer.state[table.weight]["average"], average)


def test_16_bit_weights(compute):
    table = table_on(compute, width=3).astype(ml_dtypes.bfloat16)
    expected = table.weight.numpy().astype(np.float32)
    expected[[3, 4]] -= [[2], [1]]
    optim.SGD(table.parameters(), lr=1, stochastic_rounding=False).minimize(table([3, 4, 3]).sum())
    assert table.weight.numpy().tobytes() == expected.astype(ml_dtypes.bfloat16).tobytes()


@given(st.lists(st.integers(0, 999), max_size=700), st.integers(1, 9))
def test_repeats_are_added(compute, indices, width):
    table, expected = table_on(compute, 1000, width), normal((1000, width))
    np.subtract.at(expected, indices, 1)
    optim.SGD(table.parameters(), lr=1).minimize(
        table(np.int32(indices)).sum() + table([0]).sum() * 0
    )
    assert_close(table.weight, expected)


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("count", [300, 600])
def test_a_table_in_several_blocks(narrowed, description, count):
    compute = narrowed(**SHAPES["tiny and discrete"](description))
    table, theirs, lookups = (
        table_on(compute, 3000),
        torchs_table(3000),
        batch(0, 3000, 6, count),
    )
    optim.SparseAdam(table.parameters(), 0.1, eps=1e-3).minimize(
        (table(lookups[0]) * lookups[1]).sum()
    )
    torch_backward(theirs, *lookups)
    torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=1e-3).step()
    assert_close(table.weight, theirs.weight.detach())


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_the_work_does_not_grow_with_the_table(gpu, spy, name):
    def work(rows):
        table = table_on(gpu, rows, 16)
        optimizer = optim.get(name, table.parameters(), max_grad_norm=1)

        def step():
            optimizer.zero_grad()
            table(np.arange(100)).sum().backward()
            optimizer.step()

        step()
        gpu.synchronize()
        calls, before = spy("vkCmdDispatch", "vkCmdFillBuffer"), gpu.stats().bytes_allocated
        gpu.reset_peak()
        cost = counted(gpu, step)
        gpu.synchronize()
        sizes = [own[1] if call == "vkCmdDispatch" else own[3] for call, own in calls]
        return sizes, cost.dispatches, cost.bytes_downloaded, gpu.stats().peak_bytes - before

    assert work(1000) == work(100_000)


@pytest.mark.any_driver
def test_a_table_in_several_blocks_is_not_copied(narrowed, description, spy):
    compute = narrowed(**SHAPES["tiny and discrete"](description))
    table, copies = table_on(compute, 3000, 8), spy("vkCmdCopyBuffer")
    compute.synchronize()
    copies.clear()
    optim.SGD(table.parameters()).minimize(table([5, 2900]).sum())
    compute.synchronize()
    assert sum(size for _, own in copies for _, _, size in own[4]) < table.weight.nbytes / 20


@pytest.mark.parametrize("first", ["sparse", "dense"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_table_that_is_also_used_whole_gets_a_dense_gradient(compute, first, passes):
    table, expected = table_on(compute), np.full((40, 6), 2.0)
    expected[7] += 2
    terms = [lambda: table([7, 7]).sum(), lambda: (2 * table.weight).sum()]
    terms = [term() for term in (terms if first == "sparse" else terms[::-1])]
    for loss in terms if passes == 2 else [terms[0] + terms[1]]:
        loss.backward()
    assert isinstance(table.weight.grad, vkc.Array)
    assert_close(table.weight.grad, expected)


def test_a_gradient_moves_with_its_module_and_is_dropped_when_zeroed(gpu):
    table = table_on("cpu")
    table([1]).sum().backward()
    optimizer = optim.SGD(table.to(gpu).parameters(), lr=1)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert table.weight.grad is None
    assert_close(table.weight[1], normal((40, 6))[1] - 1)


@pytest.mark.no_shader
@pytest.mark.parametrize("call", ["step", "minimize"])
@pytest.mark.parametrize(
    ("name", "settings", "sparse", "message"),
    [
        ("Adam", {}, True, "'weight' is sparse, which Adam does not take; use SparseAdam"),
        ("SparseAdam", {}, False, "'weight' is dense, which SparseAdam does not take; use Adam"),
        ("Adagrad", dict(eps=0, ema_decay=0.5), True, "with eps=0"),
        ("SGD", dict(weight_decay=0.1), True, "weight_decay would change all its rows"),
    ],
)
def test_refusals_change_nothing(compute, name, settings, sparse, message, call):
    table = table_on(compute, sparse=sparse)
    optimizer = optim.get(name, table.named_parameters(), **settings)
    before, loss = snapshot(optimizer), table([1]).sum()
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.minimize(loss) if call == "minimize" else (loss.backward(), optimizer.step())
    assert snapshot(optimizer) == before
