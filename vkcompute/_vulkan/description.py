"""A physical device as plain data. The backend obeys this description and never asks again."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntFlag
from typing import Any, NamedTuple

from .._base.device_info import DeviceInfo, DeviceKind, MatrixShape
from .._base.disk_cache import Entry
from .._base.errors import Error, NoDeviceError
from . import features
from .api import VERSION_1_1, VERSION_1_2, VERSION_1_3, Api, Handle, make_version
from .instance import Instance

_KINDS: dict[int, DeviceKind] = {1: "integrated", 2: "discrete", 4: "software"}
# In the order of VkComponentTypeKHR.
_COMPONENT_TYPES = dict(
    enumerate(
        [f"float{bits}" for bits in (16, 32, 64)]
        + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    )
)
_BFLOAT16 = 1000141000
_AMD_OWN_DRIVERS, _INTEL = (1, 2), 0x8086  # by VkDriverId, and by vendor

_UPDATE_BUFFERS = 14  # in shaders/include/update.glsl, for a whole-tensor rule
PORTABILITY_SUBSET = "VK_KHR_portability_subset"
# An older validation layer reports these extensions' structs or shaders as errors.
_FIRST_LAYERS = {
    "VK_KHR_cooperative_matrix": make_version(1, 3, 255),
    "VK_KHR_shader_bfloat16": make_version(1, 4, 313),
    "VK_VALVE_shader_mixed_float_dot_product": make_version(1, 4, 350),
}
# Without resizable BAR the host sees 256 MiB of a card. An APU's carve-out is about as small.
_LARGEST_WINDOW = 2**29


class MemoryFlags(IntFlag):
    DEVICE_LOCAL = 1
    HOST_VISIBLE = 2
    HOST_COHERENT = 4
    HOST_CACHED = 8


class MemoryType(NamedTuple):
    type_index: int
    flags: MemoryFlags
    heap: int


@dataclass(frozen=True)
class Limits:
    """The defaults are the least that the specification allows."""

    workgroup_count: tuple[int, ...] = (65535, 65535, 65535)
    workgroup_size: tuple[int, ...] = (128, 128, 64)
    invocations: int = 128
    shared_bytes: int = 16384
    push_bytes: int = 128
    storage_range: int = 2**27
    uniform_range: int = 16384
    storage_buffers: int = 4
    uniform_buffers: int = 12
    allocation_count: int = 4096
    allocation_size: int = 2**30


@dataclass(frozen=True)
class Description:
    handle: Handle
    info: DeviceInfo
    version: int  # of Vulkan, as far as both the device and the instance go
    limits: Limits
    memory_types: tuple[MemoryType, ...]
    heap_sizes: tuple[int, ...]
    queue_family: int
    is_portability_subset: bool
    is_moltenvk: bool
    host_pointer_alignment: int
    timestamp_bits: int
    tick: float  # of a timestamp, in seconds
    driver_id: int  # which driver it is, whatever its version
    driver_build: bytes  # changes with every version
    # Whether its driver offers cooperative matrices that this chip runs no faster than plain code.
    has_slow_matrices: bool = False

    def check_fit_for_updates(self) -> None:
        if self.limits.storage_buffers < _UPDATE_BUFFERS:
            raise NoDeviceError(
                f"{self.info.name} allows {self.limits.storage_buffers} storage buffers in a "
                f"shader, and the optimizers need {_UPDATE_BUFFERS}."
            )

    def has(self, feature: str) -> bool:
        return feature in self.info.features

    def cache_entry(self, folder: str, version: bytes = b"") -> Entry:
        """There is one for each device and driver. An update of the driver outdates it."""
        name = f"{self.info.kind}-{self.info.uuid}-{self.driver_id}"
        return Entry(folder, name, self.driver_build + self.info.driver.encode() + version)

    @property
    def shares_memory(self) -> bool:
        """Whether all its heaps are the host's memory, and so equally near to it."""
        return self.info.kind in ("integrated", "software")

    @property
    def small_heaps(self) -> set[int]:
        """A card's mappable window or an APU's carve-out. The driver and the desktop need them."""
        local = {t.heap for t in self.memory_types if MemoryFlags.DEVICE_LOCAL in t.flags}
        small = {heap for heap in local if self.heap_sizes[heap] <= _LARGEST_WINDOW}
        if self.shares_memory:
            return small if len({t.heap for t in self.memory_types}) > len(small) else set()
        unmappable = {t.heap for t in self.memory_types if MemoryFlags.HOST_VISIBLE not in t.flags}
        return small - unmappable if local & unmappable else set()

    @property
    def own_heaps(self) -> set[int]:
        """Where arrays belong. To use any other heap is to spill."""
        if self.shares_memory:
            return {t.heap for t in self.memory_types}
        local = {t.heap for t in self.memory_types if MemoryFlags.DEVICE_LOCAL in t.flags}
        return local - self.small_heaps


