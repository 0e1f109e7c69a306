import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import assert_near
from helpers import normal
from safetensors.torch import load_file, save_file

import vkcompute as vkc
from vkcompute import nn, optim


def network(m):
    return m.Sequential(
        m.Embedding(11, 12),
        m.Linear(12, 24),
        m.LayerNorm(24),
        m.GELU(),
        m.Sequential(m.Linear(24, 24, bias=False), m.Tanh(), m.Linear(24, 24), m.ReLU()),
        m.Linear(24, 24),
        m.Sigmoid(),
        m.Linear(24, 11),
    )


def twins(make, compute):
    torch.manual_seed(0)
    theirs, ours = make(torch.nn), make(nn).to(compute)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.slow
def test_200_steps_follow_torchs_loss_curve(compute):
    ours, theirs = twins(network, compute)
    optimizer = optim.AdamW(ours.parameters(), lr=3e-3, max_grad_norm=1)
    reference = torch.optim.AdamW(theirs.parameters(), lr=3e-3)

    @compute.capture
    def step(tokens, labels):
        optimizer.zero_grad()
        loss = nn.cross_entropy(ours(tokens), labels)
        loss.backward()
        optimizer.step()
        return loss

    rng, losses, expected = np.random.default_rng(0), [], []
    for _ in range(200):
        tokens = rng.integers(11, size=16)
        labels = (3 * tokens + rng.integers(2, size=16)) % 11
        losses.append(step(tokens, labels))
        reference.zero_grad()
        loss = F.cross_entropy(theirs(torch.tensor(tokens)), torch.tensor(labels))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        reference.step()
        expected.append(loss.item())
    np.testing.assert_allclose([*map(float, losses)], expected, rtol=1e-3)
    assert expected[-1] < 0.6 * expected[0]


