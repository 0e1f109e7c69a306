"""An `on_device` module is still an ordinary torch module."""

import copy
import gc
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import counted
from torch import nn as tnn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_models import Made, close, same_gradients, same_state

import vkcompute as vkc
from vkcompute._base import errors
from vkcompute.torch import AdamW, on_device

pytestmark = pytest.mark.any_driver


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, gradient: -gradient)


def convnet(place):
    model = place(
        tnn.Sequential(
            *(tnn.Conv2d(1, 4, 3), tnn.BatchNorm2d(4), tnn.ReLU(inplace=True), tnn.MaxPool2d(2)),
            *(tnn.Flatten(), tnn.Linear(36, 3), tnn.LogSoftmax(1)),
        )
    )
    optimizer = torch.optim.Adadelta(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    for _ in range(5):
        optimizer.zero_grad()
        F.nll_loss(model(torch.randn(8, 1, 8, 8)), torch.randint(3, (8,))).backward()
        tnn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step()
    return model


def vae(place):
    def function(m, x):
        mean, log_variance = m.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        return torch.sigmoid(m.decoder(z)), mean, log_variance

    model = place(Made(function, encoder=tnn.Linear(200, 4), decoder=tnn.Linear(2, 200)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x in torch.rand(5, 8, 200):
        optimizer.zero_grad()
        y, mean, log_variance = model(x)
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        (F.binary_cross_entropy(y, x, reduction="sum") + divergence).backward()
        optimizer.step()
    return model


def gan(place):
    generator = place(tnn.Sequential(tnn.ConvTranspose2d(3, 2, 4, 2), tnn.Tanh()))
    critic = place(
        tnn.Sequential(tnn.Conv2d(2, 4, 3), tnn.LeakyReLU(0.2, True), tnn.Conv2d(4, 1, 2))
    )
    first, second = (torch.optim.SGD(x.parameters(), 0.1) for x in (critic, generator))
    for real in torch.rand(5, 6, 2, 4, 4):
        fake = generator(torch.randn(6, 3, 1, 1))
        first.zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()).backward(
            retain_graph=True
        )
        first.step()
        for weights in critic.parameters():
            weights.data.clamp_(-0.2, 0.2)
        second.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        second.step()
    return tnn.ModuleList([generator, critic])


@pytest.mark.vulkan_only
@pytest.mark.parametrize("loop", [convnet, vae, gan])
def test_a_loop_needs_one_more_line(compute, loop):
    theirs = loop(lambda model: model)
    torch.manual_seed(0)
    ours = loop(lambda model: on_device(model, compute))
    same_state(ours, theirs, 1e-3)
    assert {type(p.grad) for p in ours.parameters()} == {torch.Tensor}


def test_weights_go_up_only_when_they_have_changed_in_any_way(gpu, tmp_path):
    torch.save(tnn.Linear(64, 64, bias=False).state_dict(), tmp_path / "weights")
    model, x = tnn.Linear(64, 64, bias=False), torch.ones(64)
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    weight = on_device(model, gpu).weight

    def stepping(optimizer):
        weight.grad = torch.ones(64, 64)
        return optimizer.step

    def check(goes_up):
        sent = counted(gpu, lambda: close(model(x), F.linear(x, model.weight))).bytes_uploaded
        assert sent == x.nbytes + goes_up * weight.nbytes

    check(goes_up=True)
    for change in [
        lambda: weight.data.mul_(2),
        lambda: weight.data[3].zero_(),
        lambda: setattr(weight, "data", torch.randn(64, 64)),
        lambda: model.load_state_dict({"weight": torch.randn(64, 64)}),
        stepping(torch.optim.AdamW([weight], fused=True)),
    ]:
        check(goes_up=False)
        change()
        check(goes_up=True)
    shared, step = weight.detach().numpy(), stepping(AdamW([weight], device="cpu"))
    for change in (lambda: shared.fill(1), step, lambda: shared.fill(2), step):
        change()
        check(goes_up=True)


def test_a_write_through_dlpack_is_seen_and_a_state_dict_costs_nothing(gpu):
    model, x = tnn.Linear(64, 64, bias=False), torch.ones(64)
    state = model.state_dict()

    def uploads():
        sent = counted(gpu, lambda: close(model(x), F.linear(x, model.weight))).bytes_uploaded
        return sent // state["weight"].nbytes

    on_device(model, gpu)
    assert [uploads(), uploads()] == [1, 0]
    view = torch.from_dlpack(model.weight.detach())
    for value in (1, 2):
        view.fill_(value)
        assert uploads() == 1
    del view
    state["weight"] = state["weight"].clone()
    assert [uploads(), uploads()] == [1, 0]


def test_weights_that_share_a_storage_are_all_renewed():
    model, x = on_device(tnn.Linear(2, 2), "cpu"), torch.ones(2)
    tnn.utils.vector_to_parameters(vector := torch.zeros(6), model.parameters())
    for count in (1, 2):
        vector += 1
        assert model(x).tolist() == [3 * count] * 2


def test_a_custom_backward_pass_runs_on_the_device_with_the_weights_there(gpu):
    class InChunks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(ctx, g):
            total = torch.zeros(len(g), 200)
            for columns in (slice(100), slice(100, None)):
                total += g[:, columns] @ ctx.saved_tensors[0][:, columns].T
            return total, None

    frozen = tnn.Parameter(torch.randn(200, 200), requires_grad=False)
    model = on_device(Made(lambda m, x: InChunks.apply(x, m.frozen).sum(), frozen=frozen), gpu)
    x = torch.ones(100, 200, requires_grad=True)
    model(x)
    work = counted(gpu, lambda: model(x).backward())
    assert (work.bytes_uploaded, work.bytes_downloaded) == (x.nbytes + 4, x.nbytes + 4)
    close(x.grad[0], frozen.sum(1))


def test_only_the_results_that_are_used_come_down(gpu):
    model = on_device(Made(lambda _, x: {"loss": x.sum(), "large": x * 2}), gpu)
    x, found = torch.ones(5000, requires_grad=True), {}
    assert counted(gpu, lambda: found.update(model(x))).bytes_downloaded == 4
    assert type(found["loss"]) is torch.Tensor and found["large"].shape == x.shape
    assert counted(gpu, lambda: model(found["large"])).bytes_uploaded == 0
    found["large"][0] = 5
    assert model(found["large"])["loss"] == 10_003
    found["large"].sum().backward()
    assert x.grad[:2].tolist() == [0, 2] and np.asarray(found["large"].detach())[0] == 5


def test_gradients_pass_through_what_a_hook_or_attribute_has_kept(compute):
    def run(model):
        kept = []
        model[0].register_forward_hook(lambda _, __, y: kept.append(y))
        loss = model(torch.ones(2, 3)).sum()
        kept[0].retain_grad()
        (slope,) = torch.autograd.grad(loss, kept[0], retain_graph=True)
        (loss + kept[0].pow(2).sum()).backward()
        return slope, kept[0].grad

    theirs = tnn.Sequential(tnn.Linear(3, 4), tnn.GELU(), tnn.LayerNorm(4), tnn.Linear(4, 1))
    ours = on_device(copy.deepcopy(theirs), compute)
    for pair in zip(run(ours), run(theirs), strict=True):
        close(*pair)
    same_gradients(ours, theirs)


@pytest.mark.parametrize("size", [4, 4000])
def test_a_result_that_another_comes_from_has_its_whole_gradient(size):
    model = on_device(Made(lambda _, x: (h := 2 * x, h.sum())), "cpu")
    h, y = model(x := torch.ones(size, requires_grad=True))
    h.register_hook(torch.neg)
    h.retain_grad()
    (y + h.pow(2).sum()).backward()
    assert {*h.grad.tolist()} == {-5} and {*x.grad.tolist()} == {-10}


def test_a_large_result_can_become_a_leaf_or_the_data_of_a_weight():
    model = on_device(Made(lambda m, x: (x + 1, x + m.b), b=torch.zeros(2000)), "cpu")
    z, other = model(torch.ones(2000))
    z.requires_grad_().sum().backward()
    torch.optim.SGD([z], 1).step()
    assert {*z.tolist()} == {1}
    model.b.data = other
    other += 1
    assert {*model.b.tolist()} == {2} and {*model(torch.ones(2000))[1].tolist()} == {3}


def test_functions_that_ask_a_subclass_nothing_get_its_values_or_an_error():
    model, x = on_device(Made(lambda _, x: [x + 1]), "cpu"), torch.ones(2000)
    close(torch.empty(0).set_(model(x)[0]), x + 1)
    close(torch.sparse_coo_tensor([range(2000)], model(x)[0], check_invariants=True), x + 1)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(model(x)[0])


def test_a_result_that_is_a_view_brings_down_only_its_own_elements(gpu):
    model, x = on_device(Made(lambda _, x: (x + 1)[:, 0]), gpu), torch.ones(4, 5000)
    assert counted(gpu, lambda: close(model(x), [2] * 4)).bytes_downloaded == 16


@pytest.mark.parametrize("transposed", [False, True])
def test_a_kept_view_of_a_weight_follows_the_optimizer(compute, transposed):
    def function(m, x):
        if not hasattr(m, "turned"):
            m.turned = m.linear.weight.T
        return (x @ m.turned).tanh().sum()

    theirs = Made(function, linear=tnn.Linear(3, 4))
    if transposed:
        theirs.linear.weight.data = torch.randn(3, 4).T
    ours = on_device(copy.deepcopy(theirs), compute)
    for model in (ours, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad(), model(torch.ones(3)).backward(), optimizer.step()
    same_state(ours, theirs)


def test_a_write_that_a_gradient_would_miss_is_refused():
    model = on_device(Made(lambda _, x: (h := 2 * x, h[:2], h[2:])), "cpu")
    whole, head, tail = model(x := torch.ones(4, requires_grad=True))
    (head.sum() + tail.mul_(3).sum()).backward(retain_graph=True)
    assert (x.grad.tolist(), whole.tolist()) == ([2, 2, 6, 6], [2, 2, 6, 6])
    with pytest.raises(vkc.Error, match=r"shape \[2\] was changed in place"):
        whole.sum().backward()


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], Negated.apply])
def test_a_result_that_is_a_view_of_an_input_has_torchs_gradient(size, view):
    def gradient(model):
        x = (weight := torch.ones(size, requires_grad=True)) * 2
        y = model(x)
        y = y * 3 if view == Negated.apply else y.mul_(3)
        (x.square().sum() + y.sum()).backward()
        return weight.grad

    model = Made(lambda _, x: view(x))
    close(gradient(on_device(copy.copy(model), "cpu")), gradient(model))


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize("hooked", range(3))
def test_a_view_of_an_input_keeps_its_hook_and_gradient(size, hooked):
    def function(m, x):
        m.views = [x := x[:], x := x.view(2, -1), x.T]
        m.views[hooked].register_hook(torch.neg), m.views[hooked].retain_grad()
        return m.views[hooked + (hooked == 1)]

    model, x = on_device(Made(function), "cpu"), torch.ones(size, requires_grad=True)
    loss, _ = model(x * 2).sum(), model.views[hooked].norm()
    loss.backward()
    assert {*x.grad.tolist()} == {-2} and {*model.views[hooked].grad.flatten().tolist()} == {-1}


