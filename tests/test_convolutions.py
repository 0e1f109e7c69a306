"""Convolutions, pooling, BatchNorm and GroupNorm, against torch in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import normal
from hypothesis import given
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


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(maths, mode):
    same_as_torch(maths, (2, 2, 5, 4), "Conv2d", 2, 3, 3, 1, (2, 1), padding_mode=mode)
    same_as_torch(maths, (2, 6), "Conv1d", 2, 3, 4, 1, "same", padding_mode=mode)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((2, 3, 26, 24), (3, 5, 3, 1, 1)),  # a product for each image
        ((2, 3, 26, 24), (3, 5, 1)),  # with nothing to unfold
        ((2, 20, 6, 8), (20, 36, 3, 1, 1)),  # the large tiles
        ((2, 20, 7, 7), (20, 36, 3, 2, 1)),
        ((1, 2, 40, 30), (2, 2, 3, 1, 1, 1, 2)),  # depthwise, with several partial sums
    ],
)
def test_larger_convolutions(anywhere, shape, arguments):
    same_as_torch(anywhere, shape, "Conv2d", *arguments)


def test_windows_that_are_pooled_in_two_passes(maths):
    same_as_torch(maths, (2, 40, 21), "MaxPool2d", (20, 15), 3, 2, ceil_mode=True)
    same_as_torch(maths, (2, 40, 21), "AvgPool2d", (20, 15), 3, 2, True, False)
    same_as_torch(maths, (2, 40, 21), "AvgPool2d", (20, 15), divisor_override=7)


LAYERS = [
    ("Conv2d", 4, 6, 3, 2, 1, 1, 2),
    ("Conv2d", 4, 4, 3, 1, 1, 1, 4),
    ("Conv2d", 4, 5, 3, 1, 1),
    ("BatchNorm2d", 4),
    ("GroupNorm", 2, 4),
    ("MaxPool2d", 3, 2, 1),
    ("AvgPool2d", 2),
    ("AdaptiveAvgPool2d", 3),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)


@each_layer
def test_strided_inputs_that_are_used_twice(maths, layer):
    def around(module):
        return lambda x: module(own := x[1:, 1:, ::2].swapaxes(2, 3)) * module(own)

    layers_agree(maths, *layers(maths, *layer), normal((3, 5, 10, 7)), around)


@each_layer
def test_an_empty_batch(backend, layer):
    ours, theirs = layers(backend, *layer)
    x = backend.array(normal((0, 4, 6, 6)), requires_grad=True)
    (y := ours(x)).sum().backward()
    assert (y.shape, x.grad.shape) == (theirs(torch.zeros(x.shape).double()).shape, x.shape)
    assert not any(p.grad.numpy().any() for p in ours.parameters())
    for key, values in ours.state_dict().items():
        assert_near(values, theirs.state_dict()[key])


@each_layer
def test_nan_spreads_as_far_as_in_torch(maths, layer):
    x = normal((2, 4, 6, 8))
    x[0, 1, 0, 7] = x[1, 2, 3, 3] = np.nan
    ours, theirs = layers(maths, *layer)
    agrees(maths, ours, theirs, x)


@each_layer
def test_16_bit_weights_and_inputs(maths, layer):
    (ours, theirs), x = layers(maths, *layer), normal((2, 4, 5, 7)).astype(np.float16)
    agrees(maths, ours.astype("float16"), theirs, x)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(mine.grad, other.grad)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_rounds_a_convolutions_operands(maths, dtype):
    def rounded(x):
        return torch.as_tensor(x).detach().to(getattr(torch, dtype)).double()

    (ours, theirs), x, g = layers(maths, *LAYERS[2]), normal((2, 4, 5, 7)), normal((2, 5, 5, 7), 1)
    array, tensor, weight = maths.array(x, requires_grad=True), rounded(x), rounded(theirs.weight)
    with vkc.autocast(dtype):
        (y := ours(array)).backward(g)
    expected = F.conv2d(tensor.requires_grad_(), weight.requires_grad_(), theirs.bias, 1, 1)
    expected.backward(rounded(g))
    for pair in [(y, expected), (array.grad, tensor.grad), (ours.weight.grad, weight.grad)]:
        assert_near(*pair)


def test_the_first_of_equal_elements_gets_the_gradient(anywhere):
    x = np.float32(np.random.default_rng(0).choice([-np.inf, 0, 1], (2, 9, 8), p=[0.7, 0.2, 0.1]))
    layers_agree(anywhere, *layers(anywhere, "MaxPool2d", 3, 2, 1), x)


def test_batch_norm_keeps_its_digits_far_from_zero(anywhere):
    x = 1000 + normal((4, 3, 20, 30))
    agrees(anywhere, *layers(anywhere, "BatchNorm2d", 3), x, tolerance=2e-4)


@pytest.mark.parametrize("name", ["tiny ranges", "4 workgroups", "least limits"])
def test_within_a_devices_limits(narrowed, description, name):
    gpu = narrowed(**SHAPES[name](description))
    for layer in LAYERS:
        same_as_torch(gpu, (3, 4, 14, 13), *layer)
    same_as_torch(gpu, (4, 200), "Conv1d", 4, 3, 5, 1, 7)
    assert gpu.stats().dispatches


def test_there_is_no_whole_unfolded_copy(gpu):
    layer, x = nn.Conv2d(4, 1, 9).to(gpu), gpu.zeros((1, 4, 208, 208))
    before, x.requires_grad = gpu.stats().bytes_allocated, True
    gpu.reset_peak()
    layer(x).sum().backward()
    assert gpu.stats().peak_bytes - before < 0.8 * 4 * (4 * 81 * 200 * 200)


def network(m):
    return m.Sequential(
        *(m.Conv2d(2, 4, 3, padding=1, bias=False, padding_mode="reflect"), m.BatchNorm2d(4)),
        *(m.ReLU(), m.MaxPool2d(2), m.Conv2d(4, 4, 3, groups=4), m.GroupNorm(2, 4)),
        *(m.AdaptiveAvgPool2d(1), m.Flatten(), m.BatchNorm1d(4, momentum=None)),
    )


def test_a_captured_step_trains_as_torch_does_and_repeats_exactly(maths):
    def trained(model, m, cross_entropy, capture):
        optimizer = m.SGD(model.parameters(), lr=0.05, momentum=0.5)

        @capture
        def step(x, labels):
            cross_entropy(model(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        for seed in range(3):
            step(normal((5, 2, 10, 8), seed), np.arange(5) % 4)
        return model.state_dict()

    def on_tensors(step):
        return lambda x, labels: step(torch.tensor(x).double(), torch.tensor(labels).long())

    torch.manual_seed(0)
    theirs, models = network(torch.nn).double(), [network(nn).to(maths) for _ in range(2)]
    for model in models:
        model.load_state_dict(theirs.state_dict())
    first, second = (trained(model, optim, nn.cross_entropy, maths.capture) for model in models)
    for key, expected in trained(theirs, torch.optim, F.cross_entropy, on_tensors).items():
        assert_near(first[key], expected, 2e-4)
        assert first[key].tobytes() == second[key].tobytes()
    x = normal((1, 2, 10, 8))
    agrees(maths, models[0].eval(), theirs.eval(), x, tolerance=1e-3)


@pytest.mark.parametrize(
    ("message", "name", "arguments", "shape"),
    [
        ("multiples of groups", "Conv2d", (4, 6, 3, 1, 0, 1, 4), None),
        ("kernel_size", "Conv2d", (4, 6, (3, 3, 3)), None),
        ("stride", "Conv1d", (4, 6, 3, 0), None),
        ("padding", "Conv2d", (4, 6, 3, 1, -1), None),
        ("stride of 1", "Conv2d", (4, 6, 3, 2, "same"), None),
        ("padding_mode", "Conv2d", (4, 6, 3, 1, 1, 1, 1, True, "mirror"), None),
        ("too short", "Conv1d", (1, 1, 3, 1, 2, 1, 1, True, "reflect"), (1, 2)),
        (r"4, height, width\), not \(2, 3, 8, 8", "Conv2d", (4, 6, 3), (2, 3, 8, 8)),
        ("spans 5 does not fit an axis of 4", "Conv2d", (4, 6, 5), (4, 4, 8)),
        ("16384 elements", "Conv2d", (1, 1, 129), (1, 130, 130)),
        ("more than one value", "BatchNorm1d", (3,), (1, 3)),
        ("4 axes", "BatchNorm2d", (3,), (2, 3, 4)),
        (r"shape \(2, 4\)", "BatchNorm1d", (3,), (2, 4)),
        ("momentum", "BatchNorm1d", (3, 1e-5, 2), None),
        ("into 2 groups", "GroupNorm", (2, 3), None),
        ("half of kernel_size", "MaxPool2d", (3, 1, 2), None),
        ("return_indices", "MaxPool2d", (3, 1, 1, 1, True), None),
        ("divisor_override", "AvgPool2d", (2, 2, 0, False, True, 0), None),
        ("channels, height, width", "AvgPool2d", (2,), (8, 8)),
        ("output_size", "AdaptiveAvgPool2d", ((1, 2, 3),), None),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(message, name, arguments, shape):
    make = partial(getattr(nn, name), *arguments)
    layer = shape and make()
    before = layer.state_dict() if shape else {}
    with pytest.raises(ValueError, match=message):
        layer(normal(shape)) if shape else make()
    assert all(np.array_equal(layer.state_dict()[key], old) for key, old in before.items())
