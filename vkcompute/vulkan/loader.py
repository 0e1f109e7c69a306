"""Finds the Vulkan loader, also where the `vulkan` package does not look."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from .._errors import NoDeviceError
from .api import Api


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
