"""The Numba path, beyond what every backend is tested for."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import EVERYTHING, normal, parameter, run_python, snapshot
from references import NAMES, richest

from vkcompute import Compute, Parameter, optim
from vkcompute._base.threads import Team, _pool, shares
from vkcompute._kernels.update.numpy_loops import Blockwise


def train(name, sizes, **options):
    params = [Parameter(normal(n), normal(n, 9) > -1) for n in sizes]
    optimizer = optim.get(name, params, device="cpu", **richest(name), **options)
    for step in range(8):
        optimizer.step(gradients=[normal(n, step + 1) for n in sizes])
    return snapshot(optimizer)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_used_and_has_the_bits_of_the_numpy_path(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Blockwise, "_update")
        compiled = train(name, [1, 9001], ema_decay=0.9, max_grad_value=1, grad_scale=3)
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    assert train(name, [1, 9001], ema_decay=0.9, max_grad_value=1, grad_scale=3) == compiled


def test_the_number_of_threads_is_obeyed_and_changes_no_bit(monkeypatch):
    results, shares = [], []
    for threads in (1, 3):
        monkeypatch.setenv("VKCOMPUTE_THREADS", str(threads))
        results.append(train("Adam", [300_001, 0, 5, 200_000], **EVERYTHING))
        optimizer = optim.SGD([parameter(normal(10**6), normal(10**6))], device="cpu")
        optimizer.step()
        shares.append(
            optimizer._core.prepared[0]._items[0][1].update._ops[1]._compiled._batches[0][0].size
        )
    assert (results[0] == results[1], shares) == (True, [1, 3])
    monkeypatch.setenv("VKCOMPUTE_THREADS", "many")
    with pytest.raises(ValueError, match="VKCOMPUTE_THREADS"):
        train("Adam", [1])


def test_steps_that_follow_at_once_and_threads_that_share_a_call_lose_no_chunk(monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_THREADS", "3")
    tables, gradient = np.zeros((2, 2**19 + 1), np.float32), np.ones(2**19 + 1, np.float32)

    def work(weights):
        for step in range(200):
            Compute("cpu").learning.sgd_update(weights, gradient, learning_rate=step)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, tables))
    assert (tables == -sum(range(200))).all()


def test_unaligned_memory_is_left_to_numpy():
    p = np.frombuffer(bytearray(41), np.float32, offset=1)
    optim.SGD([p], lr=1, device="cpu").step(gradients=[np.ones(10, np.float32)])
    assert (p == -1).all()


STEP = """
    import atexit, os, sys, warnings, numpy as np, vkcompute as vkc
    warnings.simplefilter("ignore", DeprecationWarning)  # about fork() with threads
    p, g = np.zeros(2**20, "f4"), np.ones(2**20, "f4")
    optimizer = vkc.optim.SGD([p], lr=1, device="cpu")
    def step():
        optimizer.step(gradients=[g])
        print(p.max(), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
def test_it_works_beside_torch_after_fork_and_at_exit():
    code = """
    import torch
    torch.ones(2**20).sqrt()
    step()
    if os.fork() == 0:
        step()
        os._exit(0)
    os.wait()
    atexit.register(step)
    """
    result = run_python(STEP + code, VKCOMPUTE_THREADS=2)
    assert (result.stdout.split(), result.stderr) == (["-1.0", "-2.0", "-2.0"], "")


@pytest.mark.slow
def test_loops_are_cached_on_disk_and_a_damaged_cache_is_survived(tmp_path):
    code = f"""{STEP}
    step()
    print(len(optimizer._core.prepared[0]._items[0][1].update._ops[1]._compiled._batches[0][0].loop.stats.cache_hits))
    """
    for hits in "01":
        assert run_python(code, NUMBA_CACHE_DIR=tmp_path).stdout.split() == ["-1.0", hits]
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:99])
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path).stdout.split() == ["-1.0", "0"]


def test_without_numba_numpy_serves():
    result = run_python(f"{STEP}\n    sys.modules['numba'] = None\n    step()")
    assert (result.stdout, result.stderr) == ("-1.0\n", "")


def test_a_step_is_whole_when_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("VKCOMPUTE_THREADS", "2")
    _pool.cache_clear()
    p = np.zeros(2**19, np.float32)
    optimizer = optim.SGD([p], lr=1, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        optimizer.step(gradients=[np.ones_like(p)])
    optimizer.step(gradients=[np.ones_like(p)])
    assert (p == -2).all()


class NumpyOfWindows:
    """Before NumPy 2, its default integer has 32 bits."""

    def __getattr__(self, name):
        return getattr(np, name)

    def arange(self, *bounds, dtype=np.int32):
        return np.arange(*bounds, dtype=dtype)

    def cumsum(self, values, dtype=None):
        return np.cumsum(values, dtype=dtype or getattr(values, "dtype", np.int32))


def test_every_weight_is_stepped_once_where_integers_have_32_bits(monkeypatch):
    monkeypatch.setattr("vkcompute._base.threads.np", NumpyOfWindows())
    monkeypatch.setenv("VKCOMPUTE_THREADS", "128")  # times the elements is above 2³¹
    weights, gradient = np.zeros((18, 10**6), np.float32), np.ones(10**6, np.float32)
    optim.SGD(list(weights), lr=1, device="cpu").step(gradients=[gradient] * 18)
    assert (weights == -1).all()
    assert shares([2**30] * 8, most=4) == [(0, 2), (2, 4), (4, 6), (6, 8)]


def test_ctrl_c_waits_for_a_products_helpers(monkeypatch):
    cpu, done, real = Compute("cpu"), [], Team.run

    def interrupted(team, job):
        signal.raise_signal(signal.SIGINT)
        done.append(real(team, job))

    monkeypatch.setattr(Team, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cpu.ones((1, 256)) @ cpu.ones((256, 256), np.float16).T
    assert done
