"""One module for each shader, and the driver's machine code kept on disk."""

import pytest
from helpers import assert_close, normal, run_python

from vkcompute import ops


@pytest.fixture
def loaded(vk, monkeypatch, tmp_path):
    """The data that each new pipeline cache was given."""
    monkeypatch.setenv("VKCOMPUTE_CACHE_DIR", str(tmp_path))
    real, given = vk.vkCreatePipelineCache, []

    def create(device, info, *rest):
        size = info.initialDataSize
        given.append(vk.ffi.buffer(info.pInitialData, size)[:] if size else b"")
        return real(device, info, *rest)

    monkeypatch.setattr(vk, "vkCreatePipelineCache", create)
    return given


def work(gpu):
    with gpu:
        assert_close(gpu.array(normal(5)) * 2, 2 * normal(5))


def test_all_the_variants_of_a_shader_share_one_module(narrowed, spy):
    gpu = narrowed()
    x, calls = gpu.array(normal(8)), spy("vkCreateShaderModule", "vkCreateComputePipelines")
    assert_close(ops.maximum(x + 1, x * 2), [max(v + 1, 2 * v) for v in normal(8)])
    assert [name for name, _ in calls].count("vkCreateShaderModule") == 1
    assert all(arguments[1] for _, arguments in calls[1:]), "a pipeline was made without the cache"
    assert len(calls) == 4


def test_the_cache_returns_only_to_the_driver_that_made_it(narrowed, loaded, tmp_path):
    for changes in ({}, {}, dict(driver_id=2), {}, dict(driver_build=b"updated"), {}):
        work(narrowed(**dict(driver_id=1) | changes))
    assert [bool(data) for data in loaded] == [False, True, False, True, False, False]
    assert len([*tmp_path.glob("pipelines/*")]) == 2  # An update's file replaces the old one.


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:]]
)
def test_a_damaged_cache_never_reaches_the_driver_and_is_replaced(
    narrowed, loaded, tmp_path, damage
):
    work(narrowed(driver_id=1))
    for path in tmp_path.glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    work(narrowed(driver_id=1))
    work(narrowed(driver_id=1))
    assert [bool(data) for data in loaded] == [False, False, True]


def test_an_unwritable_cache_is_reported_and_survived(narrowed, loaded, tmp_path, caplog):
    (tmp_path / "pipelines").write_text("a file where the directory should be")
    work(narrowed())
    assert "not cached" in caplog.text


def test_it_is_saved_at_exit(gpu, tmp_path):
    code = "import vkcompute as vkc; print(float(vkc.Compute().zeros(1) + 1))"
    result = run_python(code, VKCOMPUTE_DEVICE=gpu.device, VKCOMPUTE_CACHE_DIR=tmp_path)
    assert (result.stdout, len([*tmp_path.glob("pipelines/*")])) == ("1.0\n", 1)
