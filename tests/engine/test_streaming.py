"""NumPy operands on Vulkan: imported where memory is shared, else streamed in waves."""

import numpy as np
import pytest
from helpers import EVERYTHING, assert_close, check_adam_against_torch, counted, normal, parameter
from hypothesis import given
from hypothesis import strategies as st
from recipe import check_recipe
from shapes import MIB, apu, discrete

from vkcompute import DeviceLostError, optim
from vkcompute._engine import streaming


@pytest.fixture
def importing(gpu, description):
    if description.info.kind != "software" or not description.has("externalMemoryHost"):
        pytest.skip("this device does not import host memory")
    return gpu


def test_large_arrays_are_updated_where_they_lie(importing):
    base = np.full(2**20 + 8, 7, np.float32)
    p, objects = base[4:-4], importing._backend.device.objects
    optimizer = optim.SGD([p], lr=1, clear_grad=True, device=importing)
    for _ in range(2):
        gradient = np.ones(2**20, np.float32)
        cost = counted(importing, lambda g=gradient: optimizer.step(gradients=[g]))
        assert (cost.submits, cost.bytes_uploaded, cost.bytes_downloaded) == (1, 0, 0)
        assert not gradient.any()
        memories = [kind for kind, _ in objects].count("Memory")
    assert (set(p), set(base[:4]), set(base[-4:])) == ({5}, {7}, {7})
    optimizer.step(gradients=[gradient])
    assert [kind for kind, _ in objects].count("Memory") == memories


@pytest.mark.parametrize("cut", [slice(1, -3), slice(0, -1), slice(None, None, 2)])
def test_arrays_that_cannot_be_imported_are_mirrored(importing, cut):
    base, expected = np.zeros(2**20, np.float32), np.zeros(2**20, np.float32)
    expected[cut] = -1
    importing.learning.sgd_update(base[cut], np.ones(base[cut].shape, "f4"), learning_rate=1)
    np.testing.assert_array_equal(base, expected)


def answer_imports(vk, monkeypatch, result):
    """Returns a list that grows with each attempt."""
    real, attempts = vk.vkAllocateMemory, []

    def allocate(device, info, *rest):
        chained = info.pNext and vk.ffi.cast("VkBaseInStructure *", info.pNext).sType
        if chained != vk.VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT:
            return real(device, info, *rest)
        attempts.append(info.allocationSize)
        return getattr(vk, f"VK_ERROR_{result}")

    monkeypatch.setattr(vk, "vkAllocateMemory", allocate)
    return attempts


@pytest.mark.parametrize(
    "result", ["INVALID_EXTERNAL_HANDLE", "UNKNOWN", "OUT_OF_HOST_MEMORY", "INITIALIZATION_FAILED"]
)
def test_a_refused_import_is_copied_and_not_tried_again(
    importing, narrowed, vk, monkeypatch, result
):
    gpu, attempts = narrowed(), answer_imports(vk, monkeypatch, result)
    for _ in range(2):
        cost = counted(gpu, lambda: check_adam_against_torch(gpu, [(2**19,)], np.copy, 3))
        assert cost.bytes_uploaded == 3 * 4 * MIB
    assert len(attempts) == 1


def test_a_loss_during_an_import_is_no_refusal(importing, narrowed, vk, monkeypatch):
    gpu, weights = narrowed(), np.zeros(2**19, np.float32)
    answer_imports(vk, monkeypatch, "DEVICE_LOST")
    with pytest.raises(DeviceLostError):
        gpu.learning.sgd_update(weights, weights + 1)


def test_a_gpu_pins_no_pages_for_a_step(narrowed, description, vk, monkeypatch, tmp_path):
    gpu, attempts = narrowed(**apu(description)), answer_imports(vk, monkeypatch, "UNKNOWN")
    weights = np.memmap(tmp_path / "weights", np.float32, "w+", shape=2**19)
    optim.SGD([weights], lr=1, device=gpu).step(gradients=[np.ones(2**19, np.float32)])
    assert (set(weights), attempts) == ({-1}, [])


def test_all_options_on_imported_arrays(importing, monkeypatch):
    monkeypatch.setattr(streaming, "_LEAST_IMPORT", 16)
    monkeypatch.setattr("recipe.SHAPES", [(), (3,), (0, 2), (32, 31), (17_000,)])
    check_recipe("Adam", importing, np.copy, EVERYTHING, masked=True, steps=6)


@pytest.mark.slow
def test_a_card_streams_large_arrays_through_bounded_memory(narrowed, description, spy):
    gpu, n = narrowed(**discrete(description)), 12 * MIB + 1
    p = parameter(np.zeros(n, np.float32), normal(n))
    optimizer = optim.SGD([p], lr=1, max_grad_norm=1, device=gpu)
    cost = counted(gpu, optimizer.step)
    assert cost.bytes_allocated < 25 * MIB
    assert (cost.bytes_uploaded, cost.bytes_downloaded) == (12 * n, 4 * n)
    assert_close(p.data, -p.grad / np.linalg.norm(p.grad.astype(np.float64)))


def test_the_host_fills_slots_while_the_device_works(narrowed, description, vk, spy, monkeypatch):
    gpu = narrowed(**discrete(description))
    optimizer = optim.SGD([parameter(normal(5 * MIB), normal(5 * MIB))], device=gpu)
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *arguments: vk.VK_NOT_READY)
    monkeypatch.setattr("vkcompute._vulkan.queue._WAIT_NANOSECONDS", 10**11)
    calls = spy("vkQueueSubmit", "vkWaitForFences")
    optimizer.step()
    assert "".join(name[2] for name, _ in calls) == "QQQWQWQWWW"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_views_cover_any_range_of_a_strided_array(shape, data):
    array = np.arange(np.prod(shape)).reshape(shape[::-1]).T
    start, stop = sorted(data.draw(st.integers(0, array.size)) for _ in range(2))
    views = list(streaming._views(array, start, stop))
    assert [x for view in views for x in view.ravel()] == array.ravel()[start:stop].tolist()
    assert all(view.size == 0 or np.shares_memory(view, array) for view in views)
