"""A physical device as plain data. The backend obeys this description and never asks again."""

from dataclasses import dataclass
from enum import IntFlag
from typing import Any, NamedTuple

from .._backend import DeviceInfo, DeviceKind
from .._errors import Error, NoDeviceError
from .._shaders.spirv_codes import Capability
from .api import VERSION_1_1, Api, Handle
from .instance import Instance

_KINDS: dict[int, DeviceKind] = {1: "integrated", 2: "discrete", 4: "software"}

_UPDATE_BUFFERS = 13  # in shaders/include/update.glsl
HOST_IMPORT = "VK_EXT_external_memory_host"
PORTABILITY_SUBSET = "VK_KHR_portability_subset"

# Optional features of Vulkan 1.1. They are enabled for users' kernels; no shipped one needs them.
CORE_FEATURES = {
    Capability.FLOAT64: "shaderFloat64",
    Capability.INT64: "shaderInt64",
    Capability.INT16: "shaderInt16",
}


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
    limits: Limits
    memory_types: tuple[MemoryType, ...]
    heap_sizes: tuple[int, ...]
    queue_family: int
    extensions: frozenset[str]
    capabilities: frozenset[int]  # of SPIR-V
    host_pointer_alignment: int
    timestamp_bits: int
    tick: float  # of a timestamp, in seconds

    def check_fit_for_updates(self) -> None:
        if self.limits.storage_buffers < _UPDATE_BUFFERS:
            raise NoDeviceError(
                f"{self.info.name} allows {self.limits.storage_buffers} storage buffers in a "
                f"shader, and the optimizers need {_UPDATE_BUFFERS}."
            )

    @property
    def import_alignment(self) -> int:
        """0 unless host memory can be imported, and is as near to the device as its own.

        MoltenVK is left out, since its import was faulty before 1.4.1.
        """
        shares_memory = self.info.kind in ("integrated", "software")
        able = HOST_IMPORT in self.extensions and PORTABILITY_SUBSET not in self.extensions
        return self.host_pointer_alignment if shares_memory and able else 0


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
            usable.append(_describe(vk, handle, len(usable), family))
    if not usable:
        raise NoDeviceError("; ".join(reasons) or "the Vulkan drivers found no device")
    return usable


def _compute_family(vk: Api, handle: Handle) -> int | None:
    families = vk.enumerate("vkGetPhysicalDeviceQueueFamilyProperties", handle)
    able = [i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    # A queue without graphics does not hold up the desktop.
    return min(able, key=lambda i: families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT, default=None)


def _describe(vk: Api, handle: Handle, index: int, queue_family: int) -> Description:
    offered = vk.enumerate("vkEnumerateDeviceExtensionProperties", handle, vk.NULL)
    extensions = frozenset(vk.text(item.extensionName) for item in offered)

    driver = vk.struct("VkPhysicalDeviceDriverProperties")
    subgroups = vk.struct(
        "VkPhysicalDeviceSubgroupProperties",
        pNext=driver if "VK_KHR_driver_properties" in extensions else vk.NULL,
    )
    maintenance = vk.struct("VkPhysicalDeviceMaintenance3Properties", pNext=subgroups)
    host = vk.struct("VkPhysicalDeviceExternalMemoryHostPropertiesEXT", pNext=maintenance)
    chain = vk.struct(
        "VkPhysicalDeviceProperties2", pNext=host if HOST_IMPORT in extensions else maintenance
    )
    families = vk.enumerate("vkGetPhysicalDeviceQueueFamilyProperties", handle)
    vk.vkGetPhysicalDeviceProperties2(handle, chain)
    properties = chain.properties

    memory = vk.get("vkGetPhysicalDeviceMemoryProperties", handle)
    heaps = [memory.memoryHeaps[i] for i in range(memory.memoryHeapCount)]
    local_sizes = [h.size for h in heaps if h.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
    types = [memory.memoryTypes[i] for i in range(memory.memoryTypeCount)]
    return Description(
        handle=handle,
        info=DeviceInfo(
            index=index,
            name=vk.text(properties.deviceName),
            kind=_KINDS.get(properties.deviceType, "virtual"),
            memory=max(local_sizes, default=0),
            driver=f"{vk.text(driver.driverName)} {vk.text(driver.driverInfo)}".strip()
            or f"version {properties.driverVersion:#x}",
        ),
        limits=_limits(properties.limits, maintenance.maxMemoryAllocationSize),
        memory_types=tuple(
            MemoryType(i, MemoryFlags(item.propertyFlags), item.heapIndex)
            for i, item in enumerate(types)
            # Any other flag marks a special kind: protected, lazily allocated, uncached on AMD.
            if not item.propertyFlags & ~sum(MemoryFlags)
        ),
        heap_sizes=tuple(heap.size for heap in heaps),
        queue_family=queue_family,
        extensions=extensions,
        capabilities=_capabilities(vk, handle, subgroups.supportedOperations),
        host_pointer_alignment=host.minImportedHostPointerAlignment,
        timestamp_bits=families[queue_family].timestampValidBits,
        tick=properties.limits.timestampPeriod * 1e-9,
    )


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


def _capabilities(vk: Api, handle: Handle, subgroup_operations: int) -> frozenset[int]:
    storage = vk.struct("VkPhysicalDevice16BitStorageFeatures")
    chain = vk.struct("VkPhysicalDeviceFeatures2", pNext=storage)
    vk.vkGetPhysicalDeviceFeatures2(handle, chain)
    found = {Capability.MATRIX, Capability.SHADER}
    found |= {code for code, name in CORE_FEATURES.items() if getattr(chain.features, name)}
    found |= {Capability.GROUP_NON_UNIFORM + i for i in range(8) if subgroup_operations >> i & 1}
    if storage.storageBuffer16BitAccess:
        found.add(Capability.STORAGE_BUFFER_16_BIT_ACCESS)
    return frozenset(found)
