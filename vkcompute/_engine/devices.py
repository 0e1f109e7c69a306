"""From a device's name to its backend."""

import os
from collections.abc import Sequence

from .._base.device_info import DeviceInfo
from .._base.errors import NoDeviceError, UnknownDeviceError, warn_once
from .backend import Backend
from .cpu import CPU
from .runtime import runtime

_PREFERENCE = ("discrete", "integrated", "virtual", "software")


def devices() -> list[DeviceInfo]:
    """The Vulkan devices of this machine, or [] if there is none."""
    try:
        return [description.info for description in runtime.descriptions()]
    except NoDeviceError:
        return []


def device_name(device: object, default: str) -> str:
    """The name in its plain form. None stands for VKCOMPUTE_DEVICE, or else the default."""
    if device is None:
        device = os.environ.get("VKCOMPUTE_DEVICE", "").strip() or default
    if isinstance(device, DeviceInfo):
        return f"vulkan:{device.index}"
    if not isinstance(device, str):
        raise TypeError(
            "device must be 'auto', 'cpu', 'vulkan', 'vulkan:<index>' or part of a device's name, "
            f"not {device!r}"
        )
    return device.strip().lower()


def preference(info: DeviceInfo) -> int:
    """The lowest is the best."""
    return _PREFERENCE.index(info.kind)


def best_gpus(present: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Those of the best kind. A GPU is listed for each of its drivers, and here counts once."""
    kind, by_gpu = min(present, key=preference).kind, dict[object, DeviceInfo]()
    for info in present:
        if info.kind == kind:
            by_gpu.setdefault(info.uuid or info.index, info)
    return [*by_gpu.values()]


def local_rank() -> int | None:
    """Under torchrun, the number of this process on its machine."""
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None


def choose(name: str, present: Sequence[DeviceInfo]) -> DeviceInfo:
    """The best of the devices that the name fits. Ranks that name none take the best in turn."""
    if name in ("auto", "vulkan") and present:
        best = best_gpus(present)
        return best[(local_rank() or 0) % len(best)]
    wanted = f"vulkan:{name}" if name.isdigit() and len(name) < 3 else name  # 7600 is a name.
    fitting = [info for info in present if wanted == f"vulkan:{info.index}"]
    fitting = fitting or [info for info in present if wanted and wanted in info.name.lower()]
    if not fitting:
        listing = ", ".join(f"'vulkan:{info.index}' ({info.name})" for info in present)
        raise UnknownDeviceError(f"no device matches {name!r}; there are {listing} and 'cpu'")
    return min(fitting, key=preference)


def open_backend(name: str) -> Backend:
    """The one place where the CPU may stand in for Vulkan."""
    if name == "cpu":
        return CPU
    try:
        return _open_vulkan(name)
    except NoDeviceError as error:
        if name != "auto":
            raise
        warn_once(f"vkcompute runs on the CPU. {error}")
        return CPU


def _open_vulkan(name: str) -> Backend:
    descriptions = runtime.descriptions()
    info = choose(name, [description.info for description in descriptions])
    if name == "auto":
        descriptions[info.index].check_fit_for_updates()
        if info.kind == "software":
            warn_once(
                f"vkcompute found no GPU and runs on {info.name}, a software driver. "
                'device="cpu" is faster.'
            )
    return runtime.backend(descriptions[info.index])
