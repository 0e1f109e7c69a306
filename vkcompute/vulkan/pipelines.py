"""Compute pipelines, checked against the device's limits and cached."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any
from weakref import WeakValueDictionary

from .._backend import Rule
from .._errors import ShaderError
from .._shaders import compiled_rule, shipped
from .._shaders.reflection import Buffer, Shader
from .._shaders.spirv_codes import Capability
from .api import Api, Handle
from .description import Description
from .device import Device

_CAPABILITY_NAMES = {code: name for name, code in vars(Capability).items() if name.isupper()}
_CORE_EXTENSIONS = {"SPV_KHR_16bit_storage", "SPV_KHR_storage_buffer_storage_class"}


def descriptor_type(vk: Api, buffer: Buffer) -> Any:
    if buffer.uniform:
        return vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
    return vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


def check_support(shader: Shader, description: Description) -> None:
    limits, device = description.limits, description.info.name
    uniforms = sum(buffer.uniform for buffer in shader.buffers)
    needs = [
        ("storage buffers", len(shader.buffers) - uniforms, limits.storage_buffers),
        ("uniform buffers", uniforms, limits.uniform_buffers),
        ("bytes of push constants", shader.push_bytes, limits.push_bytes),
        ("bytes of shared memory", shader.shared_bytes, limits.shared_bytes),
        ("invocations in a workgroup", prod(shader.local_size), limits.invocations),
        *zip(
            (f"invocations along {axis}" for axis in "xyz"),
            shader.local_size,
            limits.workgroup_size,
            strict=True,
        ),
    ]
    for what, needed, allowed in needs:
        if needed > allowed:
            raise ShaderError(f"{shader.name} needs {needed} {what}; {device} allows {allowed}")
    missing = [
        f"capability {_CAPABILITY_NAMES.get(code, code)}"
        for code in sorted(shader.capabilities - description.capabilities)
    ] + sorted(shader.extensions - _CORE_EXTENSIONS)
    if missing:
        raise ShaderError(
            f"{shader.name} needs SPIR-V {', '.join(missing)}, which {device} does not offer "
            "under Vulkan 1.1 without extensions"
        )


class Pipeline:
    """A shader, ready to dispatch. It is destroyed with its last reference.

    `constants` are its specialization constants, in the order of their ids.
    """

    _cleanup: ExitStack | None = None

    def __init__(self, device: Device, shader: Shader, constants: Sequence[int]) -> None:
        check_support(shader, device.description)
        self.device = device
        self.shader = shader
        with ExitStack() as cleanup:
            self.set_layout = self._create_set_layout()
            cleanup.callback(device.destroy, "DescriptorSetLayout", self.set_layout)
            self.layout = self._create_layout()
            cleanup.callback(device.destroy, "PipelineLayout", self.layout)
            self.handle = self._create_pipeline(constants)
            cleanup.callback(device.destroy, "Pipeline", self.handle)
            self._cleanup = cleanup.pop_all()

    def __del__(self) -> None:
        if self._cleanup is not None:
            self.device.discard(self._cleanup.close)

    def _create_set_layout(self) -> Handle:
        vk = self.device.vk
        bindings = [
            (buffer.binding, descriptor_type(vk, buffer), 1, vk.VK_SHADER_STAGE_COMPUTE_BIT)
            for buffer in self.shader.buffers
        ]
        info = vk.struct(
            "VkDescriptorSetLayoutCreateInfo", bindingCount=len(bindings), pBindings=bindings
        )
        return self.device.create("DescriptorSetLayout", info)

    def _create_layout(self) -> Handle:
        vk, size = self.device.vk, self.shader.push_bytes
        ranges = [(vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, size)] if size else []
        info = vk.struct(
            "VkPipelineLayoutCreateInfo",
            setLayoutCount=1,
            pSetLayouts=[self.set_layout],
            pushConstantRangeCount=len(ranges),
            pPushConstantRanges=ranges,
        )
        return self.device.create("PipelineLayout", info)

    def _create_pipeline(self, constants: Sequence[int]) -> Handle:
        device, vk, code = self.device, self.device.vk, self.shader.code
        words = vk.ffi.from_buffer("uint32_t[]", bytearray(code))
        module = device.create(
            "ShaderModule", vk.struct("VkShaderModuleCreateInfo", codeSize=len(code), pCode=words)
        )
        try:
            specialization = vk.struct(
                "VkSpecializationInfo",
                mapEntryCount=len(constants),
                pMapEntries=[(i, 4 * i, 4) for i in range(len(constants))],
                dataSize=4 * len(constants),
                pData=vk.ffi.new("uint32_t[]", list(constants)),
            )
            stage = vk.struct(
                "VkPipelineShaderStageCreateInfo",
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=self.shader.entry_point,
                pSpecializationInfo=specialization if constants else vk.NULL,
            )
            info = vk.struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
            return device.create("Pipeline", vk.NULL, 1, info)
        finally:
            device.destroy("ShaderModule", module)


class Pipelines:
    """Shipped shaders and rules stay compiled for good, and kernels while they are held."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._shipped: dict[tuple[object, ...], Pipeline] = {}
        self._users: WeakValueDictionary[bytes, Pipeline] = WeakValueDictionary()

    def shipped(self, name: str, constants: tuple[Any, ...]) -> Pipeline:
        key = (name, constants)
        if key not in self._shipped:
            self._shipped[key] = Pipeline(self._device, shipped(name), constants)
        return self._shipped[key]

    def for_rule(self, rule: Rule, constants: tuple[Any, ...]) -> Pipeline:
        if rule.source is None:
            return self.shipped(rule.shader, constants)
        key = (rule.source, constants)
        if key not in self._shipped:
            self._shipped[key] = Pipeline(
                self._device, compiled_rule(rule.shader, rule.source), constants
            )
        return self._shipped[key]

    def user(self, shader: Shader) -> Pipeline:
        pipeline = self._users.get(shader.code)
        if pipeline is None:
            pipeline = self._users[shader.code] = Pipeline(self._device, shader, ())
        return pipeline
