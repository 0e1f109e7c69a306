"""scripts/bootstrap.py, on a small project whose packages lie in a folder."""

import os
import shutil
import sys
import zipfile

import pytest
from helpers import ROOT, run, run_python

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import shutil

def build_editable(folder, config_settings=None, metadata_directory=None):
    shutil.copy("wheels/project-1-py3-none-any.whl", folder)
    return "project-1-py3-none-any.whl"
"""
EXTRAS = """Provides-Extra: dev
Provides-Extra: test
Requires-Dist: torch==2.13.0; extra == "dev"
Requires-Dist: torch>=2.6; extra == "test"
"""
TORCH = ["-c", "import importlib.metadata as m; print(m.version('torch'))"]


def write_wheel(folder, name, version, metadata=""):
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a clone"
    for name in ("scripts", "wheels"):
        (folder / name).mkdir(parents=True)
    shutil.copy(ROOT / "scripts/bootstrap.py", folder / "scripts")
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(BACKEND)
    write_wheel(folder / "wheels", "project", "1", EXTRAS)
    for version in ("2.5.1", "2.7.0+rocm6.3", "2.13.0"):
        write_wheel(folder / "wheels", "torch", version)
    return folder


def offline(project):
    """An empty PATH hides apt."""
    links = (project / "wheels").as_uri()
    return dict(cwd=project, PATH="", PIP_NO_INDEX=1, PIP_FIND_LINKS=links, PYTHONPATH=None)


def bootstrap(project, *arguments, **options):
    return run(sys.executable, "scripts/bootstrap.py", *arguments, **offline(project), **options)


@pytest.mark.slow
def test_it_installs_once_and_keeps_a_recent_torch(project):
    def torch_after_putting_in(version):
        bootstrap(project, "dev", "-m", "pip", "install", f"torch=={version}")
        with (project / "pyproject.toml").open("a") as file:
            file.write("# changed\n")
        return bootstrap(project, "dev", *TORCH).stdout.split()[-1]

    assert bootstrap(project, "dev", *TORCH).stdout.split()[-1] == "2.13.0"
    assert torch_after_putting_in("2.5.1") == "2.13.0"
    assert torch_after_putting_in("2.7.0+rocm6.3") == "2.7.0+rocm6.3"

    shutil.rmtree(project / "wheels")
    code = "import sys; print(sys.executable); sys.exit(7)"
    result = bootstrap(project, "dev", "-c", code, check=False)
    python = project / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    assert (result.stdout, result.returncode) == (f"{python}\n", 7)

    (project / "pyproject.toml").write_text(PYPROJECT)
    failure = bootstrap(project, "dev", "-c", code, check=False)
    assert (failure.returncode, "This failed" in failure.stderr) == (1, True)


def test_python_3_9_is_refused_before_anything_is_made(project):
    code = """
        import runpy, sys
        sys.version_info, sys.argv = (3, 9, 18, "final", 0), ["bootstrap.py", "dev"]
        runpy.run_path("scripts/bootstrap.py", run_name="__main__")
    """
    result = run_python(code, check=False, **offline(project))
    assert result.returncode == 1
    assert f"needs Python 3.10 or newer, but {sys.executable} is 3.9." in result.stderr
    assert not (project / ".venv").exists()


@pytest.mark.skipif(os.name == "nt", reason="the old Python is a shell script")
def test_an_environment_made_by_python_3_9_is_refused(project):
    python = project / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho Python 3.9.6\n")
    python.chmod(0o755)
    assert f"is 3.9. Delete {project / '.venv'}" in bootstrap(project, "dev", check=False).stderr
