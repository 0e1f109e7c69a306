"""Run the tests on each software Vulkan driver that can be set up here, under .drivers/.

The system's driver gets the whole suite. With CI set, a driver that is missing is a failure.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".drivers"

ON_THE_DEVICE = ["-m", "vulkan and not any_driver"]
# For --quick: what a driver can get wrong. Every shader and option, transfers, barriers and limits.
MOST = """arrays barriers capture device_shapes direct_calls fused_options host_arrays kernels
    low_precision matmul nn ops optimizers parameters profile"""
# SwiftShader takes a second to compile each variant of a shader.
FEW = """arrays barriers direct_calls kernels matmul.py::test_the_large_tiles
    low_precision.py::test_all_backends_and_layouts_round_alike ops.py::test_gathering_rows
    ops.py::test_special_values"""


def tests(names):
    return [f"tests/test_{name}{'' if '::' in name else '.py'}" for name in names.split()]


class UnavailableError(Exception):
    pass


def run(*command, cwd=None):
    try:
        subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(error) from error


def only(manifest):
    return {"VK_ICD_FILENAMES": str(manifest), "VK_DRIVER_FILES": str(manifest)}


def system_lavapipe():
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not manifests:
        raise UnavailableError("mesa-vulkan-drivers is not installed")
    return only(os.pathsep.join(map(str, manifests)))


def current_lavapipe():
    """With conda-forge's loader and validation layer, which sees more hazards than Debian's."""
    prefix = HOME / "lavapipe"
    if not (prefix / "share/vulkan/explicit_layer.d").exists():
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if conda is None:
            raise UnavailableError("it needs micromamba, mamba or conda")
        print("Installing lavapipe from conda-forge", flush=True)
        packages = ["mesa-lavapipe", "libvulkan-loader", "vulkan-validation-layers"]
        run(
            conda,
            "create",
            "-qy",
            "-p",
            prefix,
            "--override-channels",
            "-c",
            "conda-forge",
            *packages,
        )
    return only(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))) | {
        "VK_LAYER_PATH": str(prefix / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }


def swiftshader():
    """Debian ships it inside Chromium, which is unpacked here and not installed."""
    folder = HOME / "swiftshader"
    manifest = folder / "usr/lib/chromium/vk_swiftshader_icd.json"
    if not manifest.exists():
        print("Unpacking SwiftShader from Debian's chromium-common", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            run("apt-get", "download", "-qq", "chromium-common", cwd=folder)
        except UnavailableError:  # Old package lists name a version that is gone.
            run(*["sudo"] * (os.geteuid() != 0), "apt-get", "update", "-qq")
            run("apt-get", "download", "-qq", "chromium-common", cwd=folder)
        run("dpkg", "-x", next(folder.glob("*.deb")), folder)
    return only(manifest)


DRIVERS = {
    "lavapipe": (system_lavapipe, [], []),
    "current-lavapipe": (current_lavapipe, ON_THE_DEVICE, tests(MOST)),
    "swiftshader": (swiftshader, ON_THE_DEVICE, tests(FEW)),
}


def outcome(name, quick, pytest_arguments):
    set_up, selection, subset = DRIVERS[name]
    print(f"\n== {name}", flush=True)
    try:
        environment = os.environ | set_up() | {"CI": "true"}
    except UnavailableError as error:
        return f"{'FAILED' if os.environ.get('CI') else 'skipped'}: {error}"
    command = [sys.executable, "-m", "pytest", *selection, *subset * quick, *pytest_arguments]
    return "FAILED" if subprocess.run(command, cwd=ROOT, env=environment).returncode else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--only", action="append", choices=DRIVERS)
    parser.add_argument("--quick", action="store_true", help="a subset on the further drivers")
    arguments, pytest_arguments = parser.parse_known_args()
    outcomes = {
        name: outcome(name, arguments.quick, pytest_arguments) for name in arguments.only or DRIVERS
    }
    print("", *(f"{name}: {result}" for name, result in outcomes.items()), sep="\n")
    sys.exit(any(result.startswith("FAILED") for result in outcomes.values()))


if __name__ == "__main__":
    main()
