"""Ctrl-C, threads, fork, exit and long runs."""

import gc
import mmap
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    EVERYTHING,
    INCREMENT,
    ctrl_c,
    interrupted_at_line,
    normal,
    parameter,
    run_python,
    snapshot,
)

import vkcompute as vkc
from vkcompute import nn, optim


@pytest.fixture(autouse=True)
def _default_handler():
    """A job in the background starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.with_numba
@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("steps_before", [0, 1])
def test_ctrl_c_at_any_line_leaves_a_whole_step_or_none(compute, place, steps_before):
    def make(steps):
        params = [parameter(place(normal(n)), place(normal(n, 1))) for n in (2, 3)]
        optimizer = optim.NAdam(params, device=compute, **EVERYTHING | {"clear_grad": False})
        for _ in range(steps):
            optimizer.step()
        return optimizer

    expected = [snapshot(make(steps)) for steps in range(4)]
    outcomes, line = set(), 0
    while True:
        line += (1 if place == compute.array else 3) * (1 if steps_before else 11)
        optimizer = make(steps_before)
        compute.synchronize()  # Otherwise clean-ups would add lines to some steps.
        if not interrupted_at_line(line, optimizer.step):
            break
        taken = optimizer.steps_taken
        outcomes.add(taken - steps_before)
        assert snapshot(optimizer) == expected[taken], line
        optimizer.step()
        assert snapshot(optimizer) == expected[taken + 1], line
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert outcomes == {0, 1}


@pytest.mark.any_driver
@pytest.mark.parametrize("captured", [False, True])
def test_ctrl_c_anywhere_in_training_leaves_no_mode_behind(compute, captured, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).to(compute)
    optimizer, saves = optim.SGD(model.parameters()), []

    def step(x):
        optimizer.zero_grad()
        nn.checkpoint(model, x).sum().backward()
        optimizer.step()

    def action():
        (compute.capture(step) if captured else step)(np.ones((1, 2)))

    line = 1
    while interrupted_at_line(line, action):
        assert model(np.ones((1, 2))).requires_grad, line
        assert np.isfinite(float(model[0].bias.sum())), line
        line += 1 + line // 60
    assert line > 1000
    signal.signal(signal.SIGINT, lambda *_: saves.append(optimizer.save(tmp_path / "state")))
    (compute.capture if captured else lambda f: f)(lambda x: (ctrl_c(), step(x)))(np.ones((1, 2)))
    assert len(saves) == 1


def test_no_python_runs_when_things_are_freed_or_a_block_without_gradients_ends(compute):
    """Python drops a Ctrl-C that arrives in a finalizer, and skips an `__exit__` that it stops."""
    x, calls = compute.array([1.0], requires_grad=True), []
    things = [x * x, compute.capture(lambda: x.detach() + 1), optim.Adam([x])]
    things[1](), things[2].step(gradients=[x.detach() * 1])
    try:
        with vkc.no_grad():
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
            things.clear()
    finally:
        sys.setprofile(None)
    assert calls == []


def test_ctrl_c_ends_a_long_wait_and_the_work_goes_on(gpu, vk, monkeypatch):
    x, timeouts = gpu.zeros(1), []
    gpu.kernel(INCREMENT)(x, groups=1)

    def busy(device, count, fences, wait_for_all, nanoseconds):
        timeouts.append(nanoseconds)
        if len(timeouts) == 3:
            ctrl_c()
        assert len(timeouts) <= 3
        return vk.VK_TIMEOUT

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vk, "vkWaitForFences", busy)
        x.numpy()
    assert max(timeouts) <= 10**8
    assert float(x) == 1


@pytest.mark.with_numba
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_programs_own_handler_runs_after_the_step_and_may_save(compute, number, tmp_path):
    optimizer, seen = optim.Adam([parameter(normal(3), normal(3))], device=compute), []
    record = optimizer._core.timeline.record
    optimizer._core.timeline.record = lambda *given: (signal.raise_signal(number), record(*given))

    def handler(*_):
        optimizer.save(tmp_path / "state")
        seen.append(optimizer.steps_taken)
        signal.signal(number, signal.SIG_IGN)

    previous = signal.signal(number, handler)
    try:
        optimizer.step()
    finally:
        left = signal.signal(number, previous)
    assert (seen, left) == ([1], signal.SIG_IGN)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no faulthandler.register")
def test_faulthandler_stays_registered_and_chains(gpu):
    result = run_python(f"""
        import signal, numpy as np, vkcompute as vkc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        optimizer = vkc.optim.SGD([np.ones(1, np.float32)], device={gpu.device!r})
        optimizer.step(gradients=[[1]])

        import faulthandler
        for number in (signal.SIGUSR1, signal.SIGINT):
            faulthandler.register(number, chain=True)
        record = optimizer._core.timeline.record
        def record_with_a_signal(*given):
            signal.raise_signal(signal.SIGUSR1)
            print("held")
            record(*given)
        optimizer._core.timeline.record = record_with_a_signal
        optimizer.step(gradients=[[1]])
        signal.raise_signal(signal.SIGUSR1)
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert result.stdout.split() == ["held", "handled", "handled", "interrupted"]
    assert result.stderr.count("most recent call first") == 3


