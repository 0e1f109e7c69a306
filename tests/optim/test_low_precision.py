"""16-bit weights, loss scaling, and state in bfloat16 and 8 bits."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import EVERYTHING, ROOT, assert_close, counted, f32, normal, slow_except, snapshot
from hypothesis import given
from hypothesis import strategies as st
from references import NAMES, TABLE, richest
from safetensors import safe_open
from shapes import SHAPES

import vkcompute as vkc
from vkcompute import Parameter, nn, optim
from vkcompute._cli.bench import GPT2_SMALL
from vkcompute.optim.schedules import LossScale

BF16 = ml_dtypes.bfloat16
LOW = ["bfloat16", "int8"]
N = 4096 + 259  # enough to be quantized, and no whole number of blocks or quads


def steps(optimizer, count, gradient):
    for step in range(count):
        optimizer.step(gradients=[gradient(step) if callable(gradient) else gradient])


def state(optimizer, name):
    return np.asarray(optimizer.state[optimizer.param_groups[0]["params"][0]][name])


@pytest.mark.with_numba
@pytest.mark.parametrize(
    ("dtype", "start", "lr"), [(BF16, 1, 1e-3), (np.float16, 1, 1e-4), (np.float16, 2**-20, 1e-9)]
)
def test_small_updates_survive(compute, place, dtype, start, lr):
    p = place(np.full(10_000, start, dtype))
    steps(optim.SGD([p], lr=lr, device=compute), 100, np.ones(10_000, dtype))
    assert np.asarray(p, float).mean() == pytest.approx(start - 100 * lr, abs=4 * lr)


@pytest.mark.with_numba
def test_rounding_picks_a_neighbour_and_keeps_special_values(compute):
    values = normal(N) * 10 ** np.linspace(-8, 4, N, dtype=np.float32)
    values[:4] = np.inf, -np.inf, np.nan, 0
    for dtype in (BF16, np.float16):
        p = compute.zeros(N, dtype)
        steps(optim.SGD([p], lr=1), 1, -values)
        np.testing.assert_array_equal(np.asarray(p, np.float32)[:4], values[:4])
        rounded, wanted = p.numpy()[4:], values[4:]
        toward = np.nextafter(
            rounded,
            np.where(rounded < wanted, 1e9, -1e9).astype(np.float32).clip(-6e4, 6e4).astype(dtype),
        )
        low, high = np.sort([rounded.astype(float), toward.astype(float)], 0)
        assert ((low <= wanted) & (wanted <= high)).all()


@pytest.mark.with_numba
def test_the_seed_and_the_parameter_choose_the_random_numbers(compute):
    def result(device=compute, **options):
        params = [np.ones(300, BF16) for _ in range(2)]
        optim.SGD(params, lr=2**-9, device=device, **options).step(gradients=[np.ones(300)] * 2)
        return [p.tobytes() for p in params]

    assert result() == result(seed=0) == result("cpu")
    assert len({*result(), *result(seed=1)}) == 4
    assert result(stochastic_rounding=False) == [np.ones(300, BF16).tobytes()] * 2


@pytest.mark.parametrize("state_dtype", LOW)
@pytest.mark.parametrize("name", slow_except(NAMES, "Adam"))
def test_every_rule_stays_near_torchs(compute, name, state_dtype, monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")
    p, tensor = compute.zeros(N), torch.zeros(N, dtype=torch.float64)
    ours = optim.get(name, [p], **richest(name), state_dtype=state_dtype)
    theirs = TABLE[name][0]([tensor], **richest(name))
    for step in range(20):
        gradient = (0.5 + normal(N, step)) * np.logspace(-2, 0, N, dtype=np.float32)
        tensor.grad = torch.tensor(gradient).double()
        ours.step(gradients=[gradient])
        theirs.step()
    error = np.linalg.norm(p.numpy() - tensor.numpy()) / np.linalg.norm(tensor)
    assert error < (0.15 if state_dtype == "int8" or name == "RMSprop" else 0.02)
    count = len(ours.state[p].keys() - {"step", "mu_product", "eta", "mu"})
    size = 4 if name == "ASGD" else 1.02 if state_dtype == "int8" else 2  # An average stays exact.
    assert ours.state_nbytes <= count * N * size


def exact_run(compute, place, state_dtype):
    """Its arithmetic is exact, so all that could differ is the storage."""
    rng = np.random.default_rng(0)
    params = [Parameter(place(np.zeros(s, BF16)), rng.random(s) < 0.9) for s in ((70, 301), 3, N)]
    options = dict(state_dtype=state_dtype, clear_grad=True, skip_nonfinite=True, device=compute)
    optimizer = optim.SGD(params, lr=2**-10, momentum=0.5, **options)
    for step in range(4):
        gradients = [
            place(f32(rng.integers(1, 999, p.shape)) * f32([1, np.inf, -1, 1][step]))
            for p in params
        ]
        optimizer.step(gradients=gradients)
        assert not any(np.asarray(g).any() for g in gradients)
    return snapshot(optimizer)


def strided(array):
    return np.repeat(array, 2, -1)[..., ::2]


@pytest.mark.with_numba
@pytest.mark.parametrize("state_dtype", LOW)
def test_all_backends_and_layouts_round_alike(compute, state_dtype):
    expected = exact_run("cpu", strided, state_dtype)
    for place in (compute.array, np.copy, strided):
        assert exact_run(compute, place, state_dtype) == expected


@pytest.mark.slow
@pytest.mark.any_driver
@pytest.mark.parametrize("shape", ["discrete", "least limits", "4 workgroups", "tiny ranges"])
def test_other_devices_round_alike(narrowed, description, shape):
    compute = narrowed(**SHAPES[shape](description))
    for place in (compute.array, np.copy):
        assert exact_run(compute, place, "int8") == exact_run("cpu", np.copy, "int8")


@pytest.mark.with_numba
def test_weights_without_a_gradient_never_drift(compute):
    start, gradient = normal(N).astype(BF16), 1000 * normal(N, 1) * (np.arange(N) % 2)
    p = compute.array(start)
    steps(optim.Adam([p], lr=0.1, state_dtype="int8"), 20, gradient)
    assert p.numpy()[::2].tobytes() == start[::2].tobytes()


@pytest.mark.with_numba
def test_a_small_gradient_among_large_ones_takes_no_outsize_step(compute):
    rng, p = np.random.default_rng(0), compute.zeros(N)
    optimizer = optim.Adam([p], lr=1, eps=1e-30, state_dtype="int8")
    sizes = 10 ** rng.uniform(-12, 6, N)
    for step in range(60):
        before = p.numpy()
        optimizer.step(gradients=[sizes * (step < 30) * (1 + 0.1 * normal(N, step))])
        assert np.abs(p.numpy() - before).max() < 3


@pytest.mark.with_numba
@pytest.mark.parametrize("state_dtype", LOW)
def test_slow_averages_do_not_stall(compute, state_dtype):
    p = compute.zeros(N)
    optimizer = optim.Adam([p], betas=(0.999, 0.999), state_dtype=state_dtype)
    steps(optimizer, 1, np.ones(N))
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[p][name] = 1.0
    steps(optimizer, 200, compute.zeros(N))
    for name in ("exp_avg", "exp_avg_sq"):
        assert state(optimizer, name).mean() == pytest.approx(0.999**200, rel=0.01)


@pytest.mark.parametrize("state_dtype", LOW)
def test_centered_rmsprop_is_not_thrown_by_rounding(compute, state_dtype):
    p = compute.zeros(N)
    optimizer = optim.RMSprop([p], lr=1, alpha=0.9, centered=True, state_dtype=state_dtype)
    steps(optimizer, 100, lambda step: 1 + 0.3 * normal(N, step))
    assert np.abs(p.numpy()).max() < 100 / 0.3 * 1.3


@given(
    st.lists(
        st.floats(width=32, allow_nan=False, min_value=-(2.0**127), max_value=2.0**127),
        min_size=1,
        max_size=300,
    )
)
def test_codes_are_close_and_stable(values):
    p, values = np.zeros(N, np.float32), np.resize(f32(values), N)
    optimizer = optim.Adam([p], state_dtype="int8", device="cpu")
    steps(optimizer, 1, p.copy())
    tops = np.repeat(np.maximum.reduceat(np.abs(values), np.arange(0, N, 256)), 256)[:N].astype(
        float
    )
    for name, wanted, octaves in (("exp_avg", values, 15), ("exp_avg_sq", np.abs(values), 31)):
        optimizer.state[p][name] = wanted
        stored = state(optimizer, name)
        allowed = np.maximum(np.abs(wanted) / 16, tops * 2.0**-octaves) + 2.0**-129
        assert (np.abs(stored.astype(float) - wanted) <= allowed).all()
        assert not stored[wanted == 0].any()
        optimizer.state[p][name] = stored
        assert state(optimizer, name).tobytes() == stored.tobytes()
    assert stored[values != 0].all()


@pytest.mark.slow
def test_gpt2_smalls_state_fits_in_265_mb_with_no_copy_in_full_precision(tmp_path):
    params = [np.zeros(n, np.float16) for n in GPT2_SMALL]
    optimizer = optim.Adam(params, state_dtype="int8", device="cpu")
    gradient = np.ones(max(GPT2_SMALL), np.float16)
    optim.Adam([gradient[:N].copy(), gradient[:1].copy()], state_dtype="int8", device="cpu").step(
        gradients=[gradient[:N], gradient[:1]]
    )
    tracemalloc.start()
    optimizer.step(gradients=[gradient[:n] for n in GPT2_SMALL])
    optimizer.save(tmp_path / "state")
    optimizer.load(tmp_path / "state")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert optimizer.state_nbytes <= (tmp_path / "state").stat().st_size <= 265e6
    assert peak < 265e6 + 50e6


def test_on_the_device_int8_state_takes_what_it_says(gpu):
    p, gradient = gpu.zeros(2**20), gpu.zeros(2**20)
    optimizer = optim.Adam([p], state_dtype="int8")
    work = counted(gpu, lambda: steps(optimizer, 1, gradient))
    assert optimizer.state_nbytes <= work.bytes_allocated <= 2.1 * 2**20
    assert (work.dispatches, work.bytes_downloaded) == (1, 0)


def by_file(source, target, folder):
    source.save(folder / "state")
    target.load(folder / "state")


def by_dict(source, target, folder):
    target.load_state_dict(source.state_dict())


@pytest.mark.with_numba
@pytest.mark.parametrize("transfer", [by_file, by_dict])
@pytest.mark.parametrize("state_dtype", LOW)
def test_a_resume_is_exact(compute, tmp_path, transfer, state_dtype):
    def start(values):
        return optim.Adam([compute.array(values)], lr=0.1, state_dtype=state_dtype, **EVERYTHING)

    whole = start(normal(N).astype(BF16))
    steps(whole, 3, lambda step: normal(N, step))
    resumed = start(whole.param_groups[0]["params"][0].numpy())
    transfer(whole, resumed, tmp_path)
    for optimizer in (whole, resumed):
        steps(optimizer, 3, lambda step: normal(N, step + 3))
    assert snapshot(resumed) == snapshot(whole)
    assert state(whole, "average").dtype == np.float32


@pytest.mark.parametrize(
    ("saved", "loaded"), [("float32", "int8"), ("int8", "bfloat16"), ("bfloat16", "float32")]
)
def test_state_converts_on_loading_editing_and_moving(compute, tmp_path, saved, loaded):
    source = optim.Adam([compute.zeros(N)], betas=(0.5, 0.5), state_dtype=saved)
    target = optim.Adam([compute.zeros(N)], state_dtype=loaded)
    steps(source, 1, normal(N))
    by_file(source, target, tmp_path)
    sizes = {"float32": 8, "bfloat16": 4, "int8": 2}
    assert target.state_nbytes // N == sizes[loaded]
    assert_close(state(target.to("cpu"), "exp_avg"), 0.5 * normal(N), 0.13)

    source.param_groups[0]["state_dtype"] = loaded
    steps(source, 1, normal(N))
    assert source.state_nbytes // N == sizes[loaded]
    assert_close(state(source, "exp_avg"), 0.75 * normal(N), 0.2)


@pytest.mark.no_shader
def test_a_file_of_format_2_opens_whole(compute):
    """One step of gradients 0, 1, 2 and so on, with betas of 0, is in each tensor."""
    path = ROOT / "tests/fixtures/format-2.safetensors"
    params = {"codes": compute.zeros(4096), "halves": compute.zeros(5)}
    optimizer = optim.NAdam([{"params": [pair]} for pair in params.items()])
    optimizer.load(path)
    assert_close(optimizer.state["codes"]["exp_avg"], np.arange(4096), 0.13)
    assert_close(optimizer.state["codes"]["exp_avg_sq"], np.arange(4096) ** 2, 0.13)
    assert np.asarray(optimizer.state["halves"]["exp_avg_sq"]).tolist() == [0, 1, 4, 9, 16]
    assert (optimizer.state["halves"]["mu_product"], optimizer.settings()["grad_scale"]) == (0, 2)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "2"


def test_scales_that_do_not_fit_are_refused():
    optimizer = optim.Adam([np.zeros(N, np.float32)], state_dtype="int8", device="cpu")
    steps(optimizer, 1, normal(N))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    for scales in (np.zeros(3), np.full(18, -1), np.full(18, 2**12)):
        saved["state"][0]["exp_avg_sq.scales"] = scales
        with pytest.raises(vkc.CheckpointError, match="scales"):
            optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


@pytest.mark.with_numba
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_state_that_is_not_finite_spares_its_neighbours(compute, bad):
    p, gradient = compute.zeros(N), np.ones(N, np.float32)
    optimizer = optim.Adam([p], lr=1, state_dtype="int8")
    gradient[0], gradient[300] = bad, 1e25  # Its square overflows.
    steps(optimizer, 1, gradient)
    steps(optimizer, 9, np.ones(N))
    assert p.numpy()[1:256].mean() == pytest.approx(-10, rel=0.05)
    assert float(p[300]) == 0


def test_a_checkpoint_without_a_loss_scale_leaves_ours(tmp_path):
    p, scale = np.zeros(1, np.float32), LossScale()
    optimizer = optim.SGD([p], grad_scale=scale, skip_nonfinite=True, device="cpu")
    by_file(optim.SGD([p], lr=1, device="cpu"), optimizer, tmp_path)
    steps(optimizer, 1, scale.scale(f32([1])))
    assert p.tolist() == [-1]


def test_wrong_settings():
    params = [np.zeros(1, np.float32)]
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        optim.Adam(params, state_dtype="float16")
    with pytest.raises(ValueError, match="skip_nonfinite"):
        optim.Adam(params, grad_scale=LossScale())
    assert optim.Adam(params, state_dtype=torch.bfloat16).settings()["state_dtype"] == "bfloat16"


def test_the_loss_scale_follows_torchs_and_is_resumed(compute, tmp_path):
    def start():
        scale = LossScale(8, interval=3)
        options = dict(lr=1, grad_scale=scale, skip_nonfinite=True, device=compute)
        return scale, [optim.SGD([p], **options) for p in params]

    params, tensor = np.zeros((2, 1), np.float32), torch.zeros(1, requires_grad=True)
    scale, optimizers = start()
    theirs, reference = (
        torch.amp.GradScaler("cpu", 8, growth_interval=3),
        torch.optim.SGD([tensor], 1),
    )
    for step, g in enumerate([1, 1, 1, 1, np.inf, np.nan, 1, 1, np.inf, 1, 1, 1, 1]):
        assert scale.value == theirs.get_scale()
        gradient = scale.scale(f32([g]))
        for optimizer in optimizers:
            optimizer.step(gradients=[gradient])
            optimizer.settings()  # as a log would, between the two steps
        reference.zero_grad()
        theirs.scale(tensor * g).backward()
        theirs.step(reference)
        theirs.update()
        if step == 9:
            saved, (scale, optimizers) = optimizers, start()
            for pair in zip(saved, optimizers, strict=True):
                by_file(*pair, tmp_path)
    assert params.tolist() == [tensor.tolist()] * 2 == [[-10]] * 2
    config = json.loads(json.dumps(optimizers[0].get_config()))
    assert optim.from_config(config, [params[0]]).settings()["grad_scale"] == 8


def test_a_captured_step_with_everything_in_low_precision(compute):
    def train(wrap):
        nn.manual_seed(0)
        model, scale = nn.Linear(64, 64).to(compute), LossScale(2.0**100, backoff=2**-40)
        model.weight.data = compute.array(model.weight.data.numpy(), BF16)
        options = dict(state_dtype="int8", grad_scale=scale, skip_nonfinite=True)
        optimizer = optim.AdamW(model.parameters(), lr=0.01, **options)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = nn.mse_loss(model(x), x)
            scale.scale(loss).backward()
            optimizer.step()
            return loss

        losses = [float(step(1e6 * normal((8, 64)))) for _ in range(6)]
        assert (losses[-1] < losses[0] / 2, optimizer.skipped_steps) == (True, 1)
        return snapshot(optimizer)

    assert train(compute.capture) == train(lambda function: function)
