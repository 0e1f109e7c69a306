"""What a converted module keeps of the torch module, and how it meets our arrays and captures."""

import copy
import dataclasses
import gc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import counted
from torch import nn as tnn
from torch_models import Made, close, same_gradients, same_state

import vkcompute as vkc
from vkcompute import nn, optim
from vkcompute._base import errors
from vkcompute.torch import convert

pytestmark = pytest.mark.any_driver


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
def test_buffers_that_are_written_assigned_or_grown_hold_in_a_static_capture(compute):
    def function(self, x):
        y = self.linear(x)
        with torch.no_grad():
            self.mean.lerp_(y.mean(0), 0.5)
            self.latest, self.earlier = y.sum(0), self.latest
        if len(self.table) < len(x):
            self.table = torch.arange(len(x))[:, None] * 0.5
        self.calls += 1
        y[0, 0] = y.mean()  # A single number that is a tensor must not be read.
        return (y * (self.mean + self.earlier + self.table)).sum() * self.calls

    def step(model, x):
        model.zero_grad()
        model(x).backward()

    buffers = {name: torch.zeros(2) for name in ("mean", "latest", "earlier", "table")}
    linear = tnn.utils.spectral_norm(tnn.Linear(3, 2))
    theirs = Made(function, linear=linear, calls=torch.tensor(0), **buffers)
    ours = convert(copy.deepcopy(theirs), compute)
    captured = compute.capture(lambda x: step(ours, x), static=True)
    for x in torch.randn(8, 4, 3):
        captured(x), step(theirs, x)
    same_gradients(ours, theirs)
    same_state(ours, theirs)


def test_attributes_are_the_torch_modules_until_they_are_set_on_ours(compute):
    class Scaled(tnn.Module):
        temperature = 1.0

        def forward(self, x):
            self.calls += 1
            return x * self.config.weight / self.temperature

    theirs = Scaled()
    theirs.config, theirs.calls = SimpleNamespace(weight=0), 0
    ours = convert(theirs, compute)
    forward = compute.capture(lambda n: ours(compute.ones(n)).mean())
    assert float(forward(4)) == 0
    ours.config.weight = 1
    assert [float(forward(n)) for n in (4, 1)] == [1, 1] and theirs.calls == 3
    ours.temperature, ours.calls = 0.5, 10
    assert float(forward(4)) == 2
    assert (ours.calls, theirs.calls, theirs.temperature) == (11, 3, 1)


def test_weights_in_a_closure_are_ours_and_each_result_may_have_its_own_backward(compute):
    heads = tnn.ModuleList([tnn.Linear(2, 1), tnn.Linear(2, 1)])
    weights = [head.weight for head in heads]
    ours = convert(Made(lambda _, x: [(x * w).sum() for w in weights], heads=heads), compute)
    for loss in ours(np.array([1.0, 2.0])):
        loss.backward()
    assert [head.weight.grad.tolist() for head in ours.heads] == [[[1, 2]]] * 2
    assert weights[0].grad is None


def test_our_checkpoint_and_our_check_of_changed_weights_see_into_it(gpu):
    theirs = tnn.Sequential(*[x for _ in range(4) for x in (tnn.Linear(8, 8), tnn.Tanh())])
    ours, found = convert(theirs.append(tnn.Dropout()), gpu), []
    x = gpu.ones((32768, 8))
    for call in (ours, partial(nn.checkpoint, ours)):
        ours.zero_grad(), nn.manual_seed(0), gc.collect(), gpu.synchronize()
        before, loss = gpu.stats().bytes_allocated, call(x).sum()
        gpu.synchronize()
        held = gpu.stats().bytes_allocated - before
        loss.backward()
        found.append((held, ours[0].weight.grad.numpy()))
    assert found[1][0] < x.nbytes < found[0][0] / 4
    np.testing.assert_equal(found[0][1], found[1][1])
    loss = ours(x).sum()
    optim.SGD(ours.parameters(), 0.1).step()
    with pytest.raises(vkc.Error, match="changed in place"):
        loss.backward()


