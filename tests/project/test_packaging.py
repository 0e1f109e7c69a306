"""The installed package."""

import shutil
import sys

import pytest
from helpers import ROOT, run
from prerequisites import installed, require

JOB = """
import shutil, sys
sys.modules.update(dict.fromkeys(["typing_extensions", "ml_dtypes", "numba", "torch"]))
import numpy as np, vkcompute as vkc, vkcompute.nn, vkcompute._cli.main
assert shutil.which("glslangValidator") is None and "site" in vkc.__file__
p = np.ones(3, np.float32)
optimizer = vkc.optim.Adam([p], lr=0.5, device="vulkan")
optimizer.step(gradients=[p.copy()])
print(p.round(4).tolist(), optimizer.compute.stats().dispatches)
"""


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_without_a_compiler(gpu, tmp_path, route):
    require(installed("hatchling"), "hatchling")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("vkcompute", "shaders"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        git = [
            require(shutil.which("git"), "git"),
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
        ]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *command, cwd=source)
        package = f"git+{source.as_uri()}"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", *install, package)
    shutil.rmtree(source)

    outside = dict(cwd=tmp_path, PYTHONPATH=site, PATH="")
    assert run(sys.executable, "-c", JOB, **outside).stdout == "[0.5, 0.5, 0.5] 1\n"
    assert "Chosen: vulkan" in run(site / "bin/vkcompute", "info", **outside).stdout
    assert (site / "vkcompute/py.typed").exists()
    assert (site / "vkcompute/_vulkan/shaders/include/update.glsl").exists()
