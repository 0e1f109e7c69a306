"""The examples in the README, the docs and examples/ run as written."""

import re
import sys

import pytest
from helpers import NO_DRIVER, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(gpu, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VKCOMPUTE_DEVICE", gpu.device)
    namespace, before = {}, gpu.stats().dispatches
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert gpu.stats().dispatches > before


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def demo(**environment):
    result = run(sys.executable, "examples/digits.py", **environment)
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 95
    assert "Time per step" in result.stdout
    return result


@pytest.mark.slow
def test_the_demo_learns_on_vulkan(gpu):
    assert f"({gpu.device}), 440 dispatches" in demo(VKCOMPUTE_DEVICE=gpu.device).stdout


@pytest.mark.slow
def test_the_demo_learns_without_a_driver_and_says_how_to_get_one():
    result = demo(**NO_DRIVER)
    assert "Device: CPU" in result.stdout
    assert "install" in result.stderr
