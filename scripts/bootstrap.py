"""Installs vkcompute with an extra into .venv, then gives that Python any further arguments.

Where there is apt, it first installs the missing system packages. The Makefile calls this script,
and on a system without make you can:

    python scripts/bootstrap.py dev -m pytest
"""

# Old Pythons must get as far as the message that refuses them, so this file avoids newer syntax.

import argparse
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON, OLDEST_TORCH = (3, 10), (2, 6)

VULKAN = ["libvulkan1", "mesa-vulkan-drivers", "glslang-tools", "vulkan-validationlayers"]
SYSTEM_PACKAGES = {
    "demo": VULKAN,
    "lm": VULKAN,
    "dev": [*VULKAN, "git", "spirv-tools", "spirv-cross"],
    "bench": VULKAN,
}


def output(*command):
    """What the command prints, or "" if it fails."""
    try:
        printed = subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return printed.decode().strip()


def run(*command):
    if subprocess.call(list(map(str, command)), cwd=str(ROOT)):
        sys.exit("This failed: " + " ".join(map(str, command)))


def release(version):
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def check_python():
    """Once .venv exists, its Python is the one that counts."""
    if PYTHON.exists():
        found = release(output(PYTHON, "--version"))
        which, advice = PYTHON, f"Delete {VENV}, then run"
    else:
        found, which, advice = sys.version_info[:2], sys.executable, "Run"
    if found < OLDEST_PYTHON:
        problem = "is {}.{}".format(*found) if found else "does not start"
        sys.exit(
            "vkcompute needs Python {}.{} or newer, but ".format(*OLDEST_PYTHON)
            + f"{which} {problem}. {advice} this with a newer one, as in `make PYTHON=python3.12` "
            "or `py -3.12 scripts\\bootstrap.py`."
        )


def install_system_packages(extra):
    missing = [
        package
        for package in SYSTEM_PACKAGES[extra]
        if "installed" not in output("dpkg-query", "-Wf", "${db:Status-Status} ", package).split()
    ]
    if importlib.util.find_spec("ensurepip") is None:
        missing.append("python3-venv")
    if not missing:
        return
    print("Installing with apt:", *missing, flush=True)
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if os.geteuid() != 0:
        apt = ["env", "sudo", *apt]  # Through env, a missing sudo is only another failure.
    subprocess.call([*apt, "update"])  # One unreachable source need not stop the install.
    install = [*apt, "install", "-y", "--no-install-recommends", *missing]
    if subprocess.call(install, stdout=subprocess.DEVNULL):
        print("They could not be installed. To do it yourself: sudo apt install", *missing)


def requirements(extra):
    """`dev` pins torch. One that is already here may be a build for a GPU, so it stays."""
    torch = output(PYTHON, "-c", "import importlib.metadata as m; print(m.version('torch'))")
    if extra == "dev" and release(torch) >= OLDEST_TORCH:
        print(f"Keeping torch {torch}, which is already there", flush=True)
        return ["--editable", ".[test]", f"torch=={torch}"]
    return ["--editable", f".[{extra}]"]


def install_python_packages(extra):
    """It needs no network, and does nothing, until pyproject.toml changes."""
    stamp = VENV / f".installed-{extra}"
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing vkcompute[{extra}] into .venv", flush=True)
    if not PYTHON.exists():
        run(sys.executable, "-m", "venv", VENV)
    elif not output(PYTHON, "-m", "pip", "--version"):  # uv makes environments without it.
        run(PYTHON, "-m", "ensurepip")
    run(PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *requirements(extra))
    stamp.write_text(digest)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("extra", choices=SYSTEM_PACKAGES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the Python in .venv")
    options = parser.parse_args()
    check_python()
    if shutil.which("apt-get"):
        install_system_packages(options.extra)
    install_python_packages(options.extra)
    if options.arguments:
        # Packages are installed uncompiled, which is quicker. Python compiles what gets imported.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [str(PYTHON), *options.arguments]
        if os.name == "nt":  # Its exec does not wait, and loses the exit status.
            sys.exit(subprocess.call(command))
        sys.stdout.flush()
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
