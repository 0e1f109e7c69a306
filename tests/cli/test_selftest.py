import json

import pytest

import vkcompute as vkc
from vkcompute._cli import selftest as _selftest
from vkcompute._cli.candidates import WORKLOADS
from vkcompute._cli.main import main
from vkcompute._engine.vulkan import VulkanBackend
from vkcompute._kernels.update.tables import LOADS
from vkcompute._vulkan.pipelines import Pipelines
from vkcompute._vulkan.shaders import SHIPPED_DIRECTORY


@pytest.mark.slow
def test_it_passes_and_runs_every_shipped_shader(gpu, capsys, monkeypatch):
    used, real = set(), Pipelines.shipped
    monkeypatch.setattr(
        Pipelines, "shipped", lambda s, name, c, *_: used.add(name) or real(s, name, c)
    )
    status = main(["selftest", "--device", gpu.device, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (status, report["passed"], report["device"]["name"]) == (0, True, gpu.name)
    unused = {path.stem for path in SHIPPED_DIRECTORY.glob("*.spv")} - used
    if "64 bits" not in gpu._backend.usable(LOADS):
        unused = {name for name in unused if not name.endswith("-wide")}
    assert all(name.startswith(("matmul-", "attention")) for name in unused)  # for other devices
    names = {check["name"] for check in report["checks"]}
    for choice in WORKLOADS:
        assert {f"{choice.name}: {name}" for name in gpu._backend.usable(choice)} <= names


def test_it_reports_wrong_numbers_and_errors(gpu, capsys, monkeypatch):
    def exhausted(*arguments):
        raise vkc.OutOfMemoryError("no room")

    checks = [
        check for check in _selftest.all_checks() if check[0] in ("transfers", "SGD", "Momentum")
    ]
    monkeypatch.setattr(_selftest, "all_checks", lambda: checks)
    monkeypatch.setattr(_selftest, "candidate_checks", lambda backend: [])
    monkeypatch.setattr(VulkanBackend, "write", exhausted)
    real = Pipelines.shipped
    monkeypatch.setattr(  # as if the driver lost the stores to the state
        Pipelines, "shipped", lambda s, name, c, *_: real(s, name, c._replace(has_state0=False))
    )
    assert main(["selftest", "--device", gpu.device]) == 1
    lines = [" ".join(line.split()[:3]) for line in capsys.readouterr().out.splitlines()]
    assert {"ok SGD largest", "FAILED Momentum largest", "1 of 3"} <= set(lines)
    assert "FAILED transfers OutOfMemoryError('no" in lines


def test_it_needs_a_vulkan_device(capsys):
    assert main(["selftest", "--device", "cpu"]) == 1
    assert "choose a Vulkan device" in capsys.readouterr().err