def test_a_view_that_is_passed_on_does_not_take_its_base_along(gpu):
    table = on_device(Made(lambda m: m.table[:2], table=torch.ones(500, 50)), gpu)
    chunks = on_device(Made(lambda _, x: (x + 1).chunk(250)), gpu)(table.table)
    head = on_device(tnn.Tanh(), gpu)
    for x in (table(), chunks[0].relu_(), chunks[1].relu_()):
        assert counted(gpu, lambda x=x: close(head(x), x.tanh())).bytes_uploaded <= x.nbytes


@pytest.mark.parametrize("written", range(2))
def test_a_write_that_cannot_reach_both_an_input_and_its_view_is_refused(written):
    model = on_device(Made(lambda _, x: x[:][1:].view(-1)), "cpu")
    both = (x := torch.ones(4, requires_grad=True) * 2), model(x)
    with pytest.raises(RuntimeError, match="modified inplace"):
        both[written].mul_(3), both[1].sum().backward()


def test_modules_that_write_in_place_can_be_called_one_by_one():
    def gradient(layers):
        x = y = (weight := torch.tensor([-1.0, 2], requires_grad=True)) * 2
        for layer in layers:
            y = layer(y)
        (x.sum() + y.sum()).backward()
        return weight.grad

    layers = tnn.Sequential(Made(lambda _, x: x.mul_(3)), Made(lambda _, x: x.add_(1)))
    close(gradient(on_device(copy.deepcopy(layers), "cpu")), gradient(layers))


