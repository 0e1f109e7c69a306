"""A model's own Python runs as it does in torch, by both routes."""

import copy
import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import counted, interrupted_at_line
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn as tnn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch_models import Made, as_floats, close, same_gradients, same_state

import vkcompute as vkc
from vkcompute import nn
from vkcompute._base import errors
from vkcompute.torch import convert, on_device

pytestmark = pytest.mark.any_driver


@pytest.fixture(params=[convert, on_device])
def route(request):
    torch.manual_seed(0)
    nn.manual_seed(0)
    return request.param


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        of_weight = torch.zeros(weight.shape)
        of_weight[1:] += (x.T @ g)[1:]
        return -g @ weight.T, of_weight


def control_flow(m, y):
    while y.abs().max() > 0.2:
        y = y / 2
    return (
        y * len(y.flatten().tolist())
        if y.sum().item() > 0
        else torch.tensor([y.sum().detach()]) * y
    )


def sizes_from_data(m, y):
    y = y.clone()
    y[y < -0.1] = y[y < -0.1] * 2
    rows = y[:, 0].gt(0).nonzero()[:, 0]
    return y[rows].sum() + y.masked_select(y > 0).sum() * len(y.argmax(1).unique())


def writes_through_views(m, y):
    out = torch.empty(6, 4, device=y.device)
    column, earlier = out[:, 1], y.clone()
    for i, row in enumerate(y):
        out[i] = row + (out[i - 1] if i else 0)
    out.T[2:].mul_(3)
    y.T.relu().T.view(-1)[::2].zero_()
    y.unsqueeze_(0).add_(1)
    return out + column[:, None] + earlier * y


def buffers(m, y):
    with torch.no_grad():
        before = m.mean.clone()
        m.mean.lerp_(y.mean(0), 0.5)
        m.latest, m.earlier = y.sum(0), m.latest
        m.linear.weight.data = m.linear.weight.data.clamp(-0.4, 0.4)
    m.calls += 1
    return (y * y.data + y.detach() * m.mean + y * m.earlier + before * y) * m.calls


def hooked(m, y):
    y.register_hook(lambda g: g.clamp(-0.5, 0.5))
    (slope,) = torch.autograd.grad(m.other(y).tanh().sum(), y, retain_graph=True)
    return y * slope


def packed(m, y):
    sequences = rnn.pack_padded_sequence(
        y.view(3, 2, 4), torch.tensor([2, 3]), enforce_sorted=False
    )
    return rnn.pad_packed_sequence(m.gru(sequences)[0])[0]


def checkpointed(reentrant, m, y):
    def block(h):
        h = m.other(h) * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return F.silu(m.other(h)) * F.linear(h, m.other.weight)

    return checkpoint(block, checkpoint(block, y, use_reentrant=reentrant), use_reentrant=reentrant)


def counting(m, y):
    m.config.steps += 1
    return y * m.config.steps


def into_a_given_tensor(m, y):
    out = torch.empty(0)
    torch.add(y.detach(), 2, out=out)
    return out * y


def within_a_formula(m, y):
    gate = F.silu(y)
    gate.data.clamp_(-0.1, 0.1)
    other = F.silu(y)
    other.register_hook(torch.neg)
    return gate * y + other * y


def swapped_weights(m, y):
    old = m.other.weight.data
    m.other.weight.data = old.sign()
    signs = m.other(y.detach()).detach()
    m.other.weight.data = old
    return signs * m.other(y)


def through_numpy(m, y):
    mask = torch.zeros(6, 4)
    shared, other = np.asarray(mask), np.ones((4, 7), np.float32)[:, 1:].T
    factors = torch.from_numpy(other)
    for rows in (slice(2), slice(4, 5)):
        shared[rows] = other[rows] = 3
        y = y + y * (y.detach() * mask + factors)
    factors[0] = y[0].detach()
    return y * float(other.sum())


def wide_mask(m, y):
    lowest = torch.finfo(torch.float64).min
    masked = y.double().masked_fill(y > -9, lowest), y + torch.full((4,), lowest, dtype=float)
    return sum(x.softmax(1).float() for x in masked) * y


def changing_mask(m, y):
    seen, h = (y @ y.T > 0).detach(), y[None]
    for row in range(2):
        h = h + F.scaled_dot_product_attention(h, h, h, seen)
        h = h + F.scaled_dot_product_attention(h, h, h, attn_mask=seen)
        seen[row] = ~seen[row]
    return h


