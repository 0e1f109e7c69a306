"""The installed package, and the order of its layers."""

import ast
import shutil
import sys

import pytest
from helpers import ROOT, run

JOB = """
import shutil, sys
sys.modules.update(dict.fromkeys(["typing_extensions", "ml_dtypes", "numba", "torch"]))
import numpy as np, vkcompute as vkc, vkcompute.nn, vkcompute._selftest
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
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("vkcompute", "shaders"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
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
    assert (site / "vkcompute/_shaders/include/update.glsl").exists()


# Each may import only from its own line and those above it.
LAYERS = [
    "_errors _dtypes _interrupts _backend _shaders _maths _tape _files _extras",
    "vulkan",
    "cpu",
    "_devices _array _kernel _compute _parameter _contents _operators _capture",
    "learning ops",
    "optim nn",
    "torch thinc __init__ __main__ _cli _selftest _bench",
]
# Compute.learning is part of the interface, and loads its layer on first use.
UPWARD = {("_compute", "learning")}
ONLY_IN = {"torch": "torch", "thinc": "thinc", "vulkan": "vulkan", "numba": "cpu"}


def imports(path, depth):
    """Pairs of whether it is one of our layers, and the top-level name."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            if level in (0, depth):
                names = [module] if module else [alias.name for alias in node.names]
                yield from ((level > 0, name.split(".")[0]) for name in names)


def test_layers_import_only_those_beneath_and_frameworks_stay_in_their_adapters():
    level = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    for path in (ROOT / "vkcompute").rglob("*.py"):
        parts = path.relative_to(ROOT / "vkcompute").with_suffix("").parts
        for ours, name in imports(path, len(parts)):
            if not ours:
                assert ONLY_IN.get(name, parts[0]) == parts[0], (path, name)
            elif name != "__version__" and (parts[0], name) not in UPWARD:
                assert level[name] <= level[parts[0]], (path, name)
