"""Raw access to Vulkan through the `vulkan` package's cffi declarations.

The package's own wrappers are not used. They cost 3 to 25 µs a call, mistake some error codes,
and let the targets of nested pointers die early.
"""

import re
from functools import cache
from typing import Any

from .._base.errors import DeviceLostError, Error, OutOfMemoryError

Handle = Any
WHOLE_SIZE = 2**64 - 1


def make_version(major: int, minor: int, patch: int = 0) -> int:
    return major << 22 | minor << 12 | patch


def version_name(version: int) -> str:
    return f"{version >> 22}.{version >> 12 & 0x3FF}"


VERSION_1_1, VERSION_1_2, VERSION_1_3 = (make_version(1, minor) for minor in (1, 2, 3))


_ERRORS = {
    "VK_ERROR_OUT_OF_HOST_MEMORY": OutOfMemoryError,
    "VK_ERROR_OUT_OF_DEVICE_MEMORY": OutOfMemoryError,
    "VK_ERROR_TOO_MANY_OBJECTS": OutOfMemoryError,
    "VK_ERROR_MEMORY_MAP_FAILED": OutOfMemoryError,
    "VK_ERROR_DEVICE_LOST": DeviceLostError,
}


@cache
def _structure_type(struct_name: str) -> str:
    """VkPhysicalDevice16BitStorageFeatures gives ..._PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES."""
    words = re.findall(r"\d+Bit|\d+|Float16|Int8|ID|[A-Z][a-z]+|[A-Z]+$", struct_name[2:])
    return "VK_STRUCTURE_TYPE_" + "_".join(words).upper()


class Api:
    """Vulkan's functions and constants as attributes, and helpers for calling them."""

    def __init__(self, ffi: Any, lib: Any) -> None:
        self.ffi = ffi
        self.NULL = ffi.NULL
        self._lib = lib

    def __getattr__(self, name: str) -> Any:
        try:
            value = getattr(self._lib, name)
        except self.ffi.error as error:  # It is declared, but this loader lacks it.
            raise AttributeError(name) from error
        setattr(self, name, value)
        return value

    def struct(self, name: str, **fields: Any) -> Any:
        """A new struct, with its sType set, that keeps alive whatever it points to.

        A list becomes an array and a str a C string.
        """
        ffi = self.ffi
        struct = ffi.new(f"{name} *")
        if hasattr(struct, "sType"):
            struct.sType = getattr(self, _structure_type(name))
        targets = [fields]
        for field, value in fields.items():
            if isinstance(value, str):
                value = ffi.new("char[]", value.encode())
            elif isinstance(value, list):
                items = [ffi.new("char[]", v.encode()) if isinstance(v, str) else v for v in value]
                item_type = ffi.typeof(getattr(struct, field)).item
                value = ffi.new(ffi.getctype(item_type, "[]"), items) if items else ffi.NULL
                targets.append({field: items})
            setattr(struct, field, value)
            targets.append({field: value})
        return ffi.gc(struct, lambda _: targets)

    def check(self, result: int, function: str) -> None:
        if result < 0:
            code = self.ffi.typeof("VkResult").elements.get(result, f"error {result}")
            raise _ERRORS.get(code, Error)(f"{function} failed with {code}")

    def call(self, function: str, *arguments: Any) -> None:
        self.check(getattr(self, function)(*arguments) or 0, function)

    def get(self, function: str, *arguments: Any) -> Any:
        """Call a function whose last argument is its output, and return that."""
        output = self.ffi.new(self._output_type(function))
        self.call(function, *arguments, output)
        return output[0]

    def enumerate(self, function: str, *arguments: Any) -> Any:
        """Call a function whose last arguments are a count and an array, and return the array.

        Its items are valid only while the array is held.
        """
        count = self.ffi.new("uint32_t *")
        self.call(function, *arguments, count, self.NULL)
        items = self.ffi.new(self.ffi.getctype(self._output_type(function).item, "[]"), count[0])
        if count[0]:
            self.call(function, *arguments, count, items)
        return items if count[0] == len(items) else self.enumerate(function, *arguments)

    def device_procedure(self, device: Handle, name: str) -> Any:
        """A function that the loader need not export."""
        return self.ffi.cast(f"PFN_{name}", self.vkGetDeviceProcAddr(device, name.encode()))

    def text(self, characters: Any) -> str:
        return str(self.ffi.string(characters).decode(errors="replace"))

    def _output_type(self, function: str) -> Any:
        return self.ffi.typeof(getattr(self._lib, function)).args[-1]
