"""The report on a GPU, and the benchmarks' check of results. No test looks at a speed."""

import re
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from helpers import ROOT

import vkcompute as vkc

# test_selftest.py runs the whole of it.
SHORT_SELFTEST = """
from vkcompute._cli import main, selftest
checks = [*selftest.all_checks()][:2]
selftest.all_checks, selftest.candidate_checks = lambda: checks, lambda backend: []
raise SystemExit(main.main())
"""


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.mark.slow
@pytest.mark.any_driver
def test_the_report_runs_from_end_to_end(gpu, tmp_path, benchmark_module, monkeypatch):
    def with_a_short_selftest(*arguments, **options):
        is_selftest = "selftest" in arguments
        return real(
            *(("-c", SHORT_SELFTEST, *arguments[2:]) if is_selftest else arguments), **options
        )

    hardware = benchmark_module("hardware")
    real, brief = (
        hardware.run_python,
        ["--only", "4 tensors", "-n0", "tests/vulkan/test_barriers.py"],
    )
    monkeypatch.setattr(hardware, "run_python", with_a_short_selftest)
    flags = "--device", gpu.device, "--out", str(tmp_path / "report.md"), *brief
    monkeypatch.setattr(sys, "argv", ["hardware.py", *flags])
    with pytest.raises(SystemExit, match="False"):
        hardware.main()
    report = (tmp_path / "report.md").read_text("utf-8")
    assert report.startswith(f"# vkcompute {vkc.__version__} on {gpu.name}\n")
    assert re.search(r"\| Selftest \| passed \| (\d+) of \1 checks passed", report)
    assert re.search(r"\| Tests \| passed \| [1-9]\d* passed, 0 failed", report)
    assert f"| Benchmarks | passed | 1 of 1 were timed, beside torch {torch.__version__}" in report
    assert re.search(r"\| Adam, 4 tensors of 64 \| vkcompute \|.*\n\|  \| torch \w+, fused", report)
    assert str(ROOT) not in report


def test_failures_and_tests_that_had_no_time_are_reported(benchmark_module):
    cases = ElementTree.fromstring("""<suite>
        <testcase classname="a" name="good"/>
        <testcase classname="a" name="bad"><failure message="off by 3"/></testcase>
        <testcase classname="a" name="late"><skipped message="out of time"/></testcase>
    </suite>""")
    part = benchmark_module("hardware").summarize_tests([*cases], "UNVALIDATED", "status 1")
    assert not part.passed
    assert part.summary == (
        "1 passed, 1 failed, 1 skipped. For 1 of those there was no time. "
        "They ran without the validation layer."
    )
    assert "a::bad\n    off by 3" in part.details


def test_a_part_that_hangs_or_crashes_is_reported(benchmark_module):
    run_python = benchmark_module("hardware").run_python
    assert "stopped after" in run_python("-c", "import time; time.sleep(60)", seconds=0.1)[1]
    output, trouble = run_python("-c", "print('so far'); raise SystemExit('why')", seconds=60)
    assert (output, trouble) == ("so far\n", "It ended with status 1.\nwhy\n")


@pytest.mark.parametrize("betas", [(0.8, 0.999), (0.9, 0.9)])
def test_a_race_notices_wrong_moments(benchmark_module, betas):
    contenders, race = benchmark_module("contenders"), benchmark_module("compare").race
    ours = partial(contenders.ours, "cpu", numba=False)
    peer = partial(contenders.torch_optimizer, "cpu")
    assert race({"ours": ours, "peer": peer}, [64], rounds=2).keys() == {"ours", "peer"}
    with pytest.raises(AssertionError, match="peer is off"):
        race({"ours": ours, "peer": partial(peer, betas=betas)}, [64], rounds=2)


@pytest.mark.parametrize(
    ("name", "uuid", "cards", "index"),
    [
        ("NVIDIA A", "0b", [("NVIDIA A", "0-a"), ("NVIDIA A", "0-b")], 1),
        ("NVIDIA B (NVK)", "", [("NVIDIA A", "0-a"), ("NVIDIA B", "0-b")], 1),
        ("AMD Radeon 780M", "0c", [("NVIDIA A", "0-a")], None),
    ],
)
def test_torch_is_timed_only_on_the_same_card(
    benchmark_module, monkeypatch, name, uuid, cards, index
):
    devices, chosen = benchmark_module("torch_devices"), []
    info = vkc.DeviceInfo(0, name, "discrete", 0, "", uuid)
    properties = [SimpleNamespace(name=name, uuid=uuid) for name, uuid in cards]
    monkeypatch.setattr(devices, "info_of", lambda gpu: info)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert (devices.same_card(None), chosen) == ((None, []) if index is None else ("cuda", [index]))
