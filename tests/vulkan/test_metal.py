"""The shipped shaders as MoltenVK translates them. Nothing here compiles Metal."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
from helpers import assert_close, run
from prerequisites import require
from shapes import intel_mac

import vkcompute as vkc
from vkcompute import optim
from vkcompute._vulkan import loader
from vkcompute._vulkan.shaders import SHIPPED_DIRECTORY, shipped
from vkcompute._vulkan.shaders.reflection import _instructions, without_precise
from vkcompute._vulkan.shaders.spirv_codes import Op

SHADERS = sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.spv"))
SHADERS = [name for name in SHADERS if not re.search("cooperative|addresses", name)]  # not Apple's
ARGUMENT_BUFFERS = ["--msl-argument-buffers", "--msl-decoration-binding"]
PRECISE_CALL = re.compile(r"spvF(Add|Sub|Mul)")


@pytest.fixture
def to_metal(tmp_path):
    program = require(shutil.which("spirv-cross"), "spirv-cross")

    def translate(code, *flags):
        (tmp_path / "shader.spv").write_bytes(code)
        return run(
            program, "--msl", "--msl-version", "20300", *flags, tmp_path / "shader.spv"
        ).stdout

    return translate


@pytest.mark.parametrize("name", SHADERS)
@pytest.mark.parametrize("argument_buffers", [True, False])
def test_shaders_translate_to_metal(to_metal, name, argument_buffers):
    shader = shipped(name)
    metal = to_metal(without_precise(shader.code), *ARGUMENT_BUFFERS * argument_buffers)
    assert "kernel void main0" in metal
    assert not re.search(r"\b(isnan|isinf|double)\b", metal)
    # Such a macro stands for a specialization constant, and older MoltenVKs never set it.
    assert "SPIRV_CROSS_CONSTANT_ID" not in metal
    assert not PRECISE_CALL.search(metal)
    slots = set(re.findall(r"\[\[(?:buffer|id)\(\d+\)\]\]", metal))
    assert len(slots) == len(shader.buffers) + bool(shader.push_bytes) + argument_buffers


@pytest.mark.parametrize("name", SHADERS)
def test_no_array_is_sized_by_a_specialization_constant(name):
    """Before MoltenVK 1.4 such a shader does not compile, which an old spirv-cross hides."""
    instructions = [*_instructions(shipped(name).code)]
    constants = {w[1] for op, w in instructions if op in (Op.SPEC_CONSTANT, Op.SPEC_CONSTANT_OP)}
    assert not constants & {words[2] for op, words in instructions if op == Op.TYPE_ARRAY}


def test_moltenvk_gets_the_shaders_without_precise(
    narrowed, description, vk, monkeypatch, to_metal
):
    real, modules = vk.vkCreateShaderModule, []

    def create(device, info, *rest):
        modules.append(vk.ffi.buffer(info.pCode, info.codeSize)[:])
        return real(device, info, *rest)

    monkeypatch.setattr(vk, "vkCreateShaderModule", create)
    for moltenvk in (False, True):
        modules.clear()
        gpu = narrowed(**intel_mac(description) | dict(is_moltenvk=moltenvk))
        w = gpu.zeros(2)
        optim.SGD([w], lr=1, max_grad_norm=1).step(gradients=[np.float32([3, 4])])
        assert_close(w, [-0.6, -0.8])
        assert any(PRECISE_CALL.search(to_metal(code)) for code in modules) != moltenvk


def test_fast_maths_is_off_and_the_watchdog_relaxed_before_moltenvk_loads(vk, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("MVK_CONFIG_FAST_MATH_ENABLED", "1")
    monkeypatch.setenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "")
    monkeypatch.delenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT")
    loader.load()
    assert os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] == "1"
    assert os.environ["MVK_CONFIG_FAST_MATH_ENABLED"] == "0"


def test_a_mac_has_short_submits_and_names_its_watchdog(narrowed, description, vk, monkeypatch):
    mac, other = (narrowed(**intel_mac(description) | dict(is_moltenvk=x)) for x in (True, False))
    limits = [gpu._backend.queue.speeds.submit_seconds for gpu in (mac, other)]
    assert limits == [0.1, 0.5]
    x = mac.ones(1)
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: vk.VK_ERROR_DEVICE_LOST)
    with pytest.raises(vkc.DeviceLostError, match="Impacting Interactivity"):
        x.numpy()
