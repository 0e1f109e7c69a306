"""Compute pipelines: checked against the device, shared in the process and cached on disk."""

import logging
import struct
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import Any
from weakref import WeakValueDictionary

from .._base.device_info import DeviceInfo
from .._base.dtypes import named_type
from .._base.errors import Error, ShaderError
from . import features
from .api import VERSION_1_2, VERSION_1_3, Api, Handle, version_name
from .description import Description
from .logical_device import Device
from .shaders import compiled_with_includes, shipped
from .shaders.reflection import Buffer, Shader, reflect, without_precise
from .shaders.spirv_codes import Capability

# A cache only grows, so one that has come to this size is begun anew.
_LARGEST_CACHE = 2**26
_log = logging.getLogger("vkcompute")


def _descriptor_type(vk: Api, buffer: Buffer) -> Any:
    if buffer.uniform:
        return vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
    return vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


def _check_limits(shader: Shader, description: Description) -> None:
    limits, info = description.limits, description.info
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
            raise ShaderError(f"{shader.name} needs {needed} {what}; {info.name} allows {allowed}")
    if 0 in shader.local_size:
        raise ShaderError(f"{shader.name} has an empty workgroup of size {shader.local_size}")


def _check_matrices(shader: Shader, info: DeviceInfo) -> None:
    """Refuses cooperative matrices that the device lacks. Drivers crash or give wrong products."""
    if shader.local_size[0] % info.subgroup_size:
        raise ShaderError(
            f"{shader.name} uses cooperative matrices, so its local_size_x must be a multiple of "
            f"the subgroup size, {info.subgroup_size} on {info.name}, not {shader.local_size[0]}"
        )
    offered = {
        (use, *matrix)
        for m, n, k, operands, sums in info.matrix_shapes
        for use, matrix in enumerate([(m, k, operands), (k, n, operands), (m, n, sums)])
    }
    for matrix in shader.matrices:
        name = named_type(matrix.scalar).dtype.name
        if (matrix.use, matrix.rows, matrix.columns, name) not in offered:
            raise ShaderError(
                f"{shader.name} has a cooperative matrix of {matrix.rows}x{matrix.columns} {name}; "
                f"{info.name} multiplies only {', '.join(map(str, info.matrix_shapes))}"
            )


def _check_features(shader: Shader, description: Description) -> None:
    info, version = description.info, description.version
    vulkan = version_name(version)
    newest = (1, 6 if version >= VERSION_1_3 else 5 if version >= VERSION_1_2 else 3)
    if shader.version > newest:
        raise ShaderError(
            f"{shader.name} is SPIR-V {shader.version[0]}.{shader.version[1]}, and {info.name} "
            f"takes up to 1.{newest[1]} here; compile with --target-env vulkan{vulkan}"
        )
    missing = [
        f"the feature {features.FEATURE_FOR[code]} (SPIR-V capability {Capability(code).name})"
        if code in features.FEATURE_FOR
        else f"an extension of Vulkan (SPIR-V capability {code})"
        for code in sorted(shader.capabilities - features.capabilities(info.features))
    ] or sorted(shader.extensions - features.spirv_extensions(info.features, version))
    if missing:
        raise ShaderError(
            f"{shader.name} needs {', '.join(missing)}, which is not enabled on {info.name}. "
            "`vkcompute info` lists the features that are."
        )


def _uses_matrices(shader: Shader) -> bool:
    return Capability.COOPERATIVE_MATRIX in shader.capabilities


class _Module:
    """What all the pipelines of one shader share. It is destroyed with its last reference."""

    def __init__(self, device: Device, shader: Shader, code: bytes) -> None:
        self.device, vk = device, device.vk
        stage, push_bytes = vk.VK_SHADER_STAGE_COMPUTE_BIT, shader.push_bytes
        with ExitStack() as cleanup:

            def create(kind: str, **fields: Any) -> Handle:
                handle = device.create(kind, vk.struct(f"Vk{kind}CreateInfo", **fields))
                cleanup.callback(device.destroy, kind, handle)
                return handle

            bindings = [(b.binding, _descriptor_type(vk, b), 1, stage) for b in shader.buffers]
            self.set_layout = create(
                "DescriptorSetLayout", bindingCount=len(bindings), pBindings=bindings
            )
            ranges = [(stage, 0, push_bytes)] if push_bytes else []
            self.layout = create(
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=[self.set_layout],
                pushConstantRangeCount=len(ranges),
                pPushConstantRanges=ranges,
            )
            words = vk.ffi.from_buffer("uint32_t[]", bytearray(code))
            self.handle = create("ShaderModule", codeSize=len(code), pCode=words)
            # It fills a descriptor set from a VkDescriptorBufferInfo for each buffer, in one call.
            size = vk.ffi.sizeof("VkDescriptorBufferInfo")
            entries = [(b[0], 0, 1, b[1], i * size, size) for i, b in enumerate(bindings)]
            self.template = entries and create(
                "DescriptorUpdateTemplate",
                descriptorUpdateEntryCount=len(entries),
                pDescriptorUpdateEntries=entries,
                descriptorSetLayout=self.set_layout,
            )
            device.finalizers.add(self, ExitStack.close, cleanup.pop_all())


