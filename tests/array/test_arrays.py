import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import counted, f32, normal
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from shapes import discrete

import vkcompute as vkc

DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "?"])


@pytest.mark.no_shader
@pytest.mark.with_numba
@given(hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=7)))
def test_round_trip(compute, values):
    for view in (values, values.T):
        x = compute.array(view)
        assert (x.shape, x.dtype, x.ndim, x.size) == (view.shape, view.dtype, view.ndim, view.size)
        assert x.nbytes == view.nbytes
        assert x.numpy().shape == view.shape
        assert x.numpy().tobytes() == np.asarray(x).tobytes() == view.tobytes()


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_types(compute):
    assert compute.array([1.5]).dtype == compute.zeros(1).dtype == np.float32
    assert compute.array([1], np.float16).dtype == np.float16
    assert compute.array(np.ones(1, ">f4")).numpy().dtype == np.float32
    assert compute.array([1.5], ml_dtypes.bfloat16).numpy().tolist() == [1.5]
    assert np.asarray(compute.zeros(1), np.float64).dtype == np.float64


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_an_array_shares_nothing_with_the_host(compute):
    source = f32([1, 2])
    x = compute.array(source)
    twin = copy.deepcopy(x)
    source[0] = x.numpy()[1] = 9
    assert x.numpy().tolist() == [1, 2]
    x.write([3, 4])
    assert (x.numpy().tolist(), twin.numpy().tolist()) == ([3, 4], [1, 2])


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_zeros_are_zero_in_reused_memory(compute):
    compute.array(np.ones(10_000, np.float32))
    assert not compute.zeros((100, 100)).numpy().any()


@pytest.mark.no_shader
@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda c: c.array(["a"]), TypeError, "real numbers"),
        (lambda c: c.array([1j]), TypeError, "complex"),
        (lambda c: c.zeros(2, object), TypeError, "object"),
        (lambda c: c.zeros((2, -1)), ValueError, "negative"),
        (lambda c: c.zeros(2.5), TypeError, "integers"),
        (lambda c: c.zeros((2, 3)).write(np.ones((3, 2))), ValueError, r"\(3, 2\)"),
        (lambda c: c.zeros(1, np.int32).write([0.5]), TypeError, "float64"),
        (lambda c: c.zeros(1, np.int8).write([300]), ValueError, "range of int8"),
        (lambda c: float(c.zeros(2)), TypeError, "not one number"),
        (lambda c: pickle.dumps(c.zeros(2)), TypeError, "numpy"),
        (lambda c: pickle.dumps(c), TypeError, "state_dict"),
        (lambda c: pickle.dumps(vkc.optim.SGD([c.zeros(1)])), TypeError, "Compute cannot"),
        (lambda c: c.zeros({2, 3}), TypeError, "integers"),
    ],
)
def test_wrong_arguments(compute, action, error, message):
    with pytest.raises(error, match=message):
        action(compute)


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_memory_goes_with_the_last_reference(compute):
    held = []
    assert counted(compute, lambda: held.append(compute.zeros(2**18))).bytes_allocated == 2**20
    assert counted(compute, held.clear).bytes_allocated == -(2**20)


def test_small_arrays_share_a_block_and_large_ones_go_back_on_closing(narrowed, spy):
    gpu, calls = narrowed(), spy("vkAllocateMemory", "vkFreeMemory")
    small = [gpu.array(normal(100, i)) for i in range(5000)]
    assert len(calls) == 1
    large = gpu.zeros(gpu._backend.pools.arrays.block_size // 4)
    gpu.synchronize()
    del large
    gpu.close()
    assert [name for name, _ in calls[1:]] == ["vkAllocateMemory", "vkFreeMemory"]
    np.testing.assert_array_equal(small[-1], normal(100, 4999))


def test_transfers_are_counted(gpu):
    cost = counted(gpu, lambda: gpu.array(normal(10)).numpy())
    assert (cost.bytes_uploaded, cost.bytes_downloaded) == (40, 40)


@pytest.mark.no_shader
@pytest.mark.with_numba
def test_an_array_outlives_its_handle(compute):
    with vkc.Compute(compute.device) as other:
        x = other.array([1.0])
        assert other.stats() == compute.stats()
    other.close()
    with pytest.raises(vkc.Error, match="closed"):
        other.zeros(1)
    del other
    assert float(x) == 1


@pytest.mark.no_shader
def test_dlpack_shares_memory_that_the_host_can_see(compute):
    x = compute.array(np.arange(6, dtype=np.float32).reshape(2, 3)) * 2
    try:
        tensor = torch.from_dlpack(x.T[1:])
    except BufferError:
        pytest.skip("the host cannot see this device's memory")
    assert tensor.tolist() == [[2, 8], [4, 10]]
    tensor[0, 0] = 100
    assert float(x.sum()) == 128
    del x
    others = [compute.zeros(6) + 1 for _ in range(5)]
    assert (float(others[-1].sum()), tensor.tolist()) == (6, [[100, 8], [4, 10]])


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs from_dlpack(copy)")
def test_dlpack_of_a_cards_memory_needs_a_copy(narrowed, description):
    x = narrowed(**discrete(description)).array([1.0, 2.0])
    with pytest.raises(BufferError, match="cannot share"):
        np.from_dlpack(x)
    assert np.from_dlpack(x, copy=True).tolist() == [1, 2]


@pytest.mark.no_shader
@pytest.mark.parametrize("copy", [True, False])
def test_dlpack_takes_todays_keywords_under_an_old_numpy(compute, monkeypatch, copy):
    class Old(np.ndarray):
        def __dlpack__(self, *, stream=None):
            return super().__dlpack__(stream=stream)

    x = compute.array(np.arange(3, dtype=np.float32))
    if not copy and compute._backend.share(x._tensor) is None:
        pytest.skip("this device shares no memory")
    read, view = vkc.Array.numpy, compute._backend.share
    monkeypatch.setattr(vkc.Array, "numpy", lambda self: read(self).view(Old))
    monkeypatch.setattr(compute._backend, "share", lambda *given: view(*given).view(Old))
    capsule = x.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=copy)

    class Producer:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, **options):
            return capsule

    values = np.from_dlpack(Producer())
    x.write(7)
    assert values.tolist() == ([0, 1, 2] if copy else [7, 7, 7])
    with pytest.raises(BufferError, match="only to the host"):
        x.__dlpack__(dl_device=(2, 0), copy=copy)