def test_a_large_result_knows_what_was_done_to_it_in_place():
    model = on_device(Made(lambda _, x: [2 * x]), "cpu")
    (y,) = model(torch.ones(2000, requires_grad=True))
    y.unsqueeze_(0).mul_(2), y.retain_grad()
    y.sum().backward()
    assert y.shape == (1, 2000) and {*y.grad[0].tolist()} == {1}
    weight = tnn.Parameter(torch.ones(2000))
    (weight.grad,) = model(torch.ones(2000))
    weight.sum().backward()
    assert {*weight.grad.tolist()} == {3}


@pytest.mark.parametrize("keep", [lambda y: y[0].clone(), lambda y: y[0] * 2, torch.Tensor.cpu])
def test_collected_features_do_not_hold_their_activations(gpu, keep):
    model, features = on_device(Made(lambda _, x: features.append(keep(x + 1))), gpu), []
    x = torch.ones(256, 256)
    assert counted(gpu, lambda: [model(x) for _ in range(5)]).bytes_allocated < x.nbytes
    close(features[0], keep(x + 1))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_numpy_only_reads_an_input_of_integers(tmp_path):
    np.save(tmp_path / "lengths.npy", [2, 3])
    model, x = on_device(Made(lambda _, x, n: x * int(n.numpy().max())), "cpu"), torch.ones(1)
    mapped = torch.from_numpy(np.load(tmp_path / "lengths.npy", "r"))
    for lengths in (mapped, torch.tensor(3).expand(2)):
        assert model(x, lengths) == 3 and not lengths._version


