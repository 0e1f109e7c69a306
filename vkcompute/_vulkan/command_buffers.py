"""Commands encoded into a command buffer, with their descriptor sets and barriers."""

import struct
from collections.abc import Iterator, Sequence

from .api import Handle
from .commands import Command, Dispatch, barriers_before
from .logical_device import Device
from .watchdog import Speeds, Work

_BUFFER_INFO = struct.Struct("=QQQ").pack  # a VkDescriptorBufferInfo


class Recorder:
    """What the command buffers of one device share: the command pool and prebuilt arguments."""

    def __init__(self, device: Device) -> None:
        vk = device.vk
        self.device = device
        self.command_buffers = 0  # those that exist, for the tests of leaks
        # They are used again, since validation layer 1.3.239 leaks for those that are freed.
        self.spare_handles: list[Handle] = []
        self.pool = device.create(
            "CommandPool",
            vk.struct(
                "VkCommandPoolCreateInfo",
                flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                queueFamilyIndex=device.description.queue_family,
            ),
        )
        self.allocate_info = vk.struct(
            "VkCommandBufferAllocateInfo", commandPool=self.pool, commandBufferCount=1
        )
        self.begin_once, self.begin_reusable = (
            vk.struct("VkCommandBufferBeginInfo", flags=flags)
            for flags in (
                vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT,
                vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
            )
        )
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        reads = (
            vk.VK_ACCESS_SHADER_READ_BIT
            | vk.VK_ACCESS_UNIFORM_READ_BIT
            | vk.VK_ACCESS_TRANSFER_READ_BIT
        )

        def barrier(more_stages: int, more_access: int) -> tuple[object, ...]:
            memory = vk.struct(
                "VkMemoryBarrier", srcAccessMask=writes, dstAccessMask=reads | writes | more_access
            )
            return stages, stages | more_stages, 0, 1, memory, 0, vk.NULL, 0, vk.NULL

        self.barrier = barrier(0, 0)
        # Ends every command buffer. It orders whatever is submitted later, and the host's accesses.
        self.last_barrier = barrier(
            vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT
        )


