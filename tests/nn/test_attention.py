"""Attention, against torch in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near, attention_in_torch
from helpers import counted, normal, slow
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import nn

few = settings(max_examples=4)


def their_attention(q, k, v, attn_mask=None, is_causal=False, scale=None):
    if is_causal:  # torch takes only one of the two.
        future = torch.full((q.shape[-2], k.shape[-2]), -torch.inf, dtype=q.dtype).triu(1)
        if attn_mask is not None and attn_mask.dtype != q.dtype:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        attn_mask = future if attn_mask is None else future + attn_mask
    return F.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale, enable_gqa=q.ndim > 2)


def attention_agrees(compute, heads, groups, lengths, sizes, is_causal, mask=None, batch=2):
    (queries, keys), (size, value_size) = lengths, sizes
    shapes = (queries, heads, size), (keys, groups, size), (keys, groups, value_size)
    inputs = [normal((batch, *shape), i) for i, shape in enumerate(shapes)]
    if mask == "additive":
        inputs.append(normal((heads, queries, keys), 3))
    elif mask == "padding":  # One query, at least, sees no key.
        inputs.append((np.arange(keys) >= np.arange(batch)[:, None]).astype(int)[:, None, None])

    def with_heads_first(attention):
        def call(q, k, v, *given):
            own = [x != 0 if mask == "padding" else x for x in given]
            return attention(*(x.swapaxes(1, 2) for x in (q, k, v)), *own, is_causal=is_causal)

        return call

    functions = map(with_heads_first, (nn.scaled_dot_product_attention, their_attention))
    agrees(compute, *functions, *inputs, tolerance=4e-5)


@pytest.mark.with_card(slow=True)
@few
@given(
    st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    st.tuples(st.integers(1, 80), st.integers(1, 80)),
    st.sampled_from([(8, 8), (64, 64), (5, 7), (80, 32)]),
    st.booleans(),
    st.sampled_from([None, "padding", "additive"]),
)
def test_attention_of_any_shape(compute, heads, lengths, sizes, is_causal, mask):
    attention_agrees(compute, *heads, lengths, sizes, is_causal, mask)


@pytest.mark.with_card
@pytest.mark.parametrize(
    ("lengths", "size", "is_causal", "mask"),
    [
        ((300, 300), 8, True, "padding"),
        slow((520, 270), 8, True, "additive"),
        slow((260, 400), 8, True, None),
        slow((1, 70), 256, False, None),
    ],
)
def test_attention_over_several_blocks_and_of_large_heads(compute, lengths, size, is_causal, mask):
    attention_agrees(compute, 2, 1, lengths, (size, size), is_causal, mask)


@pytest.mark.with_card(slow=True)
def test_attention_of_matrices_with_a_scale_and_of_nothing(compute):
    inputs = [normal((5, 4), i) for i in range(3)]
    functions = (nn.scaled_dot_product_attention, their_attention)
    agrees(compute, *(lambda *x, f=f: f(*x, scale=0.3) for f in functions), *inputs)
    q, none = compute.ones((2, 3, 4)), compute.ones((2, 0, 4))
    assert nn.scaled_dot_product_attention(none, q, q).shape == (2, 0, 4)
    q.requires_grad = True
    (result := nn.scaled_dot_product_attention(q, none, none)).sum().backward()
    assert not result.numpy().any() and not q.grad.numpy().any()


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize("captured", [False, True])
def test_attention_drops_the_same_weights_forward_and_backward(compute, captured):
    """With the identity for values, the result is the weights themselves."""
    q, k, g = normal((2, 300, 4)), normal((2, 20, 4), 1), normal((2, 300, 20), 2)
    v = np.eye(20, dtype=np.float32)[None].repeat(2, 0)
    ours = [compute.array(x, requires_grad=True) for x in (q, k, v)]

    def attend():
        for x in ours:
            x.grad = None
        result = nn.scaled_dot_product_attention(*ours, dropout_p=0.25)
        result.backward(g)
        return result

    attend = compute.capture(attend) if captured else attend
    nn.manual_seed(0)
    earlier, kept = (attend().numpy() > 0 for _ in range(2))
    assert abs(kept.mean() - 0.75) < 0.02
    for other in (earlier[0, :44], kept[1, :44], kept[0, 256:]):
        assert abs((other == kept[0, :44]).mean() - 0.625) < 0.07
    q, k, v = theirs = [torch.tensor(x).double().requires_grad_() for x in (q, k, v)]
    (((q @ k.mT / 2).softmax(-1) * torch.tensor(kept) / 0.75) @ v).backward(
        torch.tensor(g).double()
    )
    for own, other in zip(ours, theirs, strict=True):
        assert_near(own.grad, other.grad)


@pytest.mark.slow
def test_attentions_memory_is_linear_in_the_length(compute):
    def peak(length):
        x = compute.array(normal((1, 1, length, 4)), requires_grad=True)

        def work():
            nn.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()

        compute.reset_peak()
        return counted(compute, work).peak_bytes

    assert peak(5120) <= min(11 * peak(512), 5120**2)


@pytest.mark.slow
def test_fused_attention_stores_no_scores_and_drops_what_the_cpu_drops(narrowed, description):
    def results(compute):
        nn.manual_seed(0)
        x = compute.array(normal((2, 2, 300, 4)), requires_grad=True)
        result = nn.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True)
        result.backward(normal(x.shape, 1))
        return result, x.grad

    gpu, found = narrowed(**SHAPES["discrete"](description)), []
    work = counted(gpu, lambda: found.extend(results(gpu)))
    assert work.peak_bytes < 300 * 300 * 4
    for actual, expected in zip(found, results(vkc.Compute("cpu")), strict=True):
        assert_near(actual, expected.numpy())


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((300, 300), dict(window=21, is_causal=True)),
        ((20, 30), dict(softcap=1.5)),
        slow((70, 300), dict(window=1)),
        slow((600, 90), dict(window=70, softcap=0.5)),  # The last queries see no key.
        slow((9, 9), dict(window=2**40, is_causal=True)),
    ],
)
def test_a_window_and_a_soft_cap(compute, lengths, options):
    inputs = [normal((1, heads, n, 8), n + heads) for heads, n in zip((4, 2), lengths, strict=True)]
    inputs += [normal(inputs[1].shape, 1)]
    mask = normal(lengths[1], 2) if "softcap" in options else None
    functions = nn.scaled_dot_product_attention, attention_in_torch
    agrees(compute, *(partial(f, attn_mask=mask, **options) for f in functions), *inputs)


def test_a_masks_gradient_passes_by_the_soft_cap(compute):
    inputs = [normal((2, 6, 6), i) for i in range(4)]
    functions = nn.scaled_dot_product_attention, attention_in_torch
    agrees(compute, *(partial(f, softcap=0.7, window=3) for f in functions), *inputs)


@pytest.mark.with_card(slow=True)
def test_keys_far_outside_the_window_are_never_read(compute):
    x = normal((1, 700, 4))
    spoilt = np.where(np.arange(700)[:, None] < 300, np.float32(np.nan), x)
    results = [
        nn.scaled_dot_product_attention(compute.array(x), own, own, is_causal=True, window=20)
        for own in (x, spoilt)
    ]
    assert np.array_equal(*(result.numpy()[:, 512:] for result in results))


def test_a_wrong_window_or_cap_is_named():
    x = vkc.Compute("cpu").ones((2, 2))
    for name, value in [("window", 0), ("window", 1.5), ("softcap", 0), ("softcap", np.inf)]:
        with pytest.raises((ValueError, TypeError), match=name):
            nn.scaled_dot_product_attention(x, x, x, **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["least limits", "tiny and discrete", "4 workgroups"])
def test_operands_beyond_a_binding_or_a_dispatch(narrowed, description, shape):
    gpu = narrowed(**SHAPES[shape](description))
    attention_agrees(gpu, 2, 1, (50, 45), (24, 24), True, "additive")
