"""Compares a function of arrays, and its gradients, with torch's."""

import numpy as np
import torch
from helpers import normal


def assert_near(actual, expected, tolerance=2e-5):
    """Relative to the largest value, or to 1, since the inputs are of that size."""
    actual, expected = np.asarray(actual), torch.as_tensor(expected).detach().numpy()
    assert actual.shape == expected.shape
    scale = max(1.0, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)))
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale / 4)


def agrees(compute, ours, theirs, *inputs, tolerance=2e-5):
    """The reference runs in float64. Every float input gets its gradient checked."""
    floats = [x.dtype.kind == "f" for x in inputs]
    arrays = [compute.array(x, requires_grad=f) for x, f in zip(inputs, floats, strict=True)]
    tensors = [
        torch.tensor(x, dtype=torch.float64 if f else torch.int64, requires_grad=f)
        for x, f in zip(inputs, floats, strict=True)
    ]
    result, expected = ours(*arrays), (theirs or ours)(*tensors)
    assert_near(result, expected, tolerance)
    assert result.dtype == (np.float32 if expected.is_floating_point() else np.int32)
    assert result.requires_grad == expected.requires_grad
    if expected.requires_grad:
        gradient = normal(result.shape, 99)
        result.backward(gradient)
        expected.backward(torch.tensor(gradient, dtype=torch.float64))
        for array, tensor in zip(arrays, tensors, strict=True):
            if tensor.grad is None:
                assert array.grad is None
            else:
                assert_near(array.grad, tensor.grad, tolerance)


def attention_in_torch(q, k, v, attn_mask=None, is_causal=False, window=None, softcap=None):
    """The formula, with the options that torch's own function lacks. The mask is added."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if attn_mask is None else scores + torch.as_tensor(attn_mask)
    distances = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    is_seen = (distances.abs() < (window or 2**40)) & ((distances >= 0) | (not is_causal))
    return (scores.masked_fill(~is_seen, -1e300).softmax(-1) * is_seen) @ v