def test_a_write_to_a_view_of_an_input_does_not_spoil_a_gradient():
    model, weight = on_device(tnn.Flatten(0), "cpu"), torch.zeros(2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(weight.exp()).add_(1).sum().backward()
    loss = (weight * (x := torch.ones(2, 2))).sum()
    model(x).mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_a_forward_that_is_replaced_is_announced_and_then_moves_to_the_device(gpu, caplog, copied):
    errors.warn_once.cache_clear()
    model, x = copied(on_device(tnn.Sequential(tnn.Linear(2, 2)), gpu)), torch.ones(2)
    model.forward = lambda x: model[0](x).exp()
    assert [counted(gpu, lambda: model(x)).dispatches for _ in range(2)] == [1, 2]
    assert "The forward of Sequential was replaced" in caplog.text


def test_a_copy_stays_on_the_device_and_a_pickle_is_plain(gpu):
    model, x, file = on_device(tnn.Sequential(tnn.Linear(2, 2)), gpu), torch.ones(2), io.BytesIO()
    assert [*inspect.signature(model[0].forward).parameters] == ["input"]
    twin = copy.deepcopy(on_device(model, gpu))
    twin[0].bias.data += 1
    assert counted(gpu, lambda: close(twin(x), model(x) + 1)).dispatches == 2
    torch.save(model, file)
    assert b"vkcompute" not in file.getvalue()
    close(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_give_torchs_types(compute, autocast):
    theirs = tnn.Sequential(tnn.Linear(8, 8), tnn.SiLU(), tnn.Linear(8, 2))
    theirs = theirs if autocast else theirs.bfloat16()
    ours, x = (
        on_device(copy.deepcopy(theirs), compute),
        torch.randn(4, 8, dtype=theirs[0].bias.dtype),
    )
    with torch.autocast("cpu", enabled=autocast):
        y, expected = ours(x), theirs(x)
    y.sum().backward(), expected.sum().backward()
    assert (y.dtype, ours[0].bias.grad.dtype) == (torch.bfloat16, x.dtype)
    close(y, expected, tolerance=2e-2)
    same_gradients(ours, theirs, 2e-2)


def test_steps_leave_no_device_memory_behind_and_the_weights_go_with_the_model(gpu):
    before, model = gpu.stats().bytes_allocated, on_device(tnn.Linear(512, 512), gpu)
    gc.disable()
    try:
        for _ in range(5):
            checkpoint(model, torch.ones(512), use_reentrant=False).sum().backward()
            model.weight.data += 1
    finally:
        gc.enable()
    assert 2**20 <= gpu.stats().bytes_allocated - before < 2**21
    del model
    gc.collect()
    assert gpu.stats().bytes_allocated == before


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # make_dual uses it.
def test_bad_models_and_second_derivatives_get_clear_errors():
    for model, error, words in [
        (torch.relu, TypeError, "on_device takes a torch.nn.Module"),
        (tnn.Linear(2, 2).double(), TypeError, "weight is torch.float64"),
        (tnn.LazyLinear(2), ValueError, "weight has no values"),
    ]:
        with pytest.raises(error, match=words):
            on_device(model, "cpu")
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(vkc.Error, match="no second derivative"):
        torch.autograd.grad(on_device(tnn.Linear(2, 1), "cpu")(x), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(vkc.Error, match="forward-mode derivatives"):
        on_device(tnn.Linear(2, 1), "cpu")(forward_ad.make_dual(x, x))