class Pipeline:
    """A shader with its specialization constants set. It is destroyed with its last reference."""

    def __init__(
        self, module: _Module, shader: Shader, constants: Mapping[int, bytes], cache: Handle
    ) -> None:
        self.shader, self.set_layout, self.layout = shader, module.set_layout, module.layout
        self._module, device, vk = module, module.device, module.device.vk
        self.template = module.template
        self.is_written = [buffer.written for buffer in shader.buffers + shader.references]
        self.is_read = [not written for written in self.is_written]
        entries, data = [], b""
        for id_, value in constants.items():
            entries.append((id_, len(data), len(value)))
            data += value
        specialization = vk.struct(
            "VkSpecializationInfo",
            mapEntryCount=len(entries),
            pMapEntries=entries,
            dataSize=len(data),
            pData=vk.ffi.from_buffer(data),
        )
        full_subgroups = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        stage = vk.struct(
            "VkPipelineShaderStageCreateInfo",
            flags=full_subgroups if _uses_matrices(shader) else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module.handle,
            pName=shader.entry_point,
            pSpecializationInfo=specialization if constants else vk.NULL,
        )
        info = vk.struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        try:
            self.handle = device.create("Pipeline", cache, 1, info)
        except Error as error:
            if type(error) is Error:  # Neither memory nor the device is at fault.
                raise ShaderError(f"the driver cannot compile {shader.name}: {error}") from error
            raise
        device.finalizers.add(self, partial(device.destroy, "Pipeline"), self.handle)


class _DriverCache:
    """The driver's machine code for pipelines, kept from one run to the next.

    Some drivers crash on damaged or foreign data, so none reaches them: the entry has a checksum.
    """

    def __init__(self, device: Device) -> None:
        self._device, vk = device, device.vk
        self._entry = device.description.cache_entry("pipelines")
        data = self._entry.load() or b""
        data = data if len(data) < _LARGEST_CACHE else b""
        info = vk.struct(
            "VkPipelineCacheCreateInfo",
            initialDataSize=len(data),
            pInitialData=vk.ffi.from_buffer(data) if data else vk.NULL,
        )
        self.handle = device.create("PipelineCache", info)
        self._saved_size = len(data)

    def save(self) -> None:
        device, vk = self._device, self._device.vk
        size = vk.ffi.new("size_t *")
        try:
            vk.call("vkGetPipelineCacheData", device.handle, self.handle, size, vk.NULL)
            if size[0] == self._saved_size:
                return
            data = vk.ffi.new("char[]", size[0])
            vk.call("vkGetPipelineCacheData", device.handle, self.handle, size, data)
        except Error as error:
            _log.warning("The pipelines were not cached: %s", error)
        else:
            self._entry.store(vk.ffi.buffer(data, size[0])[:])
            self._saved_size = size[0]


class Pipelines:
    """Shipped shaders and rules stay compiled for good, and kernels while they are held."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._cache: _DriverCache | None = None
        self._modules: WeakValueDictionary[bytes, _Module] = WeakValueDictionary()
        self._shipped: dict[tuple[object, ...], Pipeline] = {}
        self._users: WeakValueDictionary[object, Pipeline] = WeakValueDictionary()

    def shipped(self, name: str, constants: tuple[Any, ...], source: str | None = None) -> Pipeline:
        """`constants` are the specialization constants, in the order of their ids.

        With `source`, it is a user's variation of a shipped shader, and is compiled first.
        """
        key = (source or name, constants)
        if key not in self._shipped:
            shader = shipped(name) if source is None else compiled_with_includes(name, source)
            self._shipped[key] = self._built_in(shader, constants)
        return self._shipped[key]

    def user(self, shader: Shader, constants: Mapping[int, bytes]) -> Pipeline:
        key = (shader, *constants.items())
        pipeline = self._users.get(key)
        if pipeline is None:
            pipeline = self._users[key] = self._create(shader, shader.code, constants)
        return pipeline

    def save(self) -> None:
        if self._cache is not None:
            self._cache.save()

    def _built_in(self, shader: Shader, constants: tuple[Any, ...]) -> Pipeline:
        # MoltenVK makes each `precise` operation a call that is not optimized. With its fast maths
        # off, Metal keeps the order of operations anyway.
        code = without_precise(shader.code) if self._device.description.is_moltenvk else shader.code
        values = {i: struct.pack("=I", c) for i, c in enumerate(constants)}
        if _uses_matrices(shader):  # Their sizes are constants, and have to be checked.
            shader = reflect(shader.code, shader.name, values)
        return self._create(shader, code, values)

    def _create(self, shader: Shader, code: bytes, constants: Mapping[int, bytes]) -> Pipeline:
        _check_features(shader, self._device.description)
        _check_limits(shader, self._device.description)
        if _uses_matrices(shader):
            _check_matrices(shader, self._device.description.info)
        self._cache = self._cache or _DriverCache(self._device)
        module = self._modules.get(code)
        if module is None:
            module = self._modules[code] = _Module(self._device, shader, code)
        return Pipeline(module, shader, constants, self._cache.handle)
