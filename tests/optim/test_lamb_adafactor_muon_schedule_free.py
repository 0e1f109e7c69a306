"""LAMB, Adafactor, Muon and schedule-free AdamW. Lion is with the other elementwise rules."""

import inspect
import json

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import EVERYTHING, assert_close, counted, joined, normal, slow, slow_except, snapshot
from recipe import Recipe
from references import SPECIAL, LambFormula, schedule_free
from references import SPECIAL_TABLE as TABLE
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import Parameter, nn, optim

pytestmark = pytest.mark.usefixtures("muon_in_full_precision")


def shapes_for(name):
    return [(8, 12), (12, 8)] + ([] if name == "Muon" else [(2, 4, 8), (5,), ()])


def gradients_for(shapes, step):
    return [normal(shape, (step, i)) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("defaults", [slow(True), False])
@pytest.mark.parametrize("name", SPECIAL)
def test_steps_and_state_match_the_reference(compute, name, defaults):
    (reference, settings), shapes = TABLE[name], shapes_for(name)
    settings, place = ({}, np.copy) if defaults else (settings, compute.array)
    ours = [place(normal(shape, i)) for i, shape in enumerate(shapes)]
    theirs = [torch.tensor(np.asarray(p)).double() for p in ours]
    start = joined(ours)
    optimizer, reference = (
        optim.get(name, ours, device=compute, **settings),
        reference(theirs, **settings),
    )
    for step in range(12):
        gradients = gradients_for(shapes, step)
        if step == 4 and name != "ScheduleFreeAdamW":  # Its authors count by group.
            gradients[0] = None
        for tensor, g in zip(theirs, gradients, strict=True):
            tensor.grad = None if g is None else torch.tensor(g).double()
        reference.step()
        optimizer.step(gradients=[None if g is None else place(g) for g in gradients])
    assert_close(joined(ours) - start, joined(theirs) - start, 1e-3)
    for p, tensor in zip(ours, theirs, strict=True):
        for key, value in reference.state[tensor].items():
            assert_close(optimizer.state[p][key], value, 1e-4)


MUON = {key: value for key, value in TABLE["Muon"][1].items() if key != "lr"}
ADAFACTOR = dict(learning_rate=0.5, beta2_decay=-0.5, epsilon=(1e-3, 0.9), d=1.1, weight_decay=0.1)
# The reference's name and settings, the shapes of the weights and the states, and the call.
DIRECT_CALLS = {
    "lamb": (
        ("LAMB", TABLE["LAMB"][1], [(4, 6)] * 3),
        lambda c, t, *a: c.lamb_update(*a, 0.05, 0.8, 0.9, 1e-3, step=t, weight_decay=0.1),
    ),
    "factored": (
        ("Adafactor", TABLE["Adafactor"][1], [(2, 4, 6), (2, 4, 1), (2, 1, 6)]),
        lambda c, t, *a: c.adafactor_update(*a, step=t, **ADAFACTOR),
    ),
    "unfactored": (
        ("Adafactor", {}, [(5,), (5,)]),
        lambda c, t, w, g, v: c.adafactor_update(w, g, variance=v, step=t),
    ),
    "muon": (("Muon", {}, [(6, 4)] * 2), lambda c, t, *a: c.muon_update(*a)),
    "tuned muon": (
        ("Muon", TABLE["Muon"][1], [(4, 6)] * 2),
        lambda c, t, *a: c.muon_update(*a, 0.05, **MUON),
    ),
    "schedule-free": (
        ("ScheduleFreeAdamW", dict(weight_decay=0.1), [(4, 6)] * 3),
        lambda c, t, *a: c.schedule_free_adamw_update(*a, step=t, weight_decay=0.1),
    ),
}


@pytest.mark.parametrize("where", ["strided", "device"])
@pytest.mark.parametrize("case", DIRECT_CALLS)
def test_direct_calls_match_the_reference(compute, case, where):
    (name, settings, (shape, *state_shapes)), call = DIRECT_CALLS[case]
    place = compute.array if where == "device" else lambda a: np.stack([a, a], -1)[..., 0]
    start = normal(shape)
    weights, expected = place(start), torch.tensor(start).double()
    states = [place(np.zeros(own, np.float32)) for own in state_shapes]
    reference = TABLE[name][0]([expected], **settings)
    for t in range(1, 6):
        expected.grad = torch.tensor(normal(shape, t)).double()
        reference.step()
        returned = call(compute.learning, t, weights, place(normal(shape, t)), *states)
        assert list(map(id, returned)) == list(map(id, [weights, *states]))
    assert_close(np.asarray(weights) - start, expected.numpy() - start, 1e-3)


def test_a_direct_call_is_replayed_in_a_capture(compute):
    expected = torch.tensor(normal((4, 6))).double()
    reference, weights, buffer = (
        torch.optim.Muon([expected]),
        compute.array(expected.float()),
        compute.zeros((4, 6)),
    )
    step = compute.capture(lambda g: compute.learning.muon_update(weights, g, buffer) and None)
    for t in range(1, 4):
        expected.grad = torch.tensor(normal((4, 6), t)).double()
        reference.step()
        step(normal((4, 6), t))
    assert_close(weights, expected)


@pytest.mark.no_shader
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, w, s: c.muon_update(w[0], s[1], s[0]), "only matrices"),
        (lambda c, w, s: c.muon_update(w, w.copy(), s, ns_steps=100), "ns_steps"),
        (lambda c, w, s: c.lamb_update(w, w.copy(), s, None, step=1), "moment2 must be an array"),
        (lambda c, w, s: c.adafactor_update(w, s, step=1), r"row_var of shape \(2, 1\)"),
        (lambda c, w, s: c.adafactor_update(w, w.copy(), s, s[:1], step=1), r"must be \(2, 1\)"),
        (lambda c, w, s: c.adafactor_update(w[0], s[1], s[0], step=1), "take variance of shape"),
        (lambda c, w, s: c.schedule_free_adamw_update(w, s, s, s, step=1, share=2), "share"),
        (lambda c, w, s: c.schedule_free_adamw_update(w, s, s, s, beta1=0, step=1), "beta1"),
    ],
)
def test_a_wrong_direct_call_changes_nothing(compute, call, message):
    weights, state = np.ones((2, 2, 3), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        call(compute.learning, weights, state)
    assert (weights == 1).all() and (state == 1).all()


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_arguments_and_state_dicts_are_torchs(name):
    own, their = (
        list(inspect.signature(getattr(m, name)).parameters.values()) for m in (optim, torch.optim)
    )
    assert [(p.name, p.default) for p in own[:-1]] == [
        (p.name, p.default) for p in their[: len(own) - 1]
    ]

    p, tensor = np.ones((3, 4), np.float32), torch.ones(3, 4)
    ours, theirs = optim.get(name, [p], device="cpu"), TABLE[name][0]([tensor], **TABLE[name][1])
    tensor.grad = torch.tensor(normal((3, 4)))
    theirs.step()
    p[...] = tensor
    ours.load_state_dict(theirs.state_dict())
    saved = ours.state_dict()
    saved["state"][0] = {
        key: torch.as_tensor(value * 1.0) for key, value in saved["state"][0].items()
    }
    theirs.load_state_dict(saved)
    theirs.step()
    ours.step(gradients=[tensor.grad])
    assert_close(p, tensor, 1e-4)


def test_muon_is_near_torchs_own_precision(compute, monkeypatch):
    monkeypatch.undo()
    p, tensor = compute.zeros((16, 32)), torch.zeros(16, 32)
    tensor.grad = torch.tensor(normal((16, 32)))
    torch.optim.Muon([tensor]).step()
    optim.Muon([p]).step(gradients=[tensor.grad])
    assert np.linalg.norm(p.numpy() - tensor.numpy()) < 0.05 * tensor.norm()


def with_all_options(compute, place, name):
    (reference, settings), shapes = TABLE[name], shapes_for(name)[:3]
    options = EVERYTHING | dict(max_grad_norm=5.0, max_tensor_grad_norm=3.0)
    masks = [normal(shapes[0], 9) > (-9 if name == "Adafactor" else -1)] + [None] * (
        len(shapes) - 1
    )
    starts = [normal(shape, i) for i, shape in enumerate(shapes)]
    ours = [Parameter(place(s.copy()), mask) for s, mask in zip(starts, masks, strict=True)]
    starts[0] *= masks[0]  # Frozen weights count in no norm.
    recipe = Recipe(
        lambda w: reference(w, **settings),
        [torch.tensor(s).double() for s in starts],
        masks,
        options,
    )
    optimizer = optim.get(name, ours, device=compute, **settings, **options)
    for step in range(5):
        gradients = gradients_for(shapes, step)
        gradients[-1].flat[-1] *= np.inf if step in (0, 2) else 1
        recipe.step(gradients)
        gradients = [place(g) for g in gradients]
        optimizer.step(gradients=gradients)
        assert not joined(gradients).any()
    assert (optimizer.skipped_steps, optimizer.grad_norm) == (2, pytest.approx(recipe.norm, 1e-5))
    frozen = np.zeros(joined(starts).shape, np.float32)
    frozen[: starts[0].size] = (normal(shapes[0]) * ~masks[0]).ravel()
    assert_close(joined(ours), joined(recipe.weights) + frozen, 1e-4)
    with optimizer.averaged():
        assert_close(joined(ours), joined(recipe.averages) + frozen, 1e-4)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("name", slow_except(SPECIAL, "LAMB"))
def test_all_options_together(compute, name, resident):
    with_all_options(compute, compute.array if resident else np.asfortranarray, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LAMB", "Adafactor"])
def test_all_options_in_the_compiled_loops(name):
    with_all_options(vkc.Compute("cpu"), np.copy, name)


@pytest.mark.any_driver
def test_on_a_card(narrowed, description):
    compute = narrowed(**SHAPES["tiny and discrete"](description))
    with_all_options(compute, compute.array, "LAMB")


@pytest.mark.parametrize("name", slow_except(SPECIAL, "LAMB"))
def test_a_resume_in_low_precision_is_exact(compute, tmp_path, name):
    def run(optimizer, steps):
        for step in steps:
            optimizer.step(gradients=[normal((64, 64), step)])
        return snapshot(optimizer)

    p = compute.array(normal((64, 64)), ml_dtypes.bfloat16)
    whole = optim.get(name, [p], **TABLE[name][1], state_dtype="int8")
    run(whole, range(2))
    whole.save(tmp_path / "state")
    config = json.loads(json.dumps(whole.get_config()))
    resumed = optim.from_config(config, [compute.array(p.numpy())])
    resumed.load(tmp_path / "state")
    assert run(resumed, range(2, 4)) == run(whole, range(2, 4))
    most = {"LAMB": 2.1, "Adafactor": 0.13, "Muon": 1.1, "ScheduleFreeAdamW": 5.1}
    assert whole.state_nbytes <= most[name] * p.size


@pytest.mark.parametrize("name", SPECIAL)
def test_a_step_is_one_submit_with_no_read_and_can_be_captured(gpu, spy, name):
    def train(wrap):
        nn.manual_seed(0)
        model = nn.Linear(12, 8, bias=False).to(gpu)
        optimizer = optim.get(name, model.parameters(), lr=lambda t: 0.1 / (1 + t), max_grad_norm=1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).backward(x[:, :8])
            optimizer.step()

        x = gpu.array(normal((4, 12)))
        for _ in range(3):
            step(x)
        made = spy("vkCreateDescriptorPool", "vkAllocateCommandBuffers")
        work = counted(gpu, optimizer.step if wrap is same else lambda: step(x))
        assert (work.submits, work.bytes_downloaded, made) == (1, 0, [])
        return model.state_dict()

    def same(function):
        return function

    assert_close(train(gpu.capture)["weight"], train(same)["weight"], 1e-6)


def test_schedule_free_modes(compute, tmp_path):
    p, tensor = (
        Parameter(compute.array(normal(9)), np.arange(9) > 0),
        torch.tensor(normal(9)).double(),
    )
    ours, theirs = optim.ScheduleFreeAdamW([p], lr=0.1), schedule_free([tensor], lr=0.1)
    for step in range(6):
        ours.step(gradients=[normal(9, step)])
        tensor.grad = torch.tensor(normal(9, step)).double()
        theirs.step()
        for mode in ("eval", "eval", "train") if step % 2 else ():
            getattr(ours, mode)(), getattr(theirs, mode)()
            assert_close(p.data[1:], tensor[1:])
            assert float(p.data[0]) == normal(9)[0]
    ours.eval().save(tmp_path / "state")
    resumed = optim.ScheduleFreeAdamW([p])
    resumed.load(tmp_path / "state")
    with pytest.raises(vkc.Error, match="eval mode"):
        resumed.step(gradients=[normal(9)])
    resumed.train()
    assert_close(p.data[1:], tensor[1:])


def test_adafactor_leaves_frozen_entries_out_of_its_means(compute):
    parts, shapes = [np.s_[:3, :5], np.s_[:2]], [(8, 12), (5,)]
    masks = [np.zeros(shape) for shape in shapes]
    for mask, part in zip(masks, parts, strict=True):
        mask[part] = 1
    ours = [Parameter(compute.array(normal(mask.shape)), mask) for mask in masks]
    theirs = [torch.tensor(normal(s)[part]) for s, part in zip(shapes, parts, strict=True)]
    optimizer, reference = optim.Adafactor(ours, lr=0.5), torch.optim.Adafactor(theirs, lr=0.5)
    for step in range(3):
        gradients = gradients_for(shapes, step)
        for tensor, g, part in zip(theirs, gradients, parts, strict=True):
            tensor.grad = torch.tensor(g[part])
        optimizer.step(gradients=gradients)
        reference.step()
    assert_close(joined(p.data[part] for p, part in zip(ours, parts, strict=True)), joined(theirs))


def test_float64_and_empty_tensors():
    params, tensor = (
        [normal((3, 4)).astype(float), np.zeros((0, 2))],
        torch.tensor(normal((3, 4))).double(),
    )
    tensor.grad = torch.ones(3, 4).double()
    LambFormula([tensor]).step()
    optim.LAMB(params, max_grad_norm=100).step(gradients=[np.ones(p.shape) for p in params])
    assert_close(params[0], tensor)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Muon", {}, "'bias' has shape .3,.; give it to AdamW"),
        ("Muon", dict(adjust_lr_fn="rms"), "adjust_lr_fn"),
        ("Muon", dict(ns_coefficients=(1, 2)), "ns_coefficients"),
        ("Adafactor", dict(eps=1e-8), "eps must be a tuple of 2"),
        ("Adafactor", dict(d=0.5), "d must"),
        ("ScheduleFreeAdamW", dict(betas=(0, 0.9)), "betas"),
    ],
)
def test_wrong_settings(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.get(name, {"bias": np.zeros(3, np.float32)}, device="cpu", **settings)
