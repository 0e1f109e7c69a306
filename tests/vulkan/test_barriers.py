"""No validation layer sees a missing barrier between in-place updates, so these read the calls."""

import numpy as np
import pytest
from helpers import INCREMENT, counted, normal, parameter
from shapes import discrete

from vkcompute import optim

LETTERS = {
    "vkCmdDispatch": "D",
    "vkCmdPipelineBarrier": "|",
    "vkCmdCopyBuffer": "C",
    "vkCmdFillBuffer": "F",
    "vkCmdUpdateBuffer": "P",
    "vkQueueSubmit": "S",
}
COPY = """#version 450
layout(binding = 0) readonly buffer A { float a; };
layout(binding = 1) writeonly buffer B { float b; };
void main() { b = a; }
"""


@pytest.fixture
def recorded(spy):
    def record(gpu, action):
        gpu.synchronize()
        calls = spy(*LETTERS)
        action()
        gpu.synchronize()
        return "".join(LETTERS[name] for name, _ in calls)

    return record


def test_100_chained_updates_in_one_submit(gpu, recorded):
    increment, x = gpu.kernel(INCREMENT), gpu.zeros(10)
    assert recorded(gpu, lambda: [increment(x, groups=1) for _ in range(100)]) == "D|" * 100 + "S"
    assert (x.numpy() == 100).all()


@pytest.mark.parametrize(
    ("second", "expected"),
    [("cd", "DD|S"), ("ac", "DD|S"), ("bc", "D|D|S"), ("ca", "D|D|S"), ("cb", "D|D|S")],
    ids=["apart", "both read", "read after write", "write after read", "write after write"],
)
def test_barriers_follow_from_reads_and_writes(gpu, recorded, second, expected):
    copy, arrays = gpu.kernel(COPY), {name: gpu.zeros(1) for name in "abcd"}

    def both():
        for pair in ("ab", second):
            copy(*(arrays[name] for name in pair), groups=1)

    assert recorded(gpu, both) == expected


def test_transfers_are_ordered_with_dispatches(narrowed, description, recorded):
    gpu = narrowed(**discrete(description))
    increment = gpu.kernel(INCREMENT)

    def work():
        x = gpu.zeros(2000)
        x.write(normal(2000))
        increment(x, groups=32)
        np.testing.assert_array_equal(x, normal(2000) + 1)

    assert recorded(gpu, work) == "F|C|D|C|S"


def test_a_step_is_fenced_off_from_its_scalars_and_from_what_follows(
    narrowed, description, recorded
):
    gpu = narrowed(**discrete(description))
    optimizer = optim.SGD([parameter(gpu.zeros(3), gpu.zeros(3))])
    gpu.synchronize()
    # First come the copies of the scalars, for each turn of the inbox, and then the step's own
    # commands. The first submit also writes the table.
    assert recorded(gpu, lambda: [optimizer.step() for _ in range(2)]) == "C|" * 8 + "D|P|S" + "S"


def test_the_last_barrier_reaches_later_submits_and_the_host(gpu, vk, spy):
    x = gpu.zeros(1)
    calls = spy("vkCmdPipelineBarrier")
    gpu.kernel(INCREMENT)(x, groups=1)
    x.numpy()
    _, source, target, _, _, barrier, *_ = calls[-1][1]
    work = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
    writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
    later = writes | vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
    later |= vk.VK_ACCESS_HOST_READ_BIT
    assert (source, target) == (work, work | vk.VK_PIPELINE_STAGE_HOST_BIT)
    assert (barrier.srcAccessMask, barrier.dstAccessMask & later) == (writes, later)


def test_the_host_waits_only_to_read(gpu, vk, spy, monkeypatch):
    p, increment = parameter(gpu.zeros(10_000), gpu.zeros(10_000)), gpu.kernel(INCREMENT)
    optimizer = optim.SGD([p], lr=1)
    gpu.synchronize()
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *arguments: vk.VK_NOT_READY)
    waits = spy("vkWaitForFences")
    for value in range(5):
        p.grad.write(np.full(10_000, value))
        increment(p.grad, groups=157)
        # A GPU's first use of a kernel, whose speed is unknown, is a submit of its own.
        assert counted(gpu, optimizer.step).submits in (1, 2)
    assert not waits
    assert (p.data.numpy() == -15).all()
    assert waits