ZEROS = {name: partial(torch.zeros, 4) for name in ("mean", "latest", "earlier")}
OTHER = dict(other=partial(tnn.Linear, 4, 4))
CASES = {
    "control flow": (control_flow, {}),
    "sizes from data": (sizes_from_data, {}),
    "writes through views": (writes_through_views, {}),
    "buffers": (buffers, ZEROS | dict(calls=partial(torch.tensor, 0))),
    "within a formula": (within_a_formula, {}),
    "swapped weights": (swapped_weights, OTHER),
    "weight norm": (
        lambda m, y: m.other(y),
        dict(other=lambda: tnn.utils.parametrizations.weight_norm(tnn.Linear(4, 4))),
    ),
    "through NumPy": (through_numpy, {}),
    "float64's lowest number": (wide_mask, {}),
    "a mask that changes": (changing_mask, {}),
    "tensors as numbers": (
        lambda m, y: F.pad(y, (0, n := torch.tensor(2)), "replicate").index_select(1, n),
        {},
    ),
    "vmap": (lambda m, y: torch.vmap(torch.outer)(y, y), {}),
    "a wider softmax": (lambda m, y: y.detach().bfloat16().log_softmax(1, torch.float32) * y, {}),
    "checkpointed statistics": (
        lambda m, y: checkpoint(lambda z: m.norm(z**2).tanh(), y, use_reentrant=False),
        dict(norm=partial(tnn.BatchNorm1d, 4)),
    ),
    "hooks and grad": (hooked, OTHER),
    "Function": (lambda m, y: Reverse.apply(y, m.other.weight), OTHER),
    "packed": (packed, dict(gru=partial(tnn.GRU, 4, 3, bidirectional=True))),
    "checkpoint": (partial(checkpointed, False), OTHER),
    "reentrant checkpoint": (partial(checkpointed, True), OTHER),
    "a counter": (counting, dict(config=partial(SimpleNamespace, steps=0))),
    "out": (into_a_given_tensor, {}),
    "batch norm": (
        lambda m, y: m.n(y**2).relu_(),
        dict(n=partial(tnn.BatchNorm1d, 4, momentum=None)),
    ),
    "spectral norm": (
        lambda m, y: m.other(y),
        dict(other=lambda: tnn.utils.parametrizations.spectral_norm(tnn.Linear(4, 4))),
    ),
    "attention": (
        lambda m, y: m.attend(y, y, y, need_weights=False)[0],
        dict(attend=partial(tnn.MultiheadAttention, 4, 2)),
    ),
    "distributions": (lambda m, y: torch.distributions.Gamma(2.0, y.exp()).log_prob(y**2), {}),
    "entropy": (lambda m, y: torch.distributions.Dirichlet(y.exp()).entropy(), {}),
}


def model_of(name):
    function, members = CASES[name]
    members = {key: make() for key, make in members.items()}
    return Made(lambda m, x: function(m, m.linear(x)), linear=tnn.Linear(3, 4), **members)


@pytest.mark.parametrize("name", CASES)
def test_results_gradients_and_state_are_torchs(compute, route, name):
    theirs = model_of(name)
    ours = route(copy.deepcopy(theirs), compute)
    for _ in range(3):
        x = torch.randn(6, 3)
        y, expected = ours(x), theirs(x)
        close(y, expected)
        (y**2).sum().backward(), (expected**2).sum().backward()
    same_gradients(ours, theirs)
    same_state(ours, theirs)


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.reshape(-1, 1),
    lambda x: x.clone(),
    lambda x: x.contiguous(),
    lambda x: x * 2,
    lambda x: x.movedim(0, -1),
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(VIEWS), st.booleans()), max_size=7))
def test_views_and_writes_share_memory_as_in_torch(steps):
    def function(_, x):
        tensors = [x + 0]
        for source, view, writes in steps:
            tensors.append(view(tensors[source % len(tensors)]))
            if writes:
                tensors[-1].mul_(3).add_(1)
        return torch.cat([z.flatten() for z in tensors])

    x = torch.arange(24.0).view(2, 3, 4).requires_grad_()
    results = [model(x) for model in (on_device(Made(function), "cpu"), Made(function))]
    close(*results)
    close(*[torch.autograd.grad((y**2).sum(), x)[0] for y in results])


