"""Sets up Windows Python under Wine, which passes Vulkan calls on to the system's loader."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trixie
from folders import conda_create, filled, run

PYTHON_VERSION = "3.11"
# Before NumPy 2, the default integer has 32 bits on Windows.
WHEELS = [
    "numpy==1.26.*",
    "numba",
    "filelock",
    "ml_dtypes",
    "platformdirs",
    "safetensors",
    "scikit-learn",
    "tqdm",
    "vulkan",
]
# pip takes the markers of the platform that it runs on, so it would leave out pytest's colorama.
WHEELS += ["hypothesis", "pytest", "pytest-xdist", "pyyaml", "colorama"]


def unpack_wine(folder, libraries, wine):
    """Debian 12's Wine 8 lacks bcryptprimitives.dll, without which safetensors does not load."""
    trixie.unpack(folder, libraries, wine)
    programs, path = folder / "usr/lib/wine", folder / trixie.LIBRARIES
    linker = folder / trixie.LINKER
    # Wine starts its own programs again and again, so they must name the linker themselves.
    for program in ("wine64", "wineserver64"):
        patchelf = [linker, "--library-path", path, folder / "usr/bin/patchelf"]
        changes = ["--set-interpreter", linker, "--force-rpath", "--set-rpath", path]
        run(*patchelf, *changes, programs / program)
    # Both of these would otherwise look under /usr.
    (programs / "wineserver64").replace(programs / "wineserver")
    (folder / "usr/share/wine/wine").symlink_to(".")
    # On installation, libwine takes a copy of zlib and marks it as its own.
    zlib = bytearray((folder / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (path / "wine/x86_64-windows/zlib1.dll").write_bytes(zlib)


def install_python(folder, version, wheels):
    conda_create(folder, [f"python={version}"], "--platform", "win-64")
    target = ["--target", folder / "Lib/site-packages", "--upgrade", "--python-version", version]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    run(*pip, *target, "--platform", "win_amd64", "--only-binary", ":all:", *wheels)


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@contextmanager
def windows_python():
    """Yields the command that starts it, and the environment that this needs."""
    # Most of Wine's dependencies are for sound, video and screens.
    wine = filled(
        "wine", unpack_wine, ["libunwind8", "patchelf"], ["wine64", "libwine", "libz-mingw-w64"]
    )
    python = filled("windows-python", install_python, PYTHON_VERSION, WHEELS)
    programs, glslang = wine / "usr/lib/wine", shutil.which("glslangValidator")
    path = [python] + [Path(__file__).with_name("wine-glslang")] * bool(glslang)
    environment = {
        "WINEPREFIX": str(wine / "prefix"),
        "WINEPATH": ";".join(map(windows_path, path)),
        "WINEDEBUG": "-all",
        # No offers to install .NET and a browser, no menu entries, and no window after a crash.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "HOST_GLSLANG": glslang or "",
        "VKCOMPUTE_VALIDATE": "0",  # Wine shows a Windows program none of the system's layers.
    }
    try:
        yield [programs / "wine64", python / "python.exe"], environment
    finally:
        subprocess.run([programs / "wineserver", "--kill"], env=os.environ | environment)
