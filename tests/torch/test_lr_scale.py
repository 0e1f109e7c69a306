"""A group's `lr_scale` is our option, and also a key that timm's loops apply themselves."""

import copy

import pytest
import torch

import vkcompute.torch as ours


def optimizer_of(cls, **options):
    w = torch.zeros(1, requires_grad=True)
    w.grad = torch.ones(1)
    return cls([{"params": [w], "lr_scale": 0.1}], lr=1, weight_decay=0, **options)


def step_size(optimizer, as_in_timm=False):
    (group,) = optimizer.param_groups
    if as_in_timm:
        group["lr"] = 1 * group["lr_scale"]
    (w,) = group["params"]
    before, w.grad = w.item(), torch.ones(1)
    optimizer.step()
    return pytest.approx(before - w.item(), rel=1e-4)


def test_a_rate_that_nobody_has_edited_is_scaled():
    assert step_size(optimizer_of(ours.AdamW, device="cpu")) == 0.1


def test_an_edited_one_is_refused_until_the_caller_says_who_scales_it():
    optimizer = optimizer_of(ours.AdamW, device="cpu")
    with pytest.raises(ValueError, match=r"apply_lr_scale=False.*timm.*apply_lr_scale=True"):
        step_size(optimizer, as_in_timm=True)
    assert optimizer.steps_taken == 0
    for applies, expected in [(False, 0.1), (True, 0.01)]:
        optimizer = optimizer_of(ours.AdamW, device="cpu", apply_lr_scale=applies)
        assert step_size(optimizer, as_in_timm=True) == expected
        assert step_size(copy.deepcopy(optimizer), as_in_timm=True) == expected


def test_every_way_to_an_unclear_rate_is_refused():
    def with_a_tensor(optimizer, group):
        optimizer.add_param_group(group | dict(lr=torch.tensor(1.0)))
        optimizer.param_groups[-1]["lr"].fill_(0.1)
        optimizer.step()

    def appended(optimizer, group):
        optimizer.param_groups.append(group | dict(lr=0.1))
        optimizer.step()

    def copied(optimizer, group):
        optimizer.param_groups[0]["lr"] = 0.1
        copy.deepcopy(optimizer)

    for action in (with_a_tensor, appended, copied):
        group = {"params": [torch.zeros(1, requires_grad=True)], "lr_scale": 0.1}
        with pytest.raises(ValueError, match="apply_lr_scale"):
            action(optimizer_of(ours.AdamW, device="cpu"), group)


@pytest.mark.parametrize("loader_applies", [None, True, False])
@pytest.mark.parametrize("saver", ["torch", "scaling", "not scaling"])
def test_saved_state_goes_on_with_the_same_step(saver, loader_applies):
    options = dict(device="cpu", apply_lr_scale=saver == "scaling")
    first = (
        optimizer_of(torch.optim.AdamW) if saver == "torch" else optimizer_of(ours.AdamW, **options)
    )
    assert step_size(first, as_in_timm=saver != "scaling") == 0.1
    second = optimizer_of(ours.AdamW, device="cpu", apply_lr_scale=loader_applies)
    second.load_state_dict(first.state_dict())
    assert step_size(second) == 0.1
