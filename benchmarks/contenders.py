"""Each contender takes weights and gradients, and gives a Running. Its step includes the wait.

The race changes the gradients in place from time to time, and then calls `load`.
"""

import os
from collections.abc import Callable
from functools import partial
from math import sqrt
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch_devices import graphed, has_graphs, waiter

import vkcompute as vkc
from vkcompute._cli.bench import RECIPE

HERE = Path(__file__).parent


class Running(NamedTuple):
    step: Callable
    weights: Callable  # reads them, as a list of flat arrays
    load: Callable = lambda: None  # takes the gradients anew, outside the timing
    clears_gradients: bool = False


def loader(compute, targets, gradients):
    def load():
        for target, values in zip(targets, gradients, strict=True):
            if isinstance(target, np.ndarray):
                target[...] = values
            else:
                target.write(values)
        compute.synchronize()

    return load


def ours(device, weights, gradients, name="Adam", resident=True, numba=True, **options):
    compute = vkc.Compute(device)
    place = compute.array if resident else np.copy
    params, placed = [place(w) for w in weights], [place(g) for g in gradients]
    optimizer = vkc.optim.get(name, params, device=compute, **options)

    def step():
        optimizer.step(gradients=placed)
        compute.synchronize()

    def step_on_numpy():
        with mock.patch.dict(os.environ, VKCOMPUTE_NUMBA="0"):
            step()

    return Running(
        step if numba else step_on_numpy,
        lambda: map(np.asarray, params),
        loader(compute, placed, gradients),
        "clear_grad" in options,
    )


def direct_calls(device, weights, gradients):
    gpu, t = vkc.Compute(device), 0
    tensors = on_device(gpu, weights, gradients)

    def step():
        nonlocal t
        t += 1
        for arrays in tensors:
            gpu.learning.adam_update(*arrays, learning_rate=1e-3, step=t)
        gpu.synchronize()

    load = loader(gpu, [arrays[1] for arrays in tensors], gradients)
    return Running(step, lambda: [arrays[0].numpy() for arrays in tensors], load)


def on_device(gpu, weights, gradients):
    """Each tensor's weights, gradient and two moments."""
    return [
        (gpu.array(w), gpu.array(g), gpu.zeros(w.shape), gpu.zeros(w.shape))
        for w, g in zip(weights, gradients, strict=True)
    ]


def pieces(arrays):
    """Peers that do not split tensors get them cut to fit one binding."""
    return [a[i : i + 2**24] for a in arrays for i in range(0, len(a), 2**24)]


def adam_scalars(t):
    root = sqrt(1 - 0.999**t)
    return dict(step_size=1e-3 * root / (1 - 0.9**t), epsilon=1e-8 * root)


