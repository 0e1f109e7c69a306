"""What each of two ranks runs for test_distributed.py: checks of DataParallel, and then commands.

The references are torch in one process, with the whole batch, and NumPy.
"""

import json
import os
import re
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, assert_close, counted, normal

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute._cli.main import main
from vkcompute.lm._training.trainer import Trainer
from vkcompute.torch import DataParallel, convert

RANK, gpu = int(os.environ["RANK"]), vkc.Compute()
FATES = dict(stopped=lambda: signal.raise_signal(signal.SIGINT), killed=lambda: os._exit(9))
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def bits(model):
    return {name: x.tobytes() for name, x in model.state_dict().items()}


def module_of(**parameters):
    module = nn.Module()
    for name, values in parameters.items():
        setattr(module, name, nn.Parameter(gpu.array(values)))
    return module


@check
def the_example_in_the_docs():
    (example,) = re.findall(r"```python(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
    nn.manual_seed(RANK)
    exec(example, {})


@check
def a_converted_model_ends_the_same_on_both():
    torch.manual_seed(RANK)
    model = convert(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)), gpu)
    parallel, before = DataParallel(model), bits(model)
    gpu.capture(lambda x: (model(x) ** 3).sum().backward())(torch.randn(4, 3))
    parallel.average_gradients()
    optim.SGD(model.parameters(), 0.1).step()
    first, second = from_both(bits(model))
    assert first == second and all(
        first[name] != before[name] for name in first if name != "0.bias"
    )


class Network:
    """With a tied, a frozen and an unused layer, and one that only rank 1 uses."""

    def build(self, layers):
        self.table, self.head = layers.Embedding(7, 5), layers.Linear(5, 7, bias=False)
        self.frozen, self.rare, self.unused = (layers.Linear(5, 5) for _ in range(3))
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)
        return self

    def forward(self, tokens, rare):
        x = self.frozen(self.table(tokens))
        return self.head(self.rare(x) if rare else x)


class Ours(Network, nn.Module):
    pass


class Theirs(Network, torch.nn.Module):
    pass


@check
def captured_steps_equal_torch_on_the_whole_batch():
    nn.manual_seed(RANK)
    model, theirs, traces = Ours().build(nn).to(gpu), Theirs().build(torch.nn), []
    theirs.load_state_dict(
        {k: torch.tensor(x) for k, x in from_both(model.state_dict())[0].items()}
    )
    parallel = DataParallel(model)
    assert (parallel.rank, parallel.world_size) == (RANK, 2)
    opt = optim.AdamW(model.parameters(), lr=0.05, max_grad_norm=0.5)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.05)

    @gpu.capture(static=True)
    def forward_and_backward(tokens, labels):
        traces.append("backward")
        opt.zero_grad()
        nn.cross_entropy(model(tokens, rare=RANK == 1), labels).backward()

    @gpu.capture(static=True)
    def step():
        traces.append("step")
        opt.step()

    for tokens, labels in np.random.default_rng(0).integers(7, size=(5, 2, 2, 6)):
        forward_and_backward(tokens[RANK], labels[RANK])
        parallel.average_gradients()
        reference.zero_grad()
        logits = torch.cat([theirs(torch.tensor(tokens[i]), rare=i == 1) for i in (0, 1)])
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels).ravel()).backward()
        for (name, ours), own in zip(model.named_parameters(), theirs.parameters(), strict=True):
            assert (ours.grad is None) == (own.grad is None), name
            if own.grad is not None:
                assert_close(ours.grad, own.grad, 1e-4)
        step()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    for name, values in model.state_dict().items():
        assert_close(values, theirs.state_dict()[name], 1e-4)
    assert from_both(bits(model)) == [bits(model)] * 2
    assert traces == ["backward", "step"] * 2


