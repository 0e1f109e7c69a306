"""Large arrays between the host and the device, and the wait for them."""

import numpy as np
import pytest
from helpers import normal
from shapes import MIB, discrete

import vkcompute as vkc


@pytest.mark.no_shader
@pytest.mark.with_card
@pytest.mark.parametrize("threads", ["1", "3"])
def test_large_arrays_come_back_whole(compute, monkeypatch, threads):
    monkeypatch.setenv("VKCOMPUTE_THREADS", threads)
    values = np.arange(11 * MIB + 3, dtype=np.int32)
    x, out = compute.array(values), np.zeros_like(values)
    assert x.numpy(out=out) is out
    assert (out == values).all()


@pytest.mark.no_shader
def test_out_may_have_any_strides_and_so_may_the_array(compute):
    values = normal((4, 6))
    x, wide = compute.array(values), np.zeros((4, 12), np.float32)
    x.numpy(out=wide[:, ::2])
    assert (wide[:, ::2] == values).all() and not wide[:, 1::2].any()
    assert (x.T[1:].numpy(out=np.empty((5, 4), np.float32)) == values.T[1:]).all()
    assert (x.numpy(out=np.ma.zeros((4, 6), np.float32)) == values).all()
    for data in (x, values):
        assert (vkc.Parameter(data).numpy(out=np.empty_like(values)) == values).all()


@pytest.mark.no_shader
@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([0, 0], "must be a NumPy array"),
        (np.zeros(3, np.float32), r"shape \(3,\)"),
        (np.zeros(2), "out is float64"),
        (np.broadcast_to(np.float32(0), 2), "read-only"),
    ],
)
def test_a_wrong_out_is_refused(compute, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute.array([1.0, 2.0]).numpy(out=out)
    assert not np.any(out)


def test_a_card_copies_later_pieces_while_the_host_takes_the_first(narrowed, description, spy):
    gpu = narrowed(**discrete(description))
    x = gpu.zeros(10 * MIB)
    gpu.synchronize()
    order, block = spy("vkQueueSubmit"), type(x._tensor.storage.memory.spans[0].block)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block, "read", lambda *arguments: order.append(("read", ())))
        x.numpy()
    assert "".join(name[0] for name, _ in order) == "vvvrvrvrrr"


def test_a_cards_wait_polls_briefly_and_then_sleeps(narrowed, description, vk, spy, monkeypatch):
    gpu = narrowed(**discrete(description))
    x = gpu.ones(1)
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *arguments: vk.VK_NOT_READY)
    calls = spy("vkGetFenceStatus", "vkWaitForFences")
    gpu.synchronize()
    assert (calls[-1][0], x.item()) == ("vkWaitForFences", 1)
    assert "vkGetFenceStatus" in {name for name, _ in calls}
