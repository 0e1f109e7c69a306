"""Finds the Vulkan loader, also where the `vulkan` package does not look, or says what to get."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from .._base.errors import NoDeviceError
from .api import Api

_ADVICE = {
    "linux": (
        "On Linux, install the Vulkan loader and a driver. Debian and Ubuntu: `sudo apt install "
        "libvulkan1 mesa-vulkan-drivers`. Fedora: `sudo dnf install vulkan-loader "
        "mesa-vulkan-drivers`. Arch: `sudo pacman -S vulkan-icd-loader` and `vulkan-radeon` or "
        "`vulkan-intel`. For an NVIDIA card, install NVIDIA's driver."
    ),
    "darwin": "On macOS, run `brew install vulkan-loader molten-vk`, or install the Vulkan SDK.",
    "win32": (
        "On Windows, install the current graphics driver from AMD, Intel or NVIDIA; it includes "
        "Vulkan."
    ),
}


def what_to_install() -> str:
    return _ADVICE.get(sys.platform, _ADVICE["linux"])


def candidates(platform: str) -> list[Path]:
    """Places that the system's search for a bare library name leaves out."""
    prefixes = [Path(prefix) for prefix in (os.environ.get("VULKAN_SDK"), sys.prefix) if prefix]
    if platform == "win32":
        return [p / folder / "vulkan-1.dll" for p in prefixes for folder in ("Bin", "Library/bin")]
    if platform != "darwin":
        return [prefix / "lib/libvulkan.so.1" for prefix in prefixes]
    sdks = sorted(Path(os.path.expanduser("~/VulkanSDK")).glob("*/macOS"), reverse=True)
    prefixes += [Path("/opt/homebrew"), Path("/usr/local"), *sdks]
    return [prefix / "lib/libvulkan.1.dylib" for prefix in prefixes]


def load() -> Api:
    if sys.platform == "darwin":
        # MoltenVK reads this as it loads. Its fast maths would reorder sums and assume away NaNs.
        os.environ["MVK_CONFIG_FAST_MATH_ENABLED"] = "0"
        # Without it, macOS 26 ends sustained work on the GPU while the display is on.
        os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    try:
        import vulkan
    except OSError as error:
        # The package takes no path. Its declarations, imported before it gave up, open any.
        declarations = sys.modules.get("vulkan._vulkancache")
        for path in candidates(sys.platform):
            if declarations is not None and path.is_file():
                with suppress(OSError):  # such as a library for another architecture
                    return Api(declarations.ffi, declarations.ffi.dlopen(str(path)))
        raise NoDeviceError("the Vulkan loader was not found") from error
    except ImportError as error:
        raise NoDeviceError(f"the `vulkan` package cannot be imported ({error})") from error
    return Api(vulkan.ffi, vulkan.lib)
