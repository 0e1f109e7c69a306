"""The device's one queue: commands wait here, go out in numbered submissions, and are awaited."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from time import perf_counter

from .._base.errors import DeviceLostError, Error, OutOfMemoryError
from .._base.interrupts import deliver, held_firmly
from .api import Handle
from .blocks import Block
from .command_buffers import CommandBuffer, Part, Recorder, Replay
from .commands import Command, Dispatch
from .logical_device import Device
from .timestamps import Profiler
from .watchdog import Speeds, Work

# How far the host may run ahead of the device. An exit has to wait for all of it.
_SUBMISSIONS_IN_FLIGHT = 64
_SECONDS_IN_FLIGHT = 1.0
# Lavapipe maps memory for each descriptor set, and crashes at Linux's limit of 65,530 mappings.
_DESCRIPTOR_SETS_IN_FLIGHT = 8192
# Waiting commands are submitted once there are this many, or once they touch this much memory and
# would also keep the device busy for much longer than a submit takes the host.
_FULL_COMMANDS = 4096
_FULL_BYTES, _FULL_SECONDS = 16 * 2**20, 2e-3
# Python answers Ctrl-C only between two waits.
_WAIT_NANOSECONDS = 50_000_000
# A thread that sleeps on a fence takes tens of microseconds to wake, so a wait first polls.
_POLL_SECONDS = 2e-3
# Waiting commands share a submit with a replay if they add at most this share to its limit.
_SHARE_BEFORE_A_REPLAY = 0.2
_HANDLE = attrgetter("buffer.handle")


def retry(action: Callable[[], object]) -> None:
    """For the rest of a step that has begun. If it keeps failing, the device counts as lost."""
    with held_firmly:
        for pause in (0.01, 0.1, None):
            try:
                action()
                return
            except Error as error:
                if pause is None or not isinstance(error, OutOfMemoryError):
                    raise DeviceLostError(f"in the middle of a step, {error}") from error
                time.sleep(pause)


class _Slot:
    """What one submission needs. Slots are used in turn."""

    def __init__(self, recorder: Recorder) -> None:
        device, vk = recorder.device, recorder.device.vk
        self.buffer = CommandBuffer(recorder)
        self.fence = device.create("Fence", vk.struct("VkFenceCreateInfo"))
        self.fences = vk.ffi.new("VkFence[]", [self.fence])
        self.sequel: CommandBuffer | None = None  # for commands that follow a replay
        self.info = vk.struct("VkSubmitInfo", pCommandBuffers=[vk.NULL] * 4)
        self.handles: list[Handle] = []  # that `info` lists
        self.held: list[object] = []
        self.work: Work = {}
        self.seconds = 0.0  # estimated
        self.sent_at = 0.0


class Queue:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.speeds = Speeds(device.description)
        self._handle = device.vk.get(
            "vkGetDeviceQueue", device.handle, device.description.queue_family, 0
        )
        # A software driver needs the processor for the work itself.
        self._poll_seconds = 0.0 if device.description.info.kind == "software" else _POLL_SECONDS
        self.recorder = Recorder(device)
        self._slots = [_Slot(self.recorder) for _ in range(_SUBMISSIONS_IN_FLIGHT)]
        self._waiting: list[Command] = []
        self._waiting_bytes = 0
        self._waiting_seconds = 0.0
        self._waiting_work: Work = {}
        self._last_finished_at = 0.0
        self._oldest_has_run = 0.0  # for at least this many seconds
        self._seconds_in_flight = 0.0
        self._sets_in_flight = 0
        self._held: list[object] = []
        self.submitted = 0  # Submissions are numbered from 1.
        self.completed = 0
        self.dispatches = 0
        self.profiler: Profiler | None = None

    def add(self, commands: Sequence[Command], hold: object = None, is_part: bool = False) -> None:
        """Queue commands for the next submission, and keep `hold` alive until they are done.

        One that is too long for a submit is divided, unless it `is_part` of one already.
        """
        for command in commands:
            seconds = self.speeds.estimate(command.cost)
            if seconds > self.speeds.submit_seconds and not is_part:
                self.add([*command.parts(self.speeds.submit_seconds / seconds)], is_part=True)
                continue
            if self._waiting_seconds + seconds > self.speeds.submit_seconds:
                self.submit()
            for span in (*command.reads, *command.writes):
                span.block.last_use = self.submitted + 1
            self._waiting.append(command)
            self._waiting_seconds += seconds
            work, cost = self._waiting_work, command.cost
            work[cost.kind] = work.get(cost.kind, 0.0) + cost.seconds
            self.dispatches += isinstance(command, Dispatch)
        if hold is not None:
            self._held.append(hold)

    def submit_if_full(self, more_bytes: int = 0) -> None:
        """Small pieces of work share a submission; a large one starts at once."""
        self._waiting_bytes += more_bytes
        if len(self._waiting) >= _FULL_COMMANDS or (
            self._waiting_bytes >= _FULL_BYTES
            and self.speeds.estimate_sum(self._waiting_work) >= _FULL_SECONDS
        ):
            self.submit()

    def submit(self) -> None:
        """Send the waiting commands. After a failure they still wait."""
        if self._waiting:
            self._submit((), (), None, ())

    def record(self, commands: Sequence[Command]) -> Replay:
        return Replay(self.recorder, commands, self.speeds)

    def replay(
        self, replay: Replay, hold: object, prelude: Part | None, sequel: Sequence[Command]
    ) -> None:
        """Send the waiting commands, and then all or none of a replay with its surroundings."""
        if self._waiting_seconds > _SHARE_BEFORE_A_REPLAY * self.speeds.submit_seconds:
            self.submit()
        if replay.speeds_version != self.speeds.version:
            replay.cut()
        first, *rest = replay.parts
        parts = (first,) if prelude is None else (prelude, first)
        self._submit(parts, replay.blocks, hold, () if rest else sequel)
        for part in rest:
            last = sequel if part is rest[-1] else ()
            retry(partial(self._submit, (part,), replay.blocks, hold, last))

    def _submit(
        self,
        parts: Sequence[Part],
        blocks: Iterable[Block],
        hold: object,
        sequel: Sequence[Command],
    ) -> None:
        vk, number = self._device.vk, self.submitted + 1
        if self.completed < self.submitted:
            self.poll()
            self.wait(number - _SUBMISSIONS_IN_FLIGHT)
        while self._seconds_in_flight > _SECONDS_IN_FLIGHT and self.completed < number - 3:
            self.wait(self.completed + 1)
        while self._sets_in_flight > _DESCRIPTOR_SETS_IN_FLIGHT:
            self.wait(self.completed + 1)
        slot = self._slots[number % _SUBMISSIONS_IN_FLIGHT]
        commands = self._waiting
        handles: list[Handle] = []
        if self.profiler is not None:
            self.profiler.collect(self.completed)
            replayed = [command for part in parts for command in part.buffer.commands]
            commands = self.profiler.stamped([*commands, *replayed, *sequel], number)
        else:
            handles += map(_HANDLE, parts)
            if sequel:
                slot.sequel = slot.sequel or CommandBuffer(self.recorder)
                slot.sequel.record(sequel)
                handles.append(slot.sequel.handle)
        if commands or not handles:
            slot.buffer.record(commands)
            handles.insert(0, slot.buffer.handle)
        if handles != slot.handles:
            slot.info.commandBufferCount, slot.handles = len(handles), handles
            slot.info.pCommandBuffers[0 : len(handles)] = handles
        if result := vk.vkResetFences(self._device.handle, 1, slot.fences):
            vk.check(result, "vkResetFences")
        slot.sent_at = perf_counter()
        if result := vk.vkQueueSubmit(self._handle, 1, slot.info, slot.fence):
            vk.check(result, "vkQueueSubmit")
        for block in blocks:
            block.last_use = number
        for command in sequel:
            for span in (*command.reads, *command.writes):
                span.block.last_use = number
        slot.held = [self._held, parts, hold]
        slot.work, slot.seconds = self._waiting_work, self._waiting_seconds
        for part in parts:
            part.last_use = number
            self.dispatches += part.buffer.dispatch_count
            slot.seconds += part.seconds
            for kind, seconds in part.work.items():
                slot.work[kind] = slot.work.get(kind, 0.0) + seconds
        self._seconds_in_flight += slot.seconds
        self._sets_in_flight += slot.buffer.dispatch_count
        self._waiting, self._waiting_bytes, self._waiting_seconds, self._held = [], 0, 0.0, []
        self._waiting_work = {}
        self.submitted = number

    def is_finished(self) -> bool:
        return self.completed == self.submitted and not self._waiting

    def poll(self) -> None:
        """Take note of finished submissions, without waiting."""
        vk = self._device.vk
        while self.completed < self.submitted:
            result = vk.vkGetFenceStatus(
                self._device.handle,
                self._slots[(self.completed + 1) % _SUBMISSIONS_IN_FLIGHT].fence,
            )
            if result != vk.VK_SUCCESS:
                vk.check(result, "vkGetFenceStatus")
                return
            self._retire()

    def wait(self, number: int) -> None:
        """Wait for a submission, which may be the one that has yet to be sent."""
        if number > self.submitted and self._waiting:
            self.submit()
        vk, device = self._device.vk, self._device.handle
        polls_until = perf_counter() + self._poll_seconds
        while self.completed < min(number, self.submitted):
            slot = self._slots[(self.completed + 1) % _SUBMISSIONS_IN_FLIGHT]
            result, asked_at = vk.VK_NOT_READY, perf_counter()
            while result == vk.VK_NOT_READY and asked_at < polls_until:
                result, asked_at = vk.vkGetFenceStatus(device, slot.fence), perf_counter()
            if result == vk.VK_NOT_READY:
                result = vk.vkWaitForFences(device, 1, slot.fences, True, _WAIT_NANOSECONDS)
            if result == vk.VK_SUCCESS:
                self._retire()
            else:
                vk.check(result, "vkWaitForFences")
                # Not the time now: the process may have been stopped since the wait ran out.
                running_at = asked_at + _WAIT_NANOSECONDS / 1e9
                self._oldest_has_run = running_at - max(slot.sent_at, self._last_finished_at)
            if self.completed < min(number, self.submitted):
                deliver()

    def finish(self) -> None:
        self.wait(self.submitted + 1)

    def _retire(self) -> None:
        self.completed += 1
        slot = self._slots[self.completed % _SUBMISSIONS_IN_FLIGHT]
        self._last_finished_at = now = perf_counter()
        self.speeds.learn(slot.work, slot.seconds, self._oldest_has_run, now - slot.sent_at)
        self._oldest_has_run = 0.0
        self._seconds_in_flight -= slot.seconds
        self._sets_in_flight -= slot.buffer.dispatch_count
        if slot.buffer.commands:
            slot.buffer.release()
        slot.held = []
