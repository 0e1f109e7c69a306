"""Convolutions, pooling, BatchNorm and GroupNorm, against torch in float64.

Compiling pipelines takes most of the time. So what has no Vulkan code of its own, such as the
norms, gets most of its cases on the CPU.
"""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import counted, normal
from hypothesis import given, settings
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
def convolutions(draw, channels):
    """The input's shape, the layer's name, and its arguments."""
    axes, groups = draw(st.sampled_from([2, 1])), draw(st.integers(1, 3))
    inputs, outputs = (groups * n for n in draw(st.tuples(channels, channels)))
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


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    return vkc.Compute("cpu")


@given(convolutions(channels=st.integers(1, 3)))
def test_convolutions_with_any_arguments(cpu, case):
    same_as_torch(cpu, *case)


@pytest.mark.vulkan_only
@settings(max_examples=12)
@given(convolutions(channels=st.just(4)))
def test_unfolding_for_any_arguments(compute, case):
    same_as_torch(compute, *case)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((2, 4, 6, 8), (4, 4, 3, 1, 1)),  # Windows overlap, and rows share their padding.
        ((2, 3, 6, 16), (3, 4, 3, 2, 1)),  # Nothing is aligned.
        ((2, 4, 26, 24), (4, 4, 1)),  # There is nothing to unfold.
        ((1, 2, 40, 30), (2, 2, 3, 1, 1, 1, 2)),  # Depthwise sums have several parts.
    ],
)
def test_each_form_of_convolution(compute, shape, arguments):
    same_as_torch(compute, shape, "Conv2d", *arguments)


@settings(max_examples=4)
@given(poolings())
def test_pooling_with_any_arguments(compute, case):
    same_as_torch(compute, *case[:3], **case[3])


@given(poolings())
def test_pooling_with_more_arguments(cpu, case):
    same_as_torch(cpu, *case[:3], **case[3])


def test_windows_that_are_pooled_in_two_passes(cpu):
    same_as_torch(cpu, (2, 40, 21), "MaxPool2d", (20, 15), 3, 2, ceil_mode=True)
    same_as_torch(cpu, (2, 40, 21), "AvgPool2d", (20, 15), 3, 2, True, False)
    same_as_torch(cpu, (2, 40, 21), "AvgPool2d", (20, 15), divisor_override=7)


@given(pairs(1, 13), st.integers(1, 9) | st.tuples(*[st.none() | st.integers(1, 9)] * 2))
def test_adaptive_pooling_between_any_sizes(cpu, size, wanted):
    same_as_torch(cpu, (2, 3, *size), "AdaptiveAvgPool2d", wanted)


def test_adaptive_pooling_to_fewer_rows_and_more_columns(compute):
    same_as_torch(compute, (2, 3, 13, 5), "AdaptiveAvgPool2d", (4, 7))


@given(st.lists(st.integers(1, 9), max_size=2), st.tuples(*[st.booleans()] * 4))
def test_batch_norm_of_any_shape(cpu, size, switches):
    affine, tracks, training, averages = switches
    name = "BatchNorm2d" if len(size) == 2 else "BatchNorm1d"
    both = layers(cpu, name, 5, 0.01, None if averages else 0.3, affine, tracks)
    for seed in range(2):
        x = 3 + normal((3, 5, *size), seed)
        layers_agree(cpu, *(layer.train(training) for layer in both), x)


@pytest.mark.with_card
@pytest.mark.parametrize(
    ("shape", "training", "momentum"),
    [
        ((37, 5), True, 0.3),
        ((3, 5, 7), False, 0.3),
        ((9, 5, 300), True, None),
        ((2, 5, 8), True, 1),
    ],
)
def test_batch_norm_on_the_device(compute, shape, training, momentum):
    both = layers(compute, "BatchNorm1d", 5, 0.01, momentum, affine=len(shape) > 2)
    for seed in range(2):
        layers_agree(compute, *(layer.train(training) for layer in both), 3 + normal(shape, seed))


def test_batch_norm_takes_three_dispatches_forward_and_two_back(gpu):
    layer, x = nn.BatchNorm2d(8).to(gpu), gpu.array(normal((4, 8, 6, 6)), requires_grad=True)
    forward = counted(gpu, lambda: layer(x))
    both = counted(gpu, lambda: layer(x).backward(x.detach()))
    assert (forward.dispatches, both.dispatches) == (3, 5)


def test_batch_norm_keeps_its_digits_far_from_zero(compute):
    x = 1000 + normal((4, 3, 20, 30))
    x[0, 0, 0, 0] = 0
    agrees(compute, *layers(compute, "BatchNorm2d", 3), x, tolerance=4e-4)


@given(st.lists(st.integers(1, 9), max_size=3), pairs(1, 3), st.booleans())
def test_group_norm_of_any_shape(cpu, size, counts, affine):
    groups, channels = counts[0], counts[0] * counts[1]
    same_as_torch(cpu, (2, channels, *size), "GroupNorm", groups, channels, 0.1, affine)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(cpu, mode):
    same_as_torch(cpu, (2, 2, 5, 4), "Conv2d", 2, 3, 3, 1, (2, 1), padding_mode=mode)
    same_as_torch(cpu, (2, 6), "Conv1d", 2, 3, 4, 1, "same", padding_mode=mode)


PLAIN, STRIDED, DEPTHWISE, MAX, AVERAGE, _, BATCH_NORM, _ = LAYERS = [
    ("Conv2d", 4, 4, 3, 1, 1),
    ("Conv2d", 4, 4, 3, 2, 1),
    ("Conv2d", 4, 4, 3, 1, 1, 1, 4),
    ("MaxPool2d", 3, 2, 1),
    ("AvgPool2d", 2),
    ("AdaptiveAvgPool2d", 2),
    ("BatchNorm2d", 4),
    ("GroupNorm", 2, 4),
]


