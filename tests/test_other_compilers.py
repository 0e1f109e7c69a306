"""Every shipped shader through the compilers of hardware that is not here."""

import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import run, run_python

from vkcompute._shaders import SHIPPED_DIRECTORY, shipped

SHADERS = sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.spv"))

# The driver prints each pipeline's machine code and statistics as it is made.
COMPILE = """
    import sys
    from vkcompute.vulkan.chunks import geometry
    from vkcompute.vulkan.device import Device
    from vkcompute.vulkan.passes import _Variant
    from vkcompute.vulkan.pipelines import Pipelines
    from vkcompute.vulkan.runtime import runtime

    (description,) = runtime.descriptions()
    pipelines = Pipelines(Device(runtime._instance.vk, description))
    size = geometry(description).workgroup_size
    plain = _Variant(size, row_floats=16, has_state0=True, has_state1=True)
    everything = plain._replace(**{{k: True for k, v in plain._asdict().items() if v is False}})
    narrow = everything._replace(weight_format=1, gradient_format=2)
    packed = narrow._replace(state_formats=0x243)
    updates = dict(plain=plain, everything=everything, narrow=narrow, packed=packed)
    # A shader that is not listed here is compiled with the constants of an update.
    others = {{
        "elementwise": [(size, f, 0, 0, 1, 4, 0x0100, 0x0101) for f in (16, 30, 31, 32)],
        "matmul-gpu": [(size, 2, 2, 1, 2, 1, 0, 1), (size, 2, 2, 0, 0, 0, 1, 1), (128, 1, 1)],
        "matmul-software": [(size,)],
        "rows": [(size, mode, 1) for mode in range(3)],
        "cross-entropy": [(size, 0, 0), (size, 1, 1)],
    }}
    for name in {names}:
        for label, variant in enumerate(others[name]) if name in others else updates.items():
            print("=====", name, label, file=sys.stderr, flush=True)
            pipelines.shipped(name, variant)
"""


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["polaris10", "navi21", "gfx1100"])
def test_amd_chips_spill_nothing_and_load_16_bytes(chip):
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*.json"))
    driver = os.pathsep.join(map(str, require(manifests, "RADV")))
    output = run_python(
        COMPILE.format(names=SHADERS),
        VK_ICD_FILENAMES=driver,
        VK_DRIVER_FILES=driver,
        VKCOMPUTE_VALIDATE=None,
        RADV_FORCE_FAMILY=chip,
        RADV_DEBUG="shaders,shaderstats,nocache",
    ).stderr
    listings = output.split("===== ")[1:]
    assert {listing.split()[0] for listing in listings} == set(SHADERS)
    for listing in listings:
        name, variant = listing.split()[:2]
        spills = re.findall(r"(?:Spilled [SV]GPRs|Scratch size): (\d+)", listing)
        assert spills == ["0"] * 3, (name, variant)
        if variant == "plain" and "Weights" in [buffer.name for buffer in shipped(name).buffers]:
            code = listing.partition("disasm:")[2]
            widths = re.findall(r"^\s*buffer_(?:load|store)_(\w+)", code, re.MULTILINE)
            assert len(widths) >= 5, name
            assert set(widths) <= {"dwordx4", "b128"}, name


@pytest.mark.parametrize("name", SHADERS)
def test_shaders_translate_to_metal(name):
    program = require(shutil.which("spirv-cross"), "spirv-cross")
    metal = run(
        program, "--msl", "--msl-version", "20100", SHIPPED_DIRECTORY / f"{name}.spv"
    ).stdout
    buffers = len(shipped(name).buffers) + bool(shipped(name).push_bytes)
    assert "kernel void main0" in metal
    assert not re.search(r"\b(isnan|isinf|double)\b", metal)
    assert len(set(re.findall(r"\[\[buffer\((\d+)\)\]\]", metal))) == buffers
