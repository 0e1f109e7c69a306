"""What to install when Vulkan is missing."""

import sys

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
