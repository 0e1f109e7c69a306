"""Every candidate is right, a wrong one is never used, and tuning is kept."""

from dataclasses import replace

import numpy as np
import pytest
from autodiff import assert_near
from helpers import counted, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import SHAPES, software, with_matrix_units

import vkcompute as vkc
from vkcompute import ops, optim
from vkcompute._base import errors
from vkcompute._cli import candidates, tune
from vkcompute._cli.main import main
from vkcompute._kernels import matmul, matmul_kernels
from vkcompute._kernels.tuning import Candidate, Choice
from vkcompute._kernels.update.tables import UPDATE
from vkcompute._vulkan.pipelines import Pipelines

DEVICES = {"software": software, "card": with_matrix_units, "least": SHAPES["least limits"]}
# The rows and the columns of the products that are each choice's.
RANGES = {
    matmul.LARGE: ((65, 200), (65, 200)),
    matmul.SHORT: ((5, 16), (1, 150)),
    matmul.NARROW: ((33, 200), (1, 32)),
    matmul.FEW: ((1, 1), (1, 300)),
}


@pytest.fixture
def kernels(monkeypatch):
    """The shader and constants of each dispatch that is planned."""
    used, real = [], Pipelines.shipped
    monkeypatch.setattr(
        Pipelines, "shipped", lambda s, *given: used.append(given[:2]) or real(s, *given)
    )
    return used


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("choice", RANGES, ids=lambda choice: choice.name)
def test_every_candidate_for_products(narrowed, description, monkeypatch, kernels, device, choice):
    monkeypatch.setattr(matmul, "_ENOUGH_TILES", 1)
    gpu = narrowed(**DEVICES[device](description))
    backend = gpu._backend
    assert all(backend.usable(choice).values())

    @settings(max_examples=2 if device == "least" else 3)
    @given(*(st.integers(*own) for own in RANGES[choice]), st.integers(1, 150), st.integers(0, 7))
    def check(m, n, k, layout):
        if layout < 4:  # Aligned operands are loaded in another way.
            m, n, k = (x if x < 4 else -(-x // 4) * 4 for x in (m, n, k))
        a, b, bias = normal((m, k)), normal((k, n), 1), normal(n, 2)
        left = gpu.array(a.T).T if layout & 1 else gpu.array(a)
        right = gpu.array(b.T).T if layout & 2 else gpu.array(b)
        for name, candidate in backend.tuning.candidates(choice).items():
            with candidates.using(backend, choice, name):
                assert_near(ops.matmul(left, right, bias), a.astype(float) @ b + bias)
            (shader, constants), kernel = kernels[-1], candidate.settings
            assert shader == kernel.shader
            assert (constants[1:3], constants[9:]) == (kernel.blocks, kernel.constants)

    check()


@pytest.mark.parametrize("captured", [False, True])
def test_a_wrong_candidate_is_never_used_and_is_tried_only_once(
    narrowed, description, monkeypatch, caplog, captured
):
    def with_a_broken_one(description):
        right = matmul_kernels.for_small(description)
        kernel = next(iter(right.values())).settings
        broken = kernel._replace(height=4 * kernel.height)  # It leaves out most tiles.
        return {"broken": Candidate(broken, matmul_kernels.trials_of(13, 68))} | right

    monkeypatch.setattr(
        matmul, "SHORT", Choice("short product", with_a_broken_one, matmul.Matmul())
    )
    errors.warn_once.cache_clear()
    a, b, dispatches = normal((13, 8)), normal((8, 68), 1), []
    for _ in range(2):
        gpu = narrowed(**software(description), driver_id=900 + captured)
        multiply, results = (gpu.capture if captured else lambda f: f)(lambda x: x @ b), []
        work = counted(gpu, lambda g=gpu, f=multiply, r=results: r.append(f(g.array(a))))
        assert_near(results[0], a.astype(float) @ b)
        dispatches.append(work.dispatches)
    assert dispatches == [2, 1]
    assert '"short product: broken" gives wrong results' in caplog.text
    monkeypatch.setitem(candidates.WORKLOADS, matmul.SHORT, None)
    with pytest.raises(errors.Error, match="never used"):
        dict(candidates.candidate_checks(gpu._backend))["short product: broken"](gpu)


def test_a_candidate_fails_if_it_leaves_anothers_result_or_does_not_compile(
    narrowed, description, vk, monkeypatch, caplog
):
    def three(description):
        right, other = (x.settings for x in matmul_kernels.for_small(description).values())
        kernels = dict(right=right, lazy=right._replace(height=64), refused=other)
        return {name: Candidate(x, matmul_kernels.trials_of(13, 68)) for name, x in kernels.items()}

    monkeypatch.setattr(matmul, "SHORT", Choice("short product", three, matmul.Matmul()))
    backend = narrowed(**software(description))._backend
    assert backend.tuning.is_right(matmul.SHORT, "right")
    monkeypatch.setattr(vk, "vkCreateComputePipelines", lambda *_: vk.VK_ERROR_UNKNOWN)
    assert backend.usable(matmul.SHORT) == dict(right=True, lazy=False, refused=False)
    assert "the driver cannot compile matmul-software" in caplog.text


@pytest.mark.slow
def test_tuning_keeps_the_winner_and_ignores_a_damaged_or_outdated_file(
    narrowed, description, monkeypatch, capsys, caplog, kernels
):
    def open_device(**fields):
        return narrowed(**software(description), driver_id=910, **fields)

    def rows_in_use(gpu):
        assert ((gpu.ones((4, 8)) @ gpu.ones((8, 40))).numpy() == 8).all()
        return 4 * kernels[-1][1][1]

    def timed(gpu, work, budget, real=tune._seconds):
        """The work really runs, but the one of 16 rows seems twice as fast."""
        assert real(gpu, work, 0) > 0
        return 1 / (1 + (kernels[-1][1][1] == 4))

    monkeypatch.setattr(tune, "WORKLOADS", {matmul.SMALL: candidates.WORKLOADS[matmul.SMALL]})
    monkeypatch.setattr(tune, "_seconds", timed)
    gpu = open_device()
    assert rows_in_use(gpu) == 4
    tune.run(gpu, 1)
    output = capsys.readouterr().out
    assert "16 rows" in output
    assert rows_in_use(gpu) == rows_in_use(open_device()) == 16
    assert not caplog.text
    assert rows_in_use(open_device(driver_build=b"newer")) == 4
    assert "so it is ignored" in caplog.text
    path = gpu._backend.device.description.cache_entry("tuning").path
    assert str(path) in output
    path.write_bytes(path.read_bytes()[:-2])
    assert rows_in_use(open_device()) == 4


@pytest.mark.slow
def test_the_command_tunes_every_choice(gpu, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("VKCOMPUTE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tune, "_ROUNDS", 1)
    try:
        assert main(["tune", "--device", gpu.device, "--seconds", "0.1"]) == 0
    finally:
        gpu._backend.retune({})
    output = capsys.readouterr().out
    assert all(name in output for name in ("short product", "optimizer step", str(tmp_path)))
    assert main(["tune", "--device", "cpu"]) == 1


@pytest.mark.parametrize("kind", ["software", "discrete"])
def test_every_geometry_packs_the_same_codes(narrowed, description, kind):
    def codes(compute):
        """With these numbers the arithmetic is exact."""
        p = compute.zeros(5000)
        optimizer = optim.SGD([p], momentum=0.5, state_dtype="int8")
        for step in (1000, 1):
            optimizer.step(gradients=[np.round(normal(5000, step) * step)])
        return optimizer.state[p]["momentum_buffer"].numpy().tobytes()

    gpu = narrowed(
        **SHAPES["least limits"](description) | dict(info=replace(description.info, kind=kind))
    )
    for name in gpu._backend.tuning.candidates(UPDATE):
        with candidates.using(gpu._backend, UPDATE, name):
            assert codes(gpu) == codes(vkc.Compute("cpu")), name