def types_for_arrays(description: Description) -> list[MemoryType]:
    """Best first: the device's own memory, then the system's, and last a small heap.

    A card's arrays avoid mappable types. Metal synchronizes those whole at each barrier for the
    host, and Windows may put them in system memory. Where memory is shared they save a copy.
    """
    small = description.small_heaps

    def rank(type_: MemoryType) -> tuple[int, ...]:
        flags, mappable = type_.flags, MemoryFlags.HOST_VISIBLE in type_.flags
        return (
            type_.heap in small,
            MemoryFlags.DEVICE_LOCAL not in flags,
            MemoryFlags.HOST_VISIBLE | MemoryFlags.HOST_COHERENT not in flags
            and description.shares_memory,
            mappable,
            MemoryFlags.HOST_CACHED not in flags,
            MemoryFlags.HOST_COHERENT not in flags,
            -description.heap_sizes[type_.heap],
        )

    return sorted(description.memory_types, key=rank)


def types_for_host(description: Description) -> list[MemoryType]:
    """Best first. The host reads uncached memory very slowly, and the card's own is scarce."""
    return sorted(
        (type_ for type_ in description.memory_types if MemoryFlags.HOST_VISIBLE in type_.flags),
        key=lambda type_: (
            MemoryFlags.HOST_CACHED not in type_.flags,
            MemoryFlags.HOST_COHERENT not in type_.flags,
            (MemoryFlags.DEVICE_LOCAL in type_.flags) != description.shares_memory,
            -description.heap_sizes[type_.heap],
        ),
    )


def describe_devices(instance: Instance) -> list[Description]:
    """The devices that can do compute work under Vulkan 1.1. Raises if there is none."""
    vk = instance.vk
    usable: list[Description] = []
    reasons = []
    try:
        handles = vk.enumerate("vkEnumeratePhysicalDevices", instance.handle)
    except Error as error:  # Mesa's drivers fail this way when their hardware is absent.
        raise NoDeviceError(f"the Vulkan drivers found no device ({error})") from error
    for handle in handles:
        properties = vk.get("vkGetPhysicalDeviceProperties", handle)
        family = _compute_family(vk, handle)
        if properties.apiVersion < VERSION_1_1:
            reasons.append(f"{vk.text(properties.deviceName)} is older than Vulkan 1.1")
        elif family is None:
            reasons.append(f"{vk.text(properties.deviceName)} has no compute queue")
        else:
            usable.append(_describe(instance, handle, properties, len(usable), family))
    if not usable:
        raise NoDeviceError("; ".join(reasons) or "the Vulkan drivers found no device")
    return usable


