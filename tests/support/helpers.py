import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import prerequisites
import pytest

from vkcompute import Parameter, optim

ROOT = Path(__file__).resolve().parents[2]

INCREMENT = """
#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < x.length()) x[i] += 1.0;
}
"""


def slow(*values):
    """One case of a parametrized test, left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """Cases of a parametrized test, of which `make test` runs only the `quick` ones."""
    return [value if value in quick else slow(value) for value in values]


def f32(values):
    return np.array(values, np.float32)


def normal(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def parameter(data, grad=None):
    result = Parameter(data)
    result.grad = grad
    return result


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to each element, or to the largest one where a sum has cancelled."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale / 4, equal_nan=False)


def counted(compute, action):
    """How much each counter grew."""
    before = asdict(compute.stats())
    action()
    return SimpleNamespace(**{k: v - before[k] for k, v in asdict(compute.stats()).items()})


def snapshot(optimizer):
    """The bits of all the weights and state."""
    return [
        (
            np.asarray(p.data if isinstance(p, Parameter) else p).tobytes(),
            {key: np.asarray(value).tobytes() for key, value in optimizer.state[p].items()},
        )
        for group in optimizer.param_groups
        for p in group["params"]
    ]


def check_adam_against_torch(compute, shapes, place, steps=3, **settings):
    """Trains on a Vulkan device, and returns the optimizer."""
    import torch

    starts = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    ours, theirs = [place(start.copy()) for start in starts], [torch.tensor(s) for s in starts]
    optimizer = optim.Adam(ours, lr=0.1, device=compute, **settings)
    reference = torch.optim.Adam(theirs, lr=0.1, **settings)
    before = compute.stats().dispatches
    for step in range(steps):
        gradients = [normal(shape, (step, i, 1)) for i, shape in enumerate(shapes)]
        for tensor, gradient in zip(theirs, gradients, strict=True):
            tensor.grad = torch.tensor(gradient)
        reference.step()
        optimizer.step(gradients=[place(gradient) for gradient in gradients])
    assert compute.stats().dispatches > before
    for mine, tensor in zip(ours, theirs, strict=True):
        assert_close(mine, tensor)
    return optimizer


def run(*command, cwd=ROOT, check=True, **environment):
    """A value of None removes a variable."""
    if prerequisites.UNDER_WINE and "VK_DRIVER_FILES" in environment:
        pytest.skip("under Wine, a child process cannot be given another Vulkan driver")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = os.environ | {"PYTHONPATH": path} | environment
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=300,
    )
    if check and result.returncode != 0:
        prerequisites.skip_if_explained(result.stderr)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    assert "Validation" not in result.stdout + result.stderr, result.stdout + result.stderr
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


NO_DRIVER = {
    "VK_ICD_FILENAMES": "/nonexistent.json",
    "VK_DRIVER_FILES": "/nonexistent.json",
    "VKCOMPUTE_VALIDATE": None,
}


def joined(arrays):
    """Tensors are compared as one, since a lone element can cancel to nearly nothing."""
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


EVERYTHING = dict(
    max_grad_norm=50.0,
    max_tensor_grad_norm=20.0,
    max_grad_value=0.3,
    grad_scale=2.0,
    skip_nonfinite=True,
    clear_grad=True,
    ema_decay=0.6,
    ema_warmup=True,
    lr_scale=0.5,
)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupted_at_line(number, action):
    """Sends Ctrl-C as the action reaches its nth line of our code. False if it has fewer."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if f"{os.sep}vkcompute{os.sep}" not in frame.f_code.co_filename:
            return None
        lines += event == "line"
        if event == "line" and lines == number:
            ctrl_c()
        return trace

    previous = sys.gettrace()
    try:
        sys.settrace(trace)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    assert lines < number, "the interrupt was lost"
    return False
