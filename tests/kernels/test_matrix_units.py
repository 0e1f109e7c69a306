"""Every candidate for 16 bits against torch in float64, on real matrix units and emulated ones."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from autodiff import assert_near, attention_in_torch
from cards import CARDS, described, shipped_or_emulated
from helpers import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import with_matrix_units

import vkcompute as vkc
from vkcompute import nn, ops
from vkcompute._array.dry_run import DryRun
from vkcompute._cli import candidates
from vkcompute._kernels import attention, matmul
from vkcompute._kernels.tuning import Tuning
from vkcompute._vulkan import features, pipelines
from vkcompute._vulkan.description import Description, _has_slow_matrices

# Between them they have each shape, each number of lanes, and each type.
EMULATED = [("amd", "float16"), ("nvidia", "bfloat16"), ("intel", "bfloat16"), ("rdna2", "float16")]


def on_cards(*emulated):
    """The real matrix units, and these. Emulation is the same on every driver."""
    others = [pytest.param(*pair, marks=pytest.mark.any_driver) for pair in emulated]
    return pytest.mark.parametrize(("card", "dtype"), [("real", "float16"), *others])


@pytest.fixture
def device(card, narrowed, description, monkeypatch):
    if card == "real":
        if not description.info.matrix_shapes:
            pytest.skip("this device has no cooperative matrices")
        return narrowed(**with_matrix_units(description))
    monkeypatch.setattr(pipelines, "shipped", shipped_or_emulated)
    gpu = narrowed(**described(description, card))
    if CARDS[card][2] is None:  # Only now, since the real device cannot be opened with it.
        real = Description.has
        has = lambda d, name: name == features.FLOAT16_DOT_PRODUCT or real(d, name)  # noqa: E731
        monkeypatch.setattr(Description, "has", has)
    return gpu


@pytest.fixture
def untried(monkeypatch):
    """Each trial is one more shader to compile."""
    monkeypatch.setattr(Tuning, "is_right", lambda *_: True)


def on_units(gpu, choice):
    """Selects each candidate in turn, and sees that its shader is the one that runs."""
    backend, names = gpu._backend, []
    for name, candidate in backend.tuning.candidates(choice).items():
        if candidate.trials:
            names.append(name)
            with candidates.using(backend, choice, name), gpu.profile() as times:
                yield name
            assert any("cooperative" in shader for shader in times), name
    assert names


def rounded(values, dtype):
    return torch.tensor(values).to(getattr(torch, dtype)).double()


@pytest.mark.slow
@on_cards(*EMULATED)
@pytest.mark.parametrize("is_narrow", [False, True])
def test_products(device, untried, dtype, is_narrow):
    choice = (matmul.NARROW_IN_16_BITS if is_narrow else matmul.IN_16_BITS)[dtype]
    sizes = st.integers(33, 150), st.integers(5, 32) if is_narrow else st.integers(33, 150)

    @settings(max_examples=2)
    @given(*sizes, st.integers(1, 300), st.integers(1, 20), st.integers(0, 7))
    def check(m, n, k, rank, layout):
        if not layout & 4:  # Aligned operands are loaded in another way.
            m, n, k, rank = (-(-x // 4) * 4 for x in (m, n, k + 32, rank))
        shapes = (m, k), (k, n), (k, rank), (rank, n), n, (m, n)
        a, b, down, up, bias, residual = (normal(x, i) / 4 for i, x in enumerate(shapes))
        left = device.array(a.T, dtype).T if layout & 1 else device.array(a)
        right = device.array(b.T).T if layout & 2 else device.array(b, dtype)
        a, b, exact_down, exact_up = (rounded(x, dtype) for x in (a, b, down, up))
        expected = a @ b + rounded((a @ exact_down).numpy() / 2, dtype) @ exact_up
        expected += torch.tensor(bias + residual)
        for _ in on_units(device, choice):
            with vkc.autocast(dtype):
                y = ops.matmul(left, right, bias, residual=residual, low_rank=(down, up, 0.5))
            # A sum that lies near a tie may round to the other side.
            assert_near(y, expected, 4e-4 if dtype == "float16" else 3e-3)

    check()


@pytest.mark.slow
@on_cards(("amd", "float16"))
@pytest.mark.parametrize(("inputs", "outputs", "packs"), [(96, 136, True), (70, 35, False)])
def test_nf4_weights_forward_and_backward(device, untried, dtype, inputs, outputs, packs):
    layer = nn.LinearNF4(normal((outputs, inputs)), packed_scales=packs).to(device)
    x, g = normal((40, inputs), 1), normal((40, outputs), 2)
    weight, array = rounded(layer.dequantize(), dtype), device.array(x, requires_grad=True)
    with vkc.autocast(dtype), device.profile() as times:
        (y := layer(array)).backward(g)
    assert_near(y, rounded(x, dtype) @ weight.T, 5e-4)
    assert_near(array.grad, rounded(g, dtype) @ weight)
    assert times["matmul-cooperative-float16"].dispatches == 2


@pytest.mark.slow
@on_cards(("amd", "float16"))
def test_a_long_inner_axis_is_split_with_its_low_rank_pair(device, untried, dtype):
    shapes = (40, 2100), (2100, 36), (2100, 4), (4, 36), 36
    given = [normal(shape, i) / 8 for i, shape in enumerate(shapes)]
    with vkc.autocast(dtype), device.profile() as times:
        y = ops.matmul(device.array(given[0]), given[1], given[4], low_rank=(*given[2:4], 1))
    a, b, down, up = (rounded(x, dtype) for x in given[:4])
    expected = a @ b + rounded((a @ down).numpy(), dtype) @ up + torch.tensor(given[4])
    assert_near(y, expected, 1e-3)
    assert times["matmul-cooperative-float16"].dispatches > 2


@pytest.mark.slow
@on_cards(("amd", "float16"))
def test_logits_of_ignored_labels_change_nothing(device, untried, dtype):
    x, weight = normal((150, 32)), normal((140, 32), 1) / 4
    labels = np.where(np.arange(150) % 3, -100, np.arange(150) % 140)
    tensor, array = rounded(x, dtype).requires_grad_(), device.array(x, requires_grad=True)
    logits = tensor @ rounded(weight, dtype).T
    (expected := torch.nn.functional.cross_entropy(logits, torch.tensor(labels))).backward()
    with vkc.autocast(dtype), device.profile() as times:
        (loss := nn.linear_cross_entropy(array, device.array(weight), labels)).backward()
    assert_near(loss, expected, 1e-3)
    assert_near(array.grad, tensor.grad, 4e-3)
    assert "matmul-cooperative-float16" in times


@pytest.mark.slow
@on_cards(*EMULATED)
def test_attention(device, untried, dtype):
    sizes = st.sampled_from([16, 6, 72, 136])

    @settings(max_examples=2)
    @given(st.integers(0, 150), st.integers(0, 150), sizes, sizes, st.booleans())
    def check(queries, keys, size, value_size, has_options):
        queries, keys = 150 - queries + 1, 150 - keys + 1
        shapes = (1, 4, queries, size), (1, 2, keys, size), (1, 2, keys, value_size)
        inputs = [rounded(normal(shape, i), dtype) for i, shape in enumerate(shapes)]
        g, options = normal((1, 4, queries, value_size), 3), dict(is_causal=True)
        if has_options or size != 16:
            options = dict(attn_mask=normal(keys, 4), window=40, softcap=2.0)
        tensors = [x.clone().requires_grad_() for x in inputs]
        expected = attention_in_torch(*tensors, **options)
        expected.backward(rounded(g, dtype))
        for _ in on_units(device, attention.IN_16_BITS[dtype]):
            arrays = [device.array(x.numpy(), dtype, requires_grad=True) for x in inputs]
            with vkc.autocast(dtype):
                result = nn.scaled_dot_product_attention(*arrays, **options)
            result.backward(g)
            tolerance = 4e-3 if dtype == "float16" else 3e-2
            assert_near(result.astype("float32"), expected, tolerance)
            for array, tensor in zip(arrays, tensors, strict=True):
                assert_near(array.grad, tensor.grad, tolerance)

    check()


@pytest.mark.slow
@on_cards(("intel", "bfloat16"))
def test_the_defaults_pass_their_trials(device, dtype):
    for choices in (matmul.IN_16_BITS, matmul.NARROW_IN_16_BITS, attention.IN_16_BITS):
        default = next(iter(device._backend.tuning.candidates(choices[dtype]).values()))
        assert default.trials
        assert device._backend.chosen(choices[dtype]) is default.settings


@pytest.mark.slow
@on_cards()
def test_attention_drops_what_the_cpu_drops_and_repeats_its_bits(device, untried, dtype):
    def attend(compute):
        nn.manual_seed(0)
        x = compute.array(normal((1, 1, 300, 16)), dtype, requires_grad=True)
        with vkc.autocast(dtype):
            y = nn.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True, window=30)
        y.backward(normal(y.shape, 1))
        return y.numpy().astype(float), x.grad.numpy()

    for first, second, cpus in zip(*map(attend, (device, device, vkc.Compute("cpu"))), strict=True):
        assert np.array_equal(first, second)
        assert_near(first, cpus, 4e-3)


def test_matrix_units_are_a_default_by_driver_and_architecture(description):
    def is_default(card, **changes):
        backend = DryRun(replace(description, **described(description, card) | changes)).backend
        choices = matmul.IN_16_BITS["float16"], attention.IN_16_BITS["float16"]
        product, form = map(backend.chosen, choices)
        assert product.is_on_units == (form.units is not None)
        return product.is_on_units

    assert all(map(is_default, ("amd", "nvidia", "intel")))
    assert not is_default("amd", has_slow_matrices=True)
    assert not is_default("amd", driver_id=999)
    assert not is_default("rdna2")


@pytest.mark.parametrize(
    ("vendor", "driver_id", "has_bfloat16", "has_dots", "least_lanes", "is_slow"),
    [
        pytest.param(0x1002, 1, False, False, 32, True, id="RDNA2"),
        pytest.param(0x1002, 1, False, True, 32, False, id="RDNA3"),
        pytest.param(0x1002, 2, True, False, 32, False, id="RDNA4"),
        pytest.param(0x8086, 6, True, True, 8, True, id="Alchemist"),
        pytest.param(0x8086, 5, False, True, 16, False, id="Xe2"),
        pytest.param(0x10DE, 4, False, False, 32, False, id="NVIDIA"),
    ],
)
def test_an_architecture_is_told_from_its_properties(
    vendor, driver_id, has_bfloat16, has_dots, least_lanes, is_slow
):
    properties = SimpleNamespace(
        integerDotProduct4x8BitPackedMixedSignednessAccelerated=has_dots,
        minSubgroupSize=least_lanes,
    )
    found = [features.BFLOAT16_MATRIX] * has_bfloat16
    assert _has_slow_matrices(vendor, driver_id, found, lambda *_: properties, 0) == is_slow
