"""The optional features that are enabled where a device has them. They only ever add speed."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .api import VERSION_1_1, VERSION_1_2, VERSION_1_3, Api, Handle
from .shaders.spirv_codes import Capability

HOST_IMPORT = "externalMemoryHost"
MEMORY_BUDGET = "memoryBudget"
DEVICE_ADDRESS = "bufferDeviceAddress"
COOPERATIVE_MATRIX = "cooperativeMatrix"
BFLOAT16_MATRIX = "shaderBFloat16CooperativeMatrix"
FLOAT16_DOT_PRODUCT = "shaderMixedFloatDotProductFloat16AccFloat32"
FLOAT16_ROUNDING = "shaderRoundingModeRTEFloat16"

# The `vulkan` package does not declare these structs, so one with four flags stands in for them.
# These are their sTypes, and the stand-in's members that lie where their features do.
_STAND_IN = "VkPhysicalDevice16BitStorageFeatures"
_UNDECLARED = {
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": 1000141000,
    "VkPhysicalDeviceShaderMixedFloatDotProductFeaturesVALVE": 1000673000,
}
_MEMBERS = {
    "shaderBFloat16Type": "storageBuffer16BitAccess",
    BFLOAT16_MATRIX: "storagePushConstant16",
    FLOAT16_DOT_PRODUCT: "storageBuffer16BitAccess",
}


class _Group(NamedTuple):
    """Features that one struct reports, by Vulkan's names, each with its SPIR-V capability."""

    struct: str | None  # None where the extension itself is the feature
    features: dict[str, Capability | None]
    core_since: int | None = VERSION_1_1
    extension: str | None = None  # that offers them before then
    spirv_extension: str | None = None
    requires: tuple[str, ...] = ()


_CORE = "VkPhysicalDeviceFeatures"
_GROUPS = [
    _Group(
        _CORE,
        {
            "shaderFloat64": Capability.FLOAT64,
            "shaderInt64": Capability.INT64,
            "shaderInt16": Capability.INT16,
        },
    ),
    _Group(
        "VkPhysicalDevice16BitStorageFeatures",
        {
            "storageBuffer16BitAccess": Capability.STORAGE_BUFFER_16_BIT_ACCESS,
            "uniformAndStorageBuffer16BitAccess": Capability.UNIFORM_16_BIT_ACCESS,
            "storagePushConstant16": Capability.STORAGE_PUSH_CONSTANT_16,
        },
    ),
    _Group(
        "VkPhysicalDevice8BitStorageFeatures",
        {
            "storageBuffer8BitAccess": Capability.STORAGE_BUFFER_8_BIT_ACCESS,
            "uniformAndStorageBuffer8BitAccess": Capability.UNIFORM_8_BIT_ACCESS,
            "storagePushConstant8": Capability.STORAGE_PUSH_CONSTANT_8,
        },
        VERSION_1_2,
        "VK_KHR_8bit_storage",
        "SPV_KHR_8bit_storage",
    ),
    _Group(
        "VkPhysicalDeviceShaderFloat16Int8Features",
        {"shaderFloat16": Capability.FLOAT16, "shaderInt8": Capability.INT8},
        VERSION_1_2,
        "VK_KHR_shader_float16_int8",
    ),
    _Group(
        "VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures",
        {"shaderSubgroupExtendedTypes": None},
        VERSION_1_2,
        "VK_KHR_shader_subgroup_extended_types",
    ),
    _Group(
        "VkPhysicalDeviceScalarBlockLayoutFeatures",
        {"scalarBlockLayout": None},
        VERSION_1_2,
        "VK_EXT_scalar_block_layout",
    ),
    _Group(
        "VkPhysicalDeviceBufferDeviceAddressFeatures",
        {DEVICE_ADDRESS: Capability.PHYSICAL_STORAGE_BUFFER_ADDRESSES},
        VERSION_1_2,
        "VK_KHR_buffer_device_address",
        "SPV_KHR_physical_storage_buffer",
    ),
    _Group(
        "VkPhysicalDeviceVulkanMemoryModelFeatures",
        {
            "vulkanMemoryModel": Capability.VULKAN_MEMORY_MODEL,
            "vulkanMemoryModelDeviceScope": Capability.VULKAN_MEMORY_MODEL_DEVICE_SCOPE,
        },
        VERSION_1_2,
        "VK_KHR_vulkan_memory_model",
        "SPV_KHR_vulkan_memory_model",
        # The model without this scope would make ordinary atomics invalid.
        requires=("vulkanMemoryModelDeviceScope",),
    ),
    _Group(
        "VkPhysicalDeviceSubgroupSizeControlFeatures",
        {"computeFullSubgroups": None},
        VERSION_1_3,
        "VK_EXT_subgroup_size_control",
    ),
    # Compilers state a workgroup's size in a newer way for Vulkan 1.3, which needs this.
    _Group("VkPhysicalDeviceMaintenance4Features", {"maintenance4": None}, VERSION_1_3),
    _Group(
        "VkPhysicalDeviceCooperativeMatrixFeaturesKHR",
        {COOPERATIVE_MATRIX: Capability.COOPERATIVE_MATRIX},
        None,
        "VK_KHR_cooperative_matrix",
        "SPV_KHR_cooperative_matrix",
        requires=("vulkanMemoryModel", "computeFullSubgroups"),
    ),
    _Group(
        "VkPhysicalDeviceShaderBfloat16FeaturesKHR",
        {
            "shaderBFloat16Type": Capability.BFLOAT16_TYPE,
            BFLOAT16_MATRIX: Capability.BFLOAT16_COOPERATIVE_MATRIX,
        },
        None,
        "VK_KHR_shader_bfloat16",
        "SPV_KHR_bfloat16",
        requires=(COOPERATIVE_MATRIX,),
    ),
    _Group(
        "VkPhysicalDeviceShaderMixedFloatDotProductFeaturesVALVE",
        {FLOAT16_DOT_PRODUCT: Capability.DOT_PRODUCT_FLOAT16_ACC_FLOAT32},
        None,
        "VK_VALVE_shader_mixed_float_dot_product",
        "SPV_VALVE_mixed_float_dot_product",
        requires=("shaderFloat16",),
    ),
    # Vulkan reports this one as a property, and needs no request for it.
    _Group(
        None,
        {FLOAT16_ROUNDING: Capability.ROUNDING_MODE_RTE},
        VERSION_1_2,
        spirv_extension="SPV_KHR_float_controls",
    ),
    _Group(None, {MEMORY_BUDGET: None}, None, "VK_EXT_memory_budget"),
    _Group(None, {HOST_IMPORT: None}, None, "VK_EXT_external_memory_host"),
]

