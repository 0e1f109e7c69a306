"""Does real work on the only device, and prints as JSON what its driver made of each pipeline.

It is meant for Mesa's DRM shims, under which a GPU's driver compiles but nothing runs, so the
results of the work are ignored. Pipelines are observed at the Vulkan calls, which spares this file
a list of shaders and specialization constants.
"""

import json
from contextlib import nullcontext
from itertools import product

import numpy as np
from helpers import EVERYTHING
from ml_dtypes import bfloat16

import vkcompute as vkc
from vkcompute import nn, ops
from vkcompute._array.sparse import SparseGradient
from vkcompute._cli.candidates import candidate_checks
from vkcompute._cli.checks import all_checks
from vkcompute._kernels.tuning import Tuning
from vkcompute._kernels.value_check import ValueCheck
from vkcompute._vulkan import loader
from vkcompute._vulkan.shaders import SHIPPED_DIRECTORY
from vkcompute.optim._registry import classes

# By code, since that is what Vulkan sees. Shaders that compile to the same code count as one.
SHADERS = {path.read_bytes(): path.stem for path in sorted(SHIPPED_DIRECTORY.glob("*.spv"))[::-1]}
EXTENSION = b"VK_KHR_pipeline_executable_properties"
STATISTIC_FIELDS = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR

# 320 numbers that are all needed at once. It shows that a spill would be noticed.
CONTROL = """
#version 450
#extension GL_EXT_control_flow_attributes : require
layout(local_size_x = 64) in;
layout(binding = 0) buffer X { float x[]; };
void main() {
    float v[320];
    [[unroll]] for (uint i = 0; i < 320; i++) v[i] = x[gl_LocalInvocationIndex + 8 * i];
    while (v[0] < v[319]) {
        [[unroll]] for (uint i = 0; i < 320; i++) v[i] *= v[(i + 1) % 320];
    }
    [[unroll]] for (uint i = 0; i < 320; i++) x[gl_LocalInvocationIndex + 8 * i] = v[i];
}
"""


class Observer:
    """Wraps the functions of an Api that create devices, shader modules and pipelines."""

    def __init__(self, vk):
        self.vk, self.work, self.pipelines, self._modules = vk, None, [], {}
        self._create_device, vk.vkCreateDevice = vk.vkCreateDevice, self.create_device
        self._create_module, vk.vkCreateShaderModule = vk.vkCreateShaderModule, self.create_module
        self._create_pipelines = vk.vkCreateComputePipelines
        vk.vkCreateComputePipelines = self.create_pipelines

    def create_device(self, physical_device, info, *others):
        vk = self.vk
        feature = vk.struct(
            "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
            pNext=info.pNext,
            pipelineExecutableInfo=True,
        )
        name = vk.ffi.new("char[]", EXTENSION)
        names = [info.ppEnabledExtensionNames[i] for i in range(info.enabledExtensionCount)]
        extensions = vk.ffi.new("char *[]", [*names, name])
        info.pNext, info.ppEnabledExtensionNames = feature, extensions
        info.enabledExtensionCount += 1
        return self._create_device(physical_device, info, *others)

    def create_module(self, device, info, allocator, module):
        result = self._create_module(device, info, allocator, module)
        code = self.vk.ffi.buffer(info.pCode, info.codeSize)[:]
        self._modules[module[0]] = SHADERS.get(code)  # None, for the control
        return result

    def create_pipelines(self, device, cache, count, info, allocator, pipeline):
        vk, constants = self.vk, info.stage.pSpecializationInfo
        assert count == 1
        info.flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        shader = self._modules[info.stage.module]
        # Listings take long to make.
        listed = self.work in ("plain_updates", "nf4_layers") or "cooperative" in (shader or "")
        if listed:
            info.flags |= vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
        result = self._create_pipelines(device, vk.NULL, count, info, allocator, pipeline)
        vk.check(result, "vkCreateComputePipelines")
        executable = vk.struct("VkPipelineExecutableInfoKHR", pipeline=pipeline[0])
        data = vk.ffi.buffer(constants.pData, constants.dataSize) if constants else b""
        self.pipelines.append(
            {
                "shader": shader,
                "constants": np.frombuffer(data, np.uint32).tolist(),
                "work": self.work,
                "statistics": self._statistics(device, executable),
                "listings": self._listings(device, executable) if listed else {},
            }
        )
        return result

    def _query(self, device, executable, what):
        """Returns an array of a kind of the executable's properties, and a call that fills it."""
        vk, name = self.vk, f"vkGetPipelineExecutable{what}sKHR"
        function = vk.ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(device, name.encode()))
        count, kind = vk.ffi.new("uint32_t *"), f"VkPipelineExecutable{what}KHR"
        vk.check(function(device, executable, count, vk.NULL), name)
        items = vk.ffi.new(f"{kind}[]", [vk.struct(kind)[0]] * count[0])
        return items, lambda: vk.check(function(device, executable, count, items), name)

    def _statistics(self, device, executable):
        items, fill = self._query(device, executable, "Statistic")
        fill()
        return {self.vk.text(s.name): getattr(s.value, STATISTIC_FIELDS[s.format]) for s in items}

    def _listings(self, device, executable):
        items, fill = self._query(device, executable, "InternalRepresentation")
        fill()  # Without room for the texts, it gives their sizes.
        texts = [self.vk.ffi.new("char[]", item.dataSize + 1) for item in items]
        for item, text in zip(items, texts, strict=True):
            item.pData = text
        fill()
        return {self.vk.text(i.name): self.vk.text(t) for i, t in zip(items, texts, strict=True)}


