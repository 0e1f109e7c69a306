"""The exceptions that vkcompute raises, apart from TypeError and ValueError, and its warnings."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger("vkcompute").warning("%s", message)


class Error(Exception):
    """The base of every failure that is not a wrong argument."""


class NoDeviceError(Error):
    """Vulkan was asked for and there is no usable device."""


class UnknownDeviceError(NoDeviceError, ValueError):
    """A name matches none of the devices present."""


class OutOfMemoryError(Error, MemoryError):
    """The device, or its driver, has no room for a request."""


class DeviceLostError(Error):
    """The driver gave up on the device. Its arrays are gone and it takes no more work."""


class ShaderError(Error):
    """A shader does not compile, is damaged, or needs more than the device offers."""


class CheckpointError(Error, ValueError):
    """Saved state is damaged, or does not fit this optimizer."""
