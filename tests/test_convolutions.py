"""Convolutions, pooling, BatchNorm and GroupNorm, against torch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import counted, normal
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def layers(compute, name, *args, **kwargs):
    """Ours and torch's, with the same random state."""
    ours, theirs = (getattr(m, name)(*args, **kwargs) for m in (nn, torch.nn))
    state = theirs.double().state_dict()
    assert [*ours.state_dict()] == [*state]
    for seed, (key, tensor) in enumerate(state.items()):
        if tensor.is_floating_point():
            values = normal(tensor.shape, seed + 1).astype(np.float16)  # exact in 16 bits
            tensor.copy_(torch.tensor(abs(values) + 1 if key == "running_var" else values))
    ours.to(compute).load_state_dict(state)
    return ours, theirs


def layers_agree(compute, ours, theirs, x, around=lambda layer: layer):
    agrees(compute, around(ours), around(theirs), x)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(mine.grad, other.grad)
    for key, values in ours.state_dict().items():
        assert_near(values, theirs.state_dict()[key])


def same_as_torch(compute, shape, name, *args, **kwargs):
    layers_agree(compute, *layers(compute, name, *args, **kwargs), normal(shape))


def pairs(least, most, axes=2):
    return st.tuples(*[st.integers(least, most)] * axes)


@st.composite
def convolutions(draw):
    """The input's shape, the layer's name, and its arguments."""
    axes, groups = draw(st.sampled_from([2, 1])), draw(st.integers(1, 3))
    inputs, outputs = (groups * n for n in draw(pairs(1, 3)))
    kernel, stride, dilation = (draw(pairs(1, most, axes)) for most in (4, 3, 3))
    padding = draw(pairs(0, 3, axes) | st.sampled_from(["valid", "same"]))
    stride = 1 if padding == "same" else stride
    margins = (0,) * axes if isinstance(padding, str) else padding
    spans = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(kernel, dilation, margins, strict=True)]
    size = [max(1, span + draw(st.integers(0, 7))) for span in spans]
    batch = draw(st.lists(st.integers(1, 3), max_size=1))
    arguments = inputs, outputs, kernel, stride, padding, dilation, groups, draw(st.booleans())
    return (*batch, inputs, *size), f"Conv{axes}d", *arguments


@st.composite
def poolings(draw):
    kernel, is_max = draw(pairs(1, 4)), draw(st.booleans())
    options = dict(stride=draw(st.none() | pairs(1, 3)), ceil_mode=draw(st.booleans()))
    options["padding"] = tuple(draw(st.integers(0, k // 2)) for k in kernel)
    if is_max:
        options["dilation"] = draw(pairs(1, 2))
    else:
        options["count_include_pad"] = draw(st.booleans())
        options["divisor_override"] = draw(st.sampled_from([None, None, 3, -2]))
    size = [k * (1 + is_max) + draw(st.integers(0, 6)) for k in kernel]
    leading = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    return (*leading, *size), "MaxPool2d" if is_max else "AvgPool2d", kernel, options


@given(convolutions())
def test_convolutions_with_any_arguments(anywhere, case):
    same_as_torch(anywhere, *case)


@given(poolings())
def test_pooling_with_any_arguments(anywhere, case):
    same_as_torch(anywhere, *case[:3], **case[3])


@given(pairs(1, 13), st.integers(1, 9) | st.tuples(*[st.none() | st.integers(1, 9)] * 2))
def test_adaptive_pooling_between_any_sizes(anywhere, size, wanted):
    same_as_torch(anywhere, (2, 3, *size), "AdaptiveAvgPool2d", wanted)


@given(st.lists(st.integers(1, 9), max_size=2), st.tuples(*[st.booleans()] * 3))
def test_batch_norm_of_any_shape(anywhere, size, switches):
    affine, tracks, training = switches
    name = "BatchNorm2d" if len(size) == 2 else "BatchNorm1d"
    both = layers(anywhere, name, 5, 0.01, 0.3, affine, tracks)
    layers_agree(anywhere, *(layer.train(training) for layer in both), 3 + normal((3, 5, *size)))


@given(st.lists(st.integers(1, 9), max_size=3), pairs(1, 3), st.booleans())
def test_group_norm_of_any_shape(anywhere, size, counts, affine):
    groups, channels = counts[0], counts[0] * counts[1]
    same_as_torch(anywhere, (2, channels, *size), "GroupNorm", groups, channels, 0.1, affine)
