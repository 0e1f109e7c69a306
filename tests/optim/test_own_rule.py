"""A user's rule is a full optimizer. Here it is Adam, so that torch is the reference."""

import json

import numpy as np
import pytest
import torch
from helpers import EVERYTHING, assert_close, f32, normal, snapshot
from recipe import Recipe

import vkcompute as vkc
from vkcompute import Parameter, optim


def adam(s, w, g, m, v):
    m = s.beta1 * m + (1 - s.beta1) * g
    g *= g  # The caller's gradient must not change.
    v = s.beta2 * v + (1 - s.beta2) * g
    return w - s.step_size * m / (np.sqrt(v / s.correction) + s.eps), m, v


OwnAdam = optim.define(
    "OwnAdam",
    """
    m = mix(g, m, s.beta1);
    v = mix(g * g, v, s.beta2);
    w -= s.step_size * m / (sqrt(v / s.correction) + s.eps);
    """,
    settings=dict(lr=1e-3, betas=(0.9, 0.99), eps=1e-8),
    states=dict(m="signed", v="positive"),
    python=adam,
    derive=lambda s: dict(step_size=s.lr / (1 - s.beta1**s.step), correction=1 - s.beta2**s.step),
)


@pytest.mark.with_numba(slow=True)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_it_takes_every_option(compute, options):
    settings, mask = dict(lr=0.1, betas=(0.8, 0.9), weight_decay=0.1), normal(300, 9) > 0
    mask = mask if options else None
    p = Parameter(compute.array(normal(300)), mask)
    recipe = Recipe(
        lambda w: torch.optim.Adam(w, **settings),
        [torch.tensor(normal(300)).double()],
        [mask],
        options,
    )
    optimizer = OwnAdam([p], **settings, **options)
    for step in range(5):
        gradient = normal(300, step)
        recipe.step([gradient])
        optimizer.step(gradients=[gradient])
        assert gradient.tolist() == (normal(300, step) * (not options)).tolist()
    assert_close(p, recipe.weights[0], 1e-4)


def test_it_is_captured_quantized_saved_and_found_by_name(compute, tmp_path):
    def run(optimizer, wrap, steps):
        step = wrap(lambda g: optimizer.step(gradients=[g]))
        for seed in steps:
            step(normal(5000, seed))
        return snapshot(optimizer)

    p = compute.zeros(5000)
    whole = OwnAdam([p], optim.schedules.linear(0.1, 0, 9), state_dtype="int8")
    run(whole, compute.capture, range(2))
    whole.save(tmp_path / "state")
    resumed = optim.from_config(
        json.loads(json.dumps(whole.get_config())), [compute.array(p.numpy())]
    )
    resumed.load(tmp_path / "state")
    assert run(resumed, lambda f: f, range(2, 4)) == run(whole, compute.capture, range(2, 4))
    assert whole.state_nbytes < 2.1 * 5000
    with pytest.raises(vkc.CheckpointError, match="OwnAdam's"):
        optim.Adam([p]).load(tmp_path / "state")


@pytest.mark.with_numba
def test_a_rule_without_state_that_numba_cannot_compile(compute):
    def descend(s, w, g):
        return w - s.lr * np.vectorize(float)(g) * (2 if s.twice else 1)

    glsl = "w -= s.lr * g * (1 + s.twice);"
    cls = optim.define("Descent", glsl, settings=dict(lr=1, twice=False), python=descend)
    groups = [{"params": [compute.zeros(2)], "twice": twice} for twice in (False, True)]
    cls(groups, lr=0.5).step(gradients=[f32([1, 2])] * 2)
    assert [g["params"][0].numpy().tolist() for g in groups] == [[-0.5, -1], [-1, -2]]


@pytest.mark.with_numba
def test_a_rule_may_keep_the_old_weights_and_do_its_own_decay(compute):
    def heavy_ball(s, w, g, last):
        return w - s.lr * (g + s.weight_decay * w) + 0.5 * (w - last), w

    glsl = "vec4 old = w; w += 0.5 * (w - last) - s.lr * (g + s.weight_decay * w); last = old;"
    settings, states = dict(lr=1, weight_decay=0.25), dict(last="exact")
    p = compute.array(f32([8]))
    optimizer = optim.define("Ball", glsl, settings=settings, states=states, python=heavy_ball)([p])
    for _ in range(2):
        optimizer.step(gradients=[[1]])
    assert (float(p), float(optimizer.state[p]["last"])) == (6.25, 9)


def test_a_rule_without_a_twin_needs_vulkan_and_a_wrong_one_shows_its_line(gpu):
    cls, p = optim.define("Typo", "w -= s.rate * g;", settings=dict(lr=1)), gpu.zeros(2)
    with pytest.raises(vkc.Error, match="no Python rule"):
        cls([p]).to("cpu")
    with pytest.raises(vkc.ShaderError, match=r"(?s)\nTypo:1: .*w -= s\.rate"):
        cls([p]).step(gradients=[np.ones(2)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(name="Adam_W"), "built-in"),
        (dict(settings={}), "'lr'"),
        (dict(settings=dict(lr=1, seed=0)), "'seed' cannot"),
        (dict(settings=dict(lr=1, beta="x")), "beta must be a number"),
        (dict(states=dict(g="signed")), "'g' cannot"),
        (dict(states=dict(m="float")), "each one of"),
        (dict(states=dict(m="signed"), python=lambda s, w, g, m: w), "must return"),
    ],
)
def test_wrong_definitions(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.define(**dict(name="Wrong", glsl="", settings=dict(lr=1)) | changes)
