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
    assert {name: time.dispatches for name, time in times.items()} == dict.fromkeys(
        ["<source>", "norm-partial", "norm-finish", "sgd"], 3
    )
    assert times["sgd"].seconds > 0
    assert (p.data.numpy() == 4).all()
    assert "QueryPool" not in {kind for kind, _ in gpu._backend.device.objects}


def test_the_cpu_has_no_profile():
    with pytest.raises(vkc.Error, match="Vulkan"), vkc.Compute("cpu").profile():
        pass