def test_an_optimizer_of_the_original_weights_gets_a_warning(caplog):
    errors.warn_once.cache_clear()
    theirs = tnn.Linear(2, 2)
    convert(theirs, "cpu")(np.ones(2)).sum().backward()
    torch.optim.SGD(theirs.parameters()).step()
    assert "its converted copy does not train" in caplog.text


def test_an_overridden_train_may_freeze_parts(gpu):
    class Partly(tnn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval().requires_grad_(False)

    theirs = Partly(tnn.Linear(2, 2), tnn.Linear(2, 2))
    ours = convert(theirs, gpu).train()
    assert [(x.training, x.weight.requires_grad) for x in ours] == [(False, False), (True, True)]
    assert theirs[0].training and theirs[0].weight.requires_grad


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
        return self.encoder(self.lstm(x)[0], self.causal)

    encoder = tnn.TransformerEncoder(tnn.TransformerEncoderLayer(4, 2, 6, 0.0), 1, None, False)
    causal, x = tnn.Transformer.generate_square_subsequent_mask(3), torch.randn(3, 1, 3)
    theirs = Made(function, lstm=tnn.LSTM(3, 4), encoder=encoder, causal=causal)
    ours = convert(theirs, compute)
    close(compute.capture(lambda x: ours(x))(x), theirs(x))


@pytest.mark.no_shader
@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x if x.sum() > 0 else -x,
        lambda _, x: x[x > 0],
        lambda _, x: x * len(x.tolist()),
    ],
)
def test_a_read_in_a_capture_names_its_module(compute, function):
    ours = convert(tnn.Sequential(tnn.Linear(2, 2), Made(function)), compute)
    with pytest.raises(vkc.Error, match=r"1 \(Made\) needs a tensor's values on the host"):
        compute.capture(lambda x: ours(x))(np.ones(2))


def test_batch_norm_takes_three_dispatches_forward_and_two_back(gpu):
    layer, x = convert(tnn.BatchNorm2d(8), gpu), gpu.ones((4, 8, 6, 6))
    forward = counted(gpu, lambda: layer(x))
    both = counted(gpu, lambda: layer(x).backward(x))
    assert (forward.dispatches, both.dispatches) == (3, 5)


def test_what_it_keeps_stays_apart_from_its_buffers_and_results(compute):
    def function(m, x):
        y = x * 2
        m.old, m.count, m.copy = m.count, m.count + x, y.detach().clone()
        return y

    theirs = Made(function, count=torch.zeros(2, dtype=torch.int64))
    ours = convert(theirs, compute)
    for _ in range(2):
        y = ours(np.full(2, 0.5))
        y += 100
    assert [x.tolist() for x in (theirs.old, ours.count, theirs.copy)] == [
        [0.5] * 2,
        [1, 1],
        [1, 1],
    ]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda m, x: m.linear(x).sum().backward(), "pass only through its results"),
        (lambda m, x: vars(m).setdefault("kept", m.linear(x)).sum(), "pass only through its res"),
        (lambda m, x: setattr(m.linear, "bias", None), "cannot assign to its parameter bias"),
        (lambda m, x: setattr(m.linear.bias, "data", x[:1]), "another shape or type"),
        (lambda m, x: torch.distributions.Normal(x, 1), "cannot return a Normal"),
    ],
)
def test_what_would_be_lost_is_refused(function, words):
    ours = convert(Made(function, linear=tnn.Linear(2, 2)), "cpu")
    with pytest.raises(vkc.Error, match=words):
        [ours(np.ones(2)) for _ in range(2)][-1].backward()


def test_bad_models_and_inputs_get_clear_errors(gpu):
    hooked, aliased = tnn.Linear(2, 2), tnn.Linear(1, 2)
    aliased.bias.data = aliased.weight.data[:, 0]
    hooked.bias.register_hook(torch.neg)
    for model, error, words in [
        (hooked, vkc.Error, "a hook on the gradient of bias"),
        (aliased, vkc.Error, "weight and bias share memory"),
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
    ]:
        with pytest.raises(error, match=words):
            ours(x)
    setattr(ours, "0", nn.Identity())
    with pytest.raises(vkc.Error, match="0 was replaced"):
        ours(np.array([1, 2]))
