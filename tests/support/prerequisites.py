"""A pytest plugin for machines that lack something: the run does what it can, and says what not.

Without the validation layer, tests run unvalidated. Without a device, an optional package or a
program, a test skips when it first uses that, and its neighbours in the file still run. In CI these
are failures; docs/contributing.md has the exceptions.
"""

import builtins
import ctypes
import os
import re
import shutil
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

import vkcompute as vkc
from vkcompute._vulkan import loader
from vkcompute._vulkan.shaders import compiler

CI = bool(os.environ.get("CI"))
UNDER_WINE = os.name == "nt" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
# References, frameworks and tools. A missing package that is not named here is always an error.
OPTIONAL = """accelerate autograd build datasets expecttest gguf hatchling huggingface_hub jinja2
    lion_pytorch matplotlib pandas peft psutil pyarrow schedulefree sentence_transformers
    sentencepiece sklearn spacy tensorboard thinc tokenizers tomli torch transformers trl
    webencodings""".split()  # noqa: SIM905

_MAY_SKIP = not CI or "WITHOUT_OPTIONAL_PACKAGES" in os.environ
_NO_DEVICE = "it needs a device. "
_CUT_SHORT = pytest.StashKey[bool]()
_NOTES = pytest.StashKey[list]()


def installed(package):
    return find_spec(package) is not None


_ABSENT = [package for package in OPTIONAL if not installed(package)]


def require(found, what):
    """Returns `found`. If it is empty, the test ends here."""
    __tracebackhide__ = True
    if not found and _MAY_SKIP:
        pytest.skip(f"{what} is not installed", allow_module_level=True)
    if not found:
        pytest.fail(f"{what} is not installed, and CI needs it")
    return found


def no_device(error):
    if CI:
        raise error
    pytest.skip(f"{_NO_DEVICE}{error}")


def skip_if_explained(message):
    """Ends the test if an error, perhaps of another process, only says that something is absent."""
    for package in re.findall(r"No module named '?(\w+)|vkcompute\.\w+ needs (\w+);", message):
        require("".join(package) not in _ABSENT, "".join(package))
    if "compiling GLSL needs" in message:
        require(_has_glslang(), "glslang")


class _AbsentPackage:
    """What a test file imports instead. The file may name and subclass its parts; any use skips."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if builtins.__import__ is not _import_for_tests:  # Collection is over.
            self()
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments, **keywords):
        require(None, self._package)

    def __mro_entries__(self, bases):
        return (type(self._package, (), {"__new__": self}),)


def _import_for_tests(name, globals=None, *others, real=builtins.__import__, **keywords):
    """Only test files get a stand-in, so the code under test sees the machine as it is."""
    package, importer = name.partition(".")[0], (globals or {}).get("__file__") or ""
    if package in _ABSENT and Path(__file__).parents[1] in Path(importer).parents:
        return _AbsentPackage(package)
    return real(name, globals, *others, **keywords)


@contextmanager
def _skipping_for_imports():
    try:
        yield
    except Exception as error:
        # pytest wraps the errors of a test file's imports in one of its own.
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError):
                skip_if_explained(str(cause))
        raise


def _has_glslang():
    return bool(shutil.which("glslangValidator") or shutil.which("glslang"))


def _has_validation_layer():
    try:
        vk = loader.load()
    except vkc.NoDeviceError:
        return False
    layers = vk.enumerate("vkEnumerateInstanceLayerProperties")
    return any(vk.text(layer.layerName) == "VK_LAYER_KHRONOS_validation" for layer in layers)


def _why_unvalidated():
    if os.environ.get("VKCOMPUTE_VALIDATE") == "0":
        return "VKCOMPUTE_VALIDATE is 0"
    if _has_validation_layer():
        return None
    reason = "the validation layer, VK_LAYER_KHRONOS_validation, is not installed"
    if CI:
        raise pytest.UsageError(f"{reason}, and CI needs it")
    return reason


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    notes = config.stash[_NOTES] = []
    reason = _why_unvalidated()
    patch.setenv("VKCOMPUTE_VALIDATE", "0" if reason else "1")
    if reason:
        notes.append(f"Vulkan tests run UNVALIDATED: {reason}.")
    absent = _ABSENT + ["glslang"] * (not _has_glslang())
    if absent and _MAY_SKIP:
        notes.append(f"Tests that need these are skipped: {', '.join(absent)}.")
    if "glslang" in absent:
        patch.setattr(compiler, "find_compiler", lambda: require(None, "glslang"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    with pytest.MonkeyPatch.context() as patch:
        if _ABSENT and _MAY_SKIP and isinstance(collector, pytest.Module):
            patch.setattr(builtins, "__import__", _import_for_tests)
            patch.setattr(collector, "collect", _skipping_for_imports()(collector.collect))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("validated") and os.environ["VKCOMPUTE_VALIDATE"] == "0":
        pytest.skip("it needs the validation layer")
    with _skipping_for_imports():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipping_for_imports():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and " is not installed" in str(report.longrepr):
        item.stash[_CUT_SHORT] = True
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Fixtures assert afterwards that a shader ran, which a test that was cut short cannot meet."""
    with suppress(AssertionError) if _CUT_SHORT in item.stash else nullcontext():
        return (yield)


def pytest_terminal_summary(terminalreporter, config):
    """Unlike a header, this is also shown under -q."""
    reasons = [str(report.longrepr[2]) for report in terminalreporter.stats.get("skipped", [])]
    errors = [reason.partition(_NO_DEVICE)[2] for reason in reasons if _NO_DEVICE in reason]
    notes = [f"Vulkan tests were SKIPPED. {error}" for error in errors[:1]]
    for note in config.stash[_NOTES] + notes:
        terminalreporter.write_line(note, yellow=True, bold=True)
