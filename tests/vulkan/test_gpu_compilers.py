"""Every shipped kernel through Mesa's compilers for GPUs that are not here. Nothing runs on them.

`make test-drivers` unpacks that Mesa, and names its folder in MESA_SYSROOT.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import ROOT, run
from pipeline_statistics import SHADERS

from vkcompute._vulkan.shaders import shipped

FOR_GPUS = {name for name in SHADERS.values() if "-software" not in name and "-wide" not in name}
# The chips that have matrix units, and the instruction.
MATRIX_INSTRUCTIONS = {"navi31": "v_wmma", "gfx1201": "v_wmma", "162": "hmma", "172": "hmma"}


class Driver(NamedTuple):
    manifest: str
    shim: str
    chip_variable: str | None
    spills: tuple[str, ...]  # the statistics that count them, and arrays left in memory
    registers: str


RADV = Driver(
    "radeon", "amdgpu", "AMDGPU_GPU_ID", ("Spilled SGPRs", "Spilled VGPRs", "Scratch size"), "VGPRs"
)
NVK = Driver(
    "nouveau", "nouveau", "NOUVEAU_CHIPSET", ("Spills to memory", "SLM size"), "Number of GPRs"
)
HONEYKRISP = Driver("asahi", "asahi", None, ("Spills", "Scratch"), "GPRs")
TURNIP = Driver("freedreno", "freedreno", "FD_GPU_ID", ("STP Count", "LDP Count"), "Registers used")

GPUS = [
    pytest.param(RADV, "polaris10", id="amd-gcn4", marks=pytest.mark.slow),
    pytest.param(RADV, "navi21", id="amd-rdna2", marks=pytest.mark.slow),
    pytest.param(RADV, "navi31", id="amd-rdna3", marks=pytest.mark.slow),
    pytest.param(RADV, "gfx1201", id="amd-rdna4"),
    pytest.param(NVK, "162", id="nvidia-turing", marks=pytest.mark.slow),
    pytest.param(NVK, "172", id="nvidia-ampere"),
    pytest.param(HONEYKRISP, None, id="apple-m1", marks=pytest.mark.slow),
    pytest.param(TURNIP, "630", id="adreno-630", marks=pytest.mark.slow),
]


def compile_everything(driver, chip):
    sysroot = Path(os.environ["MESA_SYSROOT"])
    libraries = sysroot / "usr/lib/x86_64-linux-gnu"
    manifest = sysroot / f"usr/share/vulkan/icd.d/{driver.manifest}_icd.json"
    result = run(
        libraries / "ld-linux-x86-64.so.2",  # This Mesa needs a newer C library than the system's.
        *("--library-path", libraries),
        *("--preload", libraries / f"lib{driver.shim}_noop_drm_shim.so"),
        *(sys.executable, ROOT / "tests/support/pipeline_statistics.py"),
        VK_DRIVER_FILES=manifest,
        VK_ICD_FILENAMES=manifest,
        VKCOMPUTE_VALIDATE=None,
        MESA_SHADER_CACHE_DISABLE="true",
        **{driver.chip_variable: chip} if chip else {},
    )
    return json.loads(result.stdout)


def assert_updates_move_16_bytes_at_a_time(pipelines):
    updates = {s for s in FOR_GPUS if "Weights" in [buffer.name for buffer in shipped(s).buffers]}
    plain = [p for p in pipelines if p["work"] == "plain_updates" and p["shader"] in updates]
    assert {pipeline["shader"] for pipeline in plain} == updates
    for pipeline in (
        p for p in plain if p["shader"] not in ("lamb", "adafactor")
    ):  # They have sums.
        code = pipeline["listings"]["Assembly"]
        widths = re.findall(r"^\s*(?:buffer|global)_(?:load|store)_(\w+)", code, re.MULTILINE)
        assert set(widths) in ({"dwordx4"}, {"b128"}), (pipeline["shader"], pipeline["constants"])


@pytest.mark.parametrize(("driver", "chip"), GPUS)
def test_every_kernel_compiles_without_spills(driver, chip, tmp_path, monkeypatch):
    def spills(pipeline):
        return {key: count for key in driver.spills if (count := pipeline["statistics"][key])}

    monkeypatch.setenv("VKCOMPUTE_CACHE_DIR", str(tmp_path))
    report = compile_everything(driver, chip)
    *pipelines, control = report["pipelines"]
    assert control["work"] == "control"
    assert spills(control), "the driver's statistics no longer show a spill"
    unused = set() if chip in MATRIX_INSTRUCTIONS else {"matmul-cooperative"}
    assert {pipeline["shader"] for pipeline in pipelines} == FOR_GPUS - unused
    for pipeline in (p for p in pipelines if p["shader"] == "matmul-cooperative"):
        assert MATRIX_INSTRUCTIONS[chip] in "".join(pipeline["listings"].values()).lower()
    spilling = [f"{p['shader']} {p['constants']}: {spills(p)}" for p in pipelines if spills(p)]
    assert not spilling, "\n".join(spilling)
    if driver is RADV:
        assert_updates_move_16_bytes_at_a_time(pipelines)

    largest = max(pipelines, key=lambda pipeline: pipeline["statistics"][driver.registers])
    print(
        f"{report['name']}, {report['driver']}: {len(pipelines)} pipelines. {largest['shader']} "
        f"takes the most registers, {largest['statistics'][driver.registers]}."
    )
