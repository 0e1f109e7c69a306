import pytest
from helpers import INCREMENT, normal, parameter

import vkcompute as vkc


def test_a_profile_has_each_kernels_dispatches_and_time(gpu):
    p, increment = parameter(gpu.zeros(2**16), gpu.array(normal(2**16))), gpu.kernel(INCREMENT)
    optimizer = vkc.optim.SGD([p], lr=0, max_grad_norm=1)
    increment(p.data, groups=1024)
    optimizer.step()
    with gpu.profile() as times:
        for _ in range(3):
            increment(p.data, groups=1024)
            optimizer.step()
        with pytest.raises(vkc.Error, match="already open"), gpu.profile():
            pass
    optimizer.step()
    assert {name.split()[0]: time.dispatches for name, time in times.items()} == dict.fromkeys(
        ["<source", "norm-partial", "norm-finish", "sgd"], 3
    )
    assert times["sgd"].seconds > 0
    assert (p.data.numpy() == 4).all()
    assert "QueryPool" not in {kind for kind, _ in gpu._backend.device.objects}


def test_each_kernel_made_from_text_has_a_name_of_its_own(gpu):
    x, other = gpu.zeros(1), INCREMENT.replace("1.0", "STEP")
    kernels = [gpu.kernel(other, defines={"STEP": step}) for step in (2, 3)]
    kernels += [
        gpu.kernel(text) for text in (INCREMENT, INCREMENT.replace("1.0", "4.0"), INCREMENT)
    ]
    with gpu.profile() as times:
        for kernel in kernels:
            kernel(x, groups=1)
    assert [time.dispatches for time in times.values()] == [1, 1, 2, 1]
    assert next(iter(times)).endswith("> STEP=2")
    assert float(x) == 11


def test_no_pool_has_more_timestamps_than_metal_allows(gpu, vk, monkeypatch):
    x, increment, counts, real = gpu.zeros(1), gpu.kernel(INCREMENT), [], vk.vkCreateQueryPool
    monkeypatch.setattr(
        vk, "vkCreateQueryPool", lambda *a: counts.append(a[1].queryCount) or real(*a)
    )
    many = gpu.capture(lambda: [increment(x, groups=1) for _ in range(2100)] and None)
    monkeypatch.setattr(gpu._backend.queue.speeds, "submit_seconds", float("inf"))
    with gpu.profile() as times:
        many()
    assert counts == [4096, 104]
    (time,) = times.values()
    assert (time.dispatches, time.seconds > 0, float(x)) == (2100, True, 2100)


def test_the_cpu_has_no_profile():
    with pytest.raises(vkc.Error, match="Vulkan"), vkc.Compute("cpu").profile():
        pass