def test_a_write_that_would_not_reach_its_base_is_refused(route):
    def function(m, x):
        return m.conv(x.to(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(-1, 2)

    theirs, x = Made(function, conv=tnn.Conv2d(2, 2, 1)), torch.randn(2, 2, 3, 3)
    close(route(copy.deepcopy(theirs), "cpu")(x), theirs(x))
    with pytest.raises(vkc.Error, match="this view is a copy"):
        route(Made(lambda m, x: m.inner(x).mul_(2), inner=theirs), "cpu")(x)


def test_other_writes_that_would_go_unseen_are_refused(route):
    def function(m, x):
        m.keys[:] = x
        return m.both * 1

    model = Made(function)
    model.both = torch.zeros(2, 3)
    model.keys = model.both[0]
    with pytest.raises(vkc.Error, match="shares its memory"):
        route(model, "cpu")(torch.ones(3))
    with pytest.raises(ValueError, match="read-only"):
        route(Made(lambda _, x: x.numpy().fill(0)), "cpu")(torch.ones(3))


@pytest.mark.parametrize(
    ("function", "mean", "deviation"),
    [
        (F.dropout2d, 1, 1),
        (partial(F.dropout, inplace=True), 1, 1),
        (lambda x: x.bernoulli_(), 0.5, 0.5),
        (lambda x: x.normal_(), 0, 1),
        (lambda x: torch.normal(x, 2 * x), 1, 2),
        (lambda x: x.uniform_(), 0.5, 12**-0.5),
        (lambda x: x.exponential_(), 1, 1),
        (lambda x: torch.multinomial(x.view(-1, 2), 1).float(), 0.5, 0.5),
    ],
)
def test_random_numbers_with_their_default_settings(route, function, mean, deviation):
    y = as_floats(route(Made(lambda _, x: function(x + 0)), "cpu")(torch.ones(100, 200, 1, 1)))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.05)


def test_torchs_encoder_takes_a_padding_mask_in_evaluation(route):
    layer = tnn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    theirs, x = tnn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [False] * 3])
    expected, ours = theirs(x, src_key_padding_mask=padding), route(theirs, "cpu")
    with torch.no_grad():
        close(ours(x, src_key_padding_mask=padding), expected)


def test_threads_may_share_a_model(route):
    theirs, inputs = Made(lambda m, x: m.lstm(x)[0], lstm=tnn.LSTM(2, 2)), torch.randn(16, 3, 2)
    ours = route(copy.deepcopy(theirs), "cpu")
    with ThreadPoolExecutor(4) as pool:
        for y, x in zip(pool.map(ours, inputs), inputs, strict=True):
            close(y, theirs(x))
    assert torch.backends.mkldnn.enabled


@settings(max_examples=12)
@given(st.integers(1, 3), st.data())
def test_transposed_convolutions_with_any_arguments(gpu, axes, data):
    kernel, stride, dilation, groups = (data.draw(st.integers(1, 3)) for _ in range(4))
    padding, extra = (data.draw(st.integers(0, n)) for n in (1, max(stride, dilation) - 1))
    channels = [groups * data.draw(st.integers(1, 2)) for _ in range(2)]
    sizes = kernel, stride, padding, extra, groups, True, dilation
    theirs = getattr(tnn, f"ConvTranspose{axes}d")(*channels, *sizes)
    x, ours = torch.randn(2, channels[0], *[3, 4, 3][:axes]), on_device(copy.deepcopy(theirs), gpu)
    results = [model(x.requires_grad_()) for model in (ours, theirs)]
    close(*results)
    close(*[torch.autograd.grad((y**2).sum(), x, retain_graph=True)[0] for y in results])
    sum((y**2).sum() for y in results).backward()
    same_gradients(ours, theirs)


def test_a_write_to_an_argument_reaches_the_caller(compute, route):
    def function(_, state, x):
        state += x
        return state.sum()

    model = route(Made(function), compute)
    for state in [torch.zeros(2), *([np.zeros(2), compute.zeros(2)] if route is convert else [])]:
        assert [float(model(state, torch.ones(2))) for _ in range(3)] == [2, 4, 6]
        assert state.tolist() == [3, 3]


@pytest.mark.parametrize("form", [lambda x: x[:, :2], lambda x: x.T, lambda x: x[:1].expand(4, 4)])
def test_a_write_to_what_torch_would_copy_does_not_reach_the_caller(route, form):
    for copied in (torch.Tensor.contiguous, torch.flatten):
        model, x = route(Made(lambda _, x, f: f(x).add_(1)), "cpu"), torch.zeros(4, 4)
        assert model(form(x), copied).sum() == form(x).numel() and not x.any()