def each_layer(*on_vulkan):
    cases = [("cpu", layer) for layer in LAYERS] + [("vulkan", layer) for layer in on_vulkan]
    return pytest.mark.parametrize(("compute", "layer"), cases, indirect=["compute"], ids=str)


def twice(layer):
    """The second gradient is added to the first by the kernel that makes it."""
    return lambda x: layer(x) * layer(x)


@each_layer(PLAIN, STRIDED, DEPTHWISE, BATCH_NORM)
def test_a_strided_input_that_is_used_twice(compute, layer):
    def around(module):
        return lambda x: twice(module)(x.swapaxes(2, 3))

    layers_agree(compute, *layers(compute, *layer), normal((2, 4, 8, 6)), around)


@pytest.mark.no_shader
@each_layer(PLAIN, MAX)
def test_an_empty_batch(compute, layer):
    ours, theirs = layers(compute, *layer)
    x = compute.array(normal((0, 4, 6, 6)), requires_grad=True)
    (y := ours(x)).backward(normal(y.shape))
    assert (y.shape, x.grad.shape) == (theirs(torch.zeros(x.shape).double()).shape, x.shape)
    assert not any(p.grad.numpy().any() for p in ours.parameters())
    for key, values in ours.state_dict().items():
        assert_near(values, theirs.state_dict()[key])


@each_layer(PLAIN, STRIDED, DEPTHWISE, MAX, AVERAGE, BATCH_NORM)
def test_nan_spreads_as_far_as_in_torch(compute, layer):
    x = normal((2, 4, 6, 8))
    x[0, 1, 0, 7] = x[1, 2, 3, 3] = np.nan
    agrees(compute, *layers(compute, *layer), x)


@each_layer(DEPTHWISE, BATCH_NORM)
def test_16_bit_weights_and_inputs(compute, layer):
    ours, theirs = layers(compute, *layer)
    x = normal((2, 4, 6, 8)).astype(np.float16)
    layers_agree(compute, ours.astype("float16").eval(), theirs.eval(), x)


def test_autocast_rounds_a_convolutions_operands(compute):
    def rounded(x):
        return torch.as_tensor(x).detach().half().double()

    (ours, theirs), (x, g) = layers(compute, *PLAIN), normal((2, 2, 4, 6, 8))
    array, tensor, weight = compute.array(x, requires_grad=True), rounded(x), rounded(theirs.weight)
    with vkc.autocast("float16"):
        (y := ours(array)).backward(g)
    expected = F.conv2d(tensor.requires_grad_(), weight.requires_grad_(), theirs.bias, 1, 1)
    expected.backward(rounded(g))
    assert y.dtype == np.float16
    assert_near(y, expected, 5e-4)
    for pair in [(array.grad, tensor.grad), (ours.weight.grad, weight.grad)]:
        assert_near(*pair)


def test_the_first_of_equal_elements_gets_the_gradient(compute):
    x = np.float32(np.random.default_rng(0).choice([-np.inf, 0, 1], (2, 9, 8), p=[0.7, 0.2, 0.1]))
    layers_agree(compute, *layers(compute, *MAX), x)


@pytest.mark.slow
def test_a_card_with_small_bindings_works_in_pieces(narrowed, description):
    gpu = narrowed(**SHAPES["tiny and discrete"](description))
    for layer in (PLAIN, STRIDED, MAX, BATCH_NORM):
        same_as_torch(gpu, (2, 4, 24, 24), *layer)
    same_as_torch(gpu, (2, 2, 9001), "BatchNorm1d", 2)
    assert gpu.stats().dispatches


def test_the_cpu_works_in_pieces(cpu):
    same_as_torch(cpu, (1, 30, 70, 70), "Conv2d", 30, 2, 3, 1, 1)
    same_as_torch(cpu, (50, 5000), "Conv1d", 50, 2, 9, 2, 3)


def test_there_is_no_whole_unfolded_copy(gpu):
    layer, x = nn.Conv2d(4, 4, 15, bias=False).to(gpu), gpu.zeros((1, 4, 94, 94))
    x.requires_grad, g = True, gpu.zeros((1, 4, 80, 80))
    before = gpu.stats()
    gpu.reset_peak()
    layer(x).backward(g)
    whole = 4 * 15 * 15 * 80 * 80 * 4
    assert gpu.stats().peak_bytes - before.bytes_allocated < whole / 2
    assert gpu.stats().dispatches > before.dispatches


def network(m):
    first = m.Conv2d(4, 4, 3, padding=1, bias=False), m.BatchNorm2d(4), m.MaxPool2d(3, 2, 1)
    return m.Sequential(*first, m.Conv2d(4, 4, 3, 1, 1))


def test_a_captured_step_trains_as_torch_does_and_repeats_exactly(compute):
    def trained(model, optimizers, capture, place):
        optimizer = optimizers.SGD(model.parameters(), lr=0.01)

        @capture
        def step(x, g):
            model(x).backward(g)
            optimizer.step()
            optimizer.zero_grad()

        for seed in range(3):
            step(place(normal((2, 4, 12, 16), seed)), place(normal((2, 4, 6, 8), seed)))
        return model.state_dict()

    torch.manual_seed(0)
    theirs, models = network(torch.nn).double(), [network(nn).to(compute) for _ in range(2)]
    for model in models:
        model.load_state_dict(theirs.state_dict())
    first, second = (trained(model, optim, compute.capture, compute.array) for model in models)
    expected = trained(theirs, torch.optim, lambda f: f, lambda x: torch.tensor(x).double())
    for key, values in expected.items():
        assert_near(first[key], values)
        assert first[key].tobytes() == second[key].tobytes()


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
