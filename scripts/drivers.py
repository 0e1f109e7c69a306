"""Run the tests with other drivers, Pythons and programs, set up under .drivers/. None needs a GPU.

The system's lavapipe gets the whole suite. With CI set, a driver that is missing is a failure.
"""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import trixie
from folders import ROOT, UnavailableError, conda_create, filled, run
from wine import windows_python

ON_THE_DEVICE = ["-m", "vulkan and not any_driver"]
# For --quick: what a driver can get wrong. The selftest and the tuner's other candidates are left
# to the whole run, since the current lavapipe takes minutes to compile them.
MOST = """array/test_arrays.py array/test_autocast.py array/test_capture.py
    array/test_user_kernels.py
    kernels/test_matmul.py
    kernels/test_matrix_units.py learning/test_direct_calls.py nn/test_nf4.py
    ops/test_values_and_gradients.py::test_special_values
    optim/test_low_precision.py::test_all_backends_and_layouts_round_alike
    project/test_docs.py::test_both_core_calls_learn_the_digits_on_vulkan
    vulkan/test_barriers.py vulkan/test_features.py vulkan/test_pipeline_cache.py
    vulkan/test_profile.py"""
# SwiftShader takes a second to compile each variant of a shader.
FEW = """array/test_arrays.py array/test_user_kernels.py
    kernels/test_matmul.py::test_a_nan_spoils_only_its_own_row learning/test_direct_calls.py
    ops/test_values_and_gradients.py::test_gathering_rows
    ops/test_values_and_gradients.py::test_special_values
    optim/test_low_precision.py::test_all_backends_and_layouts_round_alike
    project/test_docs.py::test_both_core_calls_learn_the_digits_on_vulkan
    vulkan/test_barriers.py"""
# Parts of names, for what Windows can get wrong: integers, files, signals and threads.
WINDOWS = """test_selftest test_arrays test_capture.py test_released test_stored test_saving 32_bits
    own_handler four_threads number_of_threads concurrent_writers core_calls README test_atomic"""
# They compile a loop for every optimizer.
LONG = "resuming_is_exact or a_run_moves or a_config_is_json"
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.15"
NO_TORCH = {"WITHOUT_OPTIONAL_PACKAGES": "1"}


def tests(names):
    return [f"tests/{name}" for name in names.split()]


def only(manifest):
    return {"VK_ICD_FILENAMES": str(manifest), "VK_DRIVER_FILES": str(manifest)}


def only_system_lavapipe():
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not manifests:
        raise UnavailableError("mesa-vulkan-drivers is not installed")
    return only(os.pathsep.join(map(str, manifests)))


@contextmanager
def system_lavapipe():
    yield [sys.executable], only_system_lavapipe()


@contextmanager
def current_lavapipe():
    """With conda-forge's loader and validation layer, which sees more hazards than Debian's."""
    packages = ["mesa-lavapipe", "libvulkan-loader", "vulkan-validation-layers"]
    prefix = filled("lavapipe", conda_create, packages)
    environment = only(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))) | {
        "VK_LAYER_PATH": str(prefix / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    yield [sys.executable], environment


def unpack_from_system_suite(folder, package):
    folder.mkdir()
    try:
        run("apt-get", "download", "-qq", package, cwd=folder)
    except UnavailableError:  # Old package lists name a version that is gone.
        run(*["sudo"] * (os.geteuid() != 0), "apt-get", "update", "-qq")
        run("apt-get", "download", "-qq", package, cwd=folder)
    run("dpkg", "-x", next(folder.glob("*.deb")), folder)


@contextmanager
def swiftshader():
    """Debian ships it inside Chromium, which is unpacked here and not installed."""
    folder = filled("swiftshader", unpack_from_system_suite, "chromium-common")
    yield [sys.executable], only(folder / "usr/lib/chromium/vk_swiftshader_icd.json")


@contextmanager
def gpu_compilers():
    """Mesa's drivers for GPUs, and the shims that stand in for their kernel drivers."""
    folder = filled("mesa", trixie.unpack, ["mesa-vulkan-drivers", "mesa-drm-shim"])
    yield [sys.executable], {"MESA_SYSROOT": str(folder)}


@contextmanager
def wine():
    driver = only_system_lavapipe()
    with windows_python() as (python, environment):
        yield python, driver | environment | NO_TORCH


def install_python(folder, version, _pyproject):
    conda_create(folder, [f"python={version}", "pip"])
    packages = ["--editable", f"{ROOT}[fast]", "hypothesis", "pytest", "pytest-xdist", "pyyaml"]
    run(folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", *packages)


@contextmanager
def other_python(version):
    pyproject = (ROOT / "pyproject.toml").read_text("utf-8")  # When it changes, install again.
    folder = filled(f"python-{version}", install_python, version, pyproject)
    yield [folder / "bin/python"], only_system_lavapipe() | NO_TORCH


def install_readers(folder, conda_packages, transformers):
    conda_create(folder, conda_packages)
    # It goes before this Python's own on the path, and so uses the same torch.
    target = "--target", folder / "old-transformers", "--no-deps", "--no-compile"
    run(sys.executable, "-m", "pip", "install", "--quiet", *target, *transformers)


@contextmanager
def other_programs():
    """Those that read the models which we write."""
    old = ["transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*"]
    folder = filled("other-programs", install_readers, ["llama.cpp=*=cpu*"], old)
    yield [sys.executable], {"OTHER_PROGRAMS": str(folder)}


# For each: what yields the Python and its environment, pytest's arguments, and more for --quick.
DRIVERS = {
    "lavapipe": (system_lavapipe, [], []),
    "current-lavapipe": (current_lavapipe, ON_THE_DEVICE, tests(MOST)),
    "swiftshader": (swiftshader, ON_THE_DEVICE, tests(FEW)),
    "gpu-compilers": (
        gpu_compilers,
        ["-rfP", *tests("vulkan/test_gpu_compilers.py")],
        ["-m", "not slow"],
    ),
    "other-programs": (other_programs, tests("lm/test_other_programs.py"), []),
    "wine": (wine, [], ["-k", f"({' or '.join(WINDOWS.split())}) and not ({LONG})"]),
    "oldest-python": (partial(other_python, OLDEST_PYTHON), [], ["-m", "not slow"]),
    "newest-python": (partial(other_python, NEWEST_PYTHON), [], ["-m", "not slow"]),
}


def outcome(name, quick, pytest_arguments):
    set_up, selection, subset = DRIVERS[name]
    print(f"\n== {name}", flush=True)
    try:
        with set_up() as (python, environment):
            command = [*python, "-m", "pytest", *selection, *subset * quick, *pytest_arguments]
            status = subprocess.call(
                command, cwd=ROOT, env=os.environ | environment | {"CI": "true"}
            )
    except UnavailableError as error:
        return f"{'FAILED' if os.environ.get('CI') else 'skipped'}: {error}"
    return "FAILED" if status else "passed"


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