def _compute_family(vk: Api, handle: Handle) -> int | None:
    families = vk.enumerate("vkGetPhysicalDeviceQueueFamilyProperties", handle)
    able = [i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    # A queue without graphics does not hold up the desktop.
    return min(able, key=lambda i: families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT, default=None)


def _describe(
    instance: Instance, handle: Handle, properties: Any, index: int, queue_family: int
) -> Description:
    vk, version = instance.vk, min(instance.version, properties.apiVersion)
    offered = vk.enumerate("vkEnumerateDeviceExtensionProperties", handle, vk.NULL)
    extensions = {vk.text(item.extensionName) for item in offered}
    if (layer := instance.layer_version) is not None:
        extensions -= {name for name, first in _FIRST_LAYERS.items() if layer < first}

    def query(name: str, available: bool = True) -> Any:
        struct = vk.struct(name)
        if available:
            chain = vk.struct("VkPhysicalDeviceProperties2", pNext=struct)
            vk.vkGetPhysicalDeviceProperties2(handle, chain)
        return struct

    has_driver = version >= VERSION_1_2 or "VK_KHR_driver_properties" in extensions
    driver = query("VkPhysicalDeviceDriverProperties", has_driver)
    subgroups = query("VkPhysicalDeviceSubgroupProperties")
    ids = query("VkPhysicalDeviceIDProperties")
    found: tuple[str, ...] = ()
    if not instance.bare:
        floats = query("VkPhysicalDeviceFloatControlsProperties", version >= VERSION_1_2)
        offers = subgroups.supportedOperations, floats.shaderRoundingModeRTEFloat16
        found = features.detect(vk, handle, version, extensions, *offers)
    host = query("VkPhysicalDeviceExternalMemoryHostPropertiesEXT", features.HOST_IMPORT in found)
    allocation_size = query("VkPhysicalDeviceMaintenance3Properties").maxMemoryAllocationSize
    families = vk.enumerate("vkGetPhysicalDeviceQueueFamilyProperties", handle)

    memory = vk.get("vkGetPhysicalDeviceMemoryProperties", handle)
    types = [memory.memoryTypes[i] for i in range(memory.memoryTypeCount)]
    description = Description(
        handle=handle,
        info=DeviceInfo(
            index=index,
            name=vk.text(properties.deviceName),
            kind=_KINDS.get(properties.deviceType, "virtual"),
            memory=0,
            driver=f"{vk.text(driver.driverName)} {vk.text(driver.driverInfo)}".strip()
            or f"version {properties.driverVersion:#x}",
            uuid=bytes(ids.deviceUUID).hex() if any(ids.deviceUUID) else "",
            features=found,
            subgroup_size=subgroups.subgroupSize,
            matrix_shapes=_matrix_shapes(instance, handle, found),
        ),
        version=version,
        limits=_limits(properties.limits, allocation_size),
        memory_types=tuple(
            MemoryType(i, MemoryFlags(item.propertyFlags), item.heapIndex)
            for i, item in enumerate(types)
            # Any other flag marks a special kind: protected, lazily allocated, uncached on AMD.
            if not item.propertyFlags & ~sum(MemoryFlags)
        ),
        heap_sizes=tuple(memory.memoryHeaps[i].size for i in range(memory.memoryHeapCount)),
        queue_family=queue_family,
        is_portability_subset=PORTABILITY_SUBSET in extensions,
        is_moltenvk=driver.driverID == vk.VK_DRIVER_ID_MOLTENVK,
        host_pointer_alignment=host.minImportedHostPointerAlignment,
        timestamp_bits=families[queue_family].timestampValidBits,
        tick=properties.limits.timestampPeriod * 1e-9,
        driver_id=driver.driverID,
        driver_build=bytes(properties.pipelineCacheUUID)
        + f"{properties.vendorID} {properties.deviceID} {properties.driverVersion}".encode(),
        has_slow_matrices=features.COOPERATIVE_MATRIX in found
        and _has_slow_matrices(properties.vendorID, driver.driverID, found, query, version),
    )
    own_bytes = sum(description.heap_sizes[heap] for heap in description.own_heaps)
    return replace(description, info=replace(description.info, memory=own_bytes))


def _has_slow_matrices(
    vendor: int, driver_id: int, found: Collection[str], query: Any, version: int
) -> bool:
    """No property names an architecture, so it looks for features that came with fast units."""
    if driver_id in _AMD_OWN_DRIVERS:  # RDNA3 and later
        dots = query("VkPhysicalDeviceShaderIntegerDotProductProperties", version >= VERSION_1_3)
        has_dots = dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        return not has_dots and features.BFLOAT16_MATRIX not in found
    sizes = query("VkPhysicalDeviceSubgroupSizeControlProperties", version >= VERSION_1_3)
    return vendor == _INTEL and sizes.minSubgroupSize < 16  # Xe2 and later


def _limits(limits: Any, allocation_size: int) -> Limits:
    return Limits(
        workgroup_count=tuple(limits.maxComputeWorkGroupCount),
        workgroup_size=tuple(limits.maxComputeWorkGroupSize),
        invocations=limits.maxComputeWorkGroupInvocations,
        shared_bytes=limits.maxComputeSharedMemorySize,
        push_bytes=limits.maxPushConstantsSize,
        storage_range=limits.maxStorageBufferRange,
        uniform_range=limits.maxUniformBufferRange,
        storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
        uniform_buffers=limits.maxPerStageDescriptorUniformBuffers,
        allocation_count=limits.maxMemoryAllocationCount,
        allocation_size=allocation_size,
    )


def _matrix_shapes(
    instance: Instance, handle: Handle, found: Collection[str]
) -> tuple[MatrixShape, ...]:
    """The cooperative matrices that one subgroup multiplies, of NumPy's types or bfloat16."""
    if features.COOPERATIVE_MATRIX not in found:
        return ()
    types = _COMPONENT_TYPES | (
        {_BFLOAT16: "bfloat16"} if features.BFLOAT16_MATRIX in found else {}
    )
    vk, name = instance.vk, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query, count = instance.procedure(name), vk.ffi.new("uint32_t *")
    vk.check(query(handle, count, vk.NULL), name)
    blank = [vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR]
    items = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    vk.check(query(handle, count, items), name)
    shapes = (
        MatrixShape(p.MSize, p.NSize, p.KSize, types[p.AType], types[p.CType])
        for p in items
        if p.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and (p.AType, p.CType) == (p.BType, p.ResultType)
        and {p.AType, p.CType} <= types.keys()
    )
    return tuple(dict.fromkeys(shapes))