@check
def narrow_weights_stay_the_same_to_the_bit():
    for dtype in ("bfloat16", "float16"):
        nn.manual_seed(RANK)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).astype(dtype).to(gpu)
        parallel, start = DataParallel(model), bits(model)
        opt = optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            opt.zero_grad()
            model(normal((4, 3), (step, RANK))).sum().backward()
            parallel.average_gradients()
            opt.step()
        assert from_both(bits(model)) == [bits(model)] * 2 != [start] * 2


@check
def sparse_gradients_stay_sparse_unless_one_is_dense():
    tables = [nn.Embedding(6, 2, sparse=True) for _ in range(3)]
    both, one, mixed = tables
    parallel, rows = DataParallel(nn.Sequential(*tables).to(gpu)), [[1, 1, 4], [4]][RANK]
    (both(rows).sum() + (one(rows).sum() + mixed.weight.sum() if RANK else 0)).backward()
    if not RANK:
        mixed(rows).sum().backward()
    parallel.average_gradients()
    expected = [0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0.5, 0], [0.5, 1.5, 0.5, 0.5, 1, 0.5]
    for table, column in zip(tables, expected, strict=True):
        assert table.weight.grad.numpy().T.tolist() == [column] * 2
    assert [hasattr(x.weight.grad, "indices") for x in tables] == [True, True, False]
    optim.SparseAdam([both.weight, one.weight]).step()
    assert from_both(bits(both)) == [bits(both)] * 2


@check
def buffers_are_rank_0s_and_travel_only_after_a_change():
    model = module_of(weight=normal(2))
    model.register_buffer("mean", normal(3, RANK))
    model.register_buffer("count", np.array(2**40 + RANK))
    model.register_buffer("large", normal(1000, RANK))
    model.register_buffer("cache", np.array([not RANK]), persistent=False)
    parallel = DataParallel(model)
    assert (int(model.count), model.cache.tolist()) == (2**40, [True])
    assert_close(model.large, normal(1000, 0))

    @gpu.capture
    def forward_and_backward(x):
        model.mean[...] = x
        model.weight.sum().backward()

    for step in range(3):
        forward_and_backward(normal(3, (step, RANK)))
        if RANK:
            model.count, model.cache = gpu.array(np.array(step)), gpu.zeros(step)
        moved = counted(gpu, parallel.average_gradients)
        assert_close(model.mean, normal(3, (step, 0)))
        assert int(model.count) == 2**40
        assert moved.bytes_downloaded + moved.bytes_uploaded == 2 * 8 + 12 + 8


@check
def dropout_differs_and_new_weights_do_not():
    DataParallel(nn.Module())
    nn.manual_seed(0)
    weights, x = nn.Linear(2, 2).weight.tolist(), gpu.ones(1000)
    assert from_both(weights) == [weights] * 2
    for layer in (nn.Dropout(), gpu.capture(nn.Dropout(seed=1))):
        first, second = from_both(layer(x).numpy())
        assert 0.4 < (first == second).mean() < 0.6


@check
def a_bucket_takes_one_transfer_each_way():
    sizes = [7] * 200 + [9 * 2**20 + 1]  # The last is cut in three.
    model = module_of(**{f"p{i}": np.zeros(n, np.float32) for i, n in enumerate(sizes)})
    parallel = DataParallel(model)
    for i, p in enumerate(model.parameters()):
        p.grad = gpu.array(np.arange(p.size, dtype=np.float32) % 999 + i + 2 * RANK)
    gpu.synchronize()
    gpu.reset_peak()
    moved = counted(gpu, parallel.average_gradients)
    assert moved.bytes_downloaded == moved.bytes_uploaded == 4 * sum(sizes)
    assert moved.submits <= 2 * 4 and moved.peak_bytes <= 16 * 2**20, moved
    for i, p in enumerate(model.parameters()):
        assert np.array_equal(p.grad, np.arange(p.size) % 999 + i + 1)


