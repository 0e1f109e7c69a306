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

from vkcompute._vulkan.shaders import COOPERATIVE_SHADERS, shipped

FOR_GPUS = {name for name in SHADERS.values() if "-software" not in name and "-wide" not in name}
# For each chip, the variants of the cooperative shaders that it has, and their instruction.
COOPERATIVE = {
    "navi21": {"dot": "v_dot2"},
    "navi31": {"float16": "v_wmma"},
    "gfx1201": {"float16": "v_wmma_f32_16x16x16_f16", "bfloat16": "v_wmma_f32_16x16x16_bf16"},
    "162": {"float16": "hmma"},
    "172": {"float16": "hmma"},
}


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
    pytest.param(RADV, "navi31", id="amd-rdna3"),
    pytest.param(RADV, "gfx1201", id="amd-rdna4", marks=pytest.mark.slow),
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


def vector_instructions(pipeline):
    """Those of each loop in AMD's assembly, which ends with a branch to an earlier label."""
    code = pipeline["listings"]["Assembly"]
    for branch in re.finditer(r"s_c?branch\w* (BB\d+)\b", code):
        if (start := code.find(f"{branch[1]}:", 0, branch.start())) >= 0:
            yield re.findall(r"^\s*(v_\w+)", code[start : branch.start()], re.MULTILINE)


def assert_nf4_takes_few_instructions(pipelines):
    for_each_matrix, for_each_weight = [], []
    for pipeline in pipelines:
        loops = [*vector_instructions(pipeline)]
        if pipeline["shader"] == "matmul-nf4":  # A turn takes eight weights of four rows.
            for_each_weight.append(max(map(len, loops)) / 32)
        elif pipeline["shader"] == "matmul-cooperative-float16" and pipeline["constants"][1] > 1:
            (loop,) = [x for x in loops if sum("wmma" in name for name in x) == 32]
            for_each_matrix.append(len(loop) / 32 - 1)
    print(f"nf4: {for_each_matrix} beside a matrix instruction, {for_each_weight} for a weight.")
    assert (len(for_each_matrix), len(for_each_weight)) == (4, 2)
    assert max(for_each_matrix) <= 4.5
    assert max(for_each_weight) <= 5


@pytest.mark.parametrize(("driver", "chip"), GPUS)
def test_every_kernel_compiles_without_spills(driver, chip, tmp_path, monkeypatch):
    def spills(pipeline):
        return {key: count for key in driver.spills if (count := pipeline["statistics"][key])}

    monkeypatch.setenv("VKCOMPUTE_CACHE_DIR", str(tmp_path))
    report = compile_everything(driver, chip)
    *pipelines, control = report["pipelines"]
    assert control["work"] == "control"
    assert spills(control), "the driver's statistics no longer show a spill"
    instructions = COOPERATIVE.get(chip, {})
    plain = {name for name in FOR_GPUS if "cooperative" not in name}
    own = {f"{name}-{variant}" for name in COOPERATIVE_SHADERS for variant in instructions}
    assert {pipeline["shader"] for pipeline in pipelines} == plain | own
    for pipeline in (p for p in pipelines if p["shader"] in own):
        code = "".join(pipeline["listings"].values()).lower()
        assert instructions[pipeline["shader"].rpartition("-")[2]] in code
    spilling = [f"{p['shader']} {p['constants']}: {spills(p)}" for p in pipelines if spills(p)]
    assert not spilling, "\n".join(spilling)
    if driver is RADV:
        assert_updates_move_16_bytes_at_a_time(pipelines)
    if chip == "navi31":
        assert_nf4_takes_few_instructions([p for p in pipelines if p["work"] == "nf4_layers"])

    largest = max(pipelines, key=lambda pipeline: pipeline["statistics"][driver.registers])
    print(
        f"{report['name']}, {report['driver']}: {len(pipelines)} pipelines. {largest['shader']} "
        f"takes the most registers, {largest['statistics'][driver.registers]}."
    )