def test_a_finalizer_makes_no_call_in_which_ctrl_c_could_be_lost(narrowed, spy):
    gpu = narrowed()
    x, calls = gpu.zeros(2**25 - 64), spy("vkFreeMemory")
    gpu.synchronize()
    del x
    assert (calls, gpu.stats().bytes_allocated) == ([], 0)


@pytest.mark.with_numba
def test_four_threads_get_the_serial_results(compute, place):
    def train(seed):
        params = [parameter(place(normal(n, seed))) for n in (5, 3000)]
        optimizer = optim.Adam(params, device=compute, **EVERYTHING)
        for step in range(40):
            optimizer.step(gradients=[place(normal(n, (seed, step))) for n in (5, 3000)])
        return snapshot(optimizer)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            threaded = list(pool.map(train, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert threaded == [train(seed) for seed in range(4)]


def test_a_finalizer_inside_a_call_neither_hangs_nor_corrupts(gpu, vk, monkeypatch):
    other, x, real, errors = vkc.Compute(gpu.device), gpu.zeros(1), vk.vkQueueSubmit, []

    def submit(*arguments):
        other.close()
        with pytest.raises(vkc.Error, match="middle of a call") as error:
            x.numpy()
        errors.append(error.type)
        return real(*arguments)

    monkeypatch.setattr(vk, "vkQueueSubmit", submit)
    gpu.kernel(INCREMENT)(x, groups=1)
    assert (float(x), len(errors)) == (1, 1)


SET_UP = """
    import atexit, gc, os, sys, threading, time, warnings
    import numpy as np, vkcompute as vkc
    warnings.simplefilter("ignore", DeprecationWarning)  # about fork() with threads
    gpu = vkc.Compute()
    p = vkc.Parameter(gpu.zeros(100_000))
    p.grad = gpu.array(np.ones(100_000, "f4"))
    optimizer = vkc.optim.SGD([p], lr=1)
    optimizer.step()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
def test_a_forked_child_neither_hangs_nor_harms_its_parent(gpu):
    code = """
    with gpu._backend.device.lock:  # as if another thread were in a call
        child = os.fork()
        if child == 0:
            for use in (optimizer.step, p.data.numpy, gpu.synchronize):
                try:
                    use()
                except vkc.Error as error:
                    print("fork" in str(error), flush=True)
            gpu.close()
            del p, optimizer, gpu, use
            gc.collect()
            sys.exit()
    print(os.waitpid(child, 0)[1])
    optimizer.step()
    print(p.data.numpy().max())
    """
    result = run_python(SET_UP + code, VKCOMPUTE_DEVICE=gpu.device)
    assert (result.stdout.split(), result.stderr) == (["True"] * 3 + ["0", "-2.0"], "")


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        ("p.cycle = [p, optimizer, gpu]; del p, optimizer, gpu", ""),
        ("gpu.close(); gpu.close(); print(p.data.numpy()[0])", "-1.0\n"),
        ("atexit.register(lambda: print(p.data.numpy()[0]))", "-1.0\n"),
        ("[optimizer.step() for _ in range(20)]; p.grad.write(0)", ""),
        ("threading.Thread(target=lambda: [*iter(optimizer.step, 1)], daemon=True).start()", ""),
    ],
)
def test_exit_is_clean(gpu, ending, output):
    result = run_python(f"{SET_UP}    {ending}", VKCOMPUTE_DEVICE=gpu.device)
    assert result.stdout == output
    assert "daemon" in ending or result.stderr == ""


def footprint(gpu):
    gpu.synchronize()
    gc.collect()
    handles = len(gpu._backend.device.objects) + gpu._backend.queue.recorder.command_buffers
    return gpu.stats().bytes_allocated, handles, threading.active_count()


def resident_bytes():
    """It includes the driver's memory. Where there is no /proc, this check is left out."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * mmap.PAGESIZE if status.exists() else 0


def assert_flat(gpu, action, count):
    for _ in range(200):
        action()
    before, blocks, resident = footprint(gpu), sys.getallocatedblocks(), resident_bytes()
    for _ in range(count):
        action()
    assert all(now <= then for now, then in zip(footprint(gpu), before, strict=True))
    assert resident_bytes() - resident < 8 * 2**20
    assert sys.getallocatedblocks() - blocks < count / 2  # A leak is at least one block each time.


@pytest.mark.slow
@pytest.mark.any_driver
def test_15_000_steps_leak_nothing(gpu):
    p = parameter(gpu.zeros(9), gpu.array(normal(9)))
    optimizer = optim.Adam([p], lr=optim.schedules.cosine(1e-3, 60_000))
    assert_flat(gpu, optimizer.step, 15_000)
    assert np.isfinite(p.data).all()


@pytest.mark.slow
@pytest.mark.any_driver
def test_500_optimizers_leak_nothing(gpu):
    def use_one():
        params = [parameter(gpu.zeros(9), gpu.zeros(9)), parameter(normal(9), normal(9))]
        optim.Adam(params, **EVERYTHING).step()

    assert_flat(gpu, use_one, 500)