def attention(m):
    class Attention(m.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = m.LayerNorm(16, bias=False), m.Linear(16, 48)
            adapters = [m.Linear(16, 4, bias=False), m.Linear(4, 16)]
            self.adapters = adapters if m is nn else m.ModuleList(adapters)

        def forward(self, x, mask):
            qkv = self.qkv(self.norm(x)).reshape(2, 5, 3, 4, 4).swapaxes(1, 3)
            q, k, v = (qkv[:, :, i] for i in range(3))
            weights = m.Softmax(-1)(q @ k.swapaxes(-1, -2) / 2 + mask)
            mixed = (weights @ v).swapaxes(1, 2).reshape(x.shape)
            return mixed + self.adapters[1](self.adapters[0](x))

    return Attention()


def test_causal_attention_with_an_adapter(compute):
    ours, theirs = twins(attention, compute)
    x, mask = normal((2, 5, 16)) + 30, np.triu(np.full((5, 5), -np.inf, np.float32), 1)
    result, expected = ours(x, mask), theirs(torch.tensor(x), torch.tensor(mask))
    assert_near(result, expected)
    result.backward(normal(x.shape, 1))
    expected.backward(torch.tensor(normal(x.shape, 1)))
    pairs = zip(ours.named_parameters(), theirs.named_parameters(), strict=True)
    for (name, p), (their_name, tensor) in pairs:
        assert name == their_name
        assert_near(p.grad, tensor.grad, 1e-4)


def test_weights_go_to_torch_and_back(compute, tmp_path):
    ours, theirs, tokens = network(nn).to(compute), network(torch.nn), np.arange(11)
    ours.save(tmp_path / "ours")
    theirs.load_state_dict(load_file(tmp_path / "ours"))
    assert_near(ours(tokens), theirs(torch.tensor(tokens)))

    theirs = network(torch.nn).bfloat16()
    save_file(theirs.state_dict(), tmp_path / "theirs")
    ours.load(tmp_path / "theirs")
    assert_near(ours(tokens), theirs.float()(torch.tensor(tokens)))


def test_wrong_weights_change_nothing(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before, ones = model.state_dict(), {k: v * 0 + 1 for k, v in model.state_dict().items()}
    for state, message in [
        (ones | {"1.bias": np.ones(2)}, r"1.bias has shape \(2,\)"),
        (ones | {"1.bias": "x"}, "1.bias is not an array"),
        (ones | {"2.bias": np.ones(1)}, r"unknown \['2.bias'\]"),
        ({"0.bias": np.ones(3)}, "missing.*0.weight"),
    ]:
        with pytest.raises(vkc.CheckpointError, match=message):
            model.load_state_dict(state)
    (tmp_path / "damaged").write_bytes(b"x" * 20)
    with pytest.raises(vkc.CheckpointError, match="damaged"):
        model.load(tmp_path / "damaged")
    np.testing.assert_equal(model.state_dict(), before)
    model.load_state_dict({"0.bias": np.ones(3)}, strict=False)
    np.testing.assert_equal(model.state_dict(), before | {"0.bias": np.ones(3)})


def test_tied_weights(compute):
    def tied(m):
        model = m.Sequential(m.Embedding(5, 4), m.Linear(4, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    (ours, theirs), tokens = twins(tied, compute), np.array([1, 1, 4])
    assert (len(ours.parameters()), list(ours.state_dict())) == (1, list(theirs.state_dict()))
    nn.cross_entropy(ours(tokens), tokens).backward()
    F.cross_entropy(theirs(torch.tensor(tokens)), torch.tensor(tokens)).backward()
    assert_near(ours[0].weight.grad, theirs[0].weight.grad)


def test_a_masked_layer_has_no_other_connections(compute):
    mask = np.tri(3, 4)
    layer = nn.Linear(4, 3, mask=mask).to(compute)
    layer.load_state_dict({"weight": np.ones((3, 4)), "bias": np.zeros(3)})
    result = layer(np.ones(4))
    assert result.numpy().tolist() == [1, 2, 3]
    result.sum().backward()
    assert_near(layer.weight.grad, mask)
    optim.SGD(layer.parameters(), lr=0.25).step()
    assert_near(layer.weight, 0.75 * mask)


def test_dropout(compute):
    x = compute.array(np.ones((200, 500), np.float32), requires_grad=True)
    layer = nn.Dropout(0.3, seed=1)
    first, second = layer(x), layer(x).numpy()
    first.sum().backward()
    assert_near(x.grad, first.numpy())
    assert_near(np.unique(second), [0, 1 / 0.7])
    dropped = first.numpy() == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.005)
    for other in (second == 0, np.roll(dropped, 1), np.roll(dropped, 1, 0)):
        assert (dropped & other).mean() == pytest.approx(0.09, abs=0.004)
    assert_near(nn.Dropout(0.3, seed=1)(vkc.Compute("cpu").array(x)), first.numpy())
    assert (nn.Sequential(layer).eval()(x).numpy() == 1).all()
    assert (nn.Dropout(1)(x).numpy() == 0).all()


def test_one_seed_fixes_the_weights_and_the_dropout():
    def result(seed):
        nn.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 50), nn.Dropout())(np.ones(3)).numpy().tolist()

    assert result(1) == result(1) != result(2)


def test_a_model_moves_with_its_gradients_and_copies_apart(gpu):
    model = nn.Linear(3, 2)
    model(np.ones(3)).sum().backward()
    with pytest.raises(ValueError, match=r"model\.to"):
        model(gpu.zeros(3))
    twin = copy.deepcopy(model.to(gpu))
    twin(np.ones(3)).sum().backward()
    assert (float(model.bias.grad.sum()), float(twin.bias.grad.sum())) == (2, 4)
    assert optim.SGD(twin.parameters()).compute.device == gpu.device


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nn.Linear(0, 3), "in_features"),
        (lambda: nn.Linear(2, 3, mask=np.ones((2, 3))), "mask has shape"),
        (
            lambda: nn.Linear(2, 3)(np.ones((4, 3))),
            r"Linear\(2, 3\) got an input of shape \(4, 3\)",
        ),
        (lambda: nn.LayerNorm(3)(np.ones((3, 1))), "LayerNorm"),
        (lambda: nn.Dropout(1.5), "p must"),
        (lambda: nn.Sequential(nn.ReLU), "not a module"),
        (lambda: nn.manual_seed(-1), "seed"),
    ],
)
def test_wrong_arguments(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


def with_statistics(m):
    model = m.Sequential(m.Linear(2, 3), m.Identity())
    make = np.asarray if m is nn else torch.tensor
    model[1].register_buffer("mean", make(np.zeros(3, np.float32)))
    model[1].register_buffer("count", make(np.int64(0)))
    model.register_buffer("mask", make(np.ones(2, np.float32)), persistent=False)
    return model


def test_buffers_move_save_and_load_with_torchs_names(compute, tmp_path):
    ours, theirs = twins(with_statistics, compute)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_modules()] == [
        name for name, _ in theirs.named_modules()
    ]
    ours[1].mean = ours[1].mean + compute.array([1.0, 2, 3]) * ours.mask[0]
    ours[1].count += 5
    ours.save(tmp_path / "weights")
    theirs.load_state_dict(load_file(tmp_path / "weights"))
    assert (theirs[1].mean.tolist(), int(theirs[1].count), len(ours.parameters())) == (
        [1, 2, 3],
        5,
        2,
    )
    twin = with_statistics(nn)
    twin.load(tmp_path / "weights")
    np.testing.assert_equal(twin.state_dict(), ours.state_dict())
    with pytest.raises(vkc.CheckpointError, match=r"1\.count.*float"):
        twin.load_state_dict({"0.bias": np.ones(3), "1.count": 0.5}, strict=False)
    np.testing.assert_equal(twin.state_dict(), ours.state_dict())
    with pytest.raises(ValueError, match="already has an attribute 'weight'"):
        twin[0].register_buffer("weight", [1.0])


def test_views_move_and_go_on_sharing_their_memory(gpu):
    model, table = nn.Identity(), vkc.Compute("cpu").arange(6).reshape(2, 3)
    model.register_buffer("column", table[:, 1])
    model.table = table
    model.to(gpu).table += gpu.full((), 10)
    assert model.state_dict()["column"].tolist() == [11, 14]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_in_16_bits_trains_and_saves(compute, dtype, tmp_path):
    ours, theirs = twins(with_statistics, compute)
    ours.astype(dtype).save(tmp_path / "weights")
    expected = theirs.to(getattr(torch, dtype)).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "weights"), dict(expected), rtol=0, atol=0)
    x, optimizer = normal((4, 2)), optim.SGD(ours.parameters(), lr=0.125)
    assert_near(result := ours(x), theirs.float()(torch.tensor(x)))
    result.sum().backward()
    optimizer.step()
    assert_near(ours[0].bias.data.astype(np.float32), theirs[0].bias - 0.5, 1e-2)


def test_loose_loading_returns_and_warns_of_what_did_not_match(caplog):
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    state = model.state_dict()
    assert (model.load_state_dict(state), caplog.text) == (([], []), "")
    result = model.load_state_dict({f"model.{k}": v for k, v in state.items()}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (
        [*state],
        [f"model.{k}" for k in state],
    )
    assert "Nothing was loaded" in caplog.text
    model.load_state_dict(state | {"1.weight": np.eye(2)})
    assert "0.weight and 1.weight are tied" in caplog.text
    assert model[0].weight.tolist() == [[1, 0], [0, 1]]
