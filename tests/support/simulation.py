"""A GPU of a chosen speed, on a clock of its own, so that no test depends on real time."""

import numpy as np
import pytest

from benchmarks import transformer
from vkcompute import nn, optim
from vkcompute._vulkan import queue, watchdog
from vkcompute._vulkan.command_buffers import CommandBuffer
from vkcompute._vulkan.pipelines import Pipelines

LARGE_MODEL = transformer.Size(layers=6, width=384, heads=6, batch=64, length=256, vocabulary=68)


class Timeline:
    """Fences signal when a GPU with these speeds would have finished. `submits` has the times."""

    def __init__(self, vk, monkeypatch):
        self.flops, self.bandwidth = 10e12, 400e9
        self.user_kernel_seconds = lambda command: 20e-6
        self.now = self._busy_until = 0.0
        self.submits = []
        self._vk, self._commands, self._finish_times = vk, {}, {}
        self._real_submit, self._real_wait = vk.vkQueueSubmit, vk.vkWaitForFences
        record = CommandBuffer.record

        def noting(recording, commands, **options):
            self._commands[recording.handle] = (
                [command.cost for command in commands],
                [self.user_kernel_seconds(c) for c in commands if not isinstance(c.cost.kind, str)],
            )
            record(recording, commands, **options)

        monkeypatch.setattr(CommandBuffer, "record", noting)
        monkeypatch.setattr(queue, "perf_counter", lambda: self.now)
        monkeypatch.setattr(vk, "vkQueueSubmit", self._submit)
        monkeypatch.setattr(vk, "vkWaitForFences", self._wait)
        monkeypatch.setattr(vk, "vkGetFenceStatus", self._status)

    def _seconds(self, cost):
        if cost.kind.startswith("matmul"):
            return cost.seconds / watchdog.SECONDS_PER_FLOP / self.flops
        return cost.seconds * watchdog._VIDEO_MEMORY_RATE / self.bandwidth

    def _submit(self, handle, count, info, fence):
        seconds = 20e-6
        for i in range(info.commandBufferCount):
            costs, users = self._commands[info.pCommandBuffers[i]]
            seconds += sum(self._seconds(c) for c in costs if isinstance(c.kind, str)) + sum(users)
        self.submits.append(seconds)
        self._busy_until = self._finish_times[fence] = max(self.now, self._busy_until) + seconds
        return self._real_submit(handle, count, info, fence)

    def _wait(self, device, count, fences, every, nanoseconds):
        finish = self._finish_times[fences[0]]
        self.now = max(self.now, min(finish, self.now + nanoseconds / 1e9))
        if self.now < finish:
            return self._vk.VK_TIMEOUT
        return self._real_wait(device, count, fences, every, 2**63)

    def _status(self, device, fence):
        result = self._wait(device, 1, [fence], True, 10_000)  # Polling takes time too.
        return self._vk.VK_NOT_READY if result == self._vk.VK_TIMEOUT else result

    def of(self, gpu, action):
        """The seconds of each submit that the action takes."""
        gpu.synchronize()
        self.submits = []
        action()
        gpu.synchronize()
        return self.submits


def plan_only(vk, description, monkeypatch):
    """Everything is allocated, recorded and submitted, but no shader runs and no page is touched.

    That lets a software driver stand in for a card under a load that would take it hours.
    """
    if description.info.kind != "software":
        pytest.skip("a GPU's driver would really take the gigabytes")
    for name in ("vkCmdDispatch", "vkCmdFillBuffer"):
        monkeypatch.setattr(vk, name, lambda *arguments: None)
    real = Pipelines.shipped  # One variant of each shader saves compiling the rest.
    monkeypatch.setattr(Pipelines, "shipped", lambda s, name, c, *_: real(s, name, c[:1]))


def training_step(gpu, size, captured):
    """One step of a transformer, which ends by reading the loss."""
    model = transformer.model(nn, size).to(gpu)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0)
    tokens = np.random.default_rng(0).integers(size.vocabulary, size=(size.batch, size.length))

    def step(tokens, labels):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        return loss

    step = gpu.capture(step) if captured else step
    return lambda: float(step(tokens, tokens.ravel()))