def test_nor_does_one_to_a_cast(compute):
    model, x = convert(Made(lambda _, x: x.float().add_(1)), compute), np.zeros(2)
    for call in (model, compute.capture(lambda x: model(x))):
        assert (call(x).tolist(), x.tolist()) == ([1, 1], [0, 0])


def test_a_16_bit_buffer_is_copied_only_by_the_casts_that_copy_it_in_torch(compute):
    def function(m, x):
        m.mean.to(x.dtype).lerp_(x, 0.5)
        return m.mean.float().add_(1)

    x = torch.ones(2, dtype=torch.bfloat16)
    model = convert(Made(function, mean=x * 0), compute)
    assert [model(x).tolist() for _ in range(2)] == [[1.5] * 2, [1.75] * 2]


def test_a_kept_view_of_a_buffer_follows_it(compute, route):
    def function(m, x):
        total = x + m.last
        m.ring += 1
        m.last = m.ring[0]
        return total

    ours, theirs = (Made(function, ring=torch.zeros(2, 3), last=0) for _ in range(2))
    model, x = route(ours, compute), torch.ones(3)
    for _ in range(4):
        close(model(x), theirs(x))
        assert ours.last.sum() == theirs.last.sum()


def test_unix_times_are_not_rounded(route):
    model = route(Made(lambda _, t: t - t[:1]), "cpu")
    with pytest.raises(ValueError, match=r"1700000005\.0 would be rounded"):
        model(torch.tensor([0, 5, 30], dtype=torch.float64) + 1.7e9)
    assert model(torch.tensor([0.5, 5, 30], dtype=torch.float64)).tolist() == [0, 4.5, 29.5]


@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
def test_a_capture_does_not_round_them_either(compute, static, form):
    model = convert(Made(lambda _, t: t - t[:1]), compute)
    step = compute.capture(lambda t: model(t[:, 0]), static=static)
    times = np.array([[0.0, 0], [5, 5], [30, 30]])
    for _ in range(4):
        with pytest.raises(ValueError, match="would be rounded"):
            step(form(np.add(times, [1.7e9, 0])))
        assert step(form(np.add(times, [0, 1.7e9]))).tolist() == [0, 5, 30]


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_torchs_blocks_without_gradients_hold(compute, route, block):
    theirs, x = model_of("attention"), torch.randn(6, 3)
    ours = route(copy.deepcopy(theirs), compute)
    with block():
        y = ours(x)
    assert not y.requires_grad
    close(y, theirs(x))
    assert ours(x).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_memory_and_draws_the_same_numbers(gpu, route, reentrant):
    def function(m, x, call):
        return call(layers, m.first(x)).sum()

    def layers(x):
        for _ in range(3):
            x = F.dropout(F.gelu(x), 0.1) * torch.rand(x.shape)
        return x

    original, found = Made(function, first=tnn.Linear(2, 256)), []
    for call in (lambda f, x: f(x), partial(checkpoint, use_reentrant=reentrant)):
        model = route(copy.deepcopy(original), gpu)
        gc.collect()  # Else the first model might be freed during the count.
        before = gpu.stats().bytes_allocated
        torch.manual_seed(1), nn.manual_seed(1)
        loss = model(torch.ones(1024, 2), call)
        gpu.synchronize()
        held = gpu.stats().bytes_allocated - before
        loss.backward()
        found.append((held, model.first.weight.grad))
    assert found[1][0] < 1.5 * 2**20 and found[0][0] > 8 * 2**20
    close(found[1][1], found[0][1])


def test_layers_share_the_float_form_of_a_mask(gpu, route):
    def function(m, x, mask):
        for _ in range(8):
            x = F.scaled_dot_product_attention(x * m.gain, x, x, mask)
        return x.sum()

    model = route(Made(function, gain=tnn.Parameter(torch.ones(4))), gpu)
    x, mask, losses = torch.ones(1, 1, 512, 4), torch.rand(512, 512) < 0.5, []
    assert counted(gpu, lambda: losses.append(model(x, mask))).bytes_allocated < 2 * 4 * 512**2


def test_a_sparse_embedding_has_a_sparse_gradient(compute, route):
    theirs = Made(lambda m, i: m.table(i) * m.table(i + 1), table=tnn.Embedding(9, 2, sparse=True))
    ours, ids = route(copy.deepcopy(theirs), compute), torch.tensor([1, 2, 2])
    ours(ids).sum().backward(), theirs(ids).sum().backward()
    same_gradients(ours, theirs)
    gradient = ours.table.weight.grad
    assert gradient.is_sparse if route is on_device else len(gradient.indices) == 6


