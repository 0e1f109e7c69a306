"""`vkcompute selftest`: runs the checks on a device and on the CPU, and reports how they agree."""

import platform
import textwrap
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np

from .. import __version__
from .._array.compute import Compute, backend_behind
from .._base.device_info import MatrixShape
from .._base.dtypes import HostArray
from .._base.errors import Error
from .._engine.vulkan import VulkanBackend
from .._kernels.compiling import without_compiling
from .._vulkan.api import version_name
from .._vulkan.description import MemoryFlags
from .candidates import candidate_checks
from .checks import Check, all_checks

_TOLERANCE = 2e-5
# By the start of a check's name. Its forms round to 16 bits at different places.
_WIDER_TOLERANCES = {"float16 attention": 4e-3, "bfloat16 attention": 3e-2, "autocast": 4e-3}
_OFFER = ("features", "matrix_shapes")


def _difference(actual: HostArray, expected: HostArray) -> float:
    """The largest, relative to the largest value. Integers and non-finite values must be equal."""
    if expected.dtype.kind != "f" or not np.isfinite([actual, expected]).all():
        return 0.0 if np.array_equal(actual, expected, equal_nan=True) else 1.0
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))


def _run(name: str, check: Check, gpu: Compute) -> dict[str, Any]:
    try:
        with without_compiling():
            pairs = zip(check(gpu), check(Compute("cpu")), strict=True)
    except Error as error:
        return {"name": name, "passed": False, "difference": None, "error": repr(error)}
    difference = max(_difference(actual, expected) for actual, expected in pairs)
    tolerance = _WIDER_TOLERANCES.get(name.partition(":")[0], _TOLERANCE)
    return {"name": name, "passed": difference <= tolerance, "difference": difference}


def report(gpu: Compute) -> dict[str, Any]:
    backend = backend_behind(gpu)
    if not isinstance(backend, VulkanBackend):
        raise Error("selftest compares a Vulkan device with the CPU; choose a Vulkan device")
    description, start, before = backend.device.description, time.perf_counter(), gpu.stats()
    checks = [_run(name, check, gpu) for name, check in all_checks()]
    checks += [_run(name, check, gpu) for name, check in candidate_checks(backend)]
    return {
        "passed": all(check["passed"] for check in checks),
        "versions": {
            "vkcompute": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("numpy", "vulkan")},
        },
        "platform": platform.platform(),
        "device": asdict(description.info) | {"vulkan": version_name(description.version)},
        "limits": asdict(description.limits),
        "memory": [
            f"{'|'.join(str(flag.name) for flag in MemoryFlags if flag in flags) or 'none'} "
            f"in heap {heap} of {description.heap_sizes[heap] >> 20} MiB"
            for _, flags, heap in description.memory_types
        ],
        "checks": checks,
        "dispatches": gpu.stats().dispatches - before.dispatches,
        "seconds": round(time.perf_counter() - start, 1),
    }


def offer(features: Sequence[str], matrix_shapes: Sequence[MatrixShape]) -> list[str]:
    """Lines that list a device's optional features."""
    shapes = ", ".join(map(str, matrix_shapes))
    texts = [f"features: {', '.join(features) or 'none'}", shapes and f"matrices: {shapes}"]
    return [line for text in texts for line in textwrap.wrap(text, 90, subsequent_indent="  ")]


def as_text(data: dict[str, Any]) -> str:
    lines = [f"platform: {data['platform']}"]
    for section in ("versions", "device", "limits"):
        pairs = (f"{k} {v}" for k, v in data[section].items() if k not in _OFFER)
        lines.append(f"{section}: " + ", ".join(pairs))
    lines += offer(*(data["device"][key] for key in _OFFER))
    lines += [f"memory: {line}" for line in data["memory"]] + [""]
    for check in data["checks"]:
        detail = check.get("error") or f"largest difference {check['difference']:.1e}"
        lines.append(f"{'ok' if check['passed'] else 'FAILED':8}{check['name']:56}{detail}")
    passed = sum(check["passed"] for check in data["checks"])
    lines.append(
        f"\n{passed} of {len(data['checks'])} checks passed, with {data['dispatches']} dispatches "
        f"in {data['seconds']} s."
    )
    return "\n".join(lines)
