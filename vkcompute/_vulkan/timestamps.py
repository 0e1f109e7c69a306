"""Times each dispatch on the device, while a profile is open."""

from collections import deque
from collections.abc import Sequence

from .._base.device_info import KernelTime
from .._base.errors import Error
from .api import Api, Handle
from .command_buffers import Recorder
from .commands import Command, Dispatch

# Metal's sample buffers hold 4,096 timestamps, and past that MoltenVK reports times of 0.
_DISPATCHES_IN_A_POOL = 2048


class _Stamp(Command):
    __slots__ = ("_barrier", "_index", "_pool")

    def __init__(self, pool: Handle, index: int, barrier: tuple[object, ...]) -> None:
        self.reads = self.writes = ()
        self._pool, self._index, self._barrier = pool, index, barrier

    def encode(self, vk: Api, commands: Handle) -> None:
        vk.vkCmdResetQueryPool(commands, self._pool, self._index, 1)
        vk.vkCmdPipelineBarrier(commands, *self._barrier)  # Dispatches must not overlap.
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        vk.vkCmdWriteTimestamp(commands, stage, self._pool, self._index)


class Profiler:
    def __init__(self, recorder: Recorder, times: dict[str, KernelTime]) -> None:
        self._device = recorder.device
        self._barrier = recorder.barrier
        self._times = times
        self._unread: deque[tuple[int, Handle, list[str]]] = deque()
        if not self._device.description.timestamp_bits:
            raise Error(f"{self._device.description.info.name} has no timestamps to profile with")

    def stamped(self, commands: Sequence[Command], submission: int) -> list[Command]:
        device, vk = self._device, self._device.vk
        while self._unread and self._unread[-1][0] == submission:  # That attempt failed.
            device.destroy("QueryPool", self._unread.pop()[1])
        all_names = [c.pipeline.shader.name for c in commands if isinstance(c, Dispatch)]
        stamps: deque[_Stamp] = deque()
        for first in range(0, len(all_names), _DISPATCHES_IN_A_POOL):
            names = all_names[first : first + _DISPATCHES_IN_A_POOL]
            info = vk.struct(
                "VkQueryPoolCreateInfo",
                queryType=vk.VK_QUERY_TYPE_TIMESTAMP,
                queryCount=2 * len(names),
            )
            pool = device.create("QueryPool", info)
            self._unread.append((submission, pool, names))
            stamps += (_Stamp(pool, index, self._barrier) for index in range(2 * len(names)))
        result: list[Command] = []
        for c in commands:
            result += [stamps.popleft(), c, stamps.popleft()] if isinstance(c, Dispatch) else [c]
        return result

    def collect(self, completed: int) -> None:
        device, vk, description = self._device, self._device.vk, self._device.description
        while self._unread and self._unread[0][0] <= completed:
            _, pool, names = self._unread[0]
            ticks = vk.ffi.new("uint64_t[]", 2 * len(names))
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            output = (8 * len(ticks), ticks, 8, flags)
            vk.call("vkGetQueryPoolResults", device.handle, pool, 0, len(ticks), *output)
            device.destroy("QueryPool", self._unread.popleft()[1])
            for i, name in enumerate(names):
                elapsed = (ticks[2 * i + 1] - ticks[2 * i]) % 2**description.timestamp_bits
                count, seconds = self._times.get(name, (0, 0.0))
                self._times[name] = KernelTime(count + 1, seconds + elapsed * description.tick)
