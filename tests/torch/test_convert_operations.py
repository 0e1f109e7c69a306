"""Converted operations agree with torch. support/op_samples.py tries all its samples."""

import numpy as np
import pytest
import torch
from torch_models import Made

from vkcompute.torch import convert

# Those with code of their own in the table, which the tiny models do not reach.
FLOATS = """div.floor_rounding fmod round.decimals_3 log1p expm1 xlogy max.reduction_with_dim
    std_mean linalg.vector_norm flip unfold diagonal_scatter constant_pad_nd repeat gather
    scatter_add index_put index_fill __getitem__ addmm atan2 asinh erfc lgamma sort topk cumprod
    cummax nanmedian histc searchsorted scatter_reduce.amax index_reduce.mean masked_scatter cdist
    linalg.solve_triangular digamma polygamma.polygamma_n_2"""
LAYERS = """softplus elu conv_transpose2d adaptive_max_pool2d interpolate.bilinear embedding
    cross_entropy binary_cross_entropy instance_norm avg_pool1d avg_pool3d max_pool3d conv3d
    embedding_bag grid_sample pad.replicate interpolate.bicubic"""
INTEGERS = "div.trunc_rounding remainder bitwise_xor scatter_add char bitwise_left_shift"
IN_PLACE = "masked_fill index_fill clamp lerp addcmul index_add transpose"


@pytest.mark.vulkan_only
@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.filterwarnings("ignore")
def test_samples_of_op_db_agree(compute):
    from op_samples import WRONG, outcomes, samples_of  # It takes seconds to import.

    names = FLOATS.split() + [f"nn.functional.{name}" for name in LAYERS.split()]
    samples = [x for name in names for x in samples_of(name, most=2)]
    samples += [x for name in INTEGERS.split() for x in samples_of(name, torch.int64, most=1)]
    samples += samples_of("linspace.tensor_overload", torch.int64)
    samples += samples_of("scatter_add", torch.bool, most=3)
    samples += [x for x in samples_of("scatter", torch.bool) if "2.5" in x.description]
    samples += [x for name in IN_PLACE.split() for x in samples_of(name, most=3, in_place=True)]
    found = [*outcomes(samples, compute)]
    assert [(x.description, error) for x, kind, error in found if kind == WRONG] == []
    assert sum(error is None for *_, error in found) > 0.9 * len(samples) > 50


class Rounding(torch.nn.Module):
    def forward(self, x, n):
        return x.floor(), x.round(), torch.nn.functional.softplus(x), x % 1.5, n // -3, n % 4


class Norms(torch.nn.Module):
    def forward(self, x):
        return x.norm(0.5) + x.norm(-1) + x.norm(3)


class Noise(torch.nn.Module):
    def forward(self, x):
        return torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x), torch.randint_like(x, 3)


def test_rounding_and_integer_division_agree(compute):
    x, n = torch.arange(-24, 24) / 4, torch.arange(-24, 24)
    for ours, theirs in zip(convert(Rounding(), compute)(x, n), Rounding()(x, n), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)


@pytest.mark.parametrize("name", ["log1p", "expm1", "atan", "asin", "acos", "asinh", "erfc"])
def test_functions_keep_their_digits_and_special_values(compute, name):
    x = torch.tensor([0, 1e-20, -1e-4, 0.2, -0.3, 1, -1, 5, -50, np.inf, -np.inf, np.nan])
    ours = convert(Made(lambda _, x: getattr(x, name)()), compute)
    np.testing.assert_allclose(ours(x), getattr(x, name)(), 2e-5, 1e-37)


def test_gamma_functions_at_their_poles_and_at_infinity(compute):
    x = torch.tensor([0.0, -0.0, 1e-3, -0.5, 40, np.inf])
    for function in (torch.lgamma, torch.digamma, lambda x: x.polygamma(1)):
        ours = convert(Made(lambda _, x, f: f(x)), compute)
        np.testing.assert_allclose(ours(x, function), function(x.double()), 1e-3)


def test_the_gradient_of_a_norm_at_zero_is_zero(compute):
    x = compute.array(np.zeros(3, np.float32), requires_grad=True)
    convert(Norms(), compute)(x).backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_random_numbers_have_their_distributions_and_are_new_at_each_replay(compute):
    model, x = convert(Noise(), compute), np.full(20_000, 0.2, np.float32)
    draw = compute.capture(lambda x: model(x))
    first, second = (np.array(draw(x)) for _ in range(2))
    np.testing.assert_allclose(first.mean(1), [0.5, 0, 0.2, 1], atol=0.04)
    np.testing.assert_allclose(first.std(1), [12**-0.5, 1, 0.4, (2 / 3) ** 0.5], atol=0.04)
    assert np.abs(np.corrcoef(first, second) - np.eye(8)).max() < 0.05
