"""A failure at each Vulkan call that can fail."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import EVERYTHING, INCREMENT, assert_close, joined, normal, parameter, slow, snapshot
from shapes import CACHED, LOCAL, MIB, VISIBLE, memory

import vkcompute as vkc
from vkcompute import optim
from vkcompute._engine import streaming
from vkcompute._engine.runtime import Runtime
from vkcompute._engine.vulkan import VulkanBackend
from vkcompute._vulkan import queue, watchdog

OUT_OF_MEMORY, DEVICE_LOST = -2, -4


class Saboteur:
    """Counts the calls that return a VkResult, and fails the chosen ones without making them."""

    def __init__(self, vk, monkeypatch):
        self.arm(())
        source = "".join(path.read_text() for path in Path(queue.__file__).parent.glob("*.py"))
        kinds = re.findall(r'create\(\s*"(\w+)"', source)
        for name in {*re.findall(r"\bvk[A-Z]\w+", source), *(f"vkCreate{kind}" for kind in kinds)}:
            # The first cannot fail, and the second is called only on the way out.
            if hasattr(vk, name) and name not in ("vkResetDescriptorPool", "vkDeviceWaitIdle"):
                real = getattr(vk._lib, name)
                if "VkResult" in vk.ffi.typeof(real).result.cname:
                    monkeypatch.setattr(vk, name, self._wrap(name, real))

    def arm(self, positions, result=OUT_OF_MEMORY, only=None):
        self.positions, self.result, self.only, self.calls, self.failed = (
            positions,
            result,
            only,
            0,
            [],
        )

    def _wrap(self, name, real):
        def call(*arguments):
            if self.only in (None, name):
                self.calls += 1
                if self.calls - 1 in self.positions:
                    self.failed.append(name)
                    return self.result
            return real(*arguments)

        return call

    def at_each_call(self, result=OUT_OF_MEMORY):
        """Yields a function that arms the next position, until one lies past the last call."""
        self.covered = set()
        for position in range(10_000):
            failed = []

            def attempt(action, position=position, failed=failed):
                self.arm({position}, result)
                try:
                    action()
                except vkc.Error as error:
                    return error.with_traceback(None)
                finally:
                    failed += self.failed
                    self.arm(())

            yield attempt
            self.covered.update(failed)
            if not failed:
                return


@pytest.fixture
def saboteur(vk, monkeypatch):
    monkeypatch.setattr(queue, "_SUBMISSIONS_IN_FLIGHT", 2)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # With torch loaded it takes a tenth of a second.
    return Saboteur(vk, monkeypatch)


@pytest.fixture
def open_card(narrowed, description, monkeypatch):
    """A device that needs staging, flushes and invalidation: the most calls there are."""
    monkeypatch.setattr("vkcompute._vulkan.queue._POLL_SECONDS", 0)  # so that their number is fixed
    types = (LOCAL, 0), (VISIBLE | CACHED, 1)
    return lambda: narrowed(**memory(description, "discrete", [64 * MIB] * 2, *types))


def test_while_finding_devices(vk, saboteur, monkeypatch):
    monkeypatch.delenv("VKCOMPUTE_VALIDATE")
    monkeypatch.setattr("vkcompute._vulkan.loader.load", lambda: vk)
    for attempt in saboteur.at_each_call():
        runtime = Runtime()
        error = attempt(runtime.descriptions)
        runtime.shut_down()
        assert error is None or isinstance(error, vkc.NoDeviceError | vkc.OutOfMemoryError)
    assert {"vkCreateInstance", "vkEnumeratePhysicalDevices"} <= saboteur.covered


def test_while_opening_a_device(vk, description, saboteur, spy):
    """The validation layer reports any object that outlives its device."""
    destroyed = spy("vkDestroyDevice")
    attempts = 0
    for attempt in saboteur.at_each_call():
        error = attempt(lambda: VulkanBackend(vk, description).device.close())
        attempts += 1
        assert error is None or isinstance(error, vkc.OutOfMemoryError)
    assert len(destroyed) == attempts - 1  # In the first, there was no device to destroy.
    assert {"vkCreateDevice", "vkCreateFence", "vkAllocateCommandBuffers"} <= saboteur.covered


def assert_nothing_leaked(gpu):
    gpu._backend.release_spare_memory()
    kinds = {kind for kind, _ in gpu._backend.device.objects}
    assert not kinds & {"Buffer", "Memory"}
    assert gpu.stats().bytes_allocated == 0


def test_during_transfers_and_kernels(open_card, saboteur):
    gpu, values = open_card(), normal(5000)

    def work():
        x = gpu.array(values)
        gpu.kernel(INCREMENT)(x, groups=79)
        np.testing.assert_array_equal(x, values + 1)

    for attempt in saboteur.at_each_call():
        error = attempt(work)
        assert error is None or isinstance(error, vkc.OutOfMemoryError)
        del error
        work()
        assert_nothing_leaked(gpu)
        kinds = {kind for kind, _ in gpu._backend.device.objects}
        assert not kinds & {"PipelineLayout", "ShaderModule", "Pipeline"}
    assert saboteur.covered >= {
        *("vkAllocateMemory", "vkCreateBuffer", "vkBindBufferMemory", "vkMapMemory"),
        *("vkCreateShaderModule", "vkCreateComputePipelines", "vkAllocateDescriptorSets"),
        *("vkBeginCommandBuffer", "vkEndCommandBuffer", "vkQueueSubmit", "vkWaitForFences"),
        *("vkFlushMappedMemoryRanges", "vkInvalidateMappedMemoryRanges"),
    }


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("warm", [slow(False), True])
@pytest.mark.parametrize("split", [False, True])
def test_a_step_is_taken_whole_or_not_at_all(
    open_card, saboteur, monkeypatch, resident, warm, split
):
    if split:
        monkeypatch.setattr(watchdog, "_VIDEO_MEMORY_RATE", 5e5)
        monkeypatch.setattr(streaming, "_ONE_WAVE_BYTES", 0)
        monkeypatch.setattr(streaming, "_WAVE_BYTES", 20_480)
    gpu = open_card()

    def make(compute, place):
        params = [parameter(place(normal(n)), place(normal(n, 1))) for n in (3, 9000)]
        optimizer = optim.Adam(params, 0.1, device=compute, **EVERYTHING | {"clear_grad": False})
        for _ in range(warm):
            optimizer.step()
        return optimizer, params

    reference, expected = make("cpu", np.copy)
    reference.step()
    for attempt in saboteur.at_each_call():
        optimizer, params = make(gpu, gpu.array if resident else np.copy)
        before = snapshot(optimizer)
        if error := attempt(optimizer.step):
            assert isinstance(error, vkc.OutOfMemoryError)
            assert (snapshot(optimizer), optimizer.steps_taken) == (before, warm)
            optimizer.step()
        assert optimizer.steps_taken == optimizer.state[params[0]]["step"] == warm + 1
        assert_close(joined(p.data for p in params), joined(p.data for p in expected))
        del optimizer, params, error
        assert_nothing_leaked(gpu)
    assert "vkQueueSubmit" in saboteur.covered


def test_a_step_that_cannot_be_finished_stops_the_device(open_card, saboteur):
    optimizer = optim.Adam([parameter(normal(3), normal(3))], device=open_card())
    saboteur.arm(range(99), only="vkInvalidateMappedMemoryRanges")
    for _ in range(2):
        with pytest.raises(vkc.DeviceLostError, match="middle of a step"):
            optimizer.step()


def test_a_full_device_leaves_the_optimizer_usable(narrowed, description):
    gpu = narrowed(**memory(description, "integrated", [32 * MIB], (LOCAL | VISIBLE | CACHED, 0)))
    p, ballast = parameter(gpu.zeros(MIB), gpu.array(normal(MIB))), gpu.zeros(5 * MIB)
    optimizer = optim.Adam([p], lr=1, eps=0)
    before = snapshot(optimizer)
    with pytest.raises(vkc.OutOfMemoryError, match=r"allocate 8\.0 MiB.* of 32\.0 MiB"):
        optimizer.step()
    assert snapshot(optimizer) == before
    del ballast
    optimizer.step()
    assert_close(p.data, -np.sign(normal(MIB)))


def test_a_request_beyond_the_device_never_reaches_the_driver(gpu, spy):
    calls = spy("vkCreateBuffer", "vkAllocateMemory", "vkWaitForFences")
    with pytest.raises(vkc.OutOfMemoryError, match=r"4,294,967,296\.0 MiB.*MiB"):
        gpu.zeros((2**25, 2**25))
    with pytest.raises(vkc.OutOfMemoryError):
        gpu.capture(lambda: gpu.ones((2**25, 2**25)))()
    assert not calls


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_lost_device_says_so_and_refuses_more_work(narrowed, saboteur, vk, monkeypatch, call):
    gpu = narrowed()
    x, kernel = gpu.zeros(1), gpu.kernel(INCREMENT)
    optimizer = optim.Adam([parameter(normal(3), normal(3))], device=gpu)
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *arguments: vk.VK_NOT_READY)
    monkeypatch.setattr(queue, "_WAIT_NANOSECONDS", 10**11)
    saboteur.arm({2}, DEVICE_LOST, only=call)
    optimizer.step()
    optimizer.step()
    later = (x.numpy, gpu.synchronize, lambda: gpu.zeros(1), lambda: kernel(x, groups=1))
    for action in (optimizer.step, optimizer.step, *later):
        with pytest.raises(vkc.DeviceLostError, match="was lost"):
            action()
    assert optimizer.steps_taken == 2
    gpu.close()
    gpu.close()


def test_closing_is_safe_when_it_is_the_first_to_meet_a_loss(narrowed, saboteur):
    gpu = narrowed()
    x = gpu.zeros(1)
    saboteur.arm({0}, DEVICE_LOST, only="vkQueueSubmit")
    gpu.close()
    with pytest.raises(vkc.DeviceLostError):
        x.numpy()


def test_a_failed_move_or_load_changes_nothing(open_card, saboteur, tmp_path):
    gpu, p = open_card(), parameter(normal(3000), normal(3000))
    source = optim.Adam([p], device="cpu")
    source.step()
    source.save(tmp_path / "state")
    saved = snapshot(source)
    for attempt in saboteur.at_each_call():
        if attempt(lambda: source.to(gpu)):
            assert source.compute.backend == "cpu"
        assert snapshot(source.to("cpu")) == saved
    for attempt in saboteur.at_each_call():
        target = optim.Adam([p], device=gpu)
        target.step(gradients=[np.zeros(3000)])
        before = snapshot(target)
        error = attempt(lambda target=target: target.load(tmp_path / "state"))
        assert snapshot(target) == (before if error else saved)