@check
def many_small_gradients_may_move_and_buffers_may_be_shared():
    model, earlier = module_of(**{f"p{i}": normal(i + 1) for i in range(9)}), []
    shared = gpu.array(np.full(3, RANK, np.float16))
    for i in range(9):
        model.register_buffer(f"b{i}", shared[i % 3 :])
    parallel = DataParallel(model)
    assert shared.tolist() == [0, 0, 0]
    for step in range(3):
        for p in model.parameters():
            earlier.append(p.grad)  # So the new one has another address.
            p.grad = gpu.array(normal(p.shape, (step, RANK)))
        parallel.average_gradients()
        for p in model.parameters():
            assert_close(p.grad, (normal(p.shape, (step, 0)) + normal(p.shape, (step, 1))) / 2)


@check
def gradients_of_any_form_and_size_are_averaged():
    model = module_of(**{name: normal((2, 3)) for name in "abcd"})
    parallel, values = DataParallel(model), [normal((2, 3), rank) for rank in (0, 1)]
    model.a.grad, model.b.grad = values[RANK], gpu.array(values[RANK].T.copy()).T
    model.c.grad, model.d.grad = gpu.full((2, 3), 3e38), gpu.full((2, 3), [1, np.inf][RANK])
    parallel.average_gradients()
    for p, mean in zip(model.parameters(), [sum(values) / 2] * 2 + [3e38, np.inf], strict=True):
        np.testing.assert_allclose(p.grad, np.broadcast_to(mean, (2, 3)), 1e-6)


@check
def models_that_differ_are_refused_by_all_and_left_alone():
    def tie(model):
        model.c = model.a

    def reorder(model):
        model.a = vars(model).pop("a")

    for change, message in [
        (lambda m: setattr(m.b, "data", gpu.zeros(3)), r"0 b is trained, of shape \(2,\).*\(3,\)"),
        (lambda m: m.astype("float16"), "float32, and on rank 1 .* float16"),
        (lambda m: m.requires_grad_(False), "on rank 1 it is frozen"),
        (lambda m: m.register_buffer("c", [1]), "on rank 0 c is missing"),
        (tie, "on rank 1 it is tied to a"),
        (reorder, "another order"),
    ]:
        model = module_of(a=normal(2, RANK), b=normal(2))
        if RANK:
            change(model)
        before = bits(model)
        with pytest.raises(ValueError, match=message):
            DataParallel(model)
        assert bits(model) == before
    parallel = DataParallel(model := module_of(a=normal(2)))
    model.a.sum().backward()
    model.a.requires_grad = not RANK
    with pytest.raises(ValueError, match="on rank 1 it is frozen"):
        parallel.average_gradients()


@check
def a_copy_on_the_cpu_trains_beside_one_on_vulkan():
    model = nn.Linear(2, 1).to("cpu" if RANK else gpu)
    parallel = DataParallel(model)
    model(np.full((1, 2), 1 + RANK, np.float32)).sum().backward()
    parallel.average_gradients()
    assert model.weight.grad.tolist() == [[1.5, 1.5]]


def run_command(arguments, fate=None, at_step=None):
    def step(self, number, examples, real=Trainer.step):
        if number + 1 == at_step:
            FATES[fate]()
        return real(self, number, examples)

    with mock.patch.object(Trainer, "step", step):
        return main(arguments)


if __name__ == "__main__":
    for run_check in CHECKS:
        before = gpu.stats().dispatches
        run_check()
        trains = run_check in (
            the_example_in_the_docs,
            captured_steps_equal_torch_on_the_whole_batch,
        )
        assert gpu.stats().dispatches > before or not trains, "no shader ran"
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun might end it before it reports.
    for name, by_rank in json.loads(sys.argv[1]).items():
        path = Path(f"{name}-{RANK}.log")
        with path.open("w") as log, redirect_stdout(log), redirect_stderr(log):
            print("Status:", run_command(*by_rank[RANK]))