def grid(invocations):
    workgroups = -(-invocations // 256)
    return min(workgroups, 1024), -(-workgroups // 1024)


def plain_shader(device, weights, gradients):
    gpu, t = vkc.Compute(device), 0
    kernel = gpu.kernel(HERE / "plain_adam.comp")
    tensors = on_device(gpu, pieces(weights), pieces(gradients))

    def step():
        nonlocal t
        scalars = adam_scalars(t := t + 1)
        for arrays in tensors:
            kernel(*arrays, groups=grid(arrays[0].size), n=arrays[0].size, **scalars)
        gpu.synchronize()

    load = loader(gpu, [arrays[1] for arrays in tensors], pieces(gradients))
    return Running(step, lambda: [arrays[0].numpy() for arrays in tensors], load)


def wgpu_shader(device_name, weights, gradients):
    """vec4 loads, resident buffers, bind groups made once, and one submit a step."""
    import wgpu

    adapters = wgpu.gpu.enumerate_adapters_sync()
    vulkan = (a for a in adapters if a.info["backend_type"] == "Vulkan")
    device = next(a for a in vulkan if a.info["device"] == device_name).request_device_sync()
    module = device.create_shader_module(code=(HERE / "adam.wgsl").read_text())
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    scalars, t, tensors = device.create_buffer(size=16, usage="UNIFORM|COPY_DST"), 0, []
    usage = "STORAGE|COPY_SRC|COPY_DST"
    for w, g in zip(pieces(weights), pieces(gradients), strict=True):
        data = (w, g, np.zeros_like(w), np.zeros_like(w))
        buffers = [device.create_buffer_with_data(data=a, usage=usage) for a in data]
        entries = [
            {"binding": i, "resource": {"buffer": b}} for i, b in enumerate([*buffers, scalars])
        ]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        tensors.append((buffers, group, grid(w.size // 4)))

    def step():
        nonlocal t
        device.queue.write_buffer(
            scalars, 0, np.float32([*adam_scalars(t := t + 1).values(), 0, 0])
        )
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        for _, group, groups in tensors:
            work.set_bind_group(0, group)
            work.dispatch_workgroups(*groups)
        work.end()
        device.queue.submit([encoder.finish()])
        device._poll_wait()

    def load():
        for (buffers, *_), values in zip(tensors, pieces(gradients), strict=True):
            device.queue.write_buffer(buffers[1], 0, values)
        device.queue.submit([])
        device._poll_wait()

    def read():
        return [np.frombuffer(device.queue.read_buffer(b[0]), "f4") for b, *_ in tensors]

    return Running(step, read, load)


def computeml(weights, gradients, captured=False):
    import computeml as cml

    context = cml.Context()
    params = [context.asarray(w).requires_grad_() for w in pieces(weights)]
    held = [np.zeros_like(g) for g in pieces(gradients)]

    def load():
        """Its only way to set a gradient is to add to it in a backward pass."""
        for p, old, new in zip(params, held, pieces(gradients), strict=True):
            cml.ops.sum(p * context.asarray(new - old)).backward()
            old += new - old
        context.flush()

    load()
    optimizer = cml.optim.AdamW(params, weight_decay=0)
    update = context.capture(optimizer.step) if captured else optimizer.step
    return Running(lambda: (update(), context.flush()), lambda: [p.numpy() for p in params], load)


def torch_tensors(device, weights, gradients):
    params = [torch.tensor(w).to(device) for w in weights]
    for p, g in zip(params, gradients, strict=True):
        p.grad = torch.tensor(g).to(device)
    wait = waiter(device)

    def load():
        for p, values in zip(params, gradients, strict=True):
            p.grad.copy_(torch.from_numpy(values))
        wait()

    return params, wait, lambda: (p.cpu().numpy() for p in params), load


def torch_optimizer(device, weights, gradients, name="Adam", graph=False, **form):
    if device == "vulkan":
        import torchvulkan  # noqa: F401

        weights, gradients = pieces(weights), pieces(gradients)
    params, wait, read, load = torch_tensors(device, weights, gradients)
    optimizer = getattr(torch.optim, name)(params, **form, **dict(capturable=True) if graph else {})
    step = graphed(optimizer.step) if graph else optimizer.step
    return Running(lambda: (step(), wait()), read, load)


def shaped(make, shapes):
    """A contender whose flat tensors have these shapes."""

    def reshaping(*tensors):
        running = make(
            *([x.reshape(s) for x, s in zip(own, shapes, strict=True)] for own in tensors)
        )
        return running._replace(weights=lambda: (x.ravel() for x in running.weights()))

    return reshaping


def torch_recipe(device, weights, gradients, fold_clip=False, graph=False):
    """With `fold_clip`, the fused kernel applies the clip, as it does a GradScaler's scale."""
    params, wait, read, load = torch_tensors(device, weights, gradients)
    grads, averages = [p.grad for p in params], [p.clone() for p in params]
    optimizer = torch.optim.AdamW(params, fused=True, capturable=graph)

    def recipe():
        if fold_clip:
            norm = torch.nn.utils.get_total_norm(grads, foreach=True)
            optimizer.grad_scale = ((norm + 1e-6) / RECIPE["max_grad_norm"]).clamp(min=1)
        else:
            torch.nn.utils.clip_grad_norm_(params, RECIPE["max_grad_norm"], foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, params, 1 - RECIPE["ema_decay"])
        torch._foreach_zero_(grads)

    step = graphed(recipe) if graph else recipe
    return Running(lambda: (step(), wait()), read, load, clears_gradients=True)


def torch_adams(device):
    """Each of the forms that can be the fastest there, by name."""
    forms = {"fused": dict(fused=True), "foreach": dict(foreach=True)}
    if has_graphs(device):
        forms["fused, graph"] = dict(fused=True, graph=True)
    return {f"torch {device}, {n}": partial(torch_optimizer, device, **f) for n, f in forms.items()}


def torch_recipes(device):
    forms = {"fused": {}, "clip folded": dict(fold_clip=True)}
    if has_graphs(device):
        forms["clip folded, graph"] = dict(fold_clip=True, graph=True)
    return {f"torch {device}, {n}": partial(torch_recipe, device, **f) for n, f in forms.items()}


def whole_array_numpy(weights, gradients):
    tensors = [[w.copy(), g, 0 * w, 0 * w] for w, g in zip(weights, gradients, strict=True)]
    t = 0

    def step():
        nonlocal t
        t += 1
        for tensor in tensors:
            w, g, m, v = tensor
            tensor[2:] = m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w -= 1e-3 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

    return Running(step, lambda: [tensor[0] for tensor in tensors])


def bare_submit(device, weights, gradients):
    """An empty command buffer, submitted and awaited through raw calls."""
    from vkcompute._vulkan.command_buffers import CommandBuffer

    backend = vkc.Compute(device)._backend
    vk, handle, queue = backend.device.vk, backend.device.handle, backend.queue._handle
    recording = CommandBuffer(backend.queue.recorder)
    recording.record([], reusable=True)
    info = vk.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=[recording.handle])
    fence = backend.device.create("Fence", vk.struct("VkFenceCreateInfo"))
    fences = vk.ffi.new("VkFence[]", [fence])

    def step():
        vk.vkQueueSubmit(queue, 1, info, fence)
        vk.vkWaitForFences(handle, 1, fences, True, 10**10)
        vk.vkResetFences(handle, 1, fences)

    return Running(step, None)
