"""What a converted module keeps of the torch module, and what it refuses."""

import copy
import dataclasses
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn as tnn

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute.torch import convert

pytestmark = [pytest.mark.slow, pytest.mark.any_driver]


class Made(tnn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().float(), 1e-4, 1e-5)


def same_gradients(ours, theirs):
    for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert p.grad is None if q.grad is None else close(p.grad, q.grad) is None


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    nn.manual_seed(0)


@pytest.mark.vulkan_only
def test_tied_frozen_and_16_bit_weights_stay_so_and_go_back(compute, tmp_path):
    theirs = tnn.Sequential(tnn.Embedding(9, 4), tnn.Linear(4, 4), tnn.Linear(4, 9)).bfloat16()
    theirs[2].weight = theirs[0].weight
    theirs[1].half().requires_grad_(False)
    before, ours = copy.deepcopy(theirs), convert(theirs, compute)
    assert isinstance(ours, nn.Module) and ours[2].weight is ours[0].weight
    forms = [(p.data.dtype.name, p.requires_grad) for p in ours.parameters()]
    assert forms == [("bfloat16", True), *[("float16", False)] * 2, ("bfloat16", True)]
    ids, wide = torch.tensor([1, 5, 5]), copy.deepcopy(theirs).float()
    ours(ids).sum().backward(), wide(ids).sum().backward()
    same_gradients(ours, wide)
    optim.SGD(ours.parameters(), 1.0).step()
    torch.testing.assert_close(theirs.state_dict(), before.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict({k: torch.as_tensor(v) for k, v in ours.state_dict().items()})
    close(ours[0].weight.data.astype("float32"), theirs[2].weight)
    assert not torch.equal(theirs[0].weight, before[0].weight)
    ours.save(tmp_path / "weights.safetensors")
    again = convert(before, "cpu")
    again.load(tmp_path / "weights.safetensors")
    np.testing.assert_equal(again.state_dict(), ours.state_dict())


@pytest.mark.vulkan_only
def test_modes_dropout_and_statistics_work_in_a_capture(compute):
    theirs = tnn.Sequential(tnn.BatchNorm1d(50), tnn.Dropout(0.25)).eval()
    ours, x = convert(theirs, compute), torch.randn(40, 50) + 3
    forward = compute.capture(lambda x: ours(x))
    close(forward(x), theirs(x))
    ours.train(), theirs[0].train()
    kept = []
    for _ in range(3):
        y = np.asarray(forward(x))
        kept.append(y != 0)
        close(y, theirs(x) / 0.75 * torch.tensor(kept[-1]))
    assert 0.72 < np.mean(kept) < 0.78 and (kept[1] != kept[2]).any()
    for name, value in ours.state_dict().items():
        close(value, theirs.state_dict()[name])
    ours.eval(), theirs.eval()
    close(forward(x), theirs(x))


@pytest.mark.vulkan_only
def test_new_sizes_need_no_new_trace_unless_the_code_depends_on_them(compute, exports):
    def function(self, x):
        y = self.linear(x) + torch.arange(x.shape[1])[:, None] / x.shape[0]
        return y if x.shape[1] < 10 else -y

    theirs = Made(function, linear=tnn.Linear(3, 2))
    ours = convert(theirs, compute)
    for batch, length, traces in [
        (2, 4, 1),
        (5, 7, 1),
        (3, 3, 1),
        (2, 12, 2),
        (1, 4, 3),
        (2, 4, 3),
    ]:
        x = torch.randn(batch, length, 3)
        close(ours(x), theirs(x))
        assert len(exports) == traces, x.shape


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict


def test_keywords_nests_and_every_kind_of_array_go_in_and_come_out(compute):
    def function(self, pair, *, keep=None, factor=2):
        total = (pair[0] + pair[1]) * factor
        return Result(total, {"kept": [total.masked_fill(~keep, 0), None], "rows": len(total)})

    ours, x = convert(Made(function), compute), compute.array(np.ones(2, "f4"))
    weight = vkc.Parameter(x)
    result = ours((weight, np.array([1.0, 2.0])), factor=3, keep=torch.tensor([True, False]))
    assert result.total is result["total"] is result[0]
    np.testing.assert_equal(result.total.numpy(), [6, 9])
    np.testing.assert_equal(result.parts["kept"][0].numpy(), [6, 0])
    assert result.parts["kept"][1] is None and result.parts["rows"] == 2
    result.parts["kept"][0].sum().backward()
    np.testing.assert_equal(weight.grad.numpy(), [3, 0])


@pytest.mark.vulkan_only
def test_what_stops_a_gradient_or_writes_a_buffer_in_torch_does_so_here(compute):
    def function(self, x):
        y = self.linear(x)
        with torch.no_grad():
            target = y * 2
            self.mean.lerp_(y.mean(0), 0.5)
            self.latest, self.earlier = y.sum(0), self.latest
        self.calls += 1
        y[:, 0] *= 3
        return (
            (y - target) ** 2 * y.data + y.detach() * self.mean + y * self.earlier
        ).sum() * self.calls

    buffers = {name: torch.zeros(2) for name in ("mean", "latest", "earlier")}
    theirs = Made(function, linear=tnn.Linear(3, 2), calls=torch.tensor(0), **buffers)
    ours, x = convert(theirs, compute), torch.randn(4, 3)
    for _ in range(2):
        ours(x).backward(), theirs(x).backward()
    same_gradients(ours, theirs)
    for name in buffers:
        close(getattr(ours, name), getattr(theirs, name))


@pytest.mark.vulkan_only
def test_python_state_stays_as_it_was_converted_and_a_change_is_reported(compute, caplog):
    def function(self, x):
        self.seen.append(x)
        self.started = True
        return x * self.factor

    theirs = Made(function, seen=[], started=False, factor=2)
    ours, theirs.factor = convert(theirs, compute), 3
    assert float(ours(torch.ones(()))) == 2
    assert "changes seen" in caplog.text and "changes started" in caplog.text
    assert (theirs.seen, theirs.started, theirs.factor) == ([], False, 3)
    with pytest.raises(AttributeError, match="would not see a new factor"):
        ours.factor = 4


def test_an_overridden_train_may_freeze_but_not_change_the_model(gpu):
    class Partly(tnn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval().requires_grad_(False)
            self.scale = 1 if mode else 2

    theirs = Partly(tnn.Linear(2, 2), tnn.Linear(2, 2))
    theirs.scale = 1
    ours = convert(theirs, gpu).train()
    assert [(x.training, x.weight.requires_grad) for x in ours] == [(False, False), (True, True)]
    assert theirs[0].training and theirs[0].weight.requires_grad
    with pytest.raises(vkc.Error, match="changes scale"):
        ours.eval()


@pytest.mark.vulkan_only
def test_code_that_needs_plain_sizes_or_narrow_integers_works(compute):
    theirs, x = Made(lambda _, x: (~x - 100) / np.sqrt(x.shape[0])), torch.tensor([0, 200]).byte()
    with torch.autocast("cpu"):
        close(convert(theirs, compute)(x), theirs(x))


@pytest.mark.vulkan_only
def test_a_float32_region_stays_so_under_autocast(compute):
    def function(_, x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact, x @ x

    with vkc.autocast("bfloat16"):
        exact, rounded = convert(Made(function), compute)(torch.full((2, 2), 257.0))
    assert (float(exact[0, 0]), float(rounded[0, 0])) == (2 * 257**2, 2 * 256**2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_models_own_care_for_16_bits_holds_under_autocast(dtype):
    def function(_, x):
        h = x @ torch.eye(2)
        lowest, written = torch.finfo(h.dtype).min, h.clone()
        written[x < 1] = lowest
        masked = (z.softmax(-1) for z in (h.masked_fill(x < 1, lowest), written))
        h = h.float()
        return h * h, h / (h.abs() + 1e-8), h + 1000 - 1000, *masked

    x = torch.tensor([[320, 1.5], [0, 0.5]])
    with torch.autocast("cpu", getattr(torch, dtype)):
        expected = function(None, x)
    with vkc.autocast(dtype):
        results = convert(Made(function), vkc.Compute("cpu"))(x)
    for result, wanted in zip(results, expected, strict=True):
        close(result, wanted.float())


@pytest.mark.vulkan_only
def test_integers_never_wrap_around(compute):
    functions = [torch.sum, lambda n: n.cumsum(0), lambda n: n + 5, lambda n: (n * 4.0).long()]
    for function in functions:
        with pytest.raises(ValueError, match="beyond the range of int32"):
            convert(Made(lambda _, n, f=function: f(n)), compute)(np.full(2, 2**31 - 2))


@pytest.mark.vulkan_only
def test_layers_land_on_the_fused_kernels(compute):
    def function(m, attend, loss, x, labels):
        y = m.norm(x)
        return loss(m.out(m.act(attend(y, y, y, is_causal=True))).reshape(-1, 8), labels)

    def members(m):
        return dict(norm=m.LayerNorm(8), act=m.GELU(), out=m.Linear(8, 8))

    def dispatches(forward):
        before = compute.stats().dispatches
        forward(np.ones((2, 2, 5, 8), "f4"), np.zeros(20, int)).backward()
        return compute.stats().dispatches - before

    own = nn.Module()
    vars(own).update(members(nn))
    own.to(compute)
    theirs = Made(
        lambda m, *batch: function(m, F.scaled_dot_product_attention, F.cross_entropy, *batch),
        **members(tnn),
    )
    assert dispatches(convert(theirs, compute)) == dispatches(
        lambda *batch: function(own, nn.scaled_dot_product_attention, nn.cross_entropy, *batch)
    )


@pytest.mark.vulkan_only
def test_torchs_own_transformer_and_lstm_convert(compute):
    def function(self, x):
        causal = tnn.Transformer.generate_square_subsequent_mask(len(x))
        return self.encoder(self.lstm(x)[0], causal)

    encoder = tnn.TransformerEncoder(tnn.TransformerEncoderLayer(4, 2, 6, 0.0), 1, None, False)
    theirs, x = Made(function, lstm=tnn.LSTM(3, 4), encoder=encoder), torch.randn(3, 1, 3)
    close(convert(theirs, compute)(x), theirs(x))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, g: -g)


def test_a_refusal_names_every_problem_and_its_module_before_anything_runs(gpu):
    norm = tnn.BatchNorm1d(3)
    weight, count = norm.weight, torch.zeros(1)
    problems = {
        "the operation aten.sort": lambda _, x: x.sort()[0],
        "the operation aten.acos": lambda _, x: x.acos(),
        "control flow or a size that depends on data": lambda _, x: x if x.sum() > 0 else -x,
        "control flow": lambda _, x: x if x.sum().item() > 0 else -x,
        "reaches through a closure": lambda _, x: x * weight,
        "the autograd.Function Reverse": lambda _, x: Reverse.apply(x),
        "random numbers from Python": lambda _, x: x * random.random(),
        "random numbers": lambda self, x: x * self.generator.random(),
        "state in a tensor": lambda _, x: x * count.add_(1),
        "on integers": lambda _, x: x * (x.long() @ x.long().T).sum(),
        "grad": lambda _, x: torch.autograd.grad(x.sum(), x)[0],
        "freezing": lambda _, x: (norm.requires_grad_(False), x)[1],
        "register_hook": lambda _, x: (x.register_hook(torch.neg), x)[1],
        "a mask as an index": lambda _, x: x[x > 0],
    }
    parts = [Made(function, generator=random.Random()) for function in problems.values()]
    ours = convert(tnn.Sequential(norm, *parts), gpu)
    before = gpu.stats().dispatches
    with pytest.raises(vkc.Error, match="Sequential cannot be converted") as refusal:
        ours(torch.randn(2, 3))
    for i, words in enumerate(problems, 1):
        assert re.search(rf"{words}.*, in .*{i} \(Made\)", str(refusal.value))
    assert gpu.stats().dispatches == before and not count


def test_bad_models_and_inputs_get_clear_errors(gpu):
    hooked, aliased = tnn.Linear(2, 2), tnn.Linear(1, 2)
    aliased.bias.data = aliased.weight.data[:, 0]
    hooked.bias.register_hook(torch.neg)
    for model, error, words in [
        (hooked, vkc.Error, "a hook on the gradient of bias"),
        (aliased, vkc.Error, "the memory of weight for another Parameter"),
        (torch.relu, TypeError, "takes a torch.nn.Module"),
        (tnn.Linear(2, 2).double(), TypeError, "weight is torch.float64"),
        (tnn.Linear(2, 2, device="meta"), ValueError, "weight has no values"),
    ]:
        with pytest.raises(error, match=words):
            convert(model, gpu)
    ours = convert(tnn.Sequential(tnn.Embedding(5, 2)), gpu)
    for x, error, words in [
        (np.array([1, 5]), IndexError, "5 is out of range"),
        (torch.ones(2, requires_grad=True) * 2, TypeError, "no gradient can flow back"),
        (object(), TypeError, "cannot take a object"),
    ]:
        with pytest.raises(error, match=words):
            ours(x)
    setattr(ours, "0", nn.Identity())
    with pytest.raises(vkc.Error, match="0 was replaced"):
        ours(np.array([1, 2]))
