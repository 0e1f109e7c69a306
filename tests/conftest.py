"""Every test runs under the validation layer, and fails on any of its messages.

support/prerequisites.py decides what happens on a machine without that layer, or without torch.
"""

import gc
import logging
import os
import time
from dataclasses import replace
from functools import cache
from itertools import count

import prerequisites
import pytest
from helpers import slow
from hypothesis import HealthCheck, settings
from shapes import SHAPES

import vkcompute as vkc
from vkcompute._array import capture
from vkcompute._array.compute import compute_on
from vkcompute._cli.candidates import WORKLOADS
from vkcompute._engine.cpu import CPU
from vkcompute._engine.runtime import runtime
from vkcompute._engine.vulkan import VulkanBackend

if prerequisites.installed("torch"):
    import torch

    torch.set_num_threads(1)  # Its idle threads spin, and would slow the other workers.
    # Else pytest gives this logger a handler, for which torch.export writes long reports.
    logging.getLogger("torch.__trace").propagate = True
os.environ["VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC"] = "1"
DEVICE = os.environ.pop("VKCOMPUTE_DEVICE", "vulkan")
# `make test-drivers` sets up what this file needs.
collect_ignore = [] if "MESA_SYSROOT" in os.environ else ["vulkan/test_gpu_compilers.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

unknown_drivers = count(1000)
messages = []
collector = logging.Handler()
collector.emit = lambda record: messages.append(record.getMessage())
logging.getLogger("vkcompute.validation").addHandler(collector)


def pytest_addoption(parser):
    parser.addoption("--skip-after", type=float, help="skip the tests left at this Unix time")


def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("--skip-after") or float("inf")):
        pytest.skip("out of time")


def pytest_configure(config):
    config.pluginmanager.register(prerequisites)


def pytest_generate_tests(metafunc):
    marks = [*metafunc.definition.iter_markers()]
    is_given = any(mark.name == "parametrize" and "compute" in mark.args[0] for mark in marks)
    if "compute" in metafunc.fixturenames and not is_given:
        vulkan_only = any(mark.name == "vulkan_only" for mark in marks)
        backends = ["vulkan"] if vulkan_only else ["vulkan", "cpu"]
        for mark in marks:
            if mark.name in ("with_numba", "with_card"):
                backend = mark.name.removeprefix("with_")
                backends.append(slow(backend) if mark.kwargs.get("slow") else backend)
        metafunc.parametrize("compute", backends, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or params.get("compute") in ("vulkan", "card"):
            item.add_marker("vulkan")


@pytest.fixture(scope="session", autouse=True)
def _session(tmp_path_factory):
    os.environ["VKCOMPUTE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.setdefault("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
    yield
    runtime.shut_down()
    assert not messages


@pytest.fixture(autouse=True)
def _no_earlier_garbage():
    """Tests share devices, so earlier arrays could be freed while this one counts bytes."""
    gc.collect()
    gc.freeze()  # Otherwise each collection would walk through all of torch.


@pytest.fixture(autouse=True)
def validation_messages():
    yield messages
    found, messages[:] = messages[:], []
    assert not found, "\n".join(found)


@cache
def pass_trials():
    """Otherwise they would count among the dispatches of whichever test came first."""
    with vkc.Compute(DEVICE) as compute:
        for choice in WORKLOADS:
            compute._backend.chosen(choice)


@pytest.fixture
def gpu():
    """The Vulkan device itself, for tests of what only that has."""
    try:
        pass_trials()
        compute = vkc.Compute(DEVICE)
    except vkc.Error as error:
        prerequisites.no_device(error)
    with compute:
        yield compute


@pytest.fixture(scope="session")
def open_cards():
    """One stays open for all the tests, so that its shaders are compiled once."""
    backends = []
    yield backends
    for backend in backends:
        backend.device.close()


@pytest.fixture
def as_a_card(vk, description, open_cards):
    """The real device under the description of a GPU."""
    if not open_cards:
        fields = SHAPES["discrete"](description) | dict(driver_id=next(unknown_drivers))
        open_cards.append(VulkanBackend(vk, replace(description, **fields)))
    return compute_on(open_cards[0])


@pytest.fixture
def compute(request, monkeypatch):
    """Vulkan, where the test fails unless a shader ran, and NumPy on the CPU.

    The marks `with_numba`, `with_card`, `vulkan_only` and `no_shader` change that.
    """
    backend = request.param
    if backend != "numba":
        monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    if backend in ("cpu", "numba"):
        CPU.cache.discard(lambda _: True)  # A prepared call has already chosen its loops.
        yield vkc.Compute("cpu")
        return
    device = request.getfixturevalue("gpu")
    if backend == "card":
        device = request.getfixturevalue("as_a_card")
    before = device.stats().dispatches
    yield device
    if not request.node.get_closest_marker("no_shader"):
        assert device.stats().dispatches > before, "no shader ran"


@pytest.fixture(params=["host", "device"])
def place(request, compute):
    """Copies an array to where the parameters of this test live."""
    return compute.array if request.param == "device" else lambda array: array.copy()


@pytest.fixture
def muon_in_full_precision(monkeypatch):
    """torch orthogonalizes in bfloat16, which would hide small errors."""
    if prerequisites.installed("torch"):
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.fixture
def recordings(monkeypatch):
    """Gets an item for each recording that a captured function makes."""
    made, real = [], capture.Recording
    monkeypatch.setattr(capture, "Recording", lambda *given: made.append(1) or real(*given))
    return made


@pytest.fixture(params=[False, True], ids=["traced", "static"])
def static(request):
    return request.param


@pytest.fixture
def description(gpu):
    return gpu._backend.device.description


@pytest.fixture
def vk(gpu):
    return gpu._backend.device.vk


@pytest.fixture
def narrowed(vk, description):
    """Opens the real device anew under a changed description: other fields, or other limits."""
    backends = []

    def open_device(limits=None, **fields):
        if isinstance(limits, dict | None):
            limits = replace(description.limits, **(limits or {}))
        fields.setdefault("driver_id", next(unknown_drivers))  # so that it remembers no speeds
        backends.append(VulkanBackend(vk, replace(description, limits=limits, **fields)))
        return compute_on(backends[-1])

    yield open_device
    for backend in backends:
        backend.device.close()


@pytest.fixture
def spy(vk, monkeypatch):
    """Returns a list that collects (name, arguments) for each call of these Vulkan functions."""

    def watch(*names):
        calls = []
        for name in names:

            def wrapper(*arguments, name=name, real=getattr(vk, name)):  # noqa: B008
                calls.append((name, arguments))
                return real(*arguments)

            monkeypatch.setattr(vk, name, wrapper)
        return calls

    return watch
