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
