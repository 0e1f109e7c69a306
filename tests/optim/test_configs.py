"""Configs as people type them."""

import numpy as np
import pytest
import yaml
from helpers import f32

from vkcompute import optim

GROUPS = "{optimizer: sgd, settings: {lr: 1}, groups: [%s]}"
DECAY = "settings: {weight_decay: 0.5}"


def stepped(text, grouped=False, names=("weight", "bias")):
    """Each weight after a step of the configured optimizer from 1, with no gradient but decay."""
    weights = {name: np.ones(1) for name in names}
    params = [{"params": {name: w}} for name, w in weights.items()] if grouped else weights
    optimizer = optim.from_config(yaml.safe_load(text), params, device="cpu")
    optimizer.step(gradients=dict.fromkeys(names, f32([0])))
    return [float(w[0]) for w in weights.values()]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "groups",
    [
        f"{{names: [bias], size: 1}}, {{names: [weight], size: 1, {DECAY}}}",
        f"{{names: [bias]}}, {{names: [weight], {DECAY}}}",
        f"{{names: bias, size: , settings: , extras: }}, {{names: weight, {DECAY}}}",
        f"{{names: [bias]}}, {{{DECAY}}}",
        f"null, {{names: [weight], {DECAY}}}",
        f"{{size: 1.0, {DECAY}}}, {{size: '1', names: }}",
        "{size: 1, settings: {weight_decay: 5e-1}}, {}",
    ],
)
def test_each_spelling_of_two_groups_decays_the_weight_alone(groups, grouped):
    assert stepped(GROUPS % groups, grouped) == [0.5, 1]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (
            f"{{names: [bias], size: 1}}, {{names: [Weight], size: 1, {DECAY}}}",
            r"groups\[1\].names has 'Weight'.*did you mean 'weight'",
        ),
        ("{names: [bias]}, {names: [bias]}", r"groups\[1\].names repeats 'bias'"),
        ("{size: 1.5}, {}", r"groups\[0\].size must be a whole number"),
        ("{}, {size: one}", r"groups\[1\].size must be a number"),
        ("{}, {lr: 1}", r"groups\[1\] has \['lr'\]; put them under 'settings'"),
        ("{}, bias", r"groups\[1\] must map"),
        ("{size: 1}, {settings: [lr]}", r"groups\[1\].settings must map"),
        ("{size: 1}, {settings: {lr: {schedule: cosine, start: 1}}}", r"settings.lr:.*'steps'"),
        ("{size: 1}, {settings: {lr: '0,5'}}", "lr must be a number, not the string '0,5'"),
        ("{size: 1}, {settings: {lr: }}", "lr must be a number, not None"),
    ],
)
def test_a_wrong_group_is_refused_by_its_key(groups, message, grouped):
    with pytest.raises((TypeError, ValueError), match=message):
        stepped(GROUPS % groups, grouped)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{}, {}", r"groups\[0\] and groups\[1\] need 'size' or 'names'"),
        ("{names: [a]}, {names: [b]}", r"none names \['c'\]"),
        ("{names: [a], size: 2}, {size: 1}", r"groups\[0\] has the size 2, and 1 names"),
        (f"{{names: [a, b], {DECAY}}}", r"no group of the config has \['c'\]"),
    ],
)
def test_groups_that_leave_a_parameters_place_open_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        stepped(GROUPS % groups, names="abc")


def test_a_config_of_one_plain_group_serves_any_model():
    config = optim.SGD({"a": f32([1])}, lr=1, weight_decay=0.5, device="cpu").get_config()
    assert stepped(yaml.safe_dump(config)) == [0.5, 0.5]


def test_what_a_config_cannot_use_is_reported(caplog):
    config = yaml.safe_load(GROUPS % "{names: [a]}, {names: [b], settings: {decay: 1}}")
    optim.from_config(config, [f32([1]), f32([1])], device="cpu")
    assert "order decides" in caplog.text and "groups[1].settings has ['decay']" in caplog.text


def test_empty_sections_give_the_defaults():
    config = yaml.safe_load("optimizer: AdamW\nsettings:\ngroups:\n")
    settings = optim.from_config(config, [np.ones(1)]).settings()
    assert (settings["lr"], settings["weight_decay"]) == (1e-3, 1e-2)


def test_numbers_that_yaml_leaves_as_strings_count_wherever_they_stand():
    config = yaml.safe_load("""
        optimizer: adam
        settings:
          lr: {schedule: warmup, steps: 1e2, start: 1e-5, then: {schedule: constant, value: 1e-3}}
          betas: (0.8, 9e-1)
          eps: [1e-6, 1e-7]
          amsgrad: "true"
          max_grad_norm: None
          seed: "7"
    """)
    expected = dict(lr=1e-5, betas=(0.8, 0.9), eps=1e-6, amsgrad=True, max_grad_norm=None, seed=7)
    assert optim.from_config(config, [np.ones(1)]).settings().items() >= expected.items()
