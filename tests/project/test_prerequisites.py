"""What the suite does on a machine that lacks the validation layer, a driver, torch or glslang."""

import os
import re
import shutil
import sys

import pytest
from helpers import NO_DRIVER, ROOT, run

pytestmark = [pytest.mark.any_driver, pytest.mark.slow]

SHADER = "tests/test_device.py::test_shader"
DEVICE = """
import numpy as np
import vkcompute as vkc

def test_shader(gpu):
    x, before = gpu.zeros(1), gpu.stats().dispatches
    vkc.optim.SGD([x], lr=1).step(gradients=[np.ones(1)])
    assert (float(x), gpu.stats().dispatches) == (-1, before + 1)

def test_glslang(gpu):
    gpu.kernel("#version 450\\nvoid main() {}")
"""
SAMPLES = """
import torch.nn.functional as F
from helpers import run_python
from torch.optim import Optimizer

class Reference(Optimizer):
    pass

def test_no_torch():
    assert Reference.__name__ == "Reference"

def test_torch_call(compute):
    F.relu(0)

def test_torch_subclass():
    Reference([])

def test_torch_import():
    import vkcompute.torch

def test_torch_in_a_child():
    run_python("import torch")

def test_typo():
    import troch
"""
HIDE_TORCH = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = classmethod(
    lambda cls, name, *others: None if name == "torch" else find(name, *others)
)
"""


@pytest.fixture
def suite(gpu, tmp_path):
    """Runs the samples under the real conftest.py, without torch. Returns what pytest prints."""
    tests = tmp_path / "tests"
    tests.mkdir()
    shutil.copy(ROOT / "tests/conftest.py", tests)
    shutil.copytree(ROOT / "tests/support", tests / "support")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = vulkan\npythonpath = tests/support")
    (tmp_path / "sitecustomize.py").write_text(HIDE_TORCH)
    (tests / "test_samples.py").write_text(SAMPLES)
    (tests / "test_device.py").write_text(DEVICE)
    (tests / "test_torch_constant.py").write_text("import torch; ONES = torch.ones(1)")
    (tests / "test_torch_adapter.py").write_text("import vkcompute.torch")

    def run_pytest(*arguments, status=0, **environment):
        defaults = dict(
            CI=None,
            PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
            VKCOMPUTE_DEVICE=gpu.device,
        )
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *arguments]
        result = run(*command, cwd=tmp_path, check=False, **defaults | environment)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_pytest


@pytest.mark.slow
def test_without_the_layer_vulkan_tests_run_and_say_so_but_ci_fails(suite, tmp_path):
    no_layer = dict(VK_LAYER_PATH=tmp_path, VK_ADD_LAYER_PATH=None, VKCOMPUTE_VALIDATE=None)
    output = suite(SHADER, **no_layer)
    assert "UNVALIDATED: the validation layer" in output
    assert "1 passed" in output
    assert "CI needs it" in suite(SHADER, status=4, CI=1, **no_layer)

    output = suite(SHADER, CI=1, **no_layer | dict(VKCOMPUTE_VALIDATE=0))
    assert "UNVALIDATED: VKCOMPUTE_VALIDATE is 0" in output
    assert "1 passed" in output


def test_without_a_driver_they_skip_and_say_so_but_ci_fails(suite):
    no_driver = NO_DRIVER | dict(VKCOMPUTE_VALIDATE=0)
    assert "SKIPPED. No Vulkan device" in suite(SHADER, **no_driver)
    assert "NoDeviceError" in suite(SHADER, status=1, CI=1, **no_driver)


def test_only_the_tests_that_need_what_is_absent_skip(suite):
    output = suite("-rfE", status=1, PATH="")
    assert "1 failed, 2 passed, 8 skipped" in output
    assert "FAILED tests/test_samples.py::test_typo" in output
    assert re.search(r"are skipped: .*torch, .*glslang", output)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere CI does without torch")
def test_in_ci_an_absent_package_or_program_is_a_failure(suite):
    ci = dict(status=1, CI=1, PATH="", VKCOMPUTE_VALIDATE=0)
    output = suite("--continue-on-collection-errors", **ci)
    assert "1 failed, 1 passed, 3 errors" in output