def test_what_the_model_keeps_works_outside(compute, route):
    def function(m, x):
        m.kept = m.linear(x)
        return m.kept.sum()

    theirs, x = Made(function, linear=tnn.Linear(3, 4)), torch.randn(2, 3)
    expected = theirs.linear(x).detach()
    route(theirs, compute)(x)
    assert theirs.kept.shape == (2, 4) and "tensor(" in repr(theirs.kept)
    close(torch.cat([theirs.kept, copy.deepcopy(theirs.kept)]), expected.repeat(2, 1))
    assert type(theirs.kept + 1) is torch.Tensor


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["read", "write", "call"])), max_size=6)
)
def test_kept_views_share_memory_as_in_torch(steps):
    def function(m, x, number=None):
        if number is None:
            whole = (x + 1).T
            m.kept = [whole, whole[1:], whole[:, ::2], whole[2]]
            return x.sum()
        return m.kept[number].mul_(2).sum()

    x = torch.arange(12.0).view(3, 4)
    for route in (convert, on_device):
        ours, theirs = Made(function), Made(function)
        models = route(ours, "cpu"), theirs
        close(*[model(x) for model in models])
        for number, action in steps:
            if action == "call":
                close(*[model(x, number) for model in models])
            elif action == "write":
                ours.kept[number].add_(1), theirs.kept[number].add_(1)
            close(ours.kept[number], theirs.kept[number])
        assert [z.tolist() for z in ours.kept] == [z.tolist() for z in theirs.kept]


def test_an_operation_that_we_lack_is_named_with_its_module(route):
    for function, words in [
        (lambda _, x: torch.linalg.qr(x)[0], "the operation aten.linalg_qr"),
        (lambda _, x: torch.fft.rfft(x).abs(), "the operation aten._fft_r2c"),
        (lambda _, x: (x * 1j).abs(), "complex numbers"),
    ]:
        model = route(tnn.Sequential(tnn.Linear(2, 2), tnn.Sequential(Made(function))), "cpu")
        with pytest.raises(vkc.Error, match=rf"1\.0 \(Made\) uses {words}"):
            model(torch.ones(2, 2))


def test_large_work_on_the_host_is_announced(route, caplog):
    errors.warn_once.cache_clear()
    model = route(Made(lambda _, x: x.unique().sum()), "cpu")
    model(torch.ones(100))
    assert not caplog.text
    with caplog.at_level(logging.WARNING):
        model(torch.ones(100_000))
    assert "(Made) runs aten._unique2 on the host" in caplog.text


def test_upsampling_costs_no_more_than_its_pixels(gpu, route, monkeypatch):
    monkeypatch.setattr(torch, "eye", None)
    theirs, x = tnn.Upsample(scale_factor=2, mode="bilinear"), torch.randn(1, 1, 2, 8000)
    ours = route(copy.deepcopy(theirs), gpu)
    assert counted(gpu, lambda: close(ours(x), theirs(x))).bytes_uploaded < 8 * x.nbytes


def torchs_modes():
    stacks = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    switches = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    others = torch.compiler.is_compiling(), torch.backends.mkldnn.enabled
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return stacks, switches, repr(keys), others, hooks, torch._C._is_torch_function_enabled()


def test_nothing_stays_switched_on_after_an_error_or_ctrl_c(route):
    def function(m, x):
        y = F.gelu(m.norm(m.lstm(x)[0]))
        y[0] += torch.arange(2)
        return Reverse.apply(y, y[:2]).sum()

    theirs = Made(function, lstm=tnn.LSTM(2, 2), norm=tnn.LayerNorm(2))
    weights, before, x = [*theirs.parameters()], torchs_modes(), torch.ones(2, 2)
    expected, model = theirs(x).detach(), route(theirs, "cpu")
    with pytest.raises(RuntimeError, match="input_size"):
        model(torch.ones(2, 5))
    model(x).backward()
    line = 1
    while interrupted_at_line(line, lambda: model(x).backward()):
        assert torchs_modes() == before, line
        assert all(p is q for p, q in zip(theirs.parameters(), weights, strict=True)), line
        line += 1 + line // 25
    assert line > 5000
    close(model(x), expected)
    assert type(torch.ones(2)) is torch.Tensor