# By their bits in VkSubgroupFeatureFlags, after the basic ones that every device has.
_SUBGROUP_OPERATIONS = {
    "subgroupVote": Capability.GROUP_NON_UNIFORM_VOTE,
    "subgroupArithmetic": Capability.GROUP_NON_UNIFORM_ARITHMETIC,
    "subgroupBallot": Capability.GROUP_NON_UNIFORM_BALLOT,
    "subgroupShuffle": Capability.GROUP_NON_UNIFORM_SHUFFLE,
    "subgroupShuffleRelative": Capability.GROUP_NON_UNIFORM_SHUFFLE_RELATIVE,
    "subgroupClustered": Capability.GROUP_NON_UNIFORM_CLUSTERED,
    "subgroupQuad": Capability.GROUP_NON_UNIFORM_QUAD,
}

_BARE_CAPABILITIES = {Capability.MATRIX, Capability.SHADER, Capability.GROUP_NON_UNIFORM}
_BARE_SPIRV_EXTENSIONS = {"SPV_KHR_16bit_storage", "SPV_KHR_storage_buffer_storage_class"}

# The feature that allows each of the other capabilities.
FEATURE_FOR: dict[int, str] = {
    capability: name
    for name, capability in (
        *(pair for group in _GROUPS for pair in group.features.items()),
        *_SUBGROUP_OPERATIONS.items(),
    )
    if capability is not None
}


def _is_core(group: _Group, version: int) -> bool:
    return group.core_since is not None and version >= group.core_since


def _having(features: Collection[str]) -> list[_Group]:
    return [group for group in _GROUPS if any(name in features for name in group.features)]


def _chained(vk: Api, groups: Iterable[_Group], on: Collection[str] = ()) -> dict[str, Any]:
    """The groups' structs by name, linked behind "VkPhysicalDeviceFeatures2"."""
    head = vk.struct("VkPhysicalDeviceFeatures2")
    structs = {"VkPhysicalDeviceFeatures2": head, _CORE: head.features}
    for group in groups:
        if group.struct is None:
            continue
        if group.struct in _UNDECLARED:
            struct = vk.struct(_STAND_IN, sType=_UNDECLARED[group.struct], pNext=head.pNext)
            structs[group.struct] = head.pNext = struct
        elif group.struct != _CORE:
            structs[group.struct] = head.pNext = vk.struct(group.struct, pNext=head.pNext)
        for name in group.features:
            setattr(structs[group.struct], _MEMBERS.get(name, name), name in on)
    return structs


def detect(
    vk: Api,
    handle: Handle,
    version: int,
    extensions: Collection[str],
    subgroup_operations: int,
    rounds_float16: bool,
) -> tuple[str, ...]:
    """The names of the features that a device has."""
    groups = [g for g in _GROUPS if _is_core(g, version) or g.extension in extensions]
    structs = _chained(vk, groups)
    vk.vkGetPhysicalDeviceFeatures2(handle, structs["VkPhysicalDeviceFeatures2"])
    found = {
        name for bit, name in enumerate(_SUBGROUP_OPERATIONS, 1) if subgroup_operations >> bit & 1
    }
    for struct, features, *_, requires in groups:
        own = {x for x in features if not struct or getattr(structs[struct], _MEMBERS.get(x, x))}
        if set(requires) <= found | own:
            found |= own
    return tuple(sorted(found if rounds_float16 else found - {FLOAT16_ROUNDING}))


def request(vk: Api, features: Collection[str], version: int) -> tuple[Any, list[str]]:
    """The chain of structs and the extensions that enable these features in vkCreateDevice."""
    groups = _having(features)
    structs = _chained(vk, groups, on=features)
    chain = vk.ffi.gc(structs["VkPhysicalDeviceFeatures2"], lambda _: structs)
    return chain, [g.extension for g in groups if g.extension and not _is_core(g, version)]


def capabilities(features: Collection[str]) -> set[int]:
    """What a shader may declare on a device with these features."""
    return {code for code, name in FEATURE_FOR.items() if name in features} | _BARE_CAPABILITIES


def spirv_extensions(features: Collection[str], version: int) -> set[str]:
    named = {group.spirv_extension for group in _having(features) if group.spirv_extension}
    debug_information = {"SPV_KHR_non_semantic_info"} if version >= VERSION_1_3 else set()
    return _BARE_SPIRV_EXTENSIONS | named | debug_information
