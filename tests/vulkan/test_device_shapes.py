"""Real work under the limits and memory types of other devices."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import INCREMENT, check_adam_against_torch, normal
from hypothesis import given
from hypothesis import strategies as st
from shapes import MIB, SHAPES, discrete

import vkcompute as vkc
from vkcompute._base.dtypes import FLOAT32
from vkcompute._base.tensor import dense
from vkcompute._kernels.op import Operand
from vkcompute._kernels.update import tables
from vkcompute._vulkan.description import Limits
from vkcompute._vulkan.intervals import FreeList, Intervals
from vkcompute._vulkan.pools import largest_block, split

ACTIONS = ["new", "write", "add", "read", "drop"]


@pytest.fixture(params=SHAPES)
def shaped(request, narrowed, description):
    return narrowed(**SHAPES[request.param](description))


@pytest.mark.parametrize("resident", [False, True])
def test_adam(shaped, resident, spy):
    limits, calls = shaped._backend.device.limits, spy("vkCmdDispatch")
    place = shaped.array if resident else np.asfortranarray
    check_adam_against_torch(shaped, [(3,), (100_001,), (0,), (73, 137)], place, amsgrad=True)
    assert max(arguments[1] for _, arguments in calls) <= limits.workgroup_count[0]
    pools = shaped._backend.pools
    sizes = [block.size for pool in (pools.arrays, pools.mirrors) for block in pool._blocks]
    assert max(sizes, default=0) <= min(limits.storage_range, limits.allocation_size)


def test_operands_of_different_widths_split_at_different_places(shaped):
    values = np.arange(10_001) % 1000
    p = shaped.zeros(10_001, np.float16)
    optimizer = vkc.optim.SGD([p], lr=1, momentum=0.5)
    optimizer.step(gradients=[shaped.array(values, np.float32)])
    np.testing.assert_array_equal(p, -values)


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 3000))))
def test_any_order_of_work_gives_numpys_result(shaped, script):
    increment, pairs = shaped.kernel(INCREMENT), []
    for action, n in [("new", 10), ("add", 1), *script]:
        device, host = pairs[n % len(pairs)] if pairs else (None, None)
        if action == "new":
            pairs.append((shaped.zeros(n), np.zeros(n, np.float32)))
        elif action == "write":
            host[:] = normal(host.size, n)
            device.write(host)
        elif action == "add" and host.size <= 1024:
            host[: 4 * 64] += 1
            increment(device, groups=4)
        elif action == "read":
            np.testing.assert_array_equal(device, host)
        elif action == "drop":
            pairs[n % len(pairs)] = shaped.array(normal(n)), normal(n)
    for device, host in pairs:
        np.testing.assert_array_equal(device, host)


@pytest.mark.slow
def test_staging_is_bounded(narrowed, description, spy):
    gpu, calls = narrowed(**discrete(description)), spy("vkCreateBuffer")
    values = normal(25 * MIB + 1)
    np.testing.assert_array_equal(gpu.array(values), values)
    assert len(calls) == 2  # the array's block and one for staging


def test_non_coherent_memory_is_flushed_and_invalidated(narrowed, description, spy):
    gpu = narrowed(**SHAPES["non-coherent"](description))
    flush, submit, invalidate = order = [
        *("vkFlushMappedMemoryRanges", "vkQueueSubmit", "vkInvalidateMappedMemoryRanges")
    ]
    calls = spy(*order)
    x = gpu.array(normal(5))
    gpu.kernel(INCREMENT)(x, groups=1)
    x.numpy()
    assert [name for name, _ in calls] == order
    gpu.learning.sgd_update(normal(5), normal(5))
    assert [name for name, _ in calls[-3:]] == [flush, submit, invalidate]
    ranges = [arguments[2] for name, arguments in calls if name != submit]
    assert all(r.offset % 256 == r.size % 256 == 0 for r in ranges)


def test_too_few_storage_buffers_are_named(narrowed):
    gpu = narrowed(Limits())
    with pytest.raises(vkc.ShaderError, match=r"adam-update needs \d+ storage buffers.*allows 4"):
        vkc.optim.Adam([gpu.zeros(1)]).step(gradients=[[1]])
    x = gpu.zeros(1)
    gpu.kernel(INCREMENT)(x, groups=1)
    assert float(x) == 1


@pytest.mark.parametrize("n", [2**30 + 5, 2**31 + 5, 2**32 + 1])
@pytest.mark.parametrize("binding_range", [2**27, 2**32 - 1])
def test_huge_tensors_are_planned_without_overflow(n, binding_range):
    largest = largest_block(Limits(storage_range=binding_range, allocation_size=2**40))
    gpu = SimpleNamespace(largest_binding=largest)
    starts, lengths = np.array([*tables.cut_at_blocks(gpu, [Operand(0, dense((n,), FLOAT32))])]).T
    assert (starts == lengths.cumsum() - lengths).all()
    assert (4 * lengths).tolist()[:-1] == split(4 * n, largest)[:-1]
    assert (lengths.sum(), 4 * lengths.max() <= min(binding_range, 2**31)) == (n, True)


@given(st.lists(st.integers(1, 9), max_size=30), st.randoms())
def test_a_free_list_gives_each_byte_once_and_merges_what_comes_back(sizes, random):
    free, taken = FreeList(), []
    free.add(0, 300)
    for size in sizes:
        taken.append((start := free.take(size), start + size))
        if random.random() < 0.4:
            free.add(*taken.pop(random.randrange(len(taken))))
        assert len({i for pair in taken for i in range(*pair)}) == sum(b - a for a, b in taken)
    for pair in taken:
        free.add(*pair)
    assert (free.take(300), free.take(1)) == (0, None)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(1, 10))))
def test_intervals_behave_as_a_set(script):
    intervals, model = Intervals(), set()
    for add, start, length in script:
        points = set(range(start, start + length))
        assert intervals.overlaps(start, start + length) == bool(model & points)
        (intervals.add if add else intervals.remove)(start, start + length)
        model = model | points if add else model - points
        assert {i for low, high in intervals for i in range(low, high)} == model
        assert all(low < high and high not in model for low, high in intervals)