def step(compute, cls, weights=np.float32, gradients=np.float32, **options):
    shape = (128, 128)  # Smaller tensors keep their state in float32.
    optimizer = cls([compute.zeros(shape, weights)], 0.01, **options)
    gradient = compute.zeros(shape, gradients)
    if cls is vkc.optim.SparseAdam:
        gradient = SparseGradient(compute.arange(len(gradient)), gradient, shape)
    optimizer.step(gradients=[gradient])


RULES = [cls for cls in classes().values() if cls is not vkc.optim.LBFGS]  # That has no kernel.


def plain_updates(compute):
    for cls in RULES:
        step(compute, cls)


def low_precision_updates(compute):
    """With every state and option as well, these need the most registers."""
    for cls, state_dtype in product(RULES, ("float32", "bfloat16", "int8")):
        switches = {s: 0.5 if s == "momentum" else True for _, s, _ in cls.states if s is not None}
        step(compute, cls, np.float16, bfloat16, state_dtype=state_dtype, **EVERYTHING | switches)


def products(compute):
    """Large, small and thin, with and without ragged edges and a bias, in every layout."""
    shapes = (2048, 512, 2048), (256, 256, 256), (16, 8192, 768), (768, 1024, 16), (1, 768, 4096)
    for shape, ragged, turn_a, turn_b in product(shapes, *[(False, True)] * 3):
        m, k, n = (length + ragged for length in shape)
        a = compute.zeros((k, m)).T if turn_a else compute.zeros((m, k))
        b = compute.zeros((n, k)).T if turn_b else compute.zeros((k, n))
        ops.matmul(a, b)
        ops.matmul(a, b, compute.zeros(n))
        if shape == shapes[0]:
            with vkc.autocast():
                ops.matmul(a, b)
        if not turn_a and not turn_b:
            layer, a.requires_grad = nn.LinearNF4(np.zeros((n, k), "f2")).to(compute), True
            layer(a).sum().backward()
        compute.synchronize()


def nf4_layers(compute):
    """With LoRA, as in training, and for one token. Their loops' instructions are counted."""
    x, low_rank = compute.zeros((2048, 1024), np.float16), compute.zeros((16, 1024))
    x.requires_grad = True
    for packs in (False, True):
        layer = nn.LinearNF4(np.zeros((1024, 1024), "f2"), packed_scales=packs).to(compute)
        with vkc.autocast():
            nn.relu(layer(nn.relu(x), low_rank=(low_rank.T, low_rank, 1))).sum().backward()
        layer(compute.zeros((1, 1024)))


def attention(compute):
    """With all its options, it needs the most registers."""
    for size, dtype in product((64, 128, 256), ("float32", "float16", "bfloat16")):
        x = compute.zeros((2, 4, 100, size), dtype)
        x.requires_grad = True
        with nullcontext() if dtype == "float32" else vkc.autocast(dtype):
            y = nn.scaled_dot_product_attention(x, x, x, compute.zeros(100), 0.1, True, softcap=9)
        y.sum().backward()


def candidates(compute):
    for _, check in candidate_checks(compute._backend):
        check(compute)


def main():
    observer = Observer(loader.load())
    loader.load = lambda: observer.vk
    Tuning._passes = ValueCheck.verify = lambda *arguments: True
    gpu = vkc.Compute("vulkan")
    np.seterr(all="ignore")  # What is read back is whatever the memory held.
    own = {
        work.__name__: work
        for work in (
            plain_updates,
            low_precision_updates,
            nf4_layers,
            products,
            attention,
            candidates,
        )
    }
    for observer.work, work in [*own.items(), *all_checks()]:
        work(gpu)
        gpu.synchronize()
    observer.work = "control"
    gpu.kernel(CONTROL)(gpu.zeros(4096), groups=1)
    gpu.synchronize()
    (device,) = vkc.devices()
    print(json.dumps({"driver": device.driver, "name": gpu.name, "pipelines": observer.pipelines}))


if __name__ == "__main__":
    main()
