"""An open device, with all that it takes to run work on it."""

from collections.abc import Mapping
from contextlib import suppress

from .._base.device_info import KernelTime, Stats
from .._base.errors import DeviceLostError, Error
from .allocator import Pools
from .api import Api
from .description import Description
from .features import MEMORY_BUDGET
from .logical_device import Device, exclusive
from .pipelines import Pipeline, Pipelines
from .pools import largest_block
from .queue import Queue
from .shaders.reflection import Shader
from .timestamps import Profiler
from .transfers import Transfers


class Gpu:
    def __init__(self, vk: Api, description: Description) -> None:
        self.description = description
        self.largest_binding = largest_block(description.limits)
        self.device = Device(vk, description)
        try:
            self.queue = Queue(self.device)
        except Error:
            self.device.close()
            raise
        self.device.on_loss = self.queue.speeds.forget
        self.pools = Pools(self.device, self.queue)
        self.transfers = Transfers(self.device, self.queue, self.pools)
        self.pipelines = Pipelines(self.device)

    @exclusive
    def load_kernel(self, shader: Shader, constants: Mapping[int, bytes]) -> Pipeline:
        return self.pipelines.user(shader, constants)

    @exclusive
    def start_profile(self, times: dict[str, KernelTime]) -> None:
        if self.queue.profiler is not None:
            raise Error("a profile of this device is already open")
        self.queue.submit()
        self.queue.profiler = Profiler(self.queue.recorder, times)

    @exclusive
    def stop_profile(self) -> None:
        try:
            self.queue.finish()
            if self.queue.profiler is not None:
                self.queue.profiler.collect(self.queue.completed)
        finally:
            self.queue.profiler = None

    def release_spare_memory(self) -> None:
        if self.device.can_be_entered():
            with suppress(DeviceLostError):  # The next use reports it; closing is always safe.
                self._release_spare_memory()

    @exclusive
    def _release_spare_memory(self) -> None:
        self.pools.on_shortage()
        self.pools.release_spare()
        self.pools.heaps.heeds_budget = self.device.description.has(MEMORY_BUDGET)
        self._save_caches()

    def _save_caches(self) -> None:
        self.pipelines.save()
        self.queue.speeds.save()

    def shut_down(self) -> None:
        with self.device.lock:
            if self.device.refusal is None:
                self._save_caches()
        self.device.close()

    @exclusive
    def _catch_up(self) -> None:
        self.queue.poll()

    def stats(self) -> Stats:
        if self.device.can_be_entered():
            self._catch_up()
        return Stats(
            submits=self.queue.submitted,
            dispatches=self.queue.dispatches,
            bytes_uploaded=self.transfers.bytes_uploaded,
            bytes_downloaded=self.transfers.bytes_downloaded,
            bytes_allocated=self.pools.bytes_in_use,
            peak_bytes=self.pools.peak_bytes,
        )

    def reset_peak(self) -> None:
        self.pools.peak_bytes = self.stats().bytes_allocated
