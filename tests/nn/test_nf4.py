"""4-bit weights, against bitsandbytes and the product in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from autodiff import agrees, assert_near
from helpers import ROOT, counted, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from shapes import SHAPES, with_matrix_units

import vkcompute as vkc
from vkcompute import nn
from vkcompute._cli.candidates import using
from vkcompute._kernels.matmul import FEW_OF_NF4


def test_the_weights_are_those_of_bitsandbytes():
    """The fixture has what quantize_4bit and dequantize_4bit of bitsandbytes 0.51 gave."""
    made = load_file(ROOT / "tests/fixtures/nf4.safetensors")
    assert made["weight"].dtype == ml_dtypes.bfloat16
    layer = nn.LinearNF4(np.tile(made["weight"], (20, 1)))  # That is more than one piece.
    assert np.array_equal(layer.dequantize(), np.tile(made["dequantized"], (20, 1)))
    assert layer.blocks.nbytes == 20 * made["weight"].size * 4.5 / 8


@pytest.mark.parametrize("outlier", [1, 100])
@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_packed_scales_add_little_error_even_beside_outliers(size, outlier):
    weight = size * normal((50, 256))
    weight[0], weight[:, 0] = 0, outlier * weight[:, 0]
    plain, packed = (nn.LinearNF4(weight, packed_scales=x) for x in (False, True))
    assert packed.blocks.nbytes == weight.size * 4.125 / 8
    errors = [np.linalg.norm((x.dequantize() - weight)[:, 64:] / size) for x in (plain, packed)]
    assert errors[1] < 1.02 * errors[0]


def layer_agrees(compute, rows, inputs, outputs, packs=False):
    layer = nn.LinearNF4(normal((outputs, inputs)), packed_scales=packs).to(compute)
    weight = torch.tensor(layer.dequantize()).double()

    def ours(x, bias, residual, down, up):
        layer.bias = bias
        return layer(x, residual) + layer(x, low_rank=(down, up, 0.5))

    def theirs(x, bias, residual, down, up):
        return 2 * (x @ weight.T + bias) + residual + x @ down @ up / 2

    shapes = (*rows, inputs), outputs, (*rows, outputs), (inputs, 4), (4, outputs)
    agrees(compute, ours, theirs, *(normal(shape, i) for i, shape in enumerate(shapes, 1)))


@pytest.mark.with_card
@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.integers(1, 9), max_size=2), st.integers(1, 150), st.integers(1, 70))
def test_values_and_gradients_of_any_shape(compute, rows, inputs, outputs):
    layer_agrees(compute, rows, inputs, outputs, packs=inputs % 2 == 0)


@pytest.mark.slow
@settings(max_examples=3)
@given(st.integers(1, 4), st.integers(1, 90), st.integers(1, 150), st.booleans())
def test_every_candidate_for_few_rows(as_a_card, rows, words, outputs, packs):
    backend, x = as_a_card._backend, normal((rows, 8 * words), 1)
    layer = nn.LinearNF4(normal((outputs, 8 * words)), packed_scales=packs).to(as_a_card)
    down, up = normal((8 * words, 5), 2), normal((5, outputs), 3)
    expected = torch.tensor(x).double() @ torch.tensor(layer.dequantize().T + down @ up).double()
    for name in backend.tuning.candidates(FEW_OF_NF4):
        with using(backend, FEW_OF_NF4, name), as_a_card.profile() as times:
            assert_near(layer(x, low_rank=(down, up, 1)), expected)
        assert ("matmul-nf4" in times) == name.startswith("nf4")


@pytest.mark.slow
def test_a_weight_in_several_pieces_or_bindings(narrowed, description):
    layer_agrees(vkc.Compute("cpu"), [2], 700, 500)
    layer_agrees(narrowed(**SHAPES["tiny ranges"](description)), [3], 164, 100)


def test_it_unpacks_within_the_product_also_on_matrix_units(narrowed, description):
    gpu = narrowed(**with_matrix_units(description))
    layer, x, found = nn.LinearNF4(normal((72, 128))).to(gpu), gpu.array(normal((40, 128))), []
    expected = x.numpy().astype(float) @ layer.dequantize().T
    work = counted(gpu, lambda: found.append(layer(x)))
    assert (work.dispatches, work.peak_bytes) == (1, found[0].nbytes)
    assert_near(found[0], expected)
    with vkc.autocast("float16"):
        assert np.abs(layer(x).numpy() - expected).max() < 2e-3 * np.abs(expected).max()


def test_wrong_arguments_are_named():
    for call, message in [
        (lambda: nn.LinearNF4([[np.nan]]), "NaN"),
        (lambda: nn.LinearNF4([1.0]), "matrix"),
        (lambda: nn.LinearNF4([[1.0]], [1.0, 2.0]), "bias"),
        (lambda: nn.LinearNF4([[1.0]])(np.ones(2)), "input of shape"),
        (lambda: nn.LinearNF4([[1.0]])(np.ones(1), np.ones(2)), "residual"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