class CommandBuffer:
    """It must not be recorded again or destroyed while the device runs it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._device = device = recorder.device
        self._descriptor_pool: Handle | None = None
        self._descriptor_capacity = 0
        self._left_open = False
        if recorder.spare_handles:
            self.handle = recorder.spare_handles.pop()
        else:
            info = recorder.allocate_info
            self.handle = device.vk.get("vkAllocateCommandBuffers", device.handle, info)
        recorder.command_buffers += 1
        self.commands: Sequence[Command] = ()  # They keep their pipelines alive.
        self.dispatch_count = 0

    def record(self, commands: Sequence[Command], reusable: bool = False) -> None:
        vk, recorder, handle = self._device.vk, self._recorder, self.handle
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        self.commands, self.dispatch_count = commands, len(dispatches)
        descriptor_sets = self._describe(dispatches) if dispatches else iter(())
        barriers = barriers_before(commands) if len(commands) > 1 else ()
        begin = recorder.begin_reusable if reusable else recorder.begin_once
        if self._left_open:  # by a failure
            vk.call("vkResetCommandBuffer", handle, 0)
        self._left_open = True
        if result := vk.vkBeginCommandBuffer(handle, begin):
            vk.check(result, "vkBeginCommandBuffer")
        for position, command in enumerate(commands):
            if position in barriers:
                vk.vkCmdPipelineBarrier(handle, *recorder.barrier)
            if isinstance(command, Dispatch) and command.pipeline.template:
                point, layout = vk.VK_PIPELINE_BIND_POINT_COMPUTE, command.pipeline.layout
                sets = [next(descriptor_sets)]
                vk.vkCmdBindDescriptorSets(handle, point, layout, 0, 1, sets, 0, vk.NULL)
            command.encode(vk, handle)
        vk.vkCmdPipelineBarrier(handle, *recorder.last_barrier)
        if result := vk.vkEndCommandBuffer(handle):
            vk.check(result, "vkEndCommandBuffer")
        self._left_open = False

    def release(self) -> None:
        """Lets go of what a finished submission used. It must be recorded again before the next."""
        if self.dispatch_count and self._descriptor_pool is not None:
            self._device.vk.vkResetDescriptorPool(self._device.handle, self._descriptor_pool, 0)
        self.commands, self.dispatch_count = (), 0

    def destroy(self) -> None:
        vk = self._device.vk
        vk.vkResetCommandBuffer(self.handle, vk.VK_COMMAND_BUFFER_RESET_RELEASE_RESOURCES_BIT)
        self._recorder.spare_handles.append(self.handle)
        self._recorder.command_buffers -= 1
        self._destroy_descriptor_pool()

    def _describe(self, dispatches: list[Dispatch]) -> Iterator[Handle]:
        """A descriptor set for each dispatch that binds any buffer."""
        if not (dispatches := [dispatch for dispatch in dispatches if dispatch.pipeline.template]):
            return iter(())
        device, vk = self._device, self._device.vk
        count = sum(len(dispatch.bindings) for dispatch in dispatches)
        info = vk.struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._empty_descriptor_pool(count),
            descriptorSetCount=len(dispatches),
            pSetLayouts=[dispatch.pipeline.set_layout for dispatch in dispatches],
        )
        sets = vk.ffi.new("VkDescriptorSet[]", len(dispatches))
        vk.call("vkAllocateDescriptorSets", device.handle, info, sets)

        update, handles = vk.vkUpdateDescriptorSetWithTemplate, list(sets)
        for descriptor_set, dispatch in zip(handles, dispatches, strict=True):
            infos = b"".join(
                [_BUFFER_INFO(b.buffer_id, at, size) for b, at, size in dispatch.bindings]
            )
            update(device.handle, descriptor_set, dispatch.pipeline.template, infos)
        return iter(handles)

    def _empty_descriptor_pool(self, descriptors: int) -> Handle:
        device, vk = self._device, self._device.vk
        if descriptors <= self._descriptor_capacity:
            vk.vkResetDescriptorPool(device.handle, self._descriptor_pool, 0)
            return self._descriptor_pool
        self._destroy_descriptor_pool()
        types = (vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER)
        info = vk.struct(
            "VkDescriptorPoolCreateInfo",
            maxSets=descriptors,
            poolSizeCount=len(types),
            pPoolSizes=[(type_, descriptors) for type_ in types],
        )
        self._descriptor_pool = device.create("DescriptorPool", info)
        self._descriptor_capacity = descriptors
        return self._descriptor_pool

    def _destroy_descriptor_pool(self) -> None:
        if self._descriptor_pool is not None:
            self._device.destroy("DescriptorPool", self._descriptor_pool)
        self._descriptor_pool, self._descriptor_capacity = None, 0


class Part:
    """As much of a replay as one submit may take. It goes with its last reference."""

    def __init__(self, recorder: Recorder, commands: Sequence[Command], speeds: Speeds) -> None:
        self.work = _work_of(commands)
        self.seconds = sum(speeds.estimate(command.cost) for command in commands)
        self.last_use = 0  # the number of a submission
        self.buffer = CommandBuffer(recorder)
        recorder.device.finalizers.add(self, CommandBuffer.destroy, self.buffer)
        self.buffer.record(commands, reusable=True)


class Replay:
    """Commands recorded once, to be submitted many times.

    It has several parts only if one would take too long for a submit. They are cut anew when the
    device turns out faster or slower than was thought.
    """

    def __init__(self, recorder: Recorder, commands: Sequence[Command], speeds: Speeds) -> None:
        self._recorder, self._speeds = recorder, speeds
        self.commands = commands
        self.blocks = {span.block for c in commands for span in (*c.reads, *c.writes)}
        self._work = _work_of(commands)
        self.parts: list[Part] = []
        self._estimate = -1.0
        self.cut()

    def cut(self) -> None:
        """Brings the parts up to date with what is known of the device's speed."""
        speeds = self._speeds
        if (estimate := speeds.estimate_sum(self._work)) != self._estimate:
            runs = list(_short_runs(self.commands, speeds))
            if len(runs) == len(self.parts) == 1:
                self.parts[0].seconds = sum(speeds.estimate(c.cost) for c in runs[0])
            else:
                self.parts = [Part(self._recorder, run, speeds) for run in runs]
            self._estimate = estimate
        self.speeds_version = speeds.version


def _work_of(commands: Sequence[Command]) -> Work:
    work: Work = {}
    for kind, seconds, _ in (command.cost for command in commands):
        work[kind] = work.get(kind, 0.0) + seconds
    return work


def _timed_parts(commands: Sequence[Command], speeds: Speeds) -> Iterator[tuple[Command, float]]:
    """The commands with their estimated times, each divided if it is too long for a submit."""
    for command in commands:
        seconds = speeds.estimate(command.cost)
        if seconds <= speeds.submit_seconds:
            yield command, seconds
        else:
            for part in command.parts(speeds.submit_seconds / seconds):
                yield part, speeds.estimate(part.cost)


def _short_runs(commands: Sequence[Command], speeds: Speeds) -> Iterator[list[Command]]:
    run: list[Command] = []
    total = 0.0
    for command, seconds in _timed_parts(commands, speeds):
        total += seconds
        if run and total > speeds.submit_seconds:
            yield run
            run, total = [], seconds
        run.append(command)
    yield run
